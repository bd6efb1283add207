"""What the conformance tests share."""

import random
from collections.abc import Collection

import pytest

from tffs import uri
from tffs.registry import filesystem_for
from tffs.vfs.filesystem import Filesystem


def noise(size: int) -> bytes:
    """Bytes in which a misplaced range shows."""
    return random.Random(size).randbytes(size)


class ConformanceBase:
    large_size = (20 << 20) + 13
    """A file size that takes several parts to upload and several cache blocks to read."""

    offers: Collection[str] = ()
    """What the plugin must have: slots, true capabilities, and `versions` for those of `stat`.

    A test that needs something missing is skipped, so without this a lost slot goes unnoticed.
    """

    unimplemented: Collection[str] = ()
    """Slots that the plugin fills only to raise `UnimplementedError`. They count as empty."""

    @pytest.fixture
    def root(self) -> str:
        """Override this to give the URL of a new, empty directory."""
        raise NotImplementedError("define a `root` fixture: the URL of a new, empty directory")

    @pytest.fixture
    def fs(self, root: str) -> Filesystem:
        """The filesystem that serves `root`."""
        return filesystem_for(root)

    @pytest.fixture
    def url(self, root: str) -> str:
        """An unused name in `root`."""
        return uri.join(root, "file")

    def seed(self, url: str, data: bytes) -> None:
        """Creates or replaces a file, and creates any missing parent."""
        fs = filesystem_for(url)
        self.require(fs, "new_writable_file")
        if not fs.capabilities.implicit_directories and not fs.exists(uri.split(url)[0]):
            self.require(fs, "create_dir")
            fs.recursively_create_dir(uri.split(url)[0])
        with fs.new_writable_file(url) as file:
            file.append(data)

    def stored(self, url: str) -> bytes:
        """A file's content."""
        return bytes(filesystem_for(url).read_file(url))

    def has(self, fs: Filesystem, slot: str) -> bool:
        """Returns whether the plugin fills a slot, and does not list it as `unimplemented`."""
        return fs.supports(slot) and slot not in self.unimplemented

    def require(self, fs: Filesystem, *slots: str) -> None:
        """Skips the test unless the plugin fills each slot, or those that its default needs."""
        for slot in slots:
            if slot in _DEFAULT_NEEDS and not fs.supports(slot):
                self.require(fs, *_DEFAULT_NEEDS[slot])
            elif not self.has(fs, slot):
                pytest.skip(f"the plugin has no {slot}")


_DEFAULT_NEEDS = {
    "copy_file": ("new_writable_file",),
    "delete_recursively": ("get_children", "delete_file", "delete_dir"),
    "get_file_size": ("stat",),
    "get_matching_paths": ("get_children",),
    "is_directory": ("stat",),
    "link_file": ("copy_file",),
    "new_upload": ("new_writable_file",),
    "path_exists": ("stat",),
    "recursively_create_dir": ("create_dir",),
    "rename_file": ("copy_file", "delete_file"),
    "scan_dir": ("get_children",),
    "stat_entries": ("scan_dir",),
}
