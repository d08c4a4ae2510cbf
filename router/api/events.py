"""Reads just enough of a stream's server-sent events to know how its request is going."""

import re

from router.api.routes import Api

KEEP_ALIVE = b": keep-alive\n\n"
KEEP_ALIVE_EVENT = b'event: keepalive\ndata: {"type":"keepalive","sequence_number":0}\n\n'
PING = b'event: ping\ndata: {"type":"ping"}\n\n'

_COMMENTS = re.compile(rb"(?::[^\n]*\n|\r?\n)*")
# Generated text holds no raw line break, so it cannot pose as the start of an event.
_ERROR_EVENT = re.compile(rb'^(?:data: ?\{"error"|event: (?:error|response\.failed))', re.MULTILINE)
_STATUS = re.compile(rb'"code": ?(4\d\d|503)|(invalid_request_error)')
_LAST_EVENT = re.compile(
    rb"^(?:data: ?\[DONE\]|event: ?(?:message_stop|response\.(?:completed|incomplete|failed)))",
    re.MULTILINE,
)


def split_comments(data: bytes) -> tuple[bytes, bytes]:
    """The whole comment lines that `data` starts with, and the rest. Comments only keep a
    connection open, and vLLM sends them even while its engine is paused."""
    found = _COMMENTS.match(data)
    end = found.end() if found else 0
    return data[:end], data[end:]


def opening_error(events: bytes) -> int | None:
    """The status that a stream stands for, if it opens with an error event."""
    return _status(events) if _ERROR_EVENT.match(events) else None


def closing_error(events: bytes) -> int | None:
    """The same, for an error event among a stream's last."""
    found = _ERROR_EVENT.search(events) if b"error" in events else None
    return _status(events[found.start() :]) if found else None


def has_token(api: Api, events: bytes) -> bool:
    """The Responses API opens its stream before prefill, and the others with the first token."""
    return api != "responses" or b".delta" in events


def has_last_event(events: bytes) -> bool:
    return _LAST_EVENT.search(events) is not None


def end_of_events(data: bytes) -> int:
    """Where the last whole event in `data` ends."""
    if data.endswith(b"\n\n"):
        return len(data)
    return max(
        (at + len(gap) for gap in (b"\n\n", b"\n\r\n") if (at := data.rfind(gap)) >= 0), default=0
    )


def _status(error_event: bytes) -> int:
    found = _STATUS.search(error_event)
    return int(found[1] or 400) if found else 500
