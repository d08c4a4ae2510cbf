"""Counts the requests that have just ended on a replica, by kind."""

from collections import Counter, deque
from collections.abc import Hashable

_RECENT_S = 0.25  # about one engine step that is full of prefill


class Endings:
    __slots__ = ("_counts", "_ended")

    def __init__(self) -> None:
        self._ended: deque[tuple[float, Hashable]] = deque()
        self._counts: Counter[Hashable] = Counter()

    def note(self, kind: Hashable, now: float) -> None:
        self._expire(now)
        self._ended.append((now, kind))
        self._counts[kind] += 1

    def count(self, kind: Hashable, now: float) -> int:
        self._expire(now)
        return self._counts[kind]

    def _expire(self, now: float) -> None:
        while self._ended and self._ended[0][0] <= now - _RECENT_S:
            _, kind = self._ended.popleft()
            self._counts[kind] -= 1
            if not self._counts[kind]:
                del self._counts[kind]
