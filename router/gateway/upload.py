"""Reads request bodies within limits on size, time and the total held in memory."""

import asyncio
import time

from aiohttp import web
from aiohttp.http import HttpProcessingError

from router.config.settings import LimitSettings
from router.gateway.errors import ApiError


class Uploads:
    def __init__(self, limits: LimitSettings, timeout_s: float) -> None:
        self.limits = limits
        self.timeout_s = timeout_s
        self.buffered = 0
        self.heard: set[object] = set()  # connections that have sent a request's headers

    async def drop_mute_connections(self, server: web.Server) -> None:
        """aiohttp would give a new connection the whole keep-alive time to finish its headers."""
        deadlines: dict[web.RequestHandler, float] = {}
        while True:
            await asyncio.sleep(min(self.timeout_s, 2))
            now, connections = time.monotonic(), set(server.connections)
            self.heard &= connections
            mute = connections - self.heard
            deadlines = {c: deadlines.get(c, now + self.timeout_s) for c in mute}
            for connection in mute:
                if now > deadlines[connection]:
                    connection.force_close()


class Upload:
    """One body, kept as the chunks that it came in: joining a large one would stall the loop."""

    __slots__ = ("_uploads", "chunks", "size")

    def __init__(self, uploads: Uploads) -> None:
        self._uploads = uploads
        self.chunks: list[bytes] = []
        self.size = 0

    async def read(self, request: web.BaseRequest) -> None:
        uploads, content = self._uploads, request.content
        if (request.content_length or 0) > uploads.limits.body_bytes:
            raise self._too_large()
        try:
            if content.is_eof():
                self._keep(content.read_nowait())
                if content.at_eof():
                    return
            if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            async with asyncio.timeout(uploads.timeout_s):
                while chunk := await content.readany():
                    self._keep(chunk)
                    if self.size > 1 << 20:
                        await asyncio.sleep(0)  # decompressing never waits, so it must yield
        except TimeoutError:
            message = f"The request body did not arrive within {uploads.timeout_s:g} s."
            raise ApiError(408, "upload_timeout", message) from None
        except (web.RequestPayloadError, HttpProcessingError):
            message = "The request body does not match its Content-Encoding or chunking."
            raise ApiError(400, "bad_body", message) from None

    def release(self) -> None:
        self._uploads.buffered -= self.size
        self.size = 0
        self.chunks.clear()

    def _keep(self, chunk: bytes) -> None:
        uploads = self._uploads
        self.chunks.append(chunk)
        self.size += len(chunk)
        uploads.buffered += len(chunk)
        if self.size > uploads.limits.body_bytes:
            raise self._too_large()
        if uploads.buffered > uploads.limits.buffered_bytes:
            raise ApiError(503, "buffers_full", "The router holds too many request bodies.")

    def _too_large(self) -> ApiError:
        limit = self._uploads.limits.body_bytes
        message = f"The request body is over the limit of {limit:,} bytes, after decompression."
        return ApiError(413, "body_too_large", message)
