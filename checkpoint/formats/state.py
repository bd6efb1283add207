"""The `checkpoint` state file: text that names a folder's checkpoints, oldest first.

TensorFlow refuses a field that it does not know, and skips comments. So tffs keeps its notes in a
comment on the last line: `# tffs`, a JSON object, and the CRC-32 of all that precedes the CRC.
"""

import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

from tffs import errors
from tffs.checkpoint import messages
from tffs.checkpoint.formats import identify, probing
from tffs.vfs.files import RandomAccessFile

STATE_FILE_NAME = "checkpoint"
MAX_STATE_SIZE = 16 << 20

_NOTES = re.compile(rb"^# tffs (.*) ([0-9a-f]{8})\r?\n", re.MULTILINE)

CheckpointState = Any
"""A protobuf message with the fields of TensorFlow's `CheckpointState`."""


def read_state(url: str) -> CheckpointState:
    """The state as written, with its paths untouched."""
    with probing.open_file(url) as file:
        return parse_state(read_content(file), url)


def read_latest(url: str) -> tuple[str, set[str] | None]:
    """Returns the latest entry, and the names set aside. Those are None unless tffs wrote last."""
    with probing.open_file(url) as file:
        content = read_content(file)
    notes = parse_notes(content, url) if matches_checksum(content) else None
    set_aside = None if notes is None else notes.get("set_aside", set())
    return parse_state(content, url).model_checkpoint_path, set_aside


def read_content(file: RandomAccessFile) -> bytes:
    """Returns the whole file, unless it is too large to be a state file."""
    if file.size > MAX_STATE_SIZE:
        cause = f"it exceeds the limit of {MAX_STATE_SIZE >> 20} MiB"
        raise _not_a_state(bytes(file.read(0, identify.HEAD_SIZE, bulk=True)), cause, file.url)
    return bytes(file.read(0, file.size, bulk=True))


def parse_state(content: bytes, url: str | None = None) -> CheckpointState:
    from google.protobuf import text_format

    try:
        state = text_format.Merge(content.decode("utf-8-sig"), messages.new("CheckpointState"))
    except UnicodeError:
        raise _not_a_state(content, "it is not UTF-8 text", url) from None
    except (text_format.ParseError, ValueError) as error:
        raise _not_a_state(content, f"it does not parse ({str(error)[:200]!r})", url) from None
    if not state.model_checkpoint_path:
        raise _not_a_state(content, "it has no model_checkpoint_path", url)
    return state


def parse_notes(content: bytes, url: str) -> dict[str, set[str]] | None:
    """Returns tffs's notes, which are sets of names. None if another program wrote the file."""
    if not (line := _NOTES.search(content)):
        return None
    try:
        return {key: set(map(str, names)) for key, names in json.loads(line[1]).items()}
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise _not_a_state(content, "its `# tffs` line does not parse", url) from None


def has_notes(content: bytes) -> bool:
    return _NOTES.search(content) is not None


def matches_checksum(content: bytes) -> bool:
    """False too if the file has no checksum, or was edited by hand."""
    line = _NOTES.search(content)
    return line is not None and int(line[2], 16) == zlib.crc32(content[: line.start(2)])


def format_state(state: CheckpointState, notes: Mapping[str, set[str]]) -> bytes:
    from google.protobuf import text_format

    listed = json.dumps({key: sorted(names) for key, names in notes.items() if names})
    content = f"{text_format.MessageToString(state, as_utf8=True)}# tffs {listed} ".encode()
    return content + b"%08x\n" % zlib.crc32(content)


def _not_a_state(content: bytes, cause: str, url: str | None) -> errors.DataLossError:
    kind = identify.recognise(content[: identify.HEAD_SIZE])
    cause = f"it is {kind}" if kind else f"{cause}; mend or delete it"
    return errors.DataLossError(f"not a checkpoint state file: {cause}", url)
