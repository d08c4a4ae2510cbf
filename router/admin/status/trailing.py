"""Counts over the last seconds. A count since the start would hide what is happening now."""

from collections.abc import Mapping
from typing import TypeVar

from router.trailing import Trailing

NOW_S, MINUTE_S, HISTORY_S = 15, 60, 600

_K = TypeVar("_K")


class Windows(dict[float, Trailing[_K]]):
    """The same counts over several lengths of time."""

    def __init__(self, now: float, *lengths_s: float) -> None:
        super().__init__({seconds: Trailing(seconds, now) for seconds in lengths_s})

    def add(self, gains: Mapping[_K, int], now: float) -> None:
        for trailing in self.values():
            trailing.add(gains, now)


def share(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole else None
