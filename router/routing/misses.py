"""Corrects the record of a replica's cache from the hits that were predicted and did not come.

A prompt's depth is how much else has been used since it was. Misses have two causes that matter:

- The cache holds less than the engine reports. A hybrid model's does, by an amount that depends on
  the traffic, and a storage tier reports no size at all. Deep prompts then keep missing, so the size
  falls to below their depth. It creeps back up with every hit.
- The cache has been emptied with no sign in the metrics. Shallow prompts then miss one after
  another, once. One miss proves little, since a request may have skipped the cache. So it takes a
  run of them, and a longer run where shorter ones have proved false. A full engine preempts requests
  and evicts their blocks at once, so its misses are no evidence of this.

Where replies do not count cached tokens, the engine's counter of hits stands in for them.
"""

import math
from collections import deque
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from router.routing.occupancy import Occupancy
from router.routing.replica import Replica

_LEAST_TOKENS = 128  # a smaller hit says nothing either way
_LEAST_LOSS = 512  # tokens, or half of the hit. Less than that may be rounding.
_RUN = 3
_FALSE_RUN_COUNTS_FOR_S = 300.0
_BUSY = 0.5  # of the GPU's cache, in flight
_REPLIES_PER_RUN = 256  # that may bear on neither side, before the evidence is dropped
_MOST_SHRUNK = 0.5  # in one step


class _Trust(NamedTuple):
    """How far a cache's reported size, and the depths measured in it, can be relied on."""

    shallow: float  # of the size. A deeper prompt may have been evicted.
    misses: int  # that make the size fall
    margin: float  # the share of their depth that it falls to
    growth: float  # for each hit


# Two runs, since the first may only show that the cache was emptied.
_FULL_ATTENTION = _Trust(0.75, 2 * _RUN, 0.9, 1.002)
# Checkpoints take room that depths leave out.
_HYBRID = _Trust(0.25, _RUN, 0.8, 1.0005)


class Outcome(NamedTuple):
    """What came of a predicted hit. Stamps are the occupancy's."""

    predicted: int
    cached: int
    is_exact: bool
    last_used: int  # the stamp of the hit's last tokens, before this request
    stamp: int  # of this request


class Misses:
    """The evidence on one replica."""

    def __init__(self, replica: Replica, occupancy: Occupancy) -> None:
        self._replica, self._occupancy = replica, occupancy
        # An engine that has shown no hit may just not report them.
        self._has_hit = False
        self._run: list[int] = []  # when each prompt that missed was last used
        self._began = self._replies = 0  # the stamp of the run's first request, and replies since
        self._false_run, self._false_run_at = 0, -math.inf
        self._depths: list[int] = []  # of the misses that no deeper hit has disproved
        self._explained_before = self._shrunk_at = 0  # stamps

    @property
    def _trust(self) -> _Trust:
        return _HYBRID if self._replica.checkpoints else _FULL_ATTENTION

    @property
    def _is_busy(self) -> bool:
        replica = self._replica
        gpu_tokens = replica.cache_tokens or replica.capacity_tokens
        return replica.has_queue or replica.tokens > _BUSY * gpu_tokens

    def expect_misses(self) -> None:
        """What the replica holds now may have been dropped, so missing it says nothing of its size."""
        self._explained_before = self._occupancy.stamp + 2

    def observe(self, outcome: Outcome, now: float) -> int | None:
        """If the cache has been emptied, gives the stamp from which the record still holds."""
        replica, emptied_before = self._replica, None
        if outcome.predicted >= _LEAST_TOKENS and outcome.last_used:
            allowed = outcome.predicted // 2
            if outcome.is_exact:
                allowed = min(allowed, max(_LEAST_LOSS, 2 * replica.block_tokens))
            if outcome.predicted - outcome.cached <= allowed:
                self._note_hit(outcome, now)
            elif self._has_hit or replica.checkpoints:
                self._note_depth(outcome)
                emptied_before = self._note_miss(outcome, now)
        elif outcome.cached > _LEAST_LOSS:
            self._grow()
        self._replies += 1
        if self._replies > _REPLIES_PER_RUN:
            self._run.clear()
            self._depths.clear()
        is_in_doubt = self._run or self._depths or replica.capacity_tokens < replica.reported_tokens
        replica.hits_matter = bool(is_in_doubt) or not self._has_hit
        return emptied_before

    def _note_hit(self, outcome: Outcome, now: float) -> None:
        self._has_hit = True
        if self._run and outcome.last_used < self._began < outcome.stamp:
            if len(self._run) >= self._longest_false_run(now):
                self._false_run, self._false_run_at = len(self._run), now
            self._run.clear()
        if self._depths:
            depth = self._trust.margin * self._depth(outcome.last_used)
            self._depths = [missed for missed in self._depths if missed > depth]
        self._grow()

    def _grow(self) -> None:
        self._replica.correct_capacity(
            math.ceil(self._trust.growth * self._replica.capacity_tokens)
        )

    def _note_depth(self, outcome: Outcome) -> None:
        replica = self._replica
        if self._is_busy and not (replica.checkpoints or replica.offload_is_assumed):
            return  # preemption explains it better than a wrong report does
        if outcome.last_used < self._explained_before or outcome.stamp <= self._shrunk_at:
            return
        if not self._depths:
            self._replies = 0
        self._depths.append(self._depth(outcome.last_used))
        if len(self._depths) >= self._trust.misses + 2 * self._false_run:
            size = self._replica.capacity_tokens
            depth = min(size, median(self._depths))
            self._replica.correct_capacity(
                int(max(self._trust.margin * depth, _MOST_SHRUNK * size))
            )
            self._shrunk_at = self._occupancy.stamp
            self._depths.clear()
            self._run.clear()

    def _note_miss(self, outcome: Outcome, now: float) -> int | None:
        replica = self._replica
        if self._is_busy:
            self._run.clear()
            return None
        if not self._run:
            self._began, self._replies = outcome.stamp, 0
        elif outcome.last_used >= self._began:
            return None
        self._began = min(self._began, outcome.stamp)
        self._run.append(outcome.last_used)
        if len(self._run) < _RUN + 2 * self._longest_false_run(now):
            return None
        size = replica.cache_tokens if replica.offload_is_assumed else replica.capacity_tokens
        # Every prompt of the run must be shallow. Running requests keep their blocks, however old.
        oldest = min(self._run)
        if self._depth(oldest) + replica.tokens > self._trust.shallow * size:
            self._run.remove(oldest)
            return None
        self._run.clear()
        self._has_hit, self._explained_before = False, self._began
        return self._began

    def _depth(self, last_used: int) -> int:
        return max(self._occupancy.tokens_since(self._replica, last_used))

    def _longest_false_run(self, now: float) -> int:
        if now >= self._false_run_at + _FALSE_RUN_COUNTS_FOR_S:
            self._false_run = 0
        return self._false_run


class CountedHits:
    """Makes outcomes from an engine's counter. Where it rose by less than was predicted, the prompts
    that were used longest ago are taken to have missed, as they are the first to be evicted."""

    def __init__(self) -> None:
        self._expected: deque[Outcome] = deque(maxlen=4096)  # bounds it where scrapes fail
        self._earlier = 0  # how many of those had been sent by the last scrape
        self._counter = math.inf
        self._unspent = 0  # hits that may belong to requests which are not judged yet

    def expect(self, predicted: int, last_used: int, stamp: int) -> None:
        self._expected.append(Outcome(predicted, 0, False, last_used, stamp))

    def outcomes(self, hit_tokens: float, waiting: int) -> list[Outcome]:
        """For the requests that the engine has certainly started."""
        rise, self._counter = hit_tokens - self._counter, hit_tokens
        expected, found = self._expected, []
        if rise < 0:  # the first scrape, or a restart
            expected.clear()
            rise = self._earlier = 0
        left = self._unspent + int(rise)
        started = [expected.popleft() for _ in range(self._earlier - waiting)]
        for outcome in sorted(started, key=attrgetter("last_used"), reverse=True):
            found.append(outcome._replace(cached=min(left, outcome.predicted)))
            left -= found[-1].cached
        self._earlier = len(expected)
        self._unspent = min(left, sum(outcome.predicted for outcome in expected))
        return found or [Outcome(0, left - self._unspent, False, 0, 0)] * (left > self._unspent)
