"""Holds request bodies in memory, within limits on each and on their total.

When the total is reached, the room comes from the tenant who holds most of it.
"""

from collections import defaultdict
from collections.abc import Callable

from router.api.errors import ApiError
from router.config.settings import LimitSettings


def _buffers_full() -> ApiError:
    return ApiError(
        503, "buffers_full", "The router holds too many of this caller's request bodies."
    )


class BodyBuffers:
    def __init__(self, limits: LimitSettings) -> None:
        self.limits = limits
        self.bytes = 0
        self._bytes_of: defaultdict[str, int] = defaultdict(int)  # by tenant
        self._held: dict[BodyBuffer, None] = {}  # oldest first
        # Those that are kept only in case their stream is cut. They give way to any other.
        self.spare: dict[BodyBuffer, None] = {}

    def reserve(self, buffer: "BodyBuffer", size: int) -> None:
        if self.bytes + size > self.limits.buffered_bytes:
            self._make_room(buffer.tenant, size)
        self.bytes += size
        self._bytes_of[buffer.tenant] += size
        self._held[buffer] = None

    def free(self, buffer: "BodyBuffer") -> None:
        del self._held[buffer]
        self.spare.pop(buffer, None)
        self.bytes -= buffer.size
        self._bytes_of[buffer.tenant] -= buffer.size

    def _make_room(self, tenant: str, size: int) -> None:
        """A body that has been sent is kept only for a retry, so those go first."""
        while self.bytes + size > self.limits.buffered_bytes:
            if self.spare:
                next(reversed(self.spare)).drop()  # the newest has the least work to lose
                continue
            largest = max(self._bytes_of, key=self._bytes_of.__getitem__)
            is_own = self._bytes_of[tenant] + size >= self._bytes_of[largest]
            theirs = [buffer for buffer in self._held if buffer.tenant == largest]
            sent = [buffer for buffer in theirs if buffer.is_sent]
            # With no tenants there is nobody to keep the room for.
            if is_own and (tenant or not sent):
                raise _buffers_full()
            (sent[0] if sent else theirs[-1]).drop()


class BodyBuffer:
    """One body, kept as the chunks that it came in: joining a large one would stall the loop."""

    __slots__ = ("_buffers", "chunks", "is_dropped", "is_sent", "on_drop", "size", "tenant")

    def __init__(self, buffers: BodyBuffers, tenant: str) -> None:
        self._buffers, self.tenant = buffers, tenant
        self.chunks: list[bytes] = []
        self.size = 0
        self.is_sent = self.is_dropped = False
        self.on_drop: Callable[[ApiError], None] | None = None

    def check_size(self, size: int) -> None:
        if size > (limit := self._buffers.limits.body_bytes):
            message = f"The request body is over the limit of {limit:,} bytes, after decompression."
            raise ApiError(413, "body_too_large", message)

    def check_kept(self) -> None:
        if self.is_dropped:
            raise _buffers_full()

    def add(self, chunk: bytes) -> None:
        if chunk:
            size = self.size + len(chunk)
            if self.is_dropped or size > self._buffers.limits.body_bytes:
                self.check_kept()
                self.check_size(size)
            self._buffers.reserve(self, len(chunk))
            self.chunks.append(chunk)
            self.size = size

    def make_spare(self) -> None:
        if self.size:
            self._buffers.spare[self] = None

    def count_spare(self, size: int, forget: Callable[[], None]) -> None:
        """Counts bytes that are of use only with this body. `forget` is called if it is dropped."""
        self.on_drop, buffers = lambda error: forget(), self._buffers
        if buffers.bytes + size > buffers.limits.buffered_bytes:
            self.drop()
        else:
            buffers.reserve(self, size)
            self.size += size

    def for_sending(self) -> list[bytes]:
        self.check_kept()
        self.is_sent = True
        return self.chunks

    def drop(self) -> None:
        self.is_dropped = True
        self.release()
        if self.on_drop:
            self.on_drop(_buffers_full())

    def release(self) -> None:
        if self.size:
            self._buffers.free(self)
            self.size = 0
        self.chunks.clear()
