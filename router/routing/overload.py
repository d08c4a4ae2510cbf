"""Tells a queue that will clear from one in which some requests must be refused."""

from collections import deque
from typing import NamedTuple

_SAMPLE_S = 0.5
_SAMPLES = 5
_REFUSAL_COUNTS_FOR_S = 2.0
_HORIZON = 2  # times the longest wait, for which growth is taken to go on
_URGENT, _SERVABLE = 0.9, 0.8  # of the longest wait


class _Sample(NamedTuple):
    at: float
    waiting: int
    served: int


class Overload:
    """Follows one lane of the queue. A burst or a closed loop makes it long, but does not keep it
    growing. Only growth that would take it past the longest wait, or a refusal, is overload."""

    __slots__ = ("_is_growing", "_refused_at", "_samples", "_served", "_served_per_s")

    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque(maxlen=_SAMPLES)
        self._served = 0
        self._served_per_s = 0.0
        self._refused_at = -_REFUSAL_COUNTS_FOR_S
        self._is_growing = False

    def note_served(self) -> None:
        self._served += 1

    def note_refused(self, now: float) -> None:
        self._refused_at = now

    def holds(self, now: float, waiting: int, oldest_s: float, max_wait_s: float | None) -> bool:
        if now - self._refused_at < _REFUSAL_COUNTS_FOR_S:
            return True
        if max_wait_s is None:
            return False
        if not self._samples or now - self._samples[-1].at >= _SAMPLE_S:
            self._sample(_Sample(now, waiting, self._served), max_wait_s)
        # A forecast alone must not cost a request that could still be served.
        is_servable = waiting < _SERVABLE * self._served_per_s * max_wait_s
        return self._is_growing and not (is_servable and oldest_s > _URGENT * max_wait_s)

    def _sample(self, new: _Sample, max_wait_s: float) -> None:
        self._samples.append(new)
        if len(self._samples) < 3:
            return
        first, before, last = self._samples[0], self._samples[-3], self._samples[-2]
        self._served_per_s = (new.served - first.served) / (new.at - first.at)
        growth = (new.waiting - before.waiting) / (new.at - before.at)
        if self._is_growing:
            self._is_growing = growth > 0
        elif before.waiting < last.waiting < new.waiting:
            foreseen = new.waiting + _HORIZON * max_wait_s * growth
            self._is_growing = foreseen > self._served_per_s * max_wait_s
