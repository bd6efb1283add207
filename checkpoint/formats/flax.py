"""What `flax.serialization.to_bytes` writes: one MessagePack tree."""

from tffs.checkpoint.formats import identify, msgpack_tree
from tffs.checkpoint.formats.listing import Source
from tffs.checkpoint.formats.nested import NestedCheckpoint, PlainTree


def open_source(source: Source, verify: bool) -> "FlaxCheckpoint":
    return FlaxCheckpoint(source.prefix)


class FlaxCheckpoint(NestedCheckpoint):
    format = "flax"
    has_opaque_bytes = True

    def __init__(self, url: str) -> None:
        self.url = url
        file = self.open_files.get(url)
        with identify.parsing(file, self.format, "Flax file", msgpack_tree.MALFORMED):
            super().__init__(PlainTree(msgpack_tree.read_tree(file)), {})
