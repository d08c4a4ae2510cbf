"""Records each request in the occupancy, and counts each replica's protected tokens.

Tokens are protected while a request uses them, and for the model's keep time afterwards. They
belong to the latest request that used them, so text that requests share is counted once.
"""

import heapq
from collections import defaultdict
from typing import NamedTuple

from router.prompt.chain import WIDTH
from router.routing.occupancy import Occupancy
from router.routing.pauses import Pauses
from router.routing.replica import Replica

SHORT = 1 / 64  # of a GPU's cache. Shorter prompts are cheap to compute, and are never held.


class _Running(NamedTuple):
    chain: bytes
    stamp: int
    requests: int  # that have this very prompt


class Protection:
    def __init__(self, occupancy: Occupancy) -> None:
        self.pauses: defaultdict[str, Pauses] = defaultdict(Pauses)  # by base model
        self._occupancy = occupancy
        # By last fingerprint, which is all that a peer sends when a request ends. Oldest first.
        self._running: defaultdict[Replica, dict[bytes, _Running]] = defaultdict(dict)
        self._tokens: dict[int, int] = {}  # by the occupancy's stamp of the use that they belong to
        self._lapses: list[tuple[float, int, Replica]] = []

    def begin(self, replica: Replica, chain: bytes, arrived_at: float) -> int:
        """Gives what `Occupancy.record` does."""
        if self._is_long(replica, chain):
            self.pauses[replica.model].arrived(chain, arrived_at)
        last_used = self._record(replica, chain, 0, is_request=True)
        running, requests = self._running[replica], 1
        if twin := running.get(tip := chain[-WIDTH:]):
            requests += twin.requests
            self._lapse(replica, twin.stamp)
        running[tip] = _Running(chain, self._occupancy.stamp, requests)
        return last_used

    def end(self, replica: Replica, chain: bytes, unnamed_tokens: int, now: float) -> None:
        """The last fingerprint will do for `chain`."""
        chain, pauses = self._stop(replica, chain), self.pauses[replica.model]
        if self._is_long(replica, chain):
            pauses.ended(chain, self._tokens_of(chain), now)
        self._record(replica, chain, unnamed_tokens, is_request=False)
        if pauses.keep_s:
            heapq.heappush(self._lapses, (now + pauses.keep_s, self._occupancy.stamp, replica))

    def take_back(self, replica: Replica, chain: bytes) -> None:
        """For a request that never arrived. The last fingerprint will do for `chain`."""
        self._occupancy.take_back(replica, self._stop(replica, chain))

    def advance(self, now: float) -> None:
        while self._lapses and self._lapses[0][0] <= now:
            _, stamp, replica = heapq.heappop(self._lapses)
            self._lapse(replica, stamp)

    def release_idle(self, replica: Replica) -> None:
        """Its cache is gone, so only running requests have anything to protect."""
        for _, stamp, holder in self._lapses:
            if holder is replica:
                self._lapse(replica, stamp)

    def drop_orphans(self) -> None:
        """Forgets requests whose end was never heard of, as when their router died."""
        for replica, running in list(self._running.items()):
            for tip in list(running)[: max(0, len(running) - replica.booked)]:
                self._lapse(replica, running.pop(tip).stamp)
            if not running:
                del self._running[replica]

    def conversations(self, now: float) -> int:
        """Those with long prompts that are running, or are between turns and still protected."""
        return sum(pauses.pausing(now) for pauses in self.pauses.values()) + sum(
            self._is_long(replica, request.chain)
            for replica, running in self._running.items()
            for request in running.values()
            if self.pauses[replica.model].keep_s
        )

    def _record(self, replica: Replica, chain: bytes, unnamed_tokens: int, is_request: bool) -> int:
        if not self.pauses[replica.model].keep_s:
            return self._occupancy.record(replica, chain, unnamed_tokens, is_request)
        taken: dict[int, int] = {}
        last_used = self._occupancy.record(replica, chain, unnamed_tokens, is_request, taken)
        tokens = self._tokens[self._occupancy.stamp] = self._tokens_of(chain) + unnamed_tokens
        for stamp in taken.keys() & self._tokens.keys():
            moved = min(taken[stamp], self._tokens[stamp])
            self._tokens[stamp] -= moved
            tokens -= moved
        replica.protected_tokens += tokens
        return last_used

    def _stop(self, replica: Replica, chain: bytes) -> bytes:
        """Gives the whole chain, or none if only its end is known."""
        running, tip = self._running[replica], chain[-WIDTH:]
        if not (request := running.pop(tip, None)):
            return chain if len(chain) > WIDTH else b""
        if request.requests > 1:
            running[tip] = request._replace(requests=request.requests - 1)
        else:
            self._lapse(replica, request.stamp)
        return request.chain

    def _lapse(self, replica: Replica, stamp: int) -> None:
        replica.protected_tokens -= self._tokens.pop(stamp, 0)

    def _tokens_of(self, chain: bytes) -> int:
        return len(chain) // WIDTH * self._occupancy.stride

    def _is_long(self, replica: Replica, chain: bytes) -> bool:
        strides = len(chain) // WIDTH
        return strides > 1 and strides * self._occupancy.stride > SHORT * replica.cache_tokens
