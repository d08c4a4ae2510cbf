"""Chooses a replica and books the request on it in one step. A lease owns the release."""

import heapq
import logging
from collections.abc import Callable, Sequence
from itertools import count
from typing import Protocol

from router.prompt.chain import STRIDE, WIDTH, Prompt
from router.routing.job import Job
from router.routing.misses import CountedHits, Misses, Outcome
from router.routing.occupancy import Match, Occupancy
from router.routing.policies import Choice, Policy, PolicyName, Reason, Tuning, make_policy
from router.routing.protection import Protection
from router.routing.replica import Replica
from router.routing.ring import Ring

log = logging.getLogger(__name__)

# Booked for every request on top of its prompt, so that tiny prompts count as load too.
ANSWER_TOKENS = 128

# A stream whose first token is this much later than twice its prefill time waits for something
# else, such as a download. It then no longer counts as a backlog that others would wait behind.
_OVERDUE_AFTER_S = 2.0


class Listener(Protocol):
    """Hears of every change that other routers should know. A tip is a chain's last fingerprint."""

    def began(self, replica: Replica, prompt: Prompt, waited_s: float) -> None: ...
    def ended(self, replica: Replica, tip: bytes, unnamed_tokens: int) -> None: ...
    def taken_back(self, replica: Replica, tip: bytes) -> None: ...
    def emptied(self, replica: Replica, kept_tokens: int) -> None: ...
    def load_changed(self, replica: Replica) -> None: ...


class Lease:
    """The load that one attempt has booked on one replica."""

    __slots__ = ("_placer", "backlog", "cached", "choice", "deepest", "expected", "indexed",
                 "is_open", "last_used", "passed_over", "prefill", "prompt", "reason", "replica", "stamp")  # fmt: skip

    def __init__(self, placer: "Placer", choice: Choice, prompt: Prompt, indexed: bool) -> None:
        self._placer, self.choice = placer, choice
        self.replica: Replica = choice.replica
        self.reason: Reason = choice.reason
        self.prompt, self.indexed = prompt, indexed
        # Predicted. The last token is always recomputed, and only whole blocks hit.
        is_tiny = prompt.tokens < placer.occupancy.stride
        cached = 0 if is_tiny else min(_hit(self.replica, prompt, choice.held), prompt.tokens - 1)
        self.cached = self.expected = cached - cached % self.replica.block_tokens
        self.deepest = 0  # the most that any replica held. `expected` leaves transfers out.
        self.prefill = prompt.tokens - self.cached  # these two fall as they are released
        self.backlog = 0
        # The occupancy's stamps: of the predicted hit, and its own, or 0 if it is not to be judged.
        self.last_used = self.stamp = 0
        self.passed_over = 0  # replicas that had no room, or were saturated
        self.is_open = True

    def note_passed_over(self, replicas: int, match: Match) -> None:
        self.passed_over = replicas
        if self.reason != "pinned" and self.deepest > max(self.choice.held, match.popular):
            self.reason = "overload"

    def prefilled(self) -> None:
        if self.prefill:
            self._placer.unbook(self, 0, self.prefill, 0)
            self._placer.on_change()

    def receive(self, tokens: int) -> None:
        """The first `tokens` of the prompt are to come from another replica's cache. The reply then
        says nothing of this one's."""
        self.stamp = 0
        if (more := min(tokens, self.prompt.tokens) - self.cached) > 0:
            self.cached += more
            self._placer.spare(self, min(more, self.prefill))

    def close(
        self,
        *,
        arrived: bool = True,
        output_tokens: int = 0,
        now: float | None = None,
        cached_tokens: int | None = None,
    ) -> None:
        """`cached_tokens` is what the reply reported, if it did."""
        if self.is_open:
            self.is_open = False
            self._placer.release(self, arrived, output_tokens, now)
            if arrived and self.stamp:
                replica = self.replica
                replica.replies_count_hits = cached_tokens is not None
                if cached_tokens is not None and (
                    cached_tokens < self.cached or replica.hits_matter
                ):
                    stamps = self.last_used, self.stamp
                    outcome = Outcome(self.cached, cached_tokens, self.prompt.exact, *stamps)
                    self._placer.judge(replica, outcome)
            self._placer.on_change()


class Placer:
    def __init__(
        self,
        policy: PolicyName,
        tuning: Tuning,
        stride: int = STRIDE,
        listener: Listener | None = None,
        on_change: Callable[[], object] = lambda: None,
    ) -> None:
        """`on_change` is called whenever a waiting request may have become able to go on."""
        self.listener, self.on_change = listener, on_change
        self.ring = Ring()
        self.occupancy = Occupancy(stride)
        self.protection = Protection(self.occupancy)
        self.policy: Policy = make_policy(policy, tuning, self.ring, stride)
        self.follows_caches = policy == "warm"
        self.replicas: dict[str, Replica] = {}
        self.least_cache_tokens = 0
        self._has_coarse_hits = False
        self._misses: dict[Replica, Misses] = {}
        self._counted: dict[Replica, CountedHits] = {}
        self._deadlines: list[tuple[float, int, Lease]] = []
        self._order = count()
        self._now = 0.0

    def set_members(self, replicas: list[Replica], leaving: Sequence[Replica] = ()) -> None:
        """Replicas that are `leaving` get no requests, but what their tiers hold stays known."""
        self.replicas = {replica.name: replica for replica in replicas}
        stride = self.occupancy.stride
        self._has_coarse_hits = any(r.checkpoints or r.block_tokens > stride for r in replicas)
        self.least_cache_tokens = min((r.cache_tokens for r in replicas), default=0)
        self.ring.set_members(replicas)
        self.occupancy.set_members(replicas, leaving)
        self._misses = {r: self._misses.get(r) or Misses(r, self.occupancy) for r in replicas}
        self._counted = {r: self._counted.get(r) or CountedHits() for r in replicas}

    def void(self, replica: Replica) -> None:
        """The replica has restarted, so its cache is empty."""
        self.occupancy.clear(replica)
        self.doubt(replica)
        replica.restarts += 1
        if self.listener:
            self.listener.emptied(replica, 0)

    def doubt(self, replica: Replica) -> None:
        """The replica may have dropped its cache, so no request waits for the sake of what is there."""
        self.protection.release_idle(replica)
        if misses := self._misses.get(replica):
            misses.expect_misses()

    def begin(self, replica: Replica, chain: bytes, arrived_at: float) -> int:
        """For a request of any router. Gives what `Occupancy.record` does."""
        last_used = self.protection.begin(replica, chain, arrived_at)
        if last_used and not replica.replies_count_hits:
            self._counted[replica].expect(self.occupancy.hit, last_used, self.occupancy.stamp)
        return last_used

    def judge_by_counter(self, replica: Replica, hit_tokens: float, waiting: int) -> None:
        if counted := self._counted.get(replica):
            outcomes = counted.outcomes(hit_tokens, waiting)
            for outcome in () if replica.replies_count_hits else outcomes:
                self.judge(replica, outcome)

    def judge(self, replica: Replica, outcome: Outcome) -> None:
        if (misses := self._misses.get(replica)) and (stamp := misses.observe(outcome, self._now)):
            kept = self.occupancy.tokens_since(replica, stamp)
            self.occupancy.clear(replica, *kept)
            self.protection.release_idle(replica)
            replica.times_emptied += 1
            log.warning(
                "replica %s has lost prompts that it had; its cache is taken as emptied",
                replica.name,
            )
            if self.listener:
                self.listener.emptied(replica, max(kept))

    def match(self, prompt: Prompt) -> Match:
        """Shared tokens past a hybrid's last checkpoint count half. They are computed again, but
        that leaves a checkpoint for the next request, which no other replica would get."""
        match = self.occupancy.match(prompt.chain, prompt.scale)
        if self._has_coarse_hits:
            for replica, tokens in match.held.items():
                shared = tokens - tokens % replica.block_tokens
                match.held[replica] = (shared + _hit(replica, prompt, shared)) // 2
        return match

    def book(self, job: Job, choice: Choice, now: float) -> Lease:
        """An unindexed prompt takes room in the cache, and no later request can match it. If the
        reply shows no first token, prefill is released when it should have been computed."""
        replica, prompt = choice.replica, job.prompt
        lease = Lease(self, choice, prompt, job.indexed and bool(prompt.chain))
        if lease.indexed:
            arrived_at = job.arrived_at or now
            lease.last_used = self.begin(replica, prompt.chain, arrived_at)
            lease.stamp = self.occupancy.stamp
            if self.listener:
                self.listener.began(replica, prompt, now - arrived_at)
        if lease.prefill:
            wait_s = (replica.prefill + lease.prefill) / replica.prefill_rate
            if job.shows_first_token:
                lease.backlog, wait_s = lease.prefill, 2 * wait_s + _OVERDUE_AFTER_S
            heapq.heappush(self._deadlines, (now + wait_s, next(self._order), lease))
        replica.placed += 1
        # Load is booked last, so that a fault above leaves none without a lease to release it.
        replica.add(1, lease.prefill, prompt.tokens + ANSWER_TOKENS, lease.backlog)
        if self.listener:
            self.listener.load_changed(replica)
        return lease

    def advance(self, now: float) -> None:
        self._now, deadlines = now, self._deadlines
        self.protection.advance(now)
        while deadlines and (deadlines[0][0] <= now or not deadlines[0][2].prefill):
            lease = heapq.heappop(deadlines)[2]
            if lease.backlog:
                self.unbook(lease, 0, 0, 0)
            elif lease.prefill:
                lease.prefilled()

    def unbook(self, lease: Lease, requests: int, prefill: int, tokens: int) -> None:
        """Releases this much of the lease's load, and all of its backlog."""
        lease.replica.add(-requests, -prefill, -tokens, -lease.backlog)
        lease.prefill, lease.backlog = lease.prefill - prefill, 0
        if self.listener:
            self.listener.load_changed(lease.replica)

    def spare(self, lease: Lease, prefill: int) -> None:
        """Releases prefill that the replica will not have to compute. The rest is still to come."""
        backlog = min(prefill, lease.backlog)
        lease.replica.add(0, -prefill, 0, -backlog)
        lease.prefill, lease.backlog = lease.prefill - prefill, lease.backlog - backlog
        if self.listener:
            self.listener.load_changed(lease.replica)

    def release(self, lease: Lease, arrived: bool, output_tokens: int, now: float | None) -> None:
        replica, prompt = lease.replica, lease.prompt
        now = self._now if now is None else now
        self.unbook(lease, 1, lease.prefill, prompt.tokens + ANSWER_TOKENS)
        chain = prompt.chain if lease.indexed else b""
        # One with no tokens did not run the model, whatever usage its reply quoted.
        if not (arrived and prompt.tokens):
            if chain:
                self.protection.take_back(replica, chain)
                if self.listener:
                    self.listener.taken_back(replica, chain[-WIDTH:])
            return
        # vLLM frees a request's blocks when it ends, and caches the full ones, output and all.
        named = len(chain) // WIDTH * self.occupancy.stride
        block = replica.block_tokens
        unnamed = max(0, (prompt.tokens + output_tokens) // block * block - named)
        self.protection.end(replica, chain, unnamed, now)
        if self.listener:
            self.listener.ended(replica, chain[-WIDTH:], unnamed)


def _hit(replica: Replica, prompt: Prompt, shared: int) -> int:
    if not (shared and replica.checkpoints):
        return shared
    hit = replica.checkpoints.hit(prompt.chain, int(shared / prompt.scale))
    return min(shared, int(hit * prompt.scale))
