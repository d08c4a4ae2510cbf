"""Reads a request's body from the gateway, within a time limit, and decompresses it."""

import asyncio
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import brotli  # type: ignore[import-untyped]

from router.api.errors import ApiError
from router.decision.buffers import BodyBuffer
from router.picker.call import Call

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_PIECE_BYTES = 1 << 20  # a small chunk can stand for gigabytes, so it is expanded in pieces

Decoder = Callable[[bytes], Iterator[bytes]]


async def read_body(call: Call, encoding: str, timeout_s: float, buffer: BodyBuffer | None) -> None:
    """With no buffer, the body is read and dropped."""
    decode = _decoder(encoding.strip().lower()) if encoding and buffer else None
    try:
        async with asyncio.timeout(timeout_s):
            while call.has_body_to_come:
                chunk = await call.read_chunk("request_body")
                if buffer and decode:
                    for piece in decode(chunk):
                        buffer.add(piece)
                        await asyncio.sleep(0)
                elif buffer:
                    buffer.add(chunk)
    except TimeoutError:
        message = f"The request body did not arrive within {timeout_s:g} s."
        raise ApiError(408, "upload_timeout", message) from None
    except (zlib.error, brotli.error, zstd.ZstdError):
        message = f"The request body is not valid {encoding}, as its Content-Encoding says."
        raise ApiError(400, "bad_body", message) from None


def _decoder(encoding: str) -> Decoder | None:
    """An encoding that we do not know may be a mislabelled plain body, which vLLM would serve."""
    state: Any

    def inflate(data: bytes) -> Iterator[bytes]:
        while piece := state.decompress(data, _PIECE_BYTES):
            yield piece
            data = state.unconsumed_tail

    def unbrotli(data: bytes) -> Iterator[bytes]:
        while piece := state.process(data, output_buffer_limit=_PIECE_BYTES):
            yield piece
            data = b""

    def unzstd(data: bytes) -> Iterator[bytes]:
        while not state.eof and (piece := state.decompress(data, _PIECE_BYTES)):
            yield piece
            data = b""

    if encoding in ("gzip", "deflate"):
        state = zlib.decompressobj(zlib.MAX_WBITS | 32)  # reads either header
        return inflate
    if encoding == "br":
        state = brotli.Decompressor()
        return unbrotli
    if encoding == "zstd":
        state = zstd.ZstdDecompressor()
        return unzstd
    return None
