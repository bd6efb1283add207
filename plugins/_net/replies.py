"""What HTTP replies and failures mean, for every store alike."""

from __future__ import annotations

import http.client
import inspect
import re
import time
import traceback
from collections.abc import Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import TYPE_CHECKING

from tffs import errors, uri
from tffs.plugins._net.retry import (
    CutShortError,
    ForeignReplyError,
    ThrottledError,
)

if TYPE_CHECKING:
    from tffs.plugins._net.transport import Reply

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")
_USED_UP_LIMIT = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)")
_TRANSIENT = (408, 429, 499)
_BY_STATUS: dict[int, type[errors.TffsError]] = {
    400: errors.InvalidArgumentError,
    403: errors.PermissionDeniedError,
    404: errors.NotFoundError,
    405: errors.UnimplementedError,
    409: errors.FailedPreconditionError,
    410: errors.NotFoundError,
    412: errors.ConflictError,
    413: errors.ResourceExhaustedError,
    416: errors.OutOfRangeError,
    501: errors.UnimplementedError,
    507: errors.ResourceExhaustedError,
}


def missing_bucket(name: str) -> errors.MissingBucketError:
    return errors.MissingBucketError(
        f"the bucket {name!r} does not exist; check its name and the endpoint, or create it"
    )


def bad_credentials(detail: str) -> errors.UnauthenticatedError:
    return errors.UnauthenticatedError(
        f"the credentials are missing or were refused ({uri.redact(detail)}); set valid ones in "
        "the environment or with tffs.configure, or pass it anon=True for public data"
    )


def token_outage() -> errors.UnavailableError:
    return errors.UnavailableError("the token server is failing or cannot be reached")


def foreign_reply(status: int) -> errors.UnavailableError:
    """For a reply that is not the service's own, and so says nothing about any file."""
    return ForeignReplyError(
        f"the reply (HTTP {status}) is not the storage service's own; "
        "check the endpoint, and any gateway or proxy in front of it"
    )


def _seconds_to_wait(headers: Mapping[str, str]) -> float:
    """Reads `Retry-After`, which holds seconds or a date, or else a used-up `RateLimit`."""
    headers = {name.lower(): value for name, value in headers.items()}
    wait = headers.get("retry-after", "").strip()
    if wait.isdecimal():
        return float(wait)
    if date := parsedate_tz(wait):
        return max(0, mktime_tz(date) - time.time())
    limit = _USED_UP_LIMIT.search(headers.get("ratelimit", ""))
    return float(limit[1]) if limit else 0


def error_for_status(
    status: int, detail: str = "", headers: Mapping[str, str] | None = None
) -> errors.TffsError:
    """`UnavailableError` if another try may succeed, and `ConflictError` for a precondition."""
    detail = uri.redact(f"HTTP {status} {detail or http.client.responses.get(status, '')}".strip())
    if status == 401:
        return bad_credentials(detail)
    if status in _BY_STATUS:
        return _BY_STATUS[status](f"the server replied {detail}")
    if status >= 500 or status in _TRANSIENT:
        wait = _seconds_to_wait(headers or {})
        return ThrottledError(f"the server is busy or failing: {detail}", wait)
    return errors.UnknownError(f"the server replied {detail}")


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an error and its causes, but no exception that a caller happens to be handling."""
    callers = {frame for frame, _ in traceback.walk_stack(inspect.currentframe())}
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if error is not None and error.__traceback__ and error.__traceback__.tb_frame in callers:
            return


def check_range(status: int, headers: Mapping[str, str], offset: int, size: int) -> None:
    if status == 206 or "Content-Range" in headers:  # rclone sends a range with status 200.
        sent = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
        is_exact = bool(sent and (int(sent[1]), int(sent[2]) + 1) == (offset, offset + size))
    else:
        is_exact = offset == 0 and headers.get("Content-Length") == str(size)
    if not is_exact:
        raise errors.DataLossError("the server sent another range than was asked for")


def check_received(reply: Reply, offset: int, buffer: memoryview) -> None:
    """Raises unless the reply to a ranged GET filled the buffer with the right range."""
    check_range(reply.status, reply.headers, offset, len(buffer))
    if reply.received < len(buffer):
        cause = reply.failure.cause if reply.failure else "the reply was cut short"
        raise CutShortError(cause, reply.received)


def quoted_etag(etag: str) -> str:
    """Spells an ETag as HTTP does. Stores differ in which listings and headers omit the quotes."""
    return etag if etag.endswith('"') else f'"{etag}"'


def range_header(offset: int, buffer: memoryview) -> str:
    return f"bytes={offset}-{offset + len(buffer) - 1}"
