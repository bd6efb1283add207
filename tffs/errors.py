"""One exception class for each of TensorFlow's status codes.

Where Python has a built-in exception with the same meaning, the class derives from it too.
"""

import contextlib
import errno as _errno
from collections.abc import Iterator
from enum import IntEnum
from typing import ClassVar, Self

from tffs import uri


class Code(IntEnum):
    """Status codes, numbered as in TensorFlow's C API."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class TffsError(Exception):
    """Base of every tffs error. It prints as `path: tensor 'name': cause`.

    The code that meets a failure gives the cause; callers add what they know through `at`.
    """

    error_code: ClassVar[Code] = Code.UNKNOWN

    def __init__(self, cause: str, path: str | None = None, tensor: str | None = None) -> None:
        self.cause = uri.redact(cause)
        super().__init__(self.cause)
        self.path: str | None = None
        self.tensor: str | None = None
        self.at(path, tensor)

    def at(self, path: str | None = None, tensor: str | None = None) -> Self:
        """Records the file and the tensor, unless they are known already."""
        if self.path is None and path is not None:
            self.path = uri.redact(path)
            if self.path != path:
                self.cause = uri.redact(self.cause, path)
                self.args = (self.cause,)
        if self.tensor is None:
            self.tensor = tensor
        return self

    @property
    def message(self) -> str:
        """The path, the tensor and the cause, as the error prints."""
        tensor = None if self.tensor is None else f"tensor {self.tensor!r}"
        return ": ".join(part for part in (self.path, tensor, self.cause) if part)

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[type[Self], tuple[str, str | None, str | None]]:
        return type(self), (self.cause, self.path, self.tensor)


class CancelledError(TffsError):
    """The operation was interrupted, or Python is exiting."""

    error_code = Code.CANCELLED


class UnknownError(TffsError, OSError):
    """A failure that fits no other class."""

    error_code = Code.UNKNOWN


class InvalidArgumentError(TffsError, ValueError):
    """A bad name, value, shape, option or path."""

    error_code = Code.INVALID_ARGUMENT


class DeadlineExceededError(TffsError, TimeoutError):
    """A wait, as for a lock or another rank, ran out of time."""

    error_code = Code.DEADLINE_EXCEEDED
    errno = _errno.ETIMEDOUT


class NotFoundError(TffsError, FileNotFoundError):
    """No such file, directory or checkpoint. An outage is never reported as this."""

    error_code = Code.NOT_FOUND
    errno = _errno.ENOENT


class AlreadyExistsError(TffsError, FileExistsError):
    """The destination exists, and the call may not replace it."""

    error_code = Code.ALREADY_EXISTS
    errno = _errno.EEXIST


class PermissionDeniedError(TffsError, PermissionError):
    """The caller lacks the right, or the storage is read-only."""

    error_code = Code.PERMISSION_DENIED
    errno = _errno.EACCES


class ResourceExhaustedError(TffsError, OSError):
    """The disk or memory is full, or a stated limit is passed."""

    error_code = Code.RESOURCE_EXHAUSTED


class FailedPreconditionError(TffsError, OSError):
    """Something must change before the call can succeed, as when a directory is not empty."""

    error_code = Code.FAILED_PRECONDITION


class AbortedError(TffsError, OSError):
    """Another operation got in the way. Trying again from the start may succeed."""

    error_code = Code.ABORTED


class OutOfRangeError(TffsError, IndexError):
    """An index outside a tensor, or a read past the end of a file."""

    error_code = Code.OUT_OF_RANGE


class UnimplementedError(TffsError, NotImplementedError):
    """A scheme, operation, dtype or format that tffs does not support. The file may be sound."""

    error_code = Code.UNIMPLEMENTED


class InternalError(TffsError):
    """A fault in tffs or in a plugin."""

    error_code = Code.INTERNAL


class UnavailableError(TffsError, ConnectionError):
    """The storage failed or could not be reached, after any retries."""

    error_code = Code.UNAVAILABLE


class DataLossError(TffsError, OSError):
    """A file is damaged or cut short, or is a stand-in such as a Git LFS pointer."""

    error_code = Code.DATA_LOSS


class UnauthenticatedError(TffsError, PermissionError):
    """Credentials are missing, or were refused."""

    error_code = Code.UNAUTHENTICATED
    errno = _errno.EACCES


_CLASS_BY_CODE = {kind.error_code: kind for kind in TffsError.__subclasses__()}


class TensorNotFoundError(NotFoundError, KeyError):
    """The checkpoint has no tensor of that name."""


class MissingBucketError(NotFoundError):
    """It is the bucket that is missing, not just the file."""


class ConflictError(AbortedError):
    """Another writer committed first. Nothing of ours was published."""


class ReplacedError(AbortedError):
    """A file or checkpoint changed while it was open. Opening it again shows the new one."""


_CLASS_BY_ERRNO: dict[int | None, type[TffsError]] = {
    getattr(_errno, name): kind
    for kind, names in {
        InvalidArgumentError: "EINVAL ENAMETOOLONG EILSEQ",
        PermissionDeniedError: "EROFS",
        ResourceExhaustedError: "ENOSPC EDQUOT EFBIG EMFILE ENFILE EMLINK ENOMEM",
        FailedPreconditionError: "ENOTEMPTY ELOOP EBUSY ETXTBSY EBADF",
        UnimplementedError: "ENOSYS ENOTSUP EXDEV",
        UnavailableError: "EAGAIN EHOSTUNREACH ENETDOWN ENETUNREACH ENOLCK",
        ReplacedError: "ESTALE",
    }.items()
    for name in names.split()
}

_CLASS_BY_BUILTIN: dict[type[Exception], type[TffsError]] = {
    FileNotFoundError: NotFoundError,
    FileExistsError: AlreadyExistsError,
    PermissionError: PermissionDeniedError,
    IsADirectoryError: FailedPreconditionError,
    NotADirectoryError: FailedPreconditionError,
    TimeoutError: DeadlineExceededError,
    ConnectionError: UnavailableError,
    MemoryError: ResourceExhaustedError,
    NotImplementedError: UnimplementedError,
    ValueError: InvalidArgumentError,
}


def from_code(code: int, cause: str) -> TffsError:
    """The error for a failed status. A code that we do not know gives `UnknownError`."""
    return _CLASS_BY_CODE.get(code, UnknownError)(cause)  # type: ignore[call-overload, no-any-return]


def replaced(path: str | None = None) -> ReplacedError:
    return ReplacedError("it was replaced or deleted while it was open; open it again", path)


@contextlib.contextmanager
def at(path: str | None = None, tensor: str | None = None) -> Iterator[None]:
    """Calls `TffsError.at` on an error that leaves the block.

    It takes a microsecond, so a loop over many small tensors uses `try` instead.
    """
    try:
        yield
    except TffsError as error:
        raise error.at(path, tensor)


def translate(error: Exception, path: str | None = None) -> TffsError:
    """Returns the tffs error for whatever a plugin raised, with the original as its `__cause__`.

    An exception in the chain of causes that would print a secret is replaced by a redacted copy.
    """
    translated = error if isinstance(error, TffsError) else _from_foreign(error)
    _redact_causes(translated, path or "")
    return translated.at(path)


def _from_foreign(error: Exception) -> TffsError:
    by_type = (kind for builtin, kind in _CLASS_BY_BUILTIN.items() if isinstance(error, builtin))
    kind = _CLASS_BY_ERRNO.get(getattr(error, "errno", None)) or next(by_type, UnknownError)
    cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
    if kind is ResourceExhaustedError and getattr(error, "errno", 0) == _errno.ENOSPC:
        cause += "; free some space or write elsewhere"
    translated = kind(str(cause))
    translated.__cause__ = error
    return translated


def _redact_causes(error: BaseException, url: str) -> None:
    seen = {id(error)}
    while (cause := _shown_cause(error)) is not None and id(cause) not in seen:
        seen.add(id(cause))
        text = uri.redact(str(cause), url)
        if text != str(cause):
            copy = Exception(f"{type(cause).__name__}: {text}").with_traceback(cause.__traceback__)
            copy.__cause__ = _shown_cause(cause)
            error.__cause__ = cause = copy
        error = cause


def _shown_cause(error: BaseException) -> BaseException | None:
    """Returns the exception that a traceback prints before this one."""
    return error.__cause__ or (None if error.__suppress_context__ else error.__context__)
