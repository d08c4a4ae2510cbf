"""Bounds what an engine is sent while its limit is unknown, as TCP's slow start does.

A burst arrives before any report can show which engines are small. Sent all at once, it would be
split evenly, and end only when the smallest had worked through its part.
"""

import math

_FIRST = 32
_SPARE = 6
_DOUBLES_AFTER_S = 0.5


class Window:
    __slots__ = ("_pressed_at", "proven", "size")

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """With no reports, waiting would teach nothing."""
        self.size = math.inf
        self.proven = 0  # the part that rests on requests that the engine has shown running
        self._pressed_at: float | None = None

    def observe(
        self, running: int, deferred: int, is_full: bool, in_flight: int, uncounted: int = 0
    ) -> None:
        """`uncounted` requests show in this report for the first time, and are not ours. Their
        sender will claim their part of the room at the same moment as we claim ours."""
        self.proven = 2 * max(0, running - uncounted) + _SPARE
        size = max(_FIRST, 2 * (running + deferred) + _SPARE)
        if is_full or size > self.size or self.size == math.inf:
            self.size, self._pressed_at = size, None
        elif in_flight < self.size / 2:
            self._pressed_at = None

    def press(self, now: float, has_work: bool = False) -> None:
        """Notes that the window holds a request back. It then grows with time, since gauges can be
        late, and never show requests that wait outside the engine. Time for which the engine
        `has_work` anyway does not count, or the last to end a long step would get the whole queue."""
        if self._pressed_at is None or has_work:
            self._pressed_at = now
        elif now - self._pressed_at >= _DOUBLES_AFTER_S:
            self.size, self._pressed_at = 2 * self.size, now

    def note_finished(self) -> None:
        """Requests that last one step are in no gauge either."""
        if self._pressed_at is not None:
            self.size += 1
