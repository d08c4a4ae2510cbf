"""Reads just enough of a stream's server-sent events to know how its request is going."""

import re

from router.api.routes import Api

_ERROR_EVENTS = (b'data: {"error"', b"event: error")
_CALLERS_FAULT = re.compile(rb'"code": ?4\d\d|invalid_request_error')
_LAST_EVENTS = (b"[DONE]", b"message_stop", b"response.completed", b"response.incomplete",
                b"response.failed")  # fmt: skip


def error_status(events: bytes) -> int | None:
    """The status that a stream's opening stands for, if that is an error event."""
    if not events.startswith(_ERROR_EVENTS):
        return None
    return 400 if _CALLERS_FAULT.search(events) else 500


def has_token(api: Api, events: bytes) -> bool:
    """The Responses API opens its stream before prefill, and the others with the first token."""
    return api != "responses" or b".delta" in events


def has_last_event(events: bytes) -> bool:
    return any(last in events for last in _LAST_EVENTS)
