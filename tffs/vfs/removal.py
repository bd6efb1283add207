"""Deleting files, with a log entry that says why."""

import contextlib
import logging
from collections.abc import Iterable
from functools import partial

from tffs import errors, uri
from tffs.vfs.dispatch import Dispatcher

_log = logging.getLogger("tffs")


def delete_files(fs: Dispatcher, urls: Iterable[str], reason: str) -> None:
    """Deletes those of the files that exist, and logs why."""
    fs.run_requests(partial(_delete, fs, reason), urls)


def delete_quietly(fs: Dispatcher, urls: Iterable[str], reason: str) -> None:
    """As `delete_files`, for files that harm nothing if they stay: a failure is only logged."""

    def delete(url: str) -> None:
        try:
            _delete(fs, reason, url)
        except errors.TffsError as error:
            _log.warning("Could not delete %s, though %s: %s", uri.redact(url), reason, error.cause)

    fs.run_requests(delete, urls)


def _delete(fs: Dispatcher, reason: str, url: str) -> None:
    with contextlib.suppress(errors.NotFoundError):
        fs.delete_file(url)
        _log.info("Deleted %s: %s", uri.redact(url), reason)
