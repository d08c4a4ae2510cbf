"""Chooses a replica and books the request on it in one step. A lease owns the release."""

import heapq
from collections.abc import Callable, Sequence
from itertools import count
from typing import Protocol

from router.prompt.chain import STRIDE, WIDTH, Prompt
from router.routing.occupancy import Occupancy
from router.routing.policies import Choice, Policy, PolicyName, Reason, Tuning, make_policy
from router.routing.replica import Replica
from router.routing.ring import Ring

# Booked for every request on top of its prompt, so that tiny prompts count as load too.
ANSWER_TOKENS = 128


class Listener(Protocol):
    """Hears of every change that other routers should know."""

    def recorded(self, replica: Replica, chain: bytes, unnamed_tokens: int) -> None: ...
    def taken_back(self, replica: Replica, chain: bytes) -> None: ...
    def voided(self, replica: Replica) -> None: ...
    def load_changed(self, replica: Replica) -> None: ...


class Lease:
    __slots__ = (
        "_placer",
        "cached",
        "indexed",
        "is_guessed",
        "is_open",
        "prefill",
        "prompt",
        "reason",
        "replica",
    )

    def __init__(
        self, placer: "Placer", choice: Choice, prompt: Prompt, held: int, indexed: bool
    ) -> None:
        self._placer = placer
        self.replica: Replica = choice.replica
        self.reason: Reason = choice.reason
        self.prompt = prompt
        self.indexed = indexed
        # Predicted. The last token is always recomputed.
        self.cached = 0 if prompt.tokens < placer.occupancy.stride else min(held, prompt.tokens - 1)
        self.prefill = prompt.tokens - self.cached
        self.is_guessed = False
        self.is_open = True

    def prefilled(self) -> None:
        if self.prefill:
            self._placer.unbook(self, 0, 0)
            self._placer.on_room()

    def close(self, *, arrived: bool = True, output_tokens: int = 0) -> None:
        if self.is_open:
            self.is_open = False
            self._placer.release(self, arrived, output_tokens)
            self._placer.on_room()


class Placer:
    def __init__(self, policy: PolicyName, tuning: Tuning, stride: int = STRIDE) -> None:
        self.ring = Ring()
        self.occupancy = Occupancy(stride)
        self.policy: Policy = make_policy(policy, tuning, self.ring, stride)
        self.listener: Listener | None = None
        self.on_room: Callable[[], None] = lambda: None  # called when some load has been released
        self.replicas: dict[str, Replica] = {}
        self._estimates: list[tuple[float, int, Lease]] = []
        self._order = count()

    def set_members(self, replicas: list[Replica]) -> None:
        self.replicas = {replica.name: replica for replica in replicas}
        self.ring.set_members(replicas)
        self.occupancy.set_members(replicas)

    def void(self, replica: Replica) -> None:
        """The replica has restarted, so its cache is empty."""
        self.occupancy.clear(replica)
        if self.listener:
            self.listener.voided(replica)

    def choose(self, prompt: Prompt, candidates: Sequence[Replica]) -> tuple[Choice, int]:
        """The policy's choice, and the tokens of the prompt that it holds."""
        match = self.occupancy.match(prompt.chain)
        choice = self.policy(prompt, match, candidates)
        return choice, match.held.get(choice.replica, 0)

    def book(
        self, prompt: Prompt, choice: Choice, held: int, *, indexed: bool, guess_at: float | None
    ) -> Lease:
        """An unindexed prompt takes room in the cache, and no later request can match it.

        Give `guess_at`, the time now, for a reply that shows no first token. Its prefill is then
        released when it should have been computed.
        """
        replica = choice.replica
        lease = Lease(self, choice, prompt, held, indexed and bool(prompt.chain))
        if lease.indexed:
            self.occupancy.record(replica, prompt.chain, is_request=True)
            if self.listener:
                self.listener.recorded(replica, prompt.chain, 0)
        if guess_at is not None:
            lease.is_guessed = True
            done_at = guess_at + (replica.prefill + lease.prefill) / replica.prefill_rate
            heapq.heappush(self._estimates, (done_at, next(self._order), lease))
        # Load is booked last, so that a fault above leaves none without a lease to release it.
        replica.add(1, lease.prefill, prompt.tokens + ANSWER_TOKENS, lease.is_guessed)
        if self.listener:
            self.listener.load_changed(replica)
        return lease

    def advance(self, now: float) -> None:
        while self._estimates and (self._estimates[0][0] <= now):
            heapq.heappop(self._estimates)[2].prefilled()

    def unbook(self, lease: Lease, requests: int, tokens: int) -> None:
        """Releases what is left of the lease's prefill, with these requests and tokens."""
        lease.replica.add(-requests, -lease.prefill, -tokens, lease.is_guessed)
        lease.prefill = 0
        if self.listener:
            self.listener.load_changed(lease.replica)

    def release(self, lease: Lease, arrived: bool, output_tokens: int) -> None:
        replica, prompt = lease.replica, lease.prompt
        self.unbook(lease, 1, prompt.tokens + ANSWER_TOKENS)
        chain = prompt.chain if lease.indexed else b""
        if not arrived:
            if chain:
                self.occupancy.take_back(replica, chain)
                if self.listener:
                    self.listener.taken_back(replica, chain)
            return
        replica.note_finished()
        # vLLM frees a request's blocks when it ends, and caches the full ones, output and all.
        named = len(chain) // WIDTH * self.occupancy.stride
        block = replica.block_tokens
        unnamed = max(0, (prompt.tokens + output_tokens) // block * block - named)
        self.occupancy.record(replica, chain, unnamed)
        if self.listener and unnamed:
            self.listener.recorded(replica, b"", unnamed)
