"""What every kind of copy shares: moving one file, progress, and the refusals."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

from tffs import errors
from tffs.checkpoint.formats import paths
from tffs.checkpoint.formats.progress import Meter, Progress
from tffs.checkpoint.writing.commit import access_for
from tffs.registry import filesystem_for
from tffs.vfs import access, atomic, transfer
from tffs.vfs.files import RandomAccessFile
from tffs.vfs.parts import PartWriter
from tffs.vfs.stamp import Stamp


class Copier(Meter):
    """Copies files, and reports how far that is."""

    def __init__(self, urls: Iterable[str], progress: Progress | None, size: int = 0) -> None:
        """`size` counts for files that are not among `urls`."""
        data = [url for url in urls if not url.endswith(paths.INDEX_SUFFIX)] if progress else []
        super().__init__(progress, size + sum(filesystem_for(url).stat(url).length for url in data))

    def publish(self, url: str, target: str, base: Stamp | None) -> None:
        """Copies a file to a target that appears whole, unless that is no longer `base`."""
        with filesystem_for(url).open_file(url) as file, new_copy(file, target, base) as upload:
            self.write(file, upload)

    def write(self, file: RandomAccessFile, upload: PartWriter) -> None:
        transfer.copy_into(filesystem_for(file.url), file, upload, self.advance)


def new_copy(
    file: RandomAccessFile, target: str, base: Stamp | None
) -> AbstractContextManager[PartWriter]:
    """As `upload_if_unchanged`, no more readable than the file or than what it replaces."""
    rights = access_for([target] if base else [], [file.url])
    return atomic.upload_if_unchanged(filesystem_for(target), target, base, file.size, rights)


def copy_folder(source: str, target: str) -> None:
    """Creates an empty folder. On a disk, a new one is no more open than `source`."""
    fs = filesystem_for(target)
    is_local = fs is filesystem_for(source) is filesystem_for("/")
    is_new = is_local and fs.find(target) is None
    atomic.create_folder(fs, target)
    if is_new:
        access.narrow_folder(fs.translate_name(target), fs.translate_name(source))


def raise_first(faults: list[errors.TffsError], source: str) -> None:
    """Refuses a copy in which `find_faults` found any."""
    if faults:
        raise errors.DataLossError(
            f"the copy failed its check ({faults[0].cause}), and was discarded; "
            "`tffs verify` tells whether the source is damaged",
            source,
            faults[0].tensor,
        )


def not_in_one_step(what: str, target: str) -> errors.AlreadyExistsError:
    return errors.AlreadyExistsError(
        f"{what} is here, and its files cannot be replaced in one step; copy to a new folder, or "
        "delete this one first",
        target,
    )
