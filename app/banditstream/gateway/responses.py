"""JSON responses. Each ends with a newline, for output to a terminal."""

import msgspec
from aiohttp import HttpVersion11, web
from aiohttp.abc import AbstractStreamWriter
from aiohttp.helpers import rfc822_formatted_time

from banditstream.gateway.bodies import JSON_TYPE

_JSON_ENCODER = msgspec.json.Encoder()
_SUCCESS_TEMPLATE = (
    f"HTTP/1.1 200 OK\r\nContent-Type: {JSON_TYPE}\r\nContent-Length: %d\r\nDate: %b\r\n\r\n%b"
).encode()


class _PreformattedResponse(web.StreamResponse):
    """Status 200 on a persistent HTTP/1.1 connection, in less CPU time than `web.Response`."""

    status = 200
    keep_alive = True

    def __init__(self, content: bytes) -> None:
        self._content = content

    async def prepare(self, request: web.BaseRequest) -> AbstractStreamWriter:
        fields = len(self._content), rfc822_formatted_time().encode(), self._content
        await request.writer.write_eof(_SUCCESS_TEMPLATE % fields)
        return request.writer

    async def write_eof(self, data: bytes = b"") -> None:
        """`prepare` has written everything."""


def _encode_json(body: object) -> bytes:
    return _JSON_ENCODER.encode(body) + b"\n"


def build_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=_encode_json(body), status=status, content_type=JSON_TYPE)


def build_post_response(request: web.BaseRequest, body: object) -> web.StreamResponse:
    if request.keep_alive and request.version == HttpVersion11:
        return _PreformattedResponse(_encode_json(body))
    return build_response(body)
