"""Which headers cross the router, in each direction."""

import random
import re

from aiohttp import web

from router.decision.request import RANK_HEADER
from router.proxy.wire.upstream import ReplyHead
from router.tenancy.directory import Caller

REQUEST_ID = "X-Request-Id"

_HOP_BY_HOP = ("connection", "keep-alive", "proxy-authenticate", "proxy-authorization",
               "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade")  # fmt: skip
# The router sets these itself, or has already acted on them.
_NOT_SENT_ON = frozenset(
    name.lower().encode()
    for name in (*_HOP_BY_HOP, "host", "content-length", "content-type", "content-encoding",
                 "accept-encoding", "expect", REQUEST_ID, RANK_HEADER)
)  # fmt: skip
# An ingress can carry a credential in any header, so a tenant's are chosen by name.
_SENT_FOR_TENANTS = frozenset(
    (b"accept", b"user-agent", b"origin", b"anthropic-version", b"anthropic-beta", b"openai-beta",
     b"traceparent", b"tracestate", b"x-session-id")
)  # fmt: skip
_NOT_SENT_BACK = frozenset(
    name.lower().encode() for name in (*_HOP_BY_HOP, "content-length", "server", REQUEST_ID)
)
_SAFE_ID = re.compile(r"[A-Za-z0-9._:=+/-]{1,128}")


def request_id(request: web.BaseRequest) -> str:
    given = request.headers.get(REQUEST_ID)
    return given if given and _SAFE_ID.fullmatch(given) else f"{random.getrandbits(128):032x}"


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
        allowed = _SENT_FOR_TENANTS
        if caller.may("priority"):
            allowed |= {b"x-vllm-priority"}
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
