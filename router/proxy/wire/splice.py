"""Passes a stream's events from the replica's socket to the client's, in the call that reads them.

Parsing an event, waking its request's task and framing it again would cost as much as both system
calls. Only whole HTTP chunks go this way, so the parser, which never sees them, stays between two.
"""

import re
from collections.abc import Callable

from aiohttp import web

from router.proxy.wire.upstream import EVENT_END

_SIZE_LINE = re.compile(rb"([0-9a-fA-F]{1,6})\r\n")
_COMMENT = ord(":")


class Splice:
    __slots__ = ("_client", "_keep", "_marks", "_note", "events")

    def __init__(
        self,
        request: web.BaseRequest,
        marks: tuple[bytes, ...],
        note: Callable[[bytes], None],
        keep: Callable[[bytes], None] | None = None,
    ) -> None:
        """Reads that hold one of the marks are refused. The others are given to `note` and `keep`."""
        self._client, self._marks, self._note, self._keep = request.protocol, marks, note, keep
        self.events = 0

    def pass_on(self, data: bytes) -> bool:
        """False leaves the bytes to the relay, which knows back-pressure, endings and errors."""
        transport = self._client.transport
        if transport is None or transport.is_closing() or self._client.writing_paused:
            return False
        if not (events := count_events(data)):
            return False
        for mark in self._marks:
            if data.find(mark) >= 0:
                return False
        transport.write(data)
        self.events += events
        self._note(data)
        if self._keep:
            self._keep(data)
        return True


def count_events(data: bytes) -> int:
    """0 unless `data` is whole HTTP chunks, each of which ends an event and is no comment."""
    events = end = 0
    while size_line := _SIZE_LINE.match(data, end):
        start = size_line.end()
        end = start + int(size_line[1], 16) + 2
        if end > len(data) or data[start] == _COMMENT or not data.endswith(EVENT_END, start, end):
            return 0
        events += 1
        if end == len(data):
            return events
    return 0
