"""Copying all of a SavedModel's folder."""

import contextlib

from tffs import errors, uri
from tffs.checkpoint.formats import paths, probing
from tffs.checkpoint.formats.bundle.store import BundleCheckpoint
from tffs.checkpoint.formats.listing import Source
from tffs.checkpoint.formats.paths import SAVED_MODEL_FILES, SAVED_MODEL_PREFIX
from tffs.checkpoint.formats.progress import Progress
from tffs.checkpoint.tools.copying.bundles import copy_bundle
from tffs.checkpoint.tools.copying.copier import Copier, copy_folder, not_in_one_step
from tffs.checkpoint.writing.destinations import PrefixDestination, already_exists
from tffs.registry import filesystem_for
from tffs.vfs import drafts
from tffs.vfs.defaults import tree_of
from tffs.vfs.stamp import current_stamp


def saved_model_at(url: str) -> str | None:
    """Returns the model's folder, if the URL names that or the program file in it."""
    directory, name = uri.split(url)
    model = (directory or ".") if name in SAVED_MODEL_FILES else url
    with contextlib.suppress(errors.PermissionDeniedError):
        if any(probing.is_file(uri.join(model, file)) for file in SAVED_MODEL_FILES):
            return model
    return None


def has_variables(model: str) -> bool:
    return bool(probing.children(uri.join(model, paths.VARIABLES)))


def copy_saved_model(
    model: str, variables: Source | None, target: str, overwrite: bool, progress: Progress | None
) -> None:
    """The program comes last, so an interrupted copy is no model, and `overwrite` finishes it."""
    fs = filesystem_for(target)
    if saved_model_at(target):
        raise not_in_one_step("a SavedModel", target)
    try:
        tree = tree_of(filesystem_for(model), model)
    except errors.UnimplementedError:
        cause = (
            f"its assets cannot be listed here; name {SAVED_MODEL_PREFIX} to copy only the weights"
        )
        raise errors.UnimplementedError(cause, model) from None
    files = [name for name, is_folder in tree.items() if not is_folder]
    files = [name for name in files if not uri.split(name)[1].startswith(drafts.PREFIX)]
    copier = Copier([uri.join(model, name) for name in files], progress)
    prefix = uri.join(target, SAVED_MODEL_PREFIX)
    if variables:
        bundled = {SAVED_MODEL_PREFIX + paths.INDEX_SUFFIX}
        bundled |= {name for name in files if paths.DATA_SUFFIX.sub("", name) == SAVED_MODEL_PREFIX}
        files = [name for name in files if name not in bundled]
    bases = {name: current_stamp(fs, uri.join(target, name)) for name in files}
    for name, base in bases.items():
        if base and not overwrite:
            raise already_exists(uri.join(target, name))
    destination = PrefixDestination.check(prefix, overwrite) if variables else None
    for name in sorted(name for name, is_folder in {"": True, **tree}.items() if is_folder):
        copy_folder(uri.join(model, name), paths.absolute(uri.join(target, name)))
    if variables and destination:
        with contextlib.closing(BundleCheckpoint(paths.absolute(variables.prefix), True)) as bundle:
            copy_bundle(variables.prefix, bundle, destination, copier)
    for name in sorted(files, key=SAVED_MODEL_FILES.__contains__):
        copier.publish(uri.join(model, name), uri.join(target, name), bases[name])
