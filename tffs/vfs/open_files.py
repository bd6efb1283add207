"""A checkpoint's files, opened on demand, at one version, and within the descriptor limit."""

import contextlib
import resource
import weakref
from collections.abc import Callable, Hashable, Iterable

from tffs import errors
from tffs.vfs.dispatch import Dispatcher
from tffs.vfs.files import RandomAccessFile
from tffs.vfs.stamp import stamp_of

_MAX_OPEN = 4096
_recently_opened: "dict[tuple[weakref.ref[OpenFiles], str], None]" = {}
"""The files that any `OpenFiles` has opened, oldest first. The limit is the whole process's."""


class OpenFiles:
    """Opens each file when it is first needed, and again if it was closed to make room.

    Needs no lock: a race at worst opens a file twice, and a dropped file closes itself.
    """

    def __init__(self, fs: Dispatcher, after_opening: Callable[[], None] = lambda: None) -> None:
        self._fs = fs
        self._after_opening = after_opening
        self._files: dict[str, RandomAccessFile] = {}
        self._versions: dict[str, Hashable] = {}
        self._times: dict[str, tuple[int, int]] = {}
        self.check_index: Callable[[], None] | None = None
        """Raises unless the index that names the files is unchanged.

        A hard link that comes or goes changes a file's identity, but not its size or time. With
        this check, such a file can still be opened again.
        """
        self.small_size = 0
        """If the files are so small that a store should send each as it is opened, the largest."""

    def get(self, url: str) -> RandomAccessFile:
        """Raises `ReplacedError` rather than give another version than the first call did."""
        file = self._files.get(url)
        if file is None:
            file = self._open(url)
            self._after_opening()
            self._files[url] = file
            if not (self._fs.capabilities.remote and file.statistics.version):
                self._make_room(url)  # Only such a file may hold a descriptor.
        return file

    def map(self, url: str, spans: Iterable[range] = ()) -> memoryview | None:
        """Returns a copy-on-write map of the file, or None if the back end cannot map it.

        A map from the disk cache holds only `spans`.
        """
        if self.get(url).disk_entry:
            return self.get(url).map_cached(spans)
        if self._fs.supports("map_open_file"):
            with contextlib.suppress(errors.UnimplementedError):
                return self._fs.map_open_file(self.get(url))
        return None

    def urls(self) -> list[str]:
        """Returns every file that was opened."""
        return list(self._versions)

    def check_unchanged(self) -> None:
        """Raises `ReplacedError` if any file that was opened has since changed or gone."""
        for url in list(self._versions):
            self._open(url).close()

    def close(self) -> None:
        files, self._files = self._files, {}
        for url, file in list(files.items()):
            _recently_opened.pop((weakref.ref(self), url), None)
            file.close()

    def _open(self, url: str) -> RandomAccessFile:
        try:
            fs, size = self._fs, self.small_size
            file = fs.open_file(url, size) if size else fs.new_random_access_file(url)
            version = self._fs.identify_open_file(file) or stamp_of(file)
        except errors.NotFoundError:
            if url in self._versions:
                raise errors.replaced(url) from None
            raise
        times = file.statistics.length, file.statistics.mtime_nsec
        has_same_times = self._times.setdefault(url, times) == times
        if self._versions.setdefault(url, version) != version:
            if not (self.check_index and has_same_times and self._fs.supports("link_file")):
                raise errors.replaced(url)
            self.check_index()
        return file

    def _make_room(self, url: str) -> None:
        """Keeps a quarter of the process's descriptors, by dropping the oldest files."""
        _recently_opened[weakref.ref(self), url] = None
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        budget = _MAX_OPEN if limit == resource.RLIM_INFINITY else min(limit // 4, _MAX_OPEN)
        while len(_recently_opened) > budget:
            with contextlib.suppress(KeyError, RuntimeError):  # Another thread changed the table.
                reference, oldest = key = next(iter(_recently_opened))
                del _recently_opened[key]
                if owner := reference():
                    del owner._files[oldest]
