"""Reads a request's body from its connection, within a time limit."""

import asyncio
import re

from aiohttp import web

from router.api.errors import ApiError
from router.decision.buffers import BodyBuffer
from router.proxy.wire.downstream import BAD_PAYLOAD

_PLAIN_START = re.compile(
    rb"[\s\0\xef\xbb\xbf\xfe\xff]*(\{|--|(?<=.)$)", re.DOTALL
)  # of a form, or of JSON in any Unicode encoding
_UNDECODABLE = (
    "The request body does not match its Content-Encoding or chunking. "
    "The encodings offered are gzip, deflate, br and zstd."
)


async def read_body(http: web.BaseRequest, timeout_s: float, buffer: BodyBuffer) -> None:
    content = http.content
    try:
        if content.is_eof():
            buffer.add(content.read_nowait())
            if content.at_eof() and "Content-Encoding" not in http.headers:
                return
        buffer.check_size(http.content_length or 0)
        if (
            http.headers.get("Expect", "").lower() == "100-continue"
            and not content.is_eof()
            and http.transport
        ):
            http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        async with asyncio.timeout(timeout_s):
            while chunk := await content.readany():
                buffer.add(chunk)
                if buffer.size > 1 << 20:
                    await asyncio.sleep(0)  # decompressing never waits, so it must yield
    except TimeoutError:
        message = f"The request body did not arrive within {timeout_s:g} s."
        raise ApiError(408, "upload_timeout", message) from None
    except BAD_PAYLOAD:
        raise ApiError(400, "bad_body", _UNDECODABLE) from None
    # An encoding that we do not know may be a mislabelled plain body, which vLLM would serve.
    if "Content-Encoding" in http.headers and not _PLAIN_START.match(b"".join(buffer.chunks[:1])):
        raise ApiError(400, "bad_body", _UNDECODABLE)
