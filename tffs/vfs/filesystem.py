"""The filesystem that callers get: a plugin's slots, and a default for each that it lacks."""

from dataclasses import fields

from tffs import errors, uri
from tffs.ops import Access, Capabilities
from tffs.vfs import atomic, cache, defaults, disk_cache, drafts, globbing, transfer
from tffs.vfs.basic_uploads import AppendingUpload, SpoolingUpload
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
        """Uses the plugin's uploads if it has any. A file that a rename replaces gets a draft."""
        if self.supports("new_upload"):
            if exclusive or not (replaced := self._call("file_to_replace", url)):
                return super().new_upload(url, size, exclusive, access)
            if self.capabilities_at(url).atomic_rename:
                return self._draft_upload(replaced, size, access)
        is_new = not self.exists(url)
        if exclusive and not is_new:  # With the basic slots this can only be checked first.
            raise errors.AlreadyExistsError("the file exists", url)
        if is_new or self.capabilities.atomic_write or not self.supports("new_writable_file"):
            return self._part_writer(AppendingUpload(self, url), url)
        if self.supports("rename_file") and self.capabilities_at(url).atomic_rename:
            return self._draft_upload(url, size, access)
        return self._part_writer(SpoolingUpload(self, url), url)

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

    def _draft_upload(self, url: str, size: int | None, access: Access | None) -> PartWriter:
        access = access or self.get_access(url)
        return drafts.new_upload(self, url, drafts.beside(url), size, access)
