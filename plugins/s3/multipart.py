"""A multipart upload, whose parts are sent or are copied within the store."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from tffs import errors
from tffs.plugins._buckets.client import ABSENT, Write
from tffs.plugins._net import replies
from tffs.plugins._net.remote import CONCURRENCY
from tffs.plugins._net.retry import Retry
from tffs.plugins.s3.failures import RacedError
from tffs.plugins.s3.repeats import PartRequests
from tffs.runtime import parallel

Checksum = Callable[[memoryview], dict[str, str]]
"""Returns the parameters that protect a request's body."""


def condition_of(write: Write) -> dict[str, str]:
    if write.replaces is None:
        return {}
    return {"IfNoneMatch": "*"} if write.replaces == ABSENT else {"IfMatch": write.replaces}


def field_of(reply: Any, name: str) -> Any:
    """Returns a field that S3's own reply always has."""
    if name not in reply:
        raise replies.foreign_reply(reply["ResponseMetadata"]["HTTPStatusCode"])
    return reply[name]


class S3Multipart:
    """`call(method, **parameters)` sends a request that names this upload."""

    def __init__(
        self, call: Callable[..., Any], write: Write, requests: PartRequests, checksum: Checksum
    ) -> None:
        self._call = call
        self._write = write
        self._requests = requests
        self._checksum = checksum
        self._parts: dict[int, dict[str, str]] = {}
        self._copied_count = 0

    def copy_parts(
        self, origin: dict[str, Any], size: int, bounds: list[int], retry: Retry
    ) -> None:
        """Starts the upload with the ranges of an object between each pair of `bounds`."""

        def copy(number: int, start: int, stop: int) -> None:
            # S3 takes a range only of an object of over 5 MB.
            span = {"CopySourceRange": f"bytes={start}-{stop - 1}"} if stop - start < size else {}
            reply = self._call("upload_part_copy", PartNumber=number, **span, **origin)
            if "ETag" not in reply.get("CopyPartResult", {}):
                raise errors.UnimplementedError("the store cannot copy a part")
            self._parts[number] = {"ETag": reply["CopyPartResult"]["ETag"]}

        spans = enumerate(itertools.pairwise(bounds), 1)
        parallel.run([functools.partial(retry, copy, n, *span) for n, span in spans], CONCURRENCY)
        self._copied_count = len(self._parts)

    def write_part(self, number: int, offset: int, data: memoryview, last: bool) -> None:
        if not data:
            return
        number += self._copied_count + 1
        checksum = self._checksum(data)
        etag = self._requests.put(number, data, checksum)
        # Completion takes a checksum for every part or for none, and copied parts have none.
        self._parts[number] = {"ETag": etag} | ({} if self._copied_count else checksum)

    def complete(self) -> str:
        parts = [{"PartNumber": number, **self._parts[number]} for number in sorted(self._parts)]
        parameters = {"MultipartUpload": {"Parts": parts}, **condition_of(self._write)}
        try:
            reply = self._call("complete_multipart_upload", **parameters)
        except RacedError:  # S3 documents that this upload can never complete.
            raise errors.ConflictError("another request changed the object meanwhile") from None
        return replies.quoted_etag(field_of(reply, "ETag"))

    def abort(self) -> None:
        self._call("abort_multipart_upload")
