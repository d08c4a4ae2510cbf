"""Which headers cross the router, in each direction."""

from aiohttp import web

from router.api.headers import REQUEST_ID, SENT_FOR_TENANTS, SENT_WITH_PRIORITY
from router.decision.request import RANK_HEADER
from router.proxy.wire.upstream import ReplyHead
from router.tenancy.directory import Caller

_HOP_BY_HOP = ("connection", "keep-alive", "proxy-authenticate", "proxy-authorization",
               "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade")  # fmt: skip
# The router sets these itself, or has already acted on them.
_NOT_SENT_ON = frozenset(
    name.lower().encode()
    for name in (*_HOP_BY_HOP, "host", "content-length", "content-type", "content-encoding",
                 "accept-encoding", "expect", REQUEST_ID, RANK_HEADER)
)  # fmt: skip
_NOT_SENT_BACK = frozenset(
    name.lower().encode() for name in (*_HOP_BY_HOP, "content-length", "server", REQUEST_ID)
)


def upstream_headers(
    request: web.BaseRequest, caller: Caller, router_key: bytes, traceparent: str
) -> list[bytes]:
    """Header lines for the replica. aiohttp's parser has refused any that hold a line break."""
    skipped = _NOT_SENT_ON
    if (connection := request.headers.get("Connection")) and connection != "keep-alive":
        skipped |= _named_in(connection)
    lines = []
    if traceparent:
        skipped |= {b"traceparent"}
        lines.append(b"traceparent: %b\r\n" % traceparent.encode())
    allowed = None
    if caller.space:
        allowed = SENT_WITH_PRIORITY if caller.may("priority") else SENT_FOR_TENANTS
        if router_key:
            lines.append(b"Authorization: Bearer %b\r\n" % router_key)
    for name, value in request.raw_headers:
        lowered = name.lower()
        if lowered not in skipped and (allowed is None or lowered in allowed):
            lines.append(b"%b: %b\r\n" % (name, value))
    return lines


def reply_headers(head: ReplyHead) -> list[tuple[bytes, bytes]]:
    skipped = _NOT_SENT_BACK
    if connection := head.headers.get(b"connection"):
        skipped |= _named_in(connection.decode(errors="replace"))
    return [header for header in head.raw_headers if header[0].lower() not in skipped]


def _named_in(connection: str) -> set[bytes]:
    return {name.strip().lower().encode(errors="replace") for name in connection.split(",")}
