"""Copying a checkpoint that is no bundle, in its format's own order."""

from tffs import errors, uri
from tffs.checkpoint.formats import paths, registry
from tffs.checkpoint.formats.flat import NewFile
from tffs.checkpoint.formats.listing import Source
from tffs.checkpoint.formats.progress import Progress
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tools import saving
from tffs.checkpoint.tools.copying.copier import Copier, new_copy, not_in_one_step, raise_first
from tffs.checkpoint.tools.copying.in_store import stays_in_store
from tffs.checkpoint.writing.destinations import FileDestination, already_exists, create_parent
from tffs.registry import filesystem_for
from tffs.vfs import removal
from tffs.vfs.parts import PartWriter
from tffs.vfs.stamp import current_stamp


def copy_export(source: Source, destination: FileDestination, copier: Copier) -> str:
    """Copies a safetensors or .npz checkpoint, and returns its commit point's path.

    A file cannot be read before it is published, so here it is the source that is verified.
    """
    module = source.format.load(source.prefix)
    store = module.open_source(source, True)
    with CheckpointReader((store, source.prefix)) as reader:
        is_replacing = any(destination.bases.values())
        raise_first(_find_faults(reader, destination.url, is_replacing), source.prefix)
        *parts, last = reader.files()

        def copy_of(url: str, target: str) -> NewFile:
            def write(upload: PartWriter) -> None:
                copier.write(store.open_files.get(url), upload)

            return NewFile(target, store.open_files.get(url).size, write)

        if parts:
            targets, index = module.plan_copy(destination.url, store.open_files.get(last), parts)
            files = [*map(copy_of, parts, targets), index]
        else:
            files = [copy_of(last, module.commit_points(destination.url)[0])]
        return destination.publish(files, reader.files())


def copy_v1(targets: dict[str, str], copier: Copier) -> None:
    """V1 has no commit point but its first file, so that comes last."""
    (first, first_target), created = next(iter(targets.items())), []
    create_parent(paths.absolute(first_target))
    try:
        for url, target in reversed(targets.items()):
            copier.publish(url, target, None)
            created.append(target)
        with CheckpointReader(first_target) as reader:
            raise_first(_find_faults(reader, first, is_replacing=False), first)
    except BaseException:
        removal.delete_quietly(filesystem_for(first_target), reversed(created), "its copy failed")
        raise


def copy_read_only(
    source: Source, target: str, is_folder: bool, overwrite: bool, progress: Progress | None
) -> saving.Written:
    """Copies a checkpoint in a format that tffs only reads. Its commit point comes last.

    Several files keep their names, in the folder `target`.
    """
    url, fs = paths.absolute(source.prefix), filesystem_for(target)
    store = source.format.load(source.prefix).open_source(source._replace(prefix=url), True)
    with CheckpointReader((store, source.prefix)) as reader:
        *parts, last = files = reader.files()
        if not is_folder and registry.by_name(target) not in (None, source.format):
            cause = "a copy keeps its format; `tffs convert` changes it"
            raise errors.InvalidArgumentError(cause, target)
        if parts and not is_folder and registry.by_name(target):
            cause = "this checkpoint is several files that name one another, so give a folder"
            raise errors.InvalidArgumentError(cause, target)
        if files == [url]:
            path = uri.join(target, registry.file_name(url)) if is_folder else target
            copies = {url: path}
        else:
            folder = uri.join(uri.split(url)[0] if last == url else url, "")
            copies = {file: uri.join(target, file.removeprefix(folder)) for file in files}
            path = copies.get(url, target)
        bases = {file: current_stamp(fs, paths.absolute(copy)) for file, copy in copies.items()}
        if parts and bases[last]:
            raise not_in_one_step("a checkpoint", target)
        if not overwrite and (taken := [copies[file] for file in files if bases[file]]):
            raise already_exists(taken[0])
        found = _find_faults(reader, target, bases[last] is not None)
        faults = [f for f in found if not isinstance(f, errors.UnimplementedError)]
        raise_first(faults, source.prefix)
        copier = Copier(files, progress)
        for file in files:
            copy, opened = paths.absolute(copies[file]), store.open_files.get(file)
            create_parent(copy)
            with new_copy(opened, copy, bases[file]) as upload:
                copier.write(opened, upload)
                if file == last:
                    store.check_current()
        return saving.summarize(path, reader.infos(), [], [reader])


def _find_faults(
    reader: CheckpointReader, other: str, is_replacing: bool
) -> list[errors.TffsError]:
    """Verifies one end of a copy, unless the store copies it. `other` is a URL at the other end."""
    size = sum(info.nbytes for info in reader.infos())
    is_unread = stays_in_store(reader.files()[-1], other, size, is_replacing)
    return [] if is_unread else reader.find_faults()
