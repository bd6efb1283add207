"""An open Orbax checkpoint: one tree, or a subfolder for each of several items."""

import contextlib
import re
from typing import Any

import zstandard

from tffs import errors, uri
from tffs.checkpoint.formats import probing, step_folders
from tffs.checkpoint.formats.listing import Source
from tffs.checkpoint.formats.nested import NestedCheckpoint, PlainTree
from tffs.checkpoint.formats.orbax.chunks import Decoder
from tffs.checkpoint.formats.orbax.stores import inside
from tffs.checkpoint.formats.orbax.trees import METADATA, TreeReader, read_json
from tffs.checkpoint.formats.step_folders import AGGREGATE, ONLY_ITEM, STEP_METADATA
from tffs.registry import filesystem_for
from tffs.vfs.defaults import tree_of

MAX_ITEMS = 1000

_MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError),
    zstandard.ZstdError,
)
_JSON_ITEM_FILES = "metadata", "data.json"
_HOLDS_ARRAYS = re.compile(r"\.(?:PyTree|Standard|Array)\w*Handler\Z")


def open_source(source: Source, verify: bool) -> "OrbaxCheckpoint":
    return OrbaxCheckpoint(source.prefix)


class OrbaxCheckpoint(NestedCheckpoint):
    format = "orbax"
    verifies_when_decoding = False

    def __init__(self, folder: str) -> None:
        self.url = folder
        self._decoder = Decoder()
        try:
            metadata: dict[str, Any] = {}
            super().__init__(PlainTree(self._read(metadata)), metadata)
        except (errors.DataLossError, errors.NotFoundError) as error:
            self.check_current()
            raise error.at(folder)
        except errors.TffsError as error:
            raise error.at(folder)
        except _MALFORMED as error:
            self.check_current()
            reason = error if isinstance(error, ValueError) else repr(error)[:200]
            cause = f"not a valid Orbax checkpoint: {reason}; it is damaged or incomplete"
            raise errors.DataLossError(cause, folder) from None

    def files(self) -> list[str]:
        """Returns all the folder's files, or if it cannot be listed, those that tffs reads."""
        urls = self.open_files.urls()
        urls += [url for reader in self._readers for url in reader.data_files()]
        if len(urls) > 1:  # A lone `checkpoint` file may lie among anything.
            with contextlib.suppress(errors.UnimplementedError):
                tree = tree_of(filesystem_for(self.url), self.url)
                urls += [uri.join(self.url, name) for name in tree if not tree[name]]
        last = {uri.join(self.url, STEP_METADATA): 2}
        return sorted(
            set(urls), key=lambda url: (last.get(url, url.endswith((METADATA, AGGREGATE))), url)
        )

    def close(self) -> None:
        self._decoder.close()
        super().close()

    def _read(self, metadata: dict[str, Any]) -> Any:
        """Returns the tree, and adds to `metadata` what the user saved as JSON."""
        step = read_json(self.open_files, self.url, STEP_METADATA) or {}
        if step.get("commit_timestamp_nsecs", 0) is None and step_folders.is_unfinished(self.url):
            raise errors.DataLossError("Orbax has not finished saving it; take an earlier step")
        self._readers = [root := TreeReader(self.open_files, self.url, self._decoder)]
        metadata.update(step.get("custom_metadata") or {})
        if root.is_tree:
            metadata.update((root.fields or {}).get("custom_metadata") or {})
            return root.read()
        handlers = step.get("item_handlers")
        if not isinstance(handlers, dict):
            handlers = {name: "" for name, is_dir in probing.children(self.url).items() if is_dir}
        if len(handlers) > MAX_ITEMS:
            raise errors.ResourceExhaustedError(f"it exceeds the limit of {MAX_ITEMS:,} items")
        items = {}
        for name, handler in handlers.items():
            folder = inside(self.url, name)
            self._readers.append(reader := TreeReader(self.open_files, folder, self._decoder))
            if reader.is_tree:
                items[name] = reader.read()
            elif _HOLDS_ARRAYS.search(handler):
                raise ValueError(f"its item {name!r} is missing")
            elif "Json" in handler or not handler:
                found = (read_json(self.open_files, folder, file) for file in _JSON_ITEM_FILES)
                metadata.update((name, value) for value in found if value is not None)
        if not items:
            raise ValueError(f"it has no {METADATA} file")
        return items[ONLY_ITEM] if items.keys() == {ONLY_ITEM} else items
