"""S3's operations. botocore signs each request, and follows a bucket to its region."""

import base64
import contextlib
import functools
import re
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, urlencode

from tffs import errors
from tffs.ops import FileStatistics
from tffs.plugins._buckets.client import (
    WRITE_ID,
    BucketClient,
    Head,
    Key,
    Page,
    Write,
    with_fsspec_config,
)
from tffs.plugins._buckets.uploads import PART_SIZES, PartSizes, aborting_on_failure, publish
from tffs.plugins._net import replies
from tffs.plugins._net.retry import Retry
from tffs.plugins._net.transport import Reply
from tffs.plugins.s3 import failures
from tffs.plugins.s3.multipart import S3Multipart, condition_of, field_of
from tffs.plugins.s3.repeats import PartRequests, RangeRequests
from tffs.plugins.s3.sending import Body
from tffs.plugins.s3.settings import OPTION_NAMES, extra_parameters, new_client

_COPY_PART_SIZE = 128 << 20
_PARALLEL_COPY_SIZE = 32 << 20  # One part is copied no faster than one connection carries it.
_APPEND_COST = 2 << 10  # The XML of its requests and replies.
_DIRECTORY_BUCKET = "--x-s3"
_AMAZON = re.compile(r"https://s3(-fips)?(\.dualstack)?([.-][a-z0-9-]+)?\.amazonaws\.com(\.cn)?/?")
_ETAG_PARAMETERS = ("IfMatch", "CopySourceIfMatch")
# CopyObject keeps these by itself, but a copy in parts does not.
_COPIED_FIELDS = (
    "CacheControl",
    "ContentDisposition",
    "ContentEncoding",
    "ContentLanguage",
    "ContentType",
    "Expires",
    "Metadata",
)


class S3Client(BucketClient):
    option_names = OPTION_NAMES
    max_parts = 10_000
    parts_in_flight = 16
    has_folder_objects = False
    open_finds_missing_bucket = True
    copies_ranges_above = PART_SIZES[0]

    def __init__(self, options: dict[str, Any], timeout: float) -> None:
        options = with_fsspec_config(options, "s3", "s3a")
        try:
            self._botocore, self._transport, self._credentials = new_client(options, timeout)
        except Exception as error:
            raise failures.translate(error, "") from None
        meta = self._botocore.meta
        self.is_lookalike = not _AMAZON.fullmatch(meta.endpoint_url)
        self._copies_parts = True
        self._ranges = RangeRequests(self._botocore, self._transport)
        PartRequests.watch(self._botocore)
        self._extra_parameters = extra_parameters(options)
        self._sends_checksums = meta.config.request_checksum_calculation == "when_supported"
        self._wants_bare_etags = False

    def endpoint(self, bucket: str) -> str:
        return str(self._botocore.meta.endpoint_url)

    def head(self, key: Key) -> Head:
        try:
            reply = self._call("head_object", key)
        except failures.UnexplainedError as error:
            # The reply to a HEAD has no body, so it takes a GET to learn the reason.
            with contextlib.suppress(errors.OutOfRangeError):
                self._get_start(key, memoryview(bytearray(1)))
            try:  # The GET worked, as it does once it has renewed the credentials.
                reply = self._call("head_object", key)
            except failures.UnexplainedError:
                if error.status in (404, 410):
                    raise replies.foreign_reply(error.status) from None
                raise replies.error_for_status(error.status) from None
        headers = reply["ResponseMetadata"]["HTTPHeaders"]
        return _head_of(headers, field_of(reply, "ContentLength"))

    def open(self, key: Key, size: int) -> Head:
        buffer = memoryview(bytearray(size))
        try:
            reply = self._get_start(key, buffer)
        except (errors.OutOfRangeError, failures.ArchivedError):  # An empty object has no range.
            return self.head(key)
        span = re.fullmatch(r"bytes 0-\d+/(\d+)", reply.headers.get("Content-Range", ""))
        if not span:  # SeaweedFS answers so for a directory.
            return self.head(key)
        head = _head_of(reply.headers, int(span[1]))
        return head._replace(first_bytes=bytes(buffer[: reply.received]))

    def read(self, key: Key, version: str, offset: int, buffer: memoryview) -> None:
        get_object = functools.partial(self._call, "get_object", key, IfMatch=version)
        span = replies.range_header(offset, buffer)
        reply = self._ranges.get((key, version), span, get_object, buffer)
        if replies.quoted_etag(reply.headers.get("ETag", version)) != version:
            raise errors.ConflictError("the object has another version")  # If-Match was ignored.
        replies.check_received(reply, offset, buffer)

    def list_page(self, prefix: Key, delimited: bool, limit: int, token: str | None) -> Page:
        parameters = {"Delimiter": "/"} if delimited else {}
        if token:
            parameters["ContinuationToken"] = token
        asked = prefix
        if prefix.bucket.endswith(_DIRECTORY_BUCKET):  # It lists only whole folders.
            asked = Key(prefix.bucket, prefix.name[: prefix.name.rfind("/") + 1])
        try:
            reply = self._call("list_objects_v2", asked, MaxKeys=limit, **parameters)
        except errors.MissingBucketError:
            raise
        except errors.NotFoundError:  # As from a web endpoint, which takes the path for a key.
            raise replies.foreign_reply(404) from None
        token = field_of(reply, "NextContinuationToken") if field_of(reply, "IsTruncated") else None
        objects = {entry["Key"]: _listed(entry) for entry in reply.get("Contents", ())}
        names = [*objects, *(entry["Prefix"] for entry in reply.get("CommonPrefixes", ()))]
        return Page([name for name in names if name.startswith(prefix.name)], token, objects)

    def put(self, write: Write, data: memoryview) -> str:
        parameters = self._checksum(data) | condition_of(write)
        metadata = self._metadata(write)
        reply = self._call("put_object", write.key, Body=data, Metadata=metadata, **parameters)
        return replies.quoted_etag(field_of(reply, "ETag"))

    def start_multipart(self, write: Write) -> S3Multipart:
        algorithm = {"ChecksumAlgorithm": "CRC32"} if self._sends_checksums else {}
        return self._start(write, Metadata=self._metadata(write), **algorithm)

    def append_cost(self, size: int, appends: int) -> int | None:
        """The old content becomes the first part, and S3 has a minimum size for that."""
        return _APPEND_COST if self._copies_parts and size >= PART_SIZES[0] else None

    def start_append(self, write: Write, old: FileStatistics, retry: Retry) -> S3Multipart | None:
        count = -(-old.length // PartSizes(old.length, self.max_parts // 2, _COPY_PART_SIZE)(0))
        bounds = [old.length * number // count for number in range(count + 1)]  # Equal parts.
        try:
            return self._start_copy(write.key, old, write, bounds, retry)
        except errors.UnimplementedError:
            self._copies_parts = False
            return None

    def start_copy(
        self, source: Key, statistics: FileStatistics, span: range, write: Write, retry: Retry
    ) -> S3Multipart | None:
        """Even a small copy goes in parts: not every store takes a condition on CopyObject."""
        if not self._copies_parts:
            return None
        step = PartSizes(len(span), self.max_parts, _PARALLEL_COPY_SIZE)(0)
        bounds = [*span[::step], span.stop]
        multipart = retry(self._start, write, Metadata=self._metadata(write))
        try:
            with aborting_on_failure(multipart):
                multipart.copy_parts(_origin(source, statistics), statistics.length, bounds, retry)
        except errors.UnimplementedError:
            self._copies_parts = False
            return None
        except (errors.PermissionDeniedError, errors.InvalidArgumentError):
            return None  # As between regions through a VPC endpoint.
        return multipart

    def delete(self, key: Key, version: str | None = None) -> None:
        try:
            self._call("delete_object", key, **({"IfMatch": version} if version else {}))
        except errors.UnimplementedError:
            if not version:
                raise
            self._call("delete_object", key)

    def copy(self, source: Key, statistics: FileStatistics, target: Key, retry: Retry) -> None:
        size, write = statistics.length, Write(target)
        if size <= _COPY_PART_SIZE:
            reply = retry(self._call, "copy_object", target, **_origin(source, statistics))
            if not reply.get("CopyObjectResult"):
                raise errors.UnimplementedError("the store did not confirm the copy")
            return
        step = PartSizes(size, self.max_parts, _COPY_PART_SIZE)(0)
        multipart = self._start_copy(
            source, statistics, write, [*range(0, size, step), size], retry
        )
        with aborting_on_failure(multipart):
            publish(self, retry, write, multipart.complete)

    def _start_copy(
        self, source: Key, statistics: FileStatistics, write: Write, bounds: list[int], retry: Retry
    ) -> S3Multipart:
        """Starts an upload with the source's bytes, metadata and tags."""
        found = retry(self._call, "head_object", source)
        fields = {name: found[name] for name in _COPIED_FIELDS if name in found}
        fields |= {name: value for name, value in self._extra_parameters.items() if name in fields}
        fields["Metadata"] = self._metadata(write, found["Metadata"])
        if found.get("TagCount") and "Tagging" not in self._extra_parameters:
            tags = retry(self._call, "get_object_tagging", source)["TagSet"]
            fields["Tagging"] = urlencode({t["Key"]: t["Value"] for t in tags}, quote_via=quote)
        multipart = retry(self._start, write, **fields)
        with aborting_on_failure(multipart):
            multipart.copy_parts(_origin(source, statistics), statistics.length, bounds, retry)
        return multipart

    def _start(self, write: Write, **parameters: Any) -> S3Multipart:
        reply = self._call("create_multipart_upload", write.key, **parameters)
        call = functools.partial(self._call, key=write.key, UploadId=field_of(reply, "UploadId"))
        parts = PartRequests(self._transport, functools.partial(call, "upload_part"))
        return S3Multipart(call, write, parts, self._checksum)

    def _checksum(self, data: memoryview) -> dict[str, str]:
        """Returns the parameters that protect a request's body."""
        from fastcrc import crc32

        if not self._sends_checksums:
            return {}
        return {"ChecksumCRC32": base64.b64encode(crc32.iso_hdlc(data).to_bytes(4)).decode()}

    def _metadata(self, write: Write, inherited: Mapping[str, str] | None = None) -> dict[str, str]:
        merged = {**(inherited or {}), **self._extra_parameters.get("Metadata", {})}
        return {name.lower(): value for name, value in merged.items()} | {WRITE_ID: write.id}

    def _get_start(self, key: Key, buffer: memoryview) -> Reply:
        """Reads the start of whichever version is current."""
        get_object = functools.partial(self._call, "get_object", key)
        return self._ranges.get(object(), replies.range_header(0, buffer), get_object, buffer)

    def _call(self, method: str, key: Key, **parameters: Any) -> Any:
        """Sends a request, and once more if the refusal is one that we can mend."""
        bare = {
            name: parameters[name].strip('"') for name in _ETAG_PARAMETERS if name in parameters
        }
        if self._wants_bare_etags:
            parameters, bare = parameters | bare, {}
        try:
            return self._send(method, key, parameters)
        except failures.StaleCredentialsError:
            if self._credentials is None:
                raise
            self._credentials.forget()
            return self._send(method, key, parameters)
        except errors.ConflictError as conflict:
            if not (bare and self.is_lookalike):
                raise
            try:  # Ceph counts the quotes as part of the ETag, so a true condition fails.
                reply = self._send(method, key, parameters | bare)
            except (errors.NotFoundError, errors.InvalidArgumentError):
                raise conflict from None
            self._wants_bare_etags = True
            return reply

    def _send(self, method: str, key: Key, parameters: dict[str, Any]) -> Any:
        meta = self._botocore.meta
        accepted = meta.service_model.operation_model(
            meta.method_to_api_mapping[method]
        ).input_shape
        extras = {k: value for k, value in self._extra_parameters.items() if k in accepted.members}
        name = {"Prefix" if method == "list_objects_v2" else "Key": key.name}
        body = {"Body": Body(parameters["Body"])} if "Body" in parameters else {}
        try:
            return getattr(self._botocore, method)(
                Bucket=key.bucket, **extras | parameters | name | body
            )
        except Exception as error:
            raise failures.translate(error, key.bucket) from None
        finally:
            if body:  # A request that is remembered must not keep the caller's memory.
                body["Body"].close()


def _listed(entry: Mapping[str, Any]) -> FileStatistics:
    seconds = int(entry["LastModified"].timestamp()) if "LastModified" in entry else 0
    etag = entry.get("ETag") and replies.quoted_etag(entry["ETag"])
    return FileStatistics(entry.get("Size", 0), seconds * 10**9, False, etag)


def _head_of(headers: Mapping[str, str], size: int) -> Head:
    if "etag" not in headers or "last-modified" not in headers:
        raise replies.foreign_reply(200)
    seconds = int(parsedate_to_datetime(headers["last-modified"]).timestamp())
    statistics = FileStatistics(size, seconds * 10**9, False, replies.quoted_etag(headers["etag"]))
    return Head(statistics, headers.get(f"x-amz-meta-{WRITE_ID}"))


def _origin(source: Key, statistics: FileStatistics) -> dict[str, Any]:
    """The parameters that name the source of a copy, where an ARN is spelled with slashes."""
    *service, resource = source.bucket.split(":", 5)
    bucket = ":".join([*service, resource.replace(":", "/")])
    return {
        "CopySource": {"Bucket": bucket, "Key": source.name},
        "CopySourceIfMatch": statistics.version,
    }
