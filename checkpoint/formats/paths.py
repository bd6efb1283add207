"""How a checkpoint's prefix and files are spelled. Nothing here reads storage."""

import os
import re

from tffs import errors, uri
from tffs.registry import filesystem_for
from tffs.vfs import drafts

INDEX_SUFFIX = ".index"
META_SUFFIX = ".meta"
DATA_SUFFIX = re.compile(r"\.data-([0-9]{5,})-of-([0-9]{5,})\Z")
STAGING_COUNT = 0  # No checkpoint has zero shards, so a staging name is never a live one.
V1_SHARD_SUFFIX = re.compile(r"(?<!\.data)-(?:[0-9]{5}|\?{5})-of-([0-9]{5})\Z")
ANY_V1_SHARD = "-?????-of-?????"
SAVED_MODEL_FILES = "saved_model.pb", "saved_model.pbtxt"
VARIABLES = "variables"
"""A SavedModel's folder of weights, and their prefix within it."""
SAVED_MODEL_PREFIX = f"{VARIABLES}/{VARIABLES}"

# Regular expressions for what TensorFlow leaves when it is killed during a save.
_DATA = r"\.data-[0-9]{5}-of-[0-9]{5}"
DRAFT_SUFFIX = rf"(?:{_DATA}|\.index)\.tempstate[0-9]+"
STATE_DRAFT_SUFFIX = r"\.(?:tmp[0-9a-f]{32}|tempstate[0-9]+)"
PARTS_FOLDER_SUFFIX = r"_temp(?:_[0-9a-f]{32})?"
PART_NAME = rf"part-[0-9]{{5}}-of-[0-9]{{5}}(?:{_DATA}|\.index|{DRAFT_SUFFIX})"


def data_url(prefix: str, shard_id: int, shard_count: int) -> str:
    return f"{prefix}.data-{shard_id:05d}-of-{shard_count:05d}"


def shard_id_of(url: str) -> int:
    suffix = DATA_SUFFIX.search(url)
    assert suffix is not None
    return int(suffix[1])


def is_scratch(name: str) -> bool:
    """Whether only an unfinished write by tffs gives a file this name. No index refers to one."""
    suffix = DATA_SUFFIX.search(name)
    return int(suffix[2]) == STAGING_COUNT if suffix else bool(drafts.NAME.fullmatch(name))


def expand(path: uri.PathLike) -> str:
    """What a user typed, as a URL or a local path, with `~` expanded."""
    try:
        url = os.path.expanduser(uri.as_url(path))
    except TypeError:
        raise errors.InvalidArgumentError(f"expected a path, not {type(path).__name__}") from None
    if not url or "\0" in url:
        raise errors.InvalidArgumentError(f"{url!r} is not a path")
    filesystem_for(url)  # Refuses a mangled URL, before `absolute` makes a local path of it.
    return url


def absolute(url: str) -> str:
    """Pins a relative path, so that a change of directory cannot redirect later reads or writes."""
    return url if uri.parse(url)[0] or os.path.isabs(url) else os.path.join(os.getcwd(), url)


def is_bucket(url: str) -> bool:
    """Whether it names only a bucket or a host. That plus a suffix would be someone else's."""
    return not uri.parse(url)[2] and filesystem_for(url).capabilities.remote


def destination(path: uri.PathLike) -> str:
    """The prefix that a path to be written names. Unlike a source, it is never guessed."""
    prefix = expand(path)
    if is_bucket(prefix) or uri.split(prefix)[1] in ("", ".", ".."):
        raise names_a_folder(prefix)
    if prefix.endswith(INDEX_SUFFIX) or DATA_SUFFIX.search(prefix):
        raise errors.InvalidArgumentError(
            "this names one file of a checkpoint; give the prefix, without the suffix", prefix
        )
    return prefix


def names_a_folder(prefix: str) -> errors.InvalidArgumentError:
    example = uri.redact(uri.join(prefix, "model"))
    return errors.InvalidArgumentError(
        f"this is a folder; give a prefix, such as {example}", prefix
    )
