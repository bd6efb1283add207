"""The filesystem that callers get: a plugin's slots, and a default for each that it lacks."""

from dataclasses import fields

from tffs import uri
from tffs.ops import Access, Capabilities
from tffs.vfs import atomic, cache, defaults, disk_cache, globbing, transfer
from tffs.vfs.dispatch import Dispatcher, naming
from tffs.vfs.parts import PartWriter

COMMON_OPTIONS = (
    *(field.name for field in fields(Capabilities)),
    *cache.OPTIONS,
    *disk_cache.OPTIONS,
)
"""What `tffs.configure` takes for every scheme. A plugin's `init` never sees these."""


class Filesystem(Dispatcher):
    """An initialised plugin. Safe to share between threads."""

    _defaults = defaults.BY_SLOT

    def new_upload(
        self,
        url: str,
        size: int | None = None,
        exclusive: bool = False,
        access: Access | None = None,
    ) -> PartWriter:
        if exclusive or not self._has_lost_rename(url):
            return super().new_upload(url, size, exclusive, access)
        with naming(url):
            return self._part_writer(defaults.new_upload(self, url, size, exclusive), url)

    def copy_file(self, source: str, target: str) -> None:
        if self._has_lost_rename(target):
            transfer.copy_between(self, source, self, target)
        else:
            super().copy_file(source, target)

    def copy_from(self, source_fs: Dispatcher, source: str, target: str, overwrite: bool) -> None:
        """Copies a file from any filesystem, durably, and creates the target's folder.

        A link to a file is replaced, since other links may share what it points to.
        """
        directory = uri.split(target)[0]
        atomic.create_folder(self, directory)
        is_descriptor = target.startswith(("/dev/std", "/dev/fd/", "/proc/"))  # Those are links.
        transfer.copy_between(source_fs, source, self, target, not overwrite, not is_descriptor)
        self.sync_dir(directory)

    def delete_recursively(self, url: str) -> None:
        defaults.check_deletable(self, url)
        super().delete_recursively(url)

    def get_matching_paths(self, pattern: str) -> list[str]:
        if not self.supports("get_matching_paths"):
            return globbing.get_matching_paths(self, pattern)
        with naming(pattern):
            return list(self._ops["get_matching_paths"](self._state, pattern))

    def _has_lost_rename(self, url: str) -> bool:
        """Whether the plugin's own way of replacing a file cannot work on this mount."""
        has_rename = self.plugin.capabilities.atomic_rename
        return has_rename and not self.capabilities_at(url).atomic_rename
