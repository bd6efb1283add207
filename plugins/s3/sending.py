"""Sends botocore's signed requests over tffs's transport."""

import io
import os
from collections.abc import Iterator
from typing import Any

from tffs.plugins._net.transport import Reply, Tls, Transport


class Body:
    """A buffer as the file that botocore wants, read without copying."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._position = 0

    def __len__(self) -> int:
        return len(self._data)

    def read(self, size: int | None = None) -> memoryview:
        piece = self._data[self._position :][:size]
        self._position += len(piece)
        return piece

    def seek(self, position: int) -> None:
        self._position = position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        self._data = memoryview(b"")


class _ReceivedBody(io.BytesIO):
    def stream(self) -> Iterator[bytes]:
        yield self.read()


def transport_for(client: Any, verify: Any) -> Transport:
    """A transport with a client's settings. `verify` is its argument, or its `ca_bundle`."""
    from botocore.httpsession import get_cert_path

    config = client.meta.config
    if verify is None:
        verify = os.environ.get("REQUESTS_CA_BUNDLE", True)
    if verify is not False:
        verify = get_cert_path(verify) or True
    proxy = config.proxies_config or {}
    return Transport(
        config.read_timeout or float("inf"),
        connect_timeout=config.connect_timeout,
        tls=Tls(verify, config.client_cert),
        proxies=config.proxies,
        proxy_tls=Tls(proxy.get("proxy_ca_bundle") or verify, proxy.get("proxy_client_cert")),
    )


def headers_of(request: Any) -> dict[str, str]:
    return {
        name: value.decode("latin-1") if isinstance(value, bytes) else value
        for name, value in request.headers.items()
    }


def send(transport: Transport, request: Any) -> Any:
    """Handles botocore's `before-send` event, whose result takes the place of its own sending."""
    body = request.body.read() if hasattr(request.body, "read") else request.body
    body = body.encode() if isinstance(body, str) else body
    return response_of(transport.request(request.method, request.url, headers_of(request), body))


def response_of(reply: Reply) -> Any:
    from botocore.awsrequest import AWSResponse

    return AWSResponse("", reply.status, reply.headers, _ReceivedBody(reply.data))
