"""Writes the commonest reply in one call. A `web.Response` costs more CPU than choosing a replica."""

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


def send_ok(request: web.BaseRequest, header_lines: bytes, body: bytes) -> bool:
    """False, with nothing sent, if the connection is old, closing or backed up."""
    client = request.protocol
    transport = client.transport
    if transport is None or transport.is_closing() or client.writing_paused:
        return False
    if not request.keep_alive or request.version != HttpVersion11:
        return False
    reply = b"HTTP/1.1 200 OK\r\n%bContent-Length: %d\r\n\r\n%b"
    transport.write(reply % (header_lines, len(body), body))
    return True
