"""One ext_proc call, which carries one HTTP request and its reply in both directions."""

from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

import grpc

from router.api.errors import ApiError
from router.picker import messages
from router.picker.messages import Message

_CHUNK_BYTES = 62_000  # gateways take up to 64 KiB in a message


class OwnReply(ConnectionError):
    """The gateway has answered the request by itself, and asks the picker about that reply."""

    def __init__(self, message: Message) -> None:
        self.message = message


class Call:
    """Raises `ConnectionError` once the gateway has given the request up, or has gone itself."""

    __slots__ = ("_context", "_trailers", "has_body_to_come")

    def __init__(self, context: "grpc.aio.ServicerContext[Any, Any]") -> None:
        self._context = context
        self._trailers = ""  # the phase, if trailers have ended a body and are still unanswered
        self.has_body_to_come = False

    @property
    def gateway_address(self) -> str:
        """gRPC gives `ipv4:10.0.0.1:5000` or `ipv6:%5B::1%5D:5000`."""
        return unquote(self._context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")

    async def read_headers(self, phase: str) -> Message:
        """The whole message, which also holds the gateway's metadata."""
        message = await self._read()
        # Envoy 1.35 and later may deliver the end of a large body twice.
        while phase == "response_headers" and message.WhichOneof("phase") == "request_body":
            message = await self._read()
        self._expect(message, phase)
        self.has_body_to_come = not getattr(message, phase).end_of_stream
        return message

    async def read_chunk(self, phase: str) -> bytes:
        """Call it while `has_body_to_come`."""
        message = await self._read()
        if (kind := message.WhichOneof("phase")) == phase:
            part = getattr(message, phase)
            self.has_body_to_come = not part.end_of_stream
            return bytes(part.body)
        self._expect(message, phase.replace("body", "trailers"))
        self.has_body_to_come, self._trailers = False, kind
        return b""

    async def request_body(self) -> AsyncIterator[bytes]:
        while self.has_body_to_come:
            yield await self.read_chunk("request_body")

    async def write(self, message: Message) -> None:
        try:
            await self._context.write(message)
        except grpc.aio.BaseError:
            raise ConnectionResetError from None

    async def write_all(self, parts: Iterable[Message]) -> None:
        for message in parts:
            await self.write(message)

    async def write_body(self, phase: str, data: bytes, is_last: bool) -> None:
        await self.write_all(self.body_messages(phase, data, is_last))

    def body_messages(self, phase: str, data: bytes, is_last: bool) -> Iterator[Message]:
        """The gateway passes on only what is handed back in these, changed or not."""
        start = 0
        while len(data) - start > _CHUNK_BYTES:
            yield messages.body_chunk(phase, data[start : start + _CHUNK_BYTES], False)
            start += _CHUNK_BYTES
        if data or is_last:
            ends = is_last and not self._trailers
            yield messages.body_chunk(phase, data[start:], ends)
        if is_last and self._trailers:
            trailers, self._trailers = self._trailers, ""
            yield messages.keep_trailers(trailers)

    async def _read(self) -> Message:
        try:
            message = await self._context.read()
        except grpc.aio.BaseError:
            raise ConnectionResetError from None
        if message is grpc.aio.EOF:
            raise ConnectionResetError
        return message

    @staticmethod
    def _expect(message: Message, phase: str) -> None:
        kind = message.WhichOneof("phase")
        if kind == "response_headers" != phase:
            raise OwnReply(message)
        if kind != phase:
            cause = f"The gateway sent the picker {kind} where {phase} was due."
            raise ApiError(500, "gateway_unsupported", cause)
