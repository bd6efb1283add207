"""The one HTTP transport: blocking requests on pooled libcurl connections.

A request gives up the GIL once, however large its body, so a busy Python thread hardly slows it.
"""

from __future__ import annotations

import json
import os
import re
import ssl
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import quote

from tffs import __version__, errors, uri
from tffs.ops import Bytes
from tffs.plugins._net.retry import UnreachableError
from tffs.runtime import parallel

if TYPE_CHECKING:
    from tffs.plugins._net.curl import Handle, Options, Outcome

ClientCertificate = str | tuple[str, str] | None
"""A PEM file with the certificate and its key, or a file for each."""

_MAX_IDLE_HANDLES = 64
_BULK_SIZE = 1 << 20
_URL_CHARACTERS = "%/:?#[]@!$&'()*+,;="
_HEADER = re.compile(r"[!-9;-~]+:[\t -~\x80-\xff]*")
_DEFAULT_HEADERS = {
    "user-agent": f"User-Agent: tffs/{__version__}".encode(),
    "accept-encoding": b"Accept-Encoding: identity",
    "expect": b"Expect:",  # Without a value, this stops libcurl from adding the header.
}
_FIXED_OPTIONS = {
    "PROTOCOLS": 0b11,  # HTTP and HTTPS.
    "HTTP_VERSION": 2,  # HTTP/1.1, which costs the least CPU for a large body.
    "PATH_AS_IS": 1,  # An object's name may contain "..".
    "HTTP_CONTENT_DECODING": 0,
    "SUPPRESS_CONNECT_HEADERS": 1,
    "NOSIGNAL": 1,
    "QUICK_EXIT": 1,  # Ctrl-C does not wait for a name lookup.
    "TCP_KEEPALIVE": 1,
    "BUFFERSIZE": 256 << 10,
    "UPLOAD_BUFFERSIZE": 256 << 10,
}
_BAD_URL, _BAD_CLIENT_CERTIFICATE, _UNTRUSTED, _BAD_AUTHORITIES = 3, 58, 60, 77  # libcurl's codes.


class Headers(Mapping[str, str]):
    """A reply's headers, in which the case of a name does not matter."""

    def __init__(self, head: bytes) -> None:
        self._fields: dict[str, tuple[str, str]] = {}
        for line in head.splitlines()[1:]:
            name, _, value = line.decode("latin-1").partition(":")
            _, earlier = self._fields.get(name.lower(), ("", ""))
            value = value.strip(" \t")
            is_list = earlier and earlier != value
            self._fields[name.lower()] = name, f"{earlier}, {value}" if is_list else value

    def __getitem__(self, name: str) -> str:
        return self._fields[name.lower()][1]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._fields.values())

    def __len__(self) -> int:
        return len(self._fields)


@dataclass(frozen=True, repr=False)
class Reply:
    status: int
    headers: Headers
    data: bytes
    """The body, unless it went to `into`."""
    location: str | None
    """The absolute URL that a redirect names."""
    received: int
    """The bytes stored in `into`."""
    failure: errors.TffsError | None
    """Why the body stopped early on its way to `into`. The first `received` bytes are sound."""

    def json(self) -> Any:
        return json.loads(self.data)


@dataclass(frozen=True)
class Tls:
    verify: bool | str | os.PathLike[str] = True
    """A file or folder of certificate authorities, or True for the environment's, or False."""
    certificate: ClientCertificate = None

    def options(self, prefix: str = "") -> Options:
        """libcurl's options for a server, or with the prefix `PROXY_` for a proxy."""
        file, folder = _authorities(self.verify) if self.verify else (None, None)
        pair = self.certificate if isinstance(self.certificate, tuple | list) else None
        certificate, key = pair or (self.certificate, None)
        options: dict[str, Any] = {
            "SSL_VERIFYPEER": 1 if self.verify else 0,
            "SSL_VERIFYHOST": 2 if self.verify else 0,
            "CAINFO": file,
            "CAPATH": folder,
            "SSLCERT": certificate and str(certificate),
            "SSLKEY": key and str(key),
        }
        return {prefix + name: value for name, value in options.items()}


def _authorities(verify: bool | str | os.PathLike[str]) -> tuple[str | None, str | None]:
    """Returns the authorities' file and folder. libcurl's defaults suit only its build host."""
    named = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    if path := named if isinstance(verify, bool) else os.fspath(verify):
        return (None, path) if os.path.isdir(path) else (path, None)
    system = ssl.get_default_verify_paths()
    return system.cafile, system.capath


class Transport:
    """Threads may share it, and a forked child opens its own connections.

    A request fails once no byte has moved for `timeout` seconds. `proxies` maps a URL's scheme to
    a proxy, in place of the environment's `http_proxy`, `https_proxy` and `no_proxy`.
    """

    def __init__(
        self,
        timeout: float,
        *,
        connect_timeout: float | None = None,
        tls: Tls | None = None,
        proxies: Mapping[str, str] | None = None,
        proxy_tls: Tls | None = None,
    ) -> None:
        tls = tls or Tls()
        self._timeout = timeout
        # Read here, because libcurl would call getenv while another thread may set a variable.
        self._proxies = urllib.request.getproxies() if proxies is None else dict(proxies)
        self._options = {
            **_FIXED_OPTIONS,
            **tls.options(),
            **(proxy_tls or Tls(tls.verify)).options("PROXY_"),
            "NOPROXY": self._proxies.get("no", ""),
            "CONNECTTIMEOUT_MS": int(min(connect_timeout or timeout / 2, 86_400) * 1000) or 1,
        }
        self._idle: dict[int, list[Handle]] = {}  # By process.

    def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: Bytes | None = None,
        into: memoryview | IO[bytes] | None = None,
        patience: float = 1,
    ) -> Reply:
        """Makes one attempt, and returns a reply of any status. It follows no redirect.

        The body of a 2xx reply goes straight to `into`, if given, and whatever does not fit is
        dropped. If that body is cut short, the reply says so in `failure`. Any other failure is
        raised, as `UnavailableError` if another attempt may succeed. `patience` multiplies the
        timeout, for a request that the server is known to work on for long.
        """
        from tffs.plugins._net.curl import Handle

        size = 0 if body is None else memoryview(body).nbytes
        options: Options = {
            "URL": quote(url, _URL_CHARACTERS, errors="surrogateescape"),
            "PROXY": self._proxy_for(url),
            "CUSTOMREQUEST": method,
            "UPLOAD": method != "HEAD" and (body is not None or method in ("PUT", "POST")),
            "INFILESIZE_LARGE": size,
            "NOBODY": method == "HEAD",  # After UPLOAD, which would undo it.
        }
        lines = _header_lines(headers)
        # A quick request runs to its end, since it may be tidying up after the cancellation.
        is_bulk = into is not None or size > _BULK_SIZE or patience > 1
        while_waiting = (lambda: parallel.pause(0)) if is_bulk else (lambda: None)
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            handle = idle.pop()
        except IndexError:
            handle = Handle(self._options)
        timeout = self._timeout * patience
        outcome = handle.exchange(options, lines, body or b"", into, timeout, while_waiting)
        if len(idle) < _MAX_IDLE_HANDLES:
            idle.append(handle)
        failure = _error_for(outcome, url) if outcome.code else None
        if failure and (into is None or outcome.status // 100 != 2):
            raise failure
        status, head, data, received, location, *_ = outcome
        return Reply(status, Headers(head), data, location, received, failure)

    def _proxy_for(self, url: str) -> str:
        """Empty for none. libcurl also applies `no_proxy`, with networks but without ports."""
        scheme, host, _ = uri.parse(url)
        proxy = self._proxies.get(scheme.lower(), "")
        bypass: Any = vars(urllib.request)["proxy_bypass_environment"]
        return "" if proxy and bypass(host.rpartition("@")[2], self._proxies) else proxy


def _header_lines(headers: Mapping[str, str]) -> list[bytes]:
    lines = dict(_DEFAULT_HEADERS)
    for name, value in headers.items():
        if not _HEADER.fullmatch(line := f"{name}: {value}"):
            raise errors.InvalidArgumentError(  # The value may be a secret, so it is not shown.
                "a key, token or header has a character that HTTP forbids, such as a final line "
                "break"
            )
        # A semicolon is how libcurl is told to send an empty value.
        lines[name.lower()] = (line if str(value).strip() else f"{name};").encode("latin-1")
    lines.pop("content-length", None)  # libcurl counts the body itself.
    return list(lines.values())


def _error_for(outcome: Outcome, url: str) -> errors.TffsError:
    if outcome.code == _BAD_URL:
        return errors.InvalidArgumentError("the URL is not valid")
    scheme, host, _ = uri.parse(url)
    origin = f"{scheme}://{host.rpartition('@')[2].partition('?')[0]}"
    cause = uri.redact(outcome.message.partition("?")[0])
    if outcome.code == _UNTRUSTED:
        return errors.FailedPreconditionError(
            f"the certificate of {origin} is not trusted ({cause}); "
            "check the endpoint, or name its certificate authority"
        )
    if outcome.code in (_BAD_AUTHORITIES, _BAD_CLIENT_CERTIFICATE):
        return errors.FailedPreconditionError(
            f"a certificate file for {origin} cannot be used ({cause}); check its path and content"
        )
    if not outcome.was_connected:
        return UnreachableError(f"cannot reach {origin}: {cause}; check the endpoint and network")
    return errors.UnavailableError(f"the connection to {origin} failed: {cause}")
