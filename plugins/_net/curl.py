"""One libcurl handle, which makes a request without entering Python for its bytes.

pycurl supplies libcurl and its constants, but takes only Python callbacks. So this module calls
libcurl's public C interface itself, with the callbacks of csrc/exchange.c. It does so through
`PyDLL`, which keeps the GIL: only `exchange_run` gives it up.
"""

import contextlib
import ctypes
import os
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_int64, c_long, c_void_p
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import IO, Any, NamedTuple

from tffs import errors
from tffs.ops import Bytes
from tffs.plugins._net._exchange import ffi, lib

Options = Mapping[str, int | str | None]
"""libcurl's options, by their names without `CURLOPT_`."""

_STEP_MILLISECONDS = 200  # How often Python looks for Ctrl-C and for a stall.
_UNNAMED_BY_PYCURL = {
    "ERRORBUFFER": 10010,
    "HEADERDATA": 10029,
    "PREREQDATA": 10313,
    "QUICK_EXIT": 322,
    "SUPPRESS_CONNECT_HEADERS": 265,
}
_INITIALIZE_ALL = 3
_OFFSET_OPTIONS = 30000  # Options from this number on take 64 bits.


class _Message(ctypes.Structure):
    _fields_ = (("kind", c_int), ("easy", c_void_p), ("result", c_int))


def _load() -> ctypes.PyDLL:
    """Opens pycurl's extension module, in which a lookup also finds the symbols of its libcurl.

    TensorFlow exports another libcurl and BoringSSL to the whole process, under the same names.
    `RTLD_DEEPBIND` keeps ours from calling into those, so this must precede `import pycurl`.
    """
    spec = find_spec("pycurl")
    if spec and spec.submodule_search_locations:
        spec = PathFinder.find_spec("_pycurl", spec.submodule_search_locations)
    if spec is None:
        raise errors.UnimplementedError("this scheme needs pycurl; run `pip install pycurl`")
    library = ctypes.PyDLL(spec.origin, os.RTLD_NOW | getattr(os, "RTLD_DEEPBIND", 0))
    for name, (result, *arguments) in {
        "curl_easy_init": (c_void_p,),
        "curl_easy_setopt": (c_int, c_void_p, c_int),
        "curl_easy_getinfo": (c_int, c_void_p, c_int),
        "curl_easy_cleanup": (None, c_void_p),
        "curl_easy_strerror": (c_char_p, c_int),
        "curl_multi_init": (c_void_p,),
        "curl_multi_add_handle": (c_int, c_void_p, c_void_p),
        "curl_multi_remove_handle": (c_int, c_void_p, c_void_p),
        "curl_multi_info_read": (ctypes.POINTER(_Message), c_void_p, c_void_p),
        "curl_multi_cleanup": (c_int, c_void_p),
        "curl_slist_append": (c_void_p, c_void_p, c_char_p),
        "curl_slist_free_all": (None, c_void_p),
    }.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    # Deep binding would also pair the C library's `free` with a preloaded allocator's `strdup`.
    allocator = (_process[name] for name in ("malloc", "free", "realloc", "strdup", "calloc"))
    library.curl_global_init_mem(c_long(_INITIALIZE_ALL), *allocator)
    return library


def _address(pointer: Any) -> c_void_p:
    return c_void_p(int(ffi.cast("uintptr_t", pointer)))


_process = ctypes.PyDLL(None)
_curl = _load()
try:
    import pycurl
except ImportError as error:  # An earlier import bound it to TensorFlow's libcurl.
    raise errors.FailedPreconditionError(
        f"pycurl cannot be used ({error}); import it before TensorFlow"
    ) from None

_PERFORM, _POLL = (
    ffi.cast("void *", ctypes.cast(function, c_void_p).value)
    for function in (_curl.curl_multi_perform, _curl.curl_multi_poll)
)
_CALLBACKS = {
    "READ": _address(ffi.addressof(lib, "exchange_send")),
    "HEADER": _address(ffi.addressof(lib, "exchange_header")),
    "WRITE": _address(ffi.addressof(lib, "exchange_receive")),
    "PREREQ": _address(ffi.addressof(lib, "exchange_begin")),
}
_USER_DATA = [f"{name}DATA" for name in _CALLBACKS]


class Outcome(NamedTuple):
    status: int
    """0 unless the reply's whole head arrived."""
    head: bytes
    data: bytes
    """The body, unless it went to `into`."""
    received: int
    """The bytes stored in `into`."""
    location: str | None
    was_connected: bool
    code: int
    """libcurl's error number, or 0."""
    message: str


def _close(easy: int, multi: int, process: int) -> None:
    if os.getpid() == process:  # A forked child would end its parent's TLS sessions.
        _curl.curl_multi_remove_handle(multi, easy)
        _curl.curl_easy_cleanup(easy)
        _curl.curl_multi_cleanup(multi)


class Handle:
    """Keeps its connections open between requests. One thread at a time may use it."""

    def __init__(self, options: Options) -> None:
        self._easy, self._multi = _curl.curl_easy_init(), _curl.curl_multi_init()
        if not (self._easy and self._multi):
            raise OSError("libcurl cannot start; the process may have too many open files")
        self._message = ctypes.create_string_buffer(256)
        # At exit, a daemon thread may still be inside a request.
        weakref.finalize(self, _close, self._easy, self._multi, os.getpid()).atexit = False
        callbacks = {f"{name}FUNCTION": callback for name, callback in _CALLBACKS.items()}
        self._set({**options, **callbacks, "ERRORBUFFER": self._message})

    def exchange(
        self,
        options: Options,
        headers: Sequence[bytes],
        body: Bytes,
        into: memoryview | IO[bytes] | None,
        timeout: float,
        while_waiting: Callable[[], object],
    ) -> Outcome:
        """Makes a request, which fails if no byte moves for `timeout` seconds.

        Its `options` stay set, so every request must give the same ones.
        Raises `OSError` if the body cannot be stored. After any exception, drop the handle.
        """
        exchange = ffi.new("Exchange *", {"file": -1})
        with contextlib.ExitStack() as stack:
            stack.callback(
                lambda: [_process.free(_address(b.data)) for b in (exchange.head, exchange.rest)]
            )
            source = stack.enter_context(ffi.from_buffer(body))
            exchange.body = {"data": source, "capacity": len(source)}
            if isinstance(into, memoryview):
                target = stack.enter_context(ffi.from_buffer(into, require_writable=True))
                exchange.into = {"data": target, "capacity": len(target)}
            elif into is not None:
                into.flush()
                exchange.file = into.fileno()
            lines = c_void_p()
            stack.callback(_curl.curl_slist_free_all, lines)
            for line in headers:
                lines.value = _curl.curl_slist_append(lines, line)
                if not lines.value:
                    raise MemoryError
            self._message.value = b""
            user_data = dict.fromkeys(_USER_DATA, _address(exchange))
            self._set({**options, **user_data, "HTTPHEADER": lines})
            stack.callback(_curl.curl_multi_remove_handle, self._multi, self._easy)
            _curl.curl_multi_add_handle(self._multi, self._easy)
            return self._outcome(exchange, *self._run(exchange, timeout, while_waiting))

    def _set(self, options: Mapping[str, object]) -> None:
        for name, value in options.items():
            option = _UNNAMED_BY_PYCURL.get(name) or getattr(pycurl, name)
            if isinstance(value, int):
                value = c_int64(value) if option >= _OFFSET_OPTIONS else c_long(value)
            elif isinstance(value, str):
                value = os.fsencode(value)
            if code := _curl.curl_easy_setopt(self._easy, option, value):
                reason = _curl.curl_easy_strerror(code).decode()
                raise ValueError(f"libcurl refuses {name}: {reason}")

    def _run(
        self, exchange: Any, timeout: float, while_waiting: Callable[[], object]
    ) -> tuple[int, str]:
        """Returns libcurl's error number and message."""
        multi = ffi.cast("void *", self._multi)
        step = max(1, int(min(_STEP_MILLISECONDS, timeout * 250)))
        buffers = exchange.body, exchange.into, exchange.head, exchange.rest
        progress, deadline = 0, 0.0
        while (state := lib.exchange_run(multi, _PERFORM, _POLL, step)) > 0:
            while_waiting()
            # Until there is a connection, libcurl's own time limit applies.
            if (moved := exchange.tries + sum(buffer.used for buffer in buffers)) != progress:
                progress, deadline = moved, time.monotonic() + timeout
            elif progress and time.monotonic() > deadline:
                return pycurl.E_OPERATION_TIMEDOUT, f"timed out after {timeout:g} s of silence"
        if exchange.system_error:
            raise OSError(exchange.system_error, os.strerror(exchange.system_error))
        ended = _curl.curl_multi_info_read(self._multi, byref(c_int()))
        if state < 0 or not ended:
            return pycurl.E_FAILED_INIT, "libcurl cannot wait for the connection"
        code = 0 if exchange.is_too_long else ended.contents.result
        if code and exchange.tries > 1:
            return pycurl.E_GOT_NOTHING, "the server closed it without a reply"
        message = self._message.value or _curl.curl_easy_strerror(code)
        return code, message.decode(errors="replace")

    def _outcome(self, exchange: Any, code: int, message: str) -> Outcome:
        location = c_char_p()
        _curl.curl_easy_getinfo(self._easy, pycurl.REDIRECT_URL, byref(location))
        head, data = (ffi.buffer(b.data, b.used)[:] for b in (exchange.head, exchange.rest))
        target = location.value.decode("latin-1") if location.value else None
        received, was_connected = exchange.into.used, exchange.tries > 0
        return Outcome(exchange.status, head, data, received, target, was_connected, code, message)
