"""Counts by key over a window of time that trails the present."""

from collections import Counter, deque
from collections.abc import Mapping
from typing import Generic, TypeVar

_K = TypeVar("_K")


class Trailing(Generic[_K]):
    """Keeps running totals, so that reading them costs nothing. Only whole numbers can be added
    and taken away again without leaving a remainder."""

    def __init__(self, seconds: float, now: float) -> None:
        self.totals: Counter[_K] = Counter()
        self._seconds = seconds
        self._gains: deque[tuple[float, Mapping[_K, int]]] = deque()
        self._since = self._until = now

    @property
    def span_s(self) -> float:
        """The time that the totals cover, which is short in a router that has just started."""
        return self._until - self._since

    def add(self, gains: Mapping[_K, int], now: float) -> None:
        """`gains` is what has happened since the last call, and must not be changed afterwards."""
        totals, self._until = self.totals, now
        if gains or not self._gains or now > self._gains[-1][0] + 0.5:
            self._gains.append((now, gains))
            totals.update(gains)
        while self._gains and self._gains[0][0] <= now - self._seconds:
            self._since, expired = self._gains.popleft()
            for key, count in expired.items():
                if left := totals.get(key, 0) - count:
                    totals[key] = left
                else:
                    totals.pop(key, None)

    def count(self, key: _K, now: float) -> int:
        self.add({}, now)
        return self.totals[key]
