"""Reads a request's body within a time limit, and decompresses it."""

import asyncio
from collections.abc import AsyncIterable

from aiohttp import web

from router.api.errors import ApiError
from router.decision.buffers import BodyBuffer
from router.proxy.wire.decoding import ENCODINGS, UNDECODABLE, Decoder


async def read_body(http: web.BaseRequest, timeout_s: float, buffer: BodyBuffer) -> None:
    content, encoding = http.content, http.headers.get("Content-Encoding", "")
    try:
        if content.is_eof() and not encoding:
            buffer.add(content.read_nowait())
            if content.at_eof():
                return
        buffer.check_size(http.content_length or 0)
        if (
            http.headers.get("Expect", "").lower() == "100-continue"
            and not content.is_eof()
            and http.transport
        ):
            http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        await fill(buffer, content.iter_any(), encoding, timeout_s)
    except web.RequestPayloadError:
        raise ApiError(400, "bad_body", "The request body's chunking is broken.") from None


async def fill(
    buffer: BodyBuffer | None, chunks: AsyncIterable[bytes], encoding: str, timeout_s: float
) -> None:
    """With no buffer, the body is read and dropped."""
    # An encoding that we do not know may be a mislabelled plain body, which vLLM would serve.
    encoding = encoding.strip().lower()
    decoder = Decoder(encoding) if encoding in ENCODINGS else None
    try:
        async with asyncio.timeout(timeout_s):
            async for chunk in chunks:
                if buffer is None:
                    continue
                for piece in decoder.pieces(chunk) if decoder else (chunk,):
                    buffer.add(piece)
                    if decoder or buffer.size > 1 << 20:
                        await asyncio.sleep(0)  # nothing else here need ever wait
        if decoder and buffer and not buffer.size:
            raise UNDECODABLE(encoding)
    except TimeoutError:
        message = f"The request body did not arrive within {timeout_s:g} s."
        raise ApiError(408, "upload_timeout", message) from None
    except UNDECODABLE:
        message = f"The request body is not valid {encoding}, as its Content-Encoding says."
        raise ApiError(400, "bad_body", message) from None
