"""Follows a reply's bytes to learn what the request used, however the reply ends."""

from collections import deque

from router.api import events
from router.api.usage import (
    USAGE_BYTES,
    USAGE_MARK,
    Usage,
    read_audio_seconds,
    read_usage,
    usage_start,
    without_usage_events,
)
from router.decision.decision import Decision

_LONGEST_USAGE_EVENT = 16 << 10
_LONGEST_KEPT = 64 << 10  # of one event or JSON reply; its middle is dropped beyond this
_OPENING_EVENTS = {"/v1/chat/completions": 1, "/v1/messages": 2, "/v1/responses": 4}


class Metering:
    """A front end passes each chunk of a 2xx reply through `feed`, sends on what `flush` gives
    after the last, and calls `end` on every ending, before it settles the decision.

    Whole events that lack `withheld` may bypass `feed`, if they are added to `recent` and `events`.
    """

    __slots__ = (
        "_decision",
        "_first",
        "_is_stream",
        "_rest",
        "_unsent",
        "events",
        "recent",
        "withheld",
    )

    def __init__(self, decision: Decision, is_stream: bool) -> None:
        self._decision, self._is_stream = decision, is_stream
        self.withheld = USAGE_MARK if is_stream and decision.parsed.hides_usage else b""
        self.recent: deque[bytes] = deque(maxlen=3)  # of whole events; enough to hold the usage
        self.events = 0
        self._first = b""  # of the events; the Messages API gives the prompt's length there
        self._rest = b""  # the start of an event, or a JSON reply so far
        self._unsent = b""  # the same, while it is held back in case it is the usage

    @property
    def ending(self) -> bytes:
        return b"".join(self.recent) + self._rest

    def feed(self, chunk: bytes) -> bytes:
        """Gives what the client is to get now."""
        whole = self._rest + chunk
        end = events.end_of_events(whole) if self._is_stream else 0
        whole, rest = whole[:end], whole[end:]
        self._rest = _shortened(rest) if len(rest) > _LONGEST_KEPT else rest
        if whole:
            self._first = self._first or whole
            self.recent.append(whole)
            self.events += whole.count(b"\ndata:") + whole.startswith(b"data:")
        return self._without_usage(chunk) if self.withheld else chunk

    def flush(self) -> bytes:
        unsent, self._unsent = self._unsent, b""
        return unsent and without_usage_events(unsent)[0]

    def end(self, status: int | None) -> None:
        """`status` is the reply's if its body has ended, and None after a hang-up or a cut."""
        decision, ending = self._decision, self.ending
        record, usage = decision.request.record, read_usage(ending)
        if not self._is_stream:
            record.status = status or record.status
            if decision.request.route.takes_form:
                record.audio_s = read_audio_seconds(ending)
            decision.saw_usage(usage)
            return
        # The SDKs hang up as soon as they have read the last event.
        is_whole = bool(status) or events.has_last_event(ending)
        failure = events.closing_error(ending)
        record.status = failure or status or (200 if is_whole else record.status)
        if usage is None and not is_whole:
            usage = read_usage(self._first)
        if usage is None:
            record.output = self._estimate(ending, is_whole)
        elif failure or not is_whole:
            record.is_estimate = True
            usage = Usage(usage.prompt, usage.cached, usage.output or self._estimate(ending, False))
        decision.saw_usage(usage)

    def _without_usage(self, chunk: bytes) -> bytes:
        data = self._unsent + chunk
        end = events.end_of_events(data)
        if len(data) - end > _LONGEST_USAGE_EVENT:
            end = len(data)
        data, self._unsent = data[:end], data[end:]
        if data.find(USAGE_MARK) >= 0:
            data, is_forced = without_usage_events(data)
            if is_forced:
                self.withheld = b""
                return data + self.flush()
        return data

    def _estimate(self, ending: bytes, is_whole: bool) -> int:
        """The output tokens so far. An engine may put several in one event."""
        request = self._decision.request
        with_text = self.events - _OPENING_EVENTS.get(request.route.path, 0) - is_whole
        if with_text <= 0 or not self._decision.caller.is_metered:
            return max(0, with_text)
        return round(with_text * events.words_in_each(ending))


def _shortened(data: bytes) -> bytes:
    """Keeps the name of a long event, its last usage, and whatever may begin another."""
    tail = len(data) - USAGE_BYTES
    start = usage_start(data)
    return (
        data[:64] + (data[start : start + USAGE_BYTES] if 0 <= start < tail else b"") + data[tail:]
    )
