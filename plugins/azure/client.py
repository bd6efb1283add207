"""Blobs and folders in Azure Blob Storage, through the blocking client of Azure's SDK.

An empty directory is a blob with the metadata `hdi_isfolder`, which is also how an account with a
hierarchical namespace shows its own.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from tffs import errors
from tffs.ops import FileStatistics
from tffs.plugins._buckets.client import (
    ABSENT,
    WRITE_ID,
    BucketClient,
    Head,
    Key,
    Page,
    WholeCopy,
    Write,
)
from tffs.plugins._buckets.objects import DIRECTORY
from tffs.plugins._buckets.uploads import PART_SIZE
from tffs.plugins._net import replies
from tffs.plugins._net.retry import Retry
from tffs.plugins.azure import settings
from tffs.runtime import parallel

_log = logging.getLogger("tffs")

_FOLDER = "hdi_isfolder"
_COPY_POLL_SECONDS = 0.25
_BLOCK_ID_LENGTH = 48
_LISTED_BLOCK_SIZE = 200  # A block's XML, in the list that is fetched and the one that is sent.
_MAX_KEPT_BLOCKS = 40_000
_BAD_CREDENTIALS = ("AuthenticationFailed", "AuthorizationFailure", "NoAuthenticationInformation")


def _is_folder(blob: Any) -> bool:
    return any(
        name.lower() == _FOLDER and value == "true" for name, value in (blob.metadata or {}).items()
    )


def _listed(entry: Any) -> tuple[str, FileStatistics]:
    """Names and describes a blob or prefix."""
    if not hasattr(entry, "metadata"):
        return entry.name, DIRECTORY
    if _is_folder(entry):
        return f"{entry.name}/", DIRECTORY
    version = replies.quoted_etag(entry.etag)
    mtime_nsec = int(entry.last_modified.timestamp()) * 10**9
    return entry.name, FileStatistics(entry.size, mtime_nsec, False, version)


def _condition(version: str | None) -> dict[str, Any]:
    from azure.core import MatchConditions

    if version is None:
        return {}
    if version == ABSENT:
        return {"match_condition": MatchConditions.IfMissing}
    return {"etag": version, "match_condition": MatchConditions.IfNotModified}


def _translate(error: Exception, container: str) -> errors.TffsError:
    from azure.core import exceptions

    code = getattr(error, "error_code", None) or ""
    code, status = str(getattr(code, "value", code)), getattr(error, "status_code", None) or 0
    if code == "ContainerNotFound":
        return replies.missing_bucket(container)
    if code == "BlobAlreadyExists":
        return errors.ConflictError("the blob exists")
    if code == "CannotVerifyCopySource":  # As between two accounts.
        return errors.ConflictError("the server cannot read the source")
    if code in ("Md5Mismatch", "Crc64Mismatch"):
        return errors.UnavailableError("the upload was damaged on its way")
    if code in _BAD_CREDENTIALS:
        return replies.bad_credentials(code)
    if (status in (404, 410) and not code) or isinstance(error, exceptions.DecodeError):
        return replies.foreign_reply(status)
    if status >= 300:
        reply: Any = getattr(error, "response", None)
        return replies.error_for_status(status, code, reply.headers)
    if isinstance(error, exceptions.AzureError):  # Such as a checksum that the reply contradicts.
        return errors.UnavailableError(f"the request failed: {error.message}")
    return errors.translate(error)


class AzureClient(BucketClient):
    option_names = settings.OPTION_NAMES
    max_parts = 50_000
    parts_in_flight = 8  # The SDK takes its own copy of each.
    has_folder_objects = True

    def __init__(self, options: dict[str, Any], timeout: float) -> None:
        self._settings = settings.gather(options)
        self._timeout = timeout
        self._containers: dict[str, Any] = {}

    @contextlib.contextmanager
    def container(self, bucket: str) -> Iterator[Any]:
        if bucket not in self._containers:
            self._containers[bucket] = settings.connect(self._settings, bucket, self._timeout)
        container = self._containers[bucket]
        try:
            yield container
        except errors.TffsError:
            raise
        except Exception as error:
            raise _translate(error, container.container_name) from None

    @contextlib.contextmanager
    def blob(self, key: Key) -> Iterator[Any]:
        if "\\" in key.name:
            raise errors.InvalidArgumentError("Azure takes a backslash for a slash; avoid it")
        with self.container(key.bucket) as container:
            yield container.get_blob_client(key.name)

    def endpoint(self, bucket: str) -> str:
        with self.container(bucket) as container:
            return str(container.url).partition("?")[0]  # The query holds a signature.

    def head(self, key: Key) -> Head:
        with self.blob(key) as blob:
            found = blob.get_blob_properties()
        mtime_nsec = int(found.last_modified.timestamp()) * 10**9
        if _is_folder(found):
            return Head(FileStatistics(0, mtime_nsec, True))
        statistics = FileStatistics(found.size, mtime_nsec, False, found.etag)
        return Head(statistics, found.metadata.get(WRITE_ID))

    def read(self, key: Key, version: str, offset: int, buffer: memoryview) -> None:
        with self.blob(key) as blob:
            from tffs.plugins._net.requests_adapter import receiving_into

            with receiving_into(buffer) as received:  # The call fetches the range as it starts.
                blob.download_blob(offset, len(buffer), decompress=False, **_condition(version))
        replies.check_received(received[0], offset, buffer)

    def list_page(self, prefix: Key, delimited: bool, limit: int, token: str | None) -> Page:
        with self.container(prefix.bucket) as container:
            lister = container.walk_blobs if delimited else container.list_blobs
            found = lister(prefix.name or None, include=["metadata"], results_per_page=limit)
            pages = found.by_page(token)
            objects = dict(map(_listed, next(pages)))
            return Page([*objects], pages.continuation_token, objects)

    def put(self, write: Write, data: memoryview) -> None:
        try:
            self._put_blob(write, data)
        except errors.ConflictError:
            if write.replaces != ABSENT or not data or self._exists(write.key):
                raise
            # To Azurite, a killed upload's blocks are a blob, unless the write is a block list.
            blocks = self.start_multipart(write)
            blocks.write_part(0, 0, data, True)
            blocks.complete()

    def _exists(self, key: Key) -> bool:
        with contextlib.suppress(errors.NotFoundError):
            self.head(key)
            return True
        return False

    def _put_blob(self, write: Write, data: memoryview) -> None:
        bucket, name = write.key
        metadata = {_FOLDER: "true"} if name.endswith("/") else {WRITE_ID: write.id}
        # A folder's blob has the name of a file, which it must never replace.
        condition = _condition(ABSENT if name.endswith("/") else write.replaces)
        with self.blob(Key(bucket, name.removesuffix("/"))) as blob:
            blob.upload_blob(
                bytes(data), overwrite=True, metadata=metadata, validate_content=True, **condition
            )

    def start_multipart(self, write: Write) -> "_Blocks":
        return _Blocks(self, write)

    def append_cost(self, size: int, appends: int) -> int:
        """The list of blocks is fetched and sent again, and each append adds to it."""
        return _LISTED_BLOCK_SIZE * (2 + appends + size // PART_SIZE)

    def start_append(self, write: Write, old: FileStatistics, retry: Retry) -> "_Blocks | None":
        try:
            return self._continue_blocks(write, old, retry)
        except errors.FailedPreconditionError:
            return None  # Append blobs, page blobs and files made by Data Lake take no blocks.

    def _continue_blocks(self, write: Write, old: FileStatistics, retry: Retry) -> "_Blocks | None":
        """Keeps the blob's blocks. A small blob that has none of ours becomes the first block."""
        kept = retry(self._block_ids, write.key)
        if 0 < len(kept) <= _MAX_KEPT_BLOCKS and {*map(len, kept)} == {_BLOCK_ID_LENGTH}:
            return _Blocks(self, write, kept)  # Azure requires ids of one length.
        if not 0 < old.length <= PART_SIZE:
            return None
        content, first = memoryview(bytearray(old.length)), _Blocks(self, Write(write.key))
        retry(self.read, write.key, old.version or "", 0, content)
        retry(first.write_part, 0, 0, content, False)
        return _Blocks(self, write, first.ids())

    def _block_ids(self, key: Key) -> list[str]:
        with self.blob(key) as blob:
            return [block.id for block in blob.get_block_list()[0]]

    def delete(self, key: Key, version: str | None = None) -> None:
        if not key.name.endswith("/"):
            self._delete_blob(key, _condition(version))
            return
        folder = Key(key.bucket, key.name[:-1])
        with contextlib.suppress(errors.NotFoundError):
            if self.head(folder).statistics.is_directory:
                self.delete(folder)
        # Other tools mark a folder with this name, which a hierarchical namespace refuses.
        with contextlib.suppress(errors.InvalidArgumentError), self.blob(key) as blob:
            blob.delete_blob()

    def _delete_blob(self, key: Key, condition: dict[str, Any]) -> None:
        """Azure deletes a blob that has snapshots only together with them."""
        try:
            with self.blob(key) as blob:
                blob.delete_blob(**condition)
        except errors.FailedPreconditionError as error:
            if "SnapshotsPresent" not in error.cause:
                raise
            with self.blob(key) as blob:
                blob.delete_blob(delete_snapshots="include", **condition)
            _log.info("Deleted the snapshots of az://%s/%s with it", *key)

    def copy(self, source: Key, statistics: FileStatistics, target: Key, retry: Retry) -> None:
        """Azure empties the target when a copy starts, so this only makes new files."""
        self._await_copy(target, *retry(self._begin_copy, source, statistics, target, None), retry)

    def start_copy(
        self, source: Key, statistics: FileStatistics, span: range, write: Write, retry: Retry
    ) -> WholeCopy | None:
        """Another account would need the source's credentials in the request."""
        with self.blob(source) as origin, self.blob(write.key) as blob:
            if write.replaces != ABSENT or origin.account_name != blob.account_name:
                return None

        def complete() -> None:
            try:
                begun = self._begin_copy(source, statistics, write.key, {WRITE_ID: write.id})
            except (errors.ConflictError, errors.FailedPreconditionError):
                if not self._exists(write.key):
                    raise errors.UnimplementedError("the server cannot read the source") from None
                with self.blob(write.key) as blob:
                    found = blob.get_blob_properties()
                if found.metadata.get(WRITE_ID) != write.id:
                    raise errors.ConflictError("the blob exists") from None
                begun = found.copy.id, found.copy.status  # Our own, whose reply was lost.
            self._await_copy(write.key, *begun, retry)

        return WholeCopy(complete)

    def _begin_copy(
        self, source: Key, statistics: FileStatistics, target: Key, metadata: dict[str, str] | None
    ) -> tuple[str, str]:
        """Returns the copy's id and status. Without `metadata` it has the source's."""
        condition = {f"source_{k}": v for k, v in _condition(statistics.version).items()}
        condition |= _condition(ABSENT)
        with self.blob(source) as origin, self.blob(target) as blob:
            reply = blob.start_copy_from_url(origin.url, metadata, **condition)
        return reply["copy_id"], reply["copy_status"]

    def _await_copy(self, target: Key, copy_id: str, status: str | None, retry: Retry) -> None:
        def poll() -> str | None:
            """None if another writer has replaced the target."""
            with self.blob(target) as blob:
                copy = blob.get_blob_properties().copy
            return str(copy.status) if copy.id == copy_id else None

        try:
            while status == "pending":
                parallel.pause(_COPY_POLL_SECONDS)
                status = retry(poll)
        finally:
            if status not in ("success", None):
                with contextlib.suppress(errors.TffsError):
                    self.delete(target)
        if status != "success":
            raise errors.AbortedError("the server did not finish the copy; try it again")


class _Blocks:
    """Staged blocks, named after their write so that two writers cannot mix theirs."""

    def __init__(self, store: AzureClient, write: Write, kept: Sequence[str] = ()) -> None:
        self._store = store
        self._write = write
        self._kept = kept
        self._ids: dict[int, str] = {}

    def write_part(self, number: int, offset: int, data: memoryview, last: bool) -> None:
        if not data:  # Azure refuses an empty block.
            return
        self._ids[number] = f"{self._write.id}{number:016}"
        with self._store.blob(self._write.key) as blob:
            blob.stage_block(self._ids[number], bytes(data), validate_content=True)

    def ids(self) -> list[str]:
        return [*self._kept, *(self._ids[number] for number in sorted(self._ids))]

    def complete(self) -> None:
        blocks, condition = self.ids(), _condition(self._write.replaces)
        try:
            with self._store.blob(self._write.key) as blob:
                blob.commit_block_list(blocks, metadata={WRITE_ID: self._write.id}, **condition)
        except errors.InvalidArgumentError as error:
            if "InvalidBlockList" not in error.cause:
                raise
            raise errors.ConflictError("another writer's commit discarded our blocks") from None

    def abort(self) -> None:
        """Azure has no call for this. It discards uncommitted blocks after a week."""
