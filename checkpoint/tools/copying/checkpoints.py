"""Copying a whole checkpoint or SavedModel byte for byte, with the files that belong to it."""

from tffs import errors, uri
from tffs.checkpoint.formats import paths, probing, registry
from tffs.checkpoint.formats.bundle.store import BundleCheckpoint
from tffs.checkpoint.formats.listing import Source, without_shard_suffix
from tffs.checkpoint.formats.paths import SAVED_MODEL_PREFIX
from tffs.checkpoint.formats.progress import Progress
from tffs.checkpoint.formats.state import STATE_FILE_NAME
from tffs.checkpoint.reading import sources
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tools import saved_models, saving
from tffs.checkpoint.tools.copying.bundles import copy_bundle
from tffs.checkpoint.tools.copying.copier import Copier
from tffs.checkpoint.tools.copying.files import copy_export, copy_read_only, copy_v1
from tffs.checkpoint.tools.copying.models import copy_saved_model, has_variables, saved_model_at
from tffs.checkpoint.training import history, state_file
from tffs.checkpoint.writing.destinations import (
    Destination,
    FileDestination,
    PrefixDestination,
    already_exists,
)
from tffs.registry import filesystem_for
from tffs.vfs import atomic
from tffs.vfs.stamp import Stamp, stamp_of


def copy(
    source: uri.PathLike,
    destination: uri.PathLike,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> saving.Written:
    """Copies a checkpoint in any format, and its `.meta` file. Into a folder, it keeps its name.

    A copy into another folder becomes the latest in its state file, if either folder has one. Of a
    SavedModel's folder all is copied, and `destination` is the new model's folder.
    """
    typed, target = paths.expand(source), paths.expand(destination)
    try:
        found, bundle = _find(typed)
    except errors.NotFoundError:
        if (model := saved_model_at(typed)) and not has_variables(model):
            copy_saved_model(model, None, target, overwrite, progress)
            return saving.Written(target, 0, 0, [], (uri.redact(model),))
        raise
    if found.prefix.endswith(SAVED_MODEL_PREFIX) and (model := saved_model_at(typed)):
        with CheckpointReader(found.prefix) as reader:
            copy_saved_model(model, found, target, overwrite, progress)
            return saving.summarize(target, reader.infos(), [], [reader])
    is_folder, children = _look_at(target)
    if found.file_format and not found.format.is_writable:
        return copy_read_only(found, target, is_folder, overwrite, progress)
    stem = without_shard_suffix(found.prefix) if found.v1_files else found.prefix
    if is_folder:
        target = uri.join(target, registry.file_name(stem))
        children = None if found.file_format else _look_at(target)[1]
    checked = _check_destination(found, target, overwrite, children)
    first_file = found.v1_files[0] if found.v1_files else found.prefix
    with CheckpointReader((bundle, found.prefix) if bundle else first_file) as reader:
        infos, notes, copier = reader.infos(), [], Copier(reader.files(), progress)
        if isinstance(checked, FileDestination):
            target = copy_export(found, checked, copier)
        else:
            saved_models.check_destination(checked.prefix, reader)
            notes = saved_models.notes_on_program(reader, checked.prefix)
            target = _copy_with_meta(found, bundle, stem, checked, overwrite, copier)
        return saving.summarize(target, infos, notes, [reader])


@probing.reusing_found_files()
def _find(url: str) -> tuple[Source, BundleCheckpoint | None]:
    """A bundle is opened at once, so that its index is fetched only once."""
    found = sources.resolve(url)
    is_bundle = found.format is registry.BUNDLE
    return found, BundleCheckpoint(paths.absolute(found.prefix), True) if is_bundle else None


def _look_at(url: str) -> tuple[bool, dict[str, bool] | None]:
    """Returns whether a destination is a folder, and the names that start with it, if listed."""
    fs, (directory, name) = filesystem_for(url), uri.split(url)
    if url.endswith("/") or name in (".", ".."):
        return True, None
    if fs.supports("open_file") and fs.supports("get_children") and not paths.is_bucket(url):
        children = probing.children(directory, name)  # On a store, this answers every question.
        is_folder = children.get(name, False) and children.get(name + paths.INDEX_SUFFIX, True)
        return is_folder, children
    statistics = None if probing.is_file(url + paths.INDEX_SUFFIX) else probing.stat(url)
    return statistics is not None and statistics.is_directory, None


def _check_destination(
    found: Source, target: str, overwrite: bool, children: dict[str, bool] | None
) -> Destination:
    if not found.file_format:
        return PrefixDestination.check(target, overwrite, children)
    if registry.by_name(target) is not found.format:
        raise errors.InvalidArgumentError(
            f"a copy keeps its format, so give a name that ends in {found.format.suffixes[0]}, or "
            "a folder that ends in /; `tffs convert` changes the format",
            target,
        )
    return FileDestination.check(target, overwrite)


def _optional_stamp(url: str) -> Stamp | None:
    """Without the right to list, a store answers "denied" for a file that is merely missing."""
    fs = filesystem_for(url)
    try:
        with probing.reusing_found_files():
            if not probing.is_file(url):
                return None
            with probing.open_file(url) as file:
                return stamp_of(file)
    except errors.NotFoundError:
        return None
    except errors.PermissionDeniedError:
        if fs.capabilities.remote:
            return None
        raise


def _copy_with_meta(
    found: Source,
    bundle: BundleCheckpoint | None,
    stem: str,
    destination: PrefixDestination,
    overwrite: bool,
    copier: Copier,
) -> str:
    """Copies one of TensorFlow's checkpoints, and returns the copy's prefix."""
    prefix, fs = destination.prefix, filesystem_for(destination.prefix)
    directory = uri.split(paths.absolute(prefix))[0]
    # Reading the state first means that a foreign file of that name stops us before any change.
    state = state_file.read_folder_state(directory)
    # Within one folder, a copy must not change where training resumes.
    source_state = _optional_stamp(uri.join(uri.split(found.prefix)[0], STATE_FILE_NAME))
    is_latest = state.stamp != source_state
    meta, new_meta = stem + paths.META_SUFFIX, prefix + paths.META_SUFFIX
    has_meta = _optional_stamp(meta) is not None
    old_meta = _optional_stamp(new_meta) if has_meta or destination.base else None
    if has_meta and old_meta and not overwrite:
        raise already_exists(new_meta)
    if bundle:
        copy_bundle(found.prefix, bundle, destination, copier)
    elif destination.base is not None:
        cause = "a V1 checkpoint cannot replace a V2 one in one step; delete it first, or convert"
        raise errors.AlreadyExistsError(cause, prefix)
    else:
        copy_v1({url: prefix + url[len(stem) :] for url in found.v1_files}, copier)
        prefix += found.prefix[len(stem) :]
    if has_meta:
        copier.publish(meta, new_meta, old_meta)
    elif old_meta and destination.base is not None:
        with atomic.locked(fs, directory):
            atomic.delete_if_unchanged(fs, new_meta, old_meta, "its checkpoint was replaced")
    if is_latest and uri.split(prefix)[1] != STATE_FILE_NAME:
        history.add_to_state(prefix, seen=state)
    return prefix
