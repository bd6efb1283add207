"""Finding out how a look-alike departs from its service, by trying it on a scratch object."""

import contextlib
import enum
import functools
import logging
from collections.abc import Callable, Iterator

from tffs import errors
from tffs.plugins._buckets.client import ABSENT, Key, Write
from tffs.plugins._buckets.objects import Objects
from tffs.plugins._buckets.uploads import aborting_on_failure, publish
from tffs.vfs import drafts

_CONTENT = memoryview(b"x")
_WRONG_VERSION = f'"{"0" * 32}"'


class Conditions(enum.Enum):
    """What a store does with the condition on a write."""

    ENFORCED = enum.auto()
    UNRELIABLE = enum.auto()
    """It takes them, but is not known to enforce every kind."""
    REFUSED = enum.auto()


def probe_conditions(objects: Objects, folder: Key) -> Conditions:
    """Tries each kind of write that a commit relies on, with a condition that must fail."""
    client, retry = objects.client, objects.retry

    def put(replaces: str) -> None:
        write = Write(key, replaces)
        publish(client, retry, write, functools.partial(client.put, write, _CONTENT))

    def put_in_parts(replaces: str) -> None:
        write = Write(key, replaces)
        multipart = retry(client.start_multipart, write)
        with aborting_on_failure(multipart):
            retry(multipart.write_part, 0, 0, _CONTENT, True)
            publish(client, retry, write, multipart.complete)

    trials = [(put, ABSENT), (put, _WRONG_VERSION), (put_in_parts, ABSENT)]
    try:
        with _scratch_object(objects, folder) as key:
            put(ABSENT)
            is_enforced = all(_conflicts(write, replaces) for write, replaces in trials)
    except (errors.UnimplementedError, errors.InvalidArgumentError, errors.ConflictError):
        return Conditions.REFUSED
    except errors.MissingBucketError:
        raise
    except (errors.PermissionDeniedError, errors.NotFoundError):
        return Conditions.UNRELIABLE
    return Conditions.ENFORCED if is_enforced else Conditions.UNRELIABLE


def keeps_markers(objects: Objects, folder: Key) -> bool:
    """Whether `name/` marks a directory. rclone stores it as a file, which blocks the directory."""
    with _scratch_object(objects, folder, "/") as marker:
        objects.retry(objects.client.put, Write(marker), memoryview(b""))
        return objects.version(Key(marker.bucket, marker.name[:-1])) == ABSENT


def _conflicts(write: Callable[[str], None], replaces: str) -> bool:
    try:
        write(replaces)
    except errors.ConflictError:
        return True
    return False


@contextlib.contextmanager
def _scratch_object(objects: Objects, folder: Key, ending: str = "") -> Iterator[Key]:
    """Yields an unused key, named as a draft so that a manager clears one that is left over."""
    key = Key(folder.bucket, folder.name + drafts.new_name() + ending)
    is_reachable = True
    try:
        yield key
    except (errors.UnavailableError, errors.UnauthenticatedError, errors.MissingBucketError):
        is_reachable = False
        raise
    finally:
        try:
            if is_reachable:
                objects.delete(key, None)
        except errors.TffsError as error:
            logging.getLogger("tffs").warning("Could not delete %r: %s", key.name, error.cause)
