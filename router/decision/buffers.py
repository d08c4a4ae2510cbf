"""Holds request bodies in memory, within limits on each and on their total."""

from router.api.errors import ApiError
from router.config.settings import LimitSettings


class BodyBuffers:
    def __init__(self, limits: LimitSettings) -> None:
        self.limits = limits
        self.bytes = 0

    def reserve(self, size: int) -> None:
        if self.bytes + size > self.limits.buffered_bytes:
            raise ApiError(503, "buffers_full", "The router holds too many request bodies.")
        self.bytes += size

    def free(self, size: int) -> None:
        self.bytes -= size


class BodyBuffer:
    """One body, kept as the chunks that it came in: joining a large one would stall the loop."""

    __slots__ = ("_buffers", "chunks", "size")

    def __init__(self, buffers: BodyBuffers) -> None:
        self._buffers = buffers
        self.chunks: list[bytes] = []
        self.size = 0

    def check_size(self, size: int) -> None:
        if size > (limit := self._buffers.limits.body_bytes):
            message = f"The request body is over the limit of {limit:,} bytes, after decompression."
            raise ApiError(413, "body_too_large", message)

    def add(self, chunk: bytes) -> None:
        self.check_size(self.size + len(chunk))
        self._buffers.reserve(len(chunk))
        self.chunks.append(chunk)
        self.size += len(chunk)

    def release(self) -> None:
        if self.size:
            self._buffers.free(self.size)
            self.size = 0
        self.chunks.clear()
