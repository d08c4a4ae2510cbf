"""The client's side of the wire: its connection's state, and a reply written in one call."""

import socket
import struct

from aiohttp import HttpVersion11, web


class _Sent(web.StreamResponse):
    """Tells aiohttp that nothing is left to write, and to keep the connection."""

    @property
    def keep_alive(self) -> bool:
        return True

    async def prepare(self, request: web.BaseRequest) -> None:
        return None

    async def write_eof(self, data: bytes = b"") -> None:
        return None


SENT = _Sent()


def is_backed_up(request: web.BaseRequest) -> bool:
    """Whether the client has stopped reading, so that its socket's buffer is full."""
    return request.protocol.writing_paused


def reset(request: web.BaseRequest) -> None:
    """Ends the connection with a TCP reset. To HTTP/1.0, a plain close is the end of a whole reply."""
    if (transport := request.transport) and not transport.is_closing():
        no_linger = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, no_linger
        )
        transport.abort()


def send_ok(request: web.BaseRequest, header_lines: bytes, body: bytes) -> bool:
    """Writes the commonest reply, since a `web.Response` costs more CPU than choosing a replica.

    The handler must then return `SENT`. False, with nothing sent, if the connection is old, closing
    or backed up.
    """
    client = request.protocol
    transport = client.transport
    if transport is None or transport.is_closing() or client.writing_paused:
        return False
    if not request.keep_alive or request.version != HttpVersion11:
        return False
    reply = b"HTTP/1.1 200 OK\r\n%bContent-Length: %d\r\n\r\n%b"
    transport.write(reply % (header_lines, len(body), body))
    return True
