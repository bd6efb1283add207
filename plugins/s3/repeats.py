"""Requests that repeat one which botocore built: an object's ranges, and an upload's parts.

Building and parsing a request in botocore costs as much as moving several megabytes. So the first
of a series goes through botocore, and the following ones change only what differs. One that is
refused goes through botocore again, which knows what the refusal means, follows a bucket to its
region and renews credentials.
"""

import copy
import re
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tffs.plugins._net import replies
from tffs.plugins._net.transport import Reply, Transport
from tffs.plugins.s3 import failures, sending

_REUSE_SECONDS = 30  # A signature is good for 15 minutes, and on S3 Express its session for 5.
_MAX_REQUESTS = 256
_PART_NUMBER = re.compile(r"(?<=[?&]partNumber=)\d+")


def _is_accepted(reply: Reply) -> bool:
    """Raises for an outage, which botocore would only report after sending the request again."""
    if reply.status >= 500:
        raise replies.error_for_status(reply.status, "", reply.headers)
    return reply.status < 300


class _Signed(NamedTuple):
    url: str
    headers: dict[str, str]
    expiry: float


@dataclass
class _Read:
    name: Hashable
    span: str
    buffer: memoryview
    reply: Reply | None = None


class RangeRequests:
    """GETs that read straight into the caller's memory, and share a signature.

    S3 does not require `Range` to be signed. This also sends all of the client's other requests.
    """

    def __init__(self, client: Any, transport: Transport) -> None:
        self._transport = transport
        self._thread = threading.local()
        self._signed: dict[Hashable, _Signed] = {}
        client.meta.events.register_last("before-send.s3", self._send)

    def get(
        self, name: Hashable, span: str, get_object: Callable[[], Any], buffer: memoryview
    ) -> Reply:
        """Returns a 2xx reply. `name` stands for all that `get_object` asks for, but the range."""
        read = _Read(name, span, buffer)
        signed = self._signed.get(name)
        is_fresh = signed and time.monotonic() < signed.expiry
        if signed and is_fresh and _is_accepted(reply := self._get(signed, read)):
            return reply
        self._thread.read = read
        try:
            get_object()
        finally:
            self._thread.read = None
        assert read.reply is not None
        return read.reply

    def _send(self, request: Any, event_name: str, **_: Any) -> Any:
        read = getattr(self._thread, "read", None)
        if read is None or not event_name.endswith(".GetObject"):
            return sending.send(self._transport, request)
        if len(self._signed) >= _MAX_REQUESTS:
            self._signed.clear()
        expiry = time.monotonic() + _REUSE_SECONDS
        # Shared before the reply, so that reads which start meanwhile need no signing.
        signed = self._signed[read.name] = _Signed(request.url, sending.headers_of(request), expiry)
        read.reply = self._get(signed, read)
        return sending.response_of(read.reply)

    def _get(self, signed: _Signed, read: _Read) -> Reply:
        headers = {**signed.headers, "Range": read.span}
        reply = self._transport.request("GET", signed.url, headers, into=read.buffer)
        if reply.status >= 300:
            self._signed.pop(read.name, None)
        return reply


def _copy_of(request: Any) -> Any:
    """Copies what signing changes."""
    copied = copy.copy(request)
    copied.context = dict(request.context)
    copied.headers = type(request.headers).from_pairs(request.headers.items())
    return copied


class PartRequests:
    """The PUTs of one upload's parts. botocore builds the first, and only signs the others."""

    _thread = threading.local()

    def __init__(self, transport: Transport, upload_part: Callable[..., Any]) -> None:
        self._transport = transport
        self._upload_part = upload_part
        self._first: tuple[Any, Any] | None = None  # Its unsigned request, and its signer.

    @classmethod
    def watch(cls, client: Any) -> None:
        """Call it once for each botocore client."""
        client.meta.events.register("before-sign.s3.UploadPart", cls._remember)

    def put(self, number: int, data: memoryview, checksum: Mapping[str, str]) -> str:
        """Returns the part's ETag. `checksum` holds botocore's parameter for one, or nothing."""
        reply = self._first and self._repeat(*self._first, number, data, checksum)
        if reply and _is_accepted(reply):
            etag = reply.headers.get("ETag")
        else:
            self._thread.parts = self
            try:
                etag = self._upload_part(PartNumber=number, Body=data, **checksum).get("ETag")
            finally:
                self._thread.parts = None
        if not etag:
            raise replies.foreign_reply(200)
        return etag

    @classmethod
    def _remember(cls, request: Any, request_signer: Any, **_: Any) -> None:
        parts = getattr(cls._thread, "parts", None)  # None while a repeat is signed.
        # A checksum that the options have botocore add would fit only this part.
        if parts and not request.context.get("checksum", {}).get("request_algorithm"):
            parts._first = _copy_of(request), request_signer

    def _repeat(
        self, first: Any, signer: Any, number: int, data: memoryview, checksum: Mapping[str, str]
    ) -> Reply:
        request = _copy_of(first)
        request.url, request.data = _PART_NUMBER.sub(str(number), first.url), sending.Body(data)
        if checksum:
            request.headers.replace_header("x-amz-checksum-crc32", checksum["ChecksumCRC32"])
        try:
            signer.sign("UploadPart", request)
        except Exception as error:
            raise failures.translate(error, "") from None
        return self._transport.request("PUT", request.url, sending.headers_of(request), data)
