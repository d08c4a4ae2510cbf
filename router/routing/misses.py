"""Corrects the record of a replica's cache from the hits that were predicted and did not come.

A cache can be emptied with no sign in the metrics, as after an update of the weights. Prompts that
were used too lately to have been evicted then miss one after another. One miss proves little, since
a request may have skipped the cache, or the one before it may have been aborted. So it takes a run
of misses with no hit between them, and a longer run where shorter ones have proved false. A full
engine preempts requests and evicts their blocks at once, so its misses are no evidence.

A tier of unknown size is taken to be large. Its size then falls to the depth at which prompts miss,
and creeps back up while they hit.
"""

import math
from typing import NamedTuple

from router.routing.occupancy import Occupancy
from router.routing.replica import Replica

_LEAST_TOKENS = 128  # a smaller hit says nothing either way
_LEAST_LOSS = 512  # tokens, or half of the hit. Less than that may be rounding.
_RUN = 3
_FALSE_RUN_COUNTS_FOR_S = 300.0
_RECENT = 0.75  # of a cache. A prompt with more than this on top of it may have been evicted.
_BUSY = 0.5  # of the GPU's cache, in flight
_REPLIES_PER_RUN = 256  # that may bear on neither side, before the run is given up
_SHRUNK, _GROWN = 0.9, 1.002


class Outcome(NamedTuple):
    """What a reply showed of a predicted hit. Stamps are the occupancy's."""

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
        self.has_hit = False
        self._run: list[int] = []  # when each prompt that missed was last used
        self._began = self._replies = 0  # the stamp of the run's first request, and replies since
        self._false_run, self._false_run_at = 0, -math.inf
        self._deep: list[tuple[int, int]] = []  # last use and depth of misses in an assumed tier

    def observe(self, outcome: Outcome, now: float) -> int | None:
        """If the cache has been emptied, gives the stamp from which the record still holds."""
        replica, emptied_before = self._replica, None
        if outcome.predicted >= _LEAST_TOKENS and outcome.last_used:
            allowed = outcome.predicted // 2
            if outcome.is_exact:
                allowed = min(allowed, max(_LEAST_LOSS, 2 * replica.block_tokens))
            if outcome.predicted - outcome.cached <= allowed:
                self._note_hit(outcome, now)
            elif self.has_hit:
                emptied_before = self._note_miss(outcome, now)
        self._replies += 1
        if self._replies > _REPLIES_PER_RUN:
            self._run.clear()
        replica.hits_matter = bool(self._run) or not self.has_hit
        return emptied_before

    def _note_hit(self, outcome: Outcome, now: float) -> None:
        self.has_hit = True
        if self._run and outcome.last_used < self._began < outcome.stamp:
            if len(self._run) >= self._longest_false_run(now):
                self._false_run, self._false_run_at = len(self._run), now
            self._run.clear()
        if self._replica.offload_is_assumed:
            # What is newer than a prompt that hit cannot have been evicted.
            self._deep = [miss for miss in self._deep if miss[0] < outcome.last_used]
            self._replica.correct_offload(math.ceil(_GROWN * self._replica.offload_tokens))

    def _note_miss(self, outcome: Outcome, now: float) -> int | None:
        replica, occupancy = self._replica, self._occupancy
        if replica.offload_is_assumed:
            self._note_depth(outcome.last_used)
        gpu_tokens = replica.cache_tokens or replica.capacity_tokens
        if replica.has_queue or replica.tokens > _BUSY * gpu_tokens:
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
        # Every prompt of the run must be recent. Running requests keep their blocks, however old.
        oldest = min(self._run)
        depth = max(occupancy.tokens_since(replica, oldest)) + replica.tokens
        if depth > _RECENT * size:
            self._run.remove(oldest)
            return None
        self._run.clear()
        self._deep.clear()
        self.has_hit = False
        replica.correct_offload(None)
        return self._began

    def _note_depth(self, last_used: int) -> None:
        self._deep.append((last_used, self._occupancy.tokens_since(self._replica, last_used)[1]))
        if len(self._deep) >= _RUN:
            deepest = max(depth for _, depth in self._deep)
            self._replica.correct_offload(min(self._replica.offload_tokens, int(_SHRUNK * deepest)))
            self._deep.clear()

    def _longest_false_run(self, now: float) -> int:
        return self._false_run if now < self._false_run_at + _FALSE_RUN_COUNTS_FOR_S else 0
