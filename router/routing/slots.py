"""Learns how many requests an engine runs at once.

vLLM does not publish that number, and it changes with the requests' lengths. An engine that keeps
requests waiting for capacity shows it exactly. One that keeps none waiting shows only that it is at
least what it has been sent, so the estimate then grows, as TCP's window does.
"""

import math
from collections import deque
from statistics import fmean

_FIRST_GUESS = 8
_GROWTH, _GROWTH_STEP = 1.5, 4
_SAMPLE, _FULL_SAMPLE = 16, 256  # requests: the fewest that give a pace, and the most that count
_REPORTS = 16
_LEVEL_AFTER = 6  # reports; several that were asked for early can fall within one long step
# Reports. When many requests end together, those sent in their place show only two steps later.
_FREE_AFTER = 4
_DOUBLES_AFTER_S = 0.5  # while a report that was asked for does not come


class Slots:
    __slots__ = (
        "_asked_at",
        "_free_for",
        "_full_for",
        "_in_flight",
        "_rising_for",
        "_running",
        "_totals",
        "_unseen",
        "count",
        "has_round_waiting",
        "held_s",
        "is_known",
        "running",
        "was_full",
    )

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """With no reports there is no evidence of a limit."""
        self.count = math.inf
        # The most in recent reports. Unlike `count`, it leaves out deferred requests, and does not
        # fall when the engine keeps requests waiting only because it is busy with prefill.
        self.running = 1
        self._running: deque[int] = deque([1], _REPORTS)
        self._rising_for = self._full_for = self._free_for = 0
        self._unseen = 0
        self.was_full = False  # at the last report
        self.has_round_waiting = False  # then, as many were blocked as ran, so it cannot go idle
        self.is_known = False  # two reports in a row were full, and the load has not fallen since
        self.held_s = 0.0  # how long it lately takes to finish `running` requests; 0 until known
        self._totals: deque[tuple[float, float]] = deque()
        self._in_flight = 0
        self._asked_at: float | None = None

    @property
    def is_rising(self) -> bool:
        """The engine may still have been filling when it showed `running`."""
        return self._rising_for > 0 and not self.held_s

    def observe(
        self, running: int, deferred: int, blocked: int, in_flight: int, has_stepped: bool = False
    ) -> None:
        """`blocked` requests wait for capacity. Deferred ones wait for something else."""
        if running > self.running:
            self._rising_for = _LEVEL_AFTER
        elif has_stepped and blocked and self.was_full:
            self._rising_for = 0  # it had a step in which to start more, and did not
        else:
            self._rising_for -= 1
        self._full_for = self._full_for + 1 if blocked else 0
        self._free_for = 0 if blocked else self._free_for + 1
        self._running.append(running)
        self.running = max(1, *self._running)
        unseen = in_flight - running - deferred - blocked
        outside, self._unseen = max(0, min(unseen, self._unseen)), unseen
        if blocked:
            # Requests that stay outside the engine take no slot either. Those just sent will, and
            # count only in place of some that have ended.
            replaced = min(in_flight - blocked, self.running + deferred)
            fitting = max(1, running + deferred + outside, replaced)
            is_filling = self.was_full and fitting > 1.1 * self.count + 1
            self.is_known = (self.is_known or self.was_full) and not is_filling
            self.count = fitting
        else:
            # The gauges lag, so what they do not show counts only once two reports have missed it.
            taken = max(running + deferred, min(in_flight, self._in_flight))
            self.is_known = self.is_known and in_flight >= self.count
            before = _FIRST_GUESS if self.count == math.inf else self.count
            if not self.is_known or running + deferred > before or self._free_for >= _FREE_AFTER:
                self.count = max(before, int(_GROWTH * taken) + _GROWTH_STEP)
        self.has_round_waiting = blocked >= max(self.count, _FIRST_GUESS)
        self.was_full, self._in_flight, self._asked_at = blocked > 0, in_flight, None

    def note_finished(self, requests: float, seconds: float) -> None:
        """The engine's own totals of requests that have ended, and of their time in a slot. Our
        own timings would mislead, since requests pass those that wait for an adapter."""
        totals = self._totals
        if not self.was_full or (totals and requests < totals[-1][0]):
            totals.clear()
        if not totals or requests > totals[-1][0]:
            totals.append((requests, seconds))
        while len(totals) > 1 and requests - totals[1][0] >= _FULL_SAMPLE:
            totals.popleft()
        if (sample := requests - totals[0][0]) >= _SAMPLE:
            # Where prefill is the limit, fewer than `running` are in use most of the time.
            in_use = fmean(list(self._running)[-self._full_for :]) or 1
            self.held_s = (seconds - totals[0][1]) / sample * self.running / in_use

    def doubt(self, now: float) -> float:
        """Notes that the count holds a request back with no proof that the engine is full. Gives a
        count that grows until a report comes, so that a slow metrics page withholds nothing."""
        if self._asked_at is None:
            self._asked_at = now
        return self.count * (1 << min(30, int((now - self._asked_at) / _DOUBLES_AFTER_S)))
