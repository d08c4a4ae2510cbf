"""Follows a reply's bytes to learn what the request used, however the reply ends."""

from collections import deque

from router.api import events
from router.api.output import output_tokens
from router.api.usage import (
    USAGE_BYTES,
    USAGE_MARK,
    Usage,
    read_usage,
    usage_start,
    without_usage_events,
)
from router.decision.decision import Decision

_LONGEST_USAGE_EVENT = 16 << 10
_LONGEST_KEPT = 64 << 10  # of one event or JSON reply; its middle is dropped beyond this
_UNCOUNTED_READS, _UNCOUNTED_BYTES = 16, 2048  # counting several at a time costs less
_LONG_TOKEN_BYTES = 8  # more than a short one's


class Metering:
    """A front end passes each chunk of a 2xx reply through `feed`, sends on what `flush` gives
    after the last, and calls `end` on every ending, before it settles the decision.

    Whole events that lack `withheld` may bypass `feed`, if they are given to `note`. Comments may not.
    """

    __slots__ = ("_decision", "_first", "_is_stream", "_one_token_bytes", "_output", "_recent",
                 "_rest", "_uncounted", "_unsent", "_usage_header", "withheld")  # fmt: skip

    def __init__(self, decision: Decision, is_stream: bool, usage_header: bytes = b"") -> None:
        self._decision, self._is_stream, self._usage_header = decision, is_stream, usage_header
        self.withheld = USAGE_MARK if is_stream and decision.parsed.hides_usage else b""
        self._recent: deque[bytes] = deque(maxlen=3)  # of whole events; enough to hold the usage
        self._uncounted: list[bytes] = []
        self._one_token_bytes = 0
        self._output = 0  # the tokens in the events before those
        self._first = b""  # of the events; the Messages API gives the prompt's length there
        self._rest = b""  # the start of an event, or a JSON reply so far
        self._unsent = b""  # the same, while it is held back in case it is the usage

    @property
    def ending(self) -> bytes:
        return b"".join(self._recent) + self._rest

    def feed(self, chunk: bytes) -> bytes:
        """Gives what the client is to get now."""
        whole = self._rest + chunk
        end = events.end_of_events(whole) if self._is_stream else 0
        whole, rest = whole[:end], whole[end:]
        self._rest = _shortened(rest) if len(rest) > _LONGEST_KEPT else rest
        if whole:
            self._first = self._first or whole
            self._recent.append(whole)
            self._add(whole)
        return self._without_usage(chunk) if self.withheld else chunk

    def note(self, whole_events: bytes) -> None:
        self._recent.append(whole_events)
        if len(whole_events) <= self._one_token_bytes:
            self._output += 1
        else:
            self._add(whole_events)

    def flush(self) -> bytes:
        unsent, self._unsent = self._unsent, b""
        return unsent and without_usage_events(unsent)[0]

    def end(self, status: int | None) -> None:
        """`status` is the reply's if its body has ended, and None after a hang-up or a cut."""
        decision, ending = self._decision, self.ending
        record = decision.request.record
        if not self._is_stream:
            record.status = status or record.status
            if status:
                decision.saw_reply(self._usage_header or ending)
            return
        # The SDKs hang up as soon as they have read the last event.
        is_whole = bool(status) or events.has_last_event(ending)
        failure = events.closing_error(ending)
        record.status = failure or status or (200 if is_whole else record.status)
        # Half of a usage event may have half of a number.
        usage = read_usage(ending if status else b"".join(self._recent))
        if usage is None and self._first.startswith(b"event: message_start"):
            usage = read_usage(self._first)
            record.is_estimate = True
        if usage is None:
            record.output = self._count()
        elif record.is_estimate or failure or not is_whole:
            record.is_estimate = True
            usage = Usage(usage.prompt, usage.cached, usage.output or self._count())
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

    def _add(self, whole_events: bytes) -> None:
        self._uncounted.append(whole_events)
        if len(self._uncounted) >= _UNCOUNTED_READS or len(whole_events) > _UNCOUNTED_BYTES:
            shortest, before = min(map(len, self._uncounted)), self._output
            # Most streams have a token in each read, and then only the long reads need a look.
            if self._count() - before == _UNCOUNTED_READS and not self._one_token_bytes:
                self._one_token_bytes = shortest + _LONG_TOKEN_BYTES

    def _count(self) -> int:
        """Gives the output tokens so far."""
        decision = self._decision
        one_each = decision.parsed.echoes or not decision.caller.is_metered
        self._output += output_tokens(decision.request.route, b"".join(self._uncounted), one_each)
        self._uncounted.clear()
        return self._output


def _shortened(data: bytes) -> bytes:
    """Keeps the name of a long event, its last usage, and whatever may begin another."""
    tail = len(data) - USAGE_BYTES
    start = usage_start(data)
    return (
        data[:64] + (data[start : start + USAGE_BYTES] if 0 <= start < tail else b"") + data[tail:]
    )
