"""`torch.save` files, alone or as the shards that a `.bin.index.json` lists."""

from collections.abc import Sequence
from typing import Any

from tffs import errors
from tffs.checkpoint.formats import registry, shards, zips
from tffs.checkpoint.formats.crc import ZIP_CRC32
from tffs.checkpoint.formats.listing import Source
from tffs.checkpoint.formats.nested import NestedCheckpoint
from tffs.checkpoint.formats.pytorch.contents import Contents
from tffs.checkpoint.formats.pytorch.records import Record, parsing
from tffs.checkpoint.formats.pytorch.tensors import Tensor
from tffs.checkpoint.formats.pytorch.unpickler import Budget
from tffs.checkpoint.formats.store import check_sharing
from tffs.checkpoint.formats.window import Window
from tffs.checkpoint.tensors.boxes import Box
from tffs.runtime.caching import cached_property
from tffs.vfs.files import RandomAccessFile

_WHAT = "torch.save file"


def open_source(source: Source, verify: bool) -> "TorchCheckpoint":
    return TorchCheckpoint(source.prefix)


class PickledCheckpoint(NestedCheckpoint):
    """The tensors of an unpickled value, whose storages lie in `torch.save` records."""

    algorithm = ZIP_CRC32
    has_opaque_bytes = True

    def __init__(self, contents: Contents) -> None:
        super().__init__(contents, contents.metadata)
        self._unpacker = zips.Unpacker()

    def locate(self, name: str) -> Sequence[tuple[Box, Any]]:
        leaf = self._leaves[name]
        if leaf.dtype.size and 0 in leaf.shape:
            return []
        [(box, tensor)] = leaf.parts
        if not isinstance(tensor, Tensor):
            return leaf.parts
        record: Record = tensor.storage.record
        if not record.is_located:
            with parsing(self.open_files.get(record.url), self.format, _WHAT):
                record.locate()
        extent = record.extent(tensor, self._unpacker)
        if extent.decode:  # The planner cannot see what such extents expand to.
            check_sharing(*self._claimed_and_stored)
        return [(box, extent)]

    @cached_property
    def _claimed_and_stored(self) -> tuple[int, int]:
        locations = (location for leaf in self._leaves.values() for _, location in leaf.parts)
        stored = [one for one in locations if isinstance(one, Tensor)]
        sizes = {one.storage[:2]: one.storage.nbytes for one in stored}
        return sum(one.nbytes for one in stored), sum(sizes.values())

    def close(self) -> None:
        self._unpacker.clear()
        super().close()


class TorchCheckpoint(PickledCheckpoint):
    format = "torch"

    def __init__(self, url: str) -> None:
        self.url = url
        self._urls = [url]
        try:
            file, budget = self.open_files.get(url), Budget()
            is_index = registry.file_name(url).endswith(".json")
            value = self._read_shards(file) if is_index else self._read(file, budget)
            with parsing(file, self.format, _WHAT):
                super().__init__(Contents(value, budget))
        except errors.TffsError as error:
            self.open_files.close()
            raise error.at(url)

    def files(self) -> list[str]:
        return list(self._urls)

    def _read(self, file: RandomAccessFile, budget: Budget | None = None) -> Any:
        with parsing(file, self.format, _WHAT):
            return Record(Window(file), budget or Budget()).value

    def _read_shards(self, index: RandomAccessFile) -> dict[str, Any]:
        """The index decides: a tensor that it omits, or places in another shard, is not shown."""
        listed = shards.read_index(index, self.format)
        values = shards.read_each(self, listed.values(), self._read)
        self._urls = [*values, self.url]
        found = {
            name: values[url][name]
            for name, url in listed.items()
            if isinstance(values[url], dict) and name in values[url]
        }
        shards.check_complete(listed, found)
        return found
