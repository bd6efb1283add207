"""Keeping a SavedModel loadable. Its program names each variable's key, dtype and shape."""

import os
from collections.abc import Mapping
from itertools import product, starmap

from tffs import errors, uri
from tffs.checkpoint.formats import paths, probing
from tffs.checkpoint.formats.store import TensorInfo
from tffs.checkpoint.objects.names import Names
from tffs.checkpoint.objects.pairing import pair
from tffs.checkpoint.reading.reader import CheckpointReader


def program_of(prefix: str) -> str | None:
    """Returns the URL of the `saved_model.pb` whose variables are at `prefix`, if there is one."""
    folder, name = uri.split(prefix)
    if name != paths.VARIABLES:
        return None
    folders = (
        [folder] if uri.parse(prefix)[0] else [os.path.abspath(folder), os.path.realpath(folder)]
    )
    models = [parent for parent, name in map(uri.split, folders) if name == paths.VARIABLES]
    programs = starmap(uri.join, product(dict.fromkeys(models), paths.SAVED_MODEL_FILES))
    return next(filter(probing.is_file, programs), None)


def notes_on_program(source: CheckpointReader, destination: str) -> list[str]:
    if (program := program_of(source.prefix)) and not program_of(destination):
        return [f"the result has only the variables of {uri.redact(program)}, and is no SavedModel"]
    return []


def check_destination(
    prefix: str,
    source: CheckpointReader,
    result: tuple[Names, Mapping[str, TensorInfo]] | None = None,
) -> None:
    """Refuses to give a SavedModel variables that it could not load, or would mix up.

    `result` describes what is about to be written, if that is not laid out as `source` is.
    """
    if not (program := program_of(prefix)):
        return
    names, infos = result or _layout(source)
    try:
        with CheckpointReader(prefix) as existing:
            needed_names, needed = _layout(existing)
    except (errors.NotFoundError, errors.DataLossError):  # They are being put in, or repaired.
        needed_names, needed = _layout(source)
    paired = pair(needed_names, names).keys
    resizable = needed_names.wholes(needed_names.tables)
    for key, info in needed.items():
        if paired.get(key) != key:
            change = "would be missing, or under another key"
        elif infos[key].dtype != info.dtype:
            change = f"would be {infos[key].dtype.name} in place of {info.dtype.name}"
        elif infos[key].shape != info.shape and info.dtype.size and key not in resizable:
            change = f"would have shape {list(infos[key].shape)} in place of {list(info.shape)}"
        else:
            continue
        raise errors.FailedPreconditionError(
            f"it {change}, so the SavedModel {uri.redact(program)} would no longer load; "
            "write to a prefix outside the model. Only re-sharding keeps it whole",
            prefix,
            needed_names.name_of(key),
        )


def _layout(reader: CheckpointReader) -> tuple[Names, Mapping[str, TensorInfo]]:
    return reader.names(strict=True), {info.name: info for info in reader.infos()}
