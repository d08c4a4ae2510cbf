"""An estimate of which replica holds which prefixes, evicted in the order that vLLM evicts.

Chains share one radix tree, so a request costs a step per branch, not one per fingerprint.

Replicas that offload their cache are in a second tree too, which is sized by that tier. vLLM copies
a prompt there as it computes it, and leaves output out, so each tier evicts by itself.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from router.prompt.chain import STRIDE, WIDTH
from router.routing.replica import Replica

# An opening is popular once it is in more than 1/N of the last few hundred requests.
_RECENT_REQUESTS = 256
_RECENT_REQUESTS_PER_REPLICA = 8
_MIN_POPULAR_REQUESTS = 4
# It stays so until it has this many holders for each 1/N. More copies would only waste cache.
_HOLDERS_PER_SHARE = 1.5

# Saving or clearing a record is one step, and a large tier can hold very many short prompts.
_MOST_OFFLOADED_USES = 6000

_REUSED = 1  # stamps are even; a holder's has this bit once a second use has passed through


class _Node:
    """A run of fingerprints that no known chain leaves midway."""

    __slots__ = ("end", "heat", "heated_at", "holders", "parent", "run")

    def __init__(self, run: bytes, parent: "_Node | None") -> None:
        self.run = run
        self.parent = parent
        self.end: int = (parent.end if parent else 0) + len(run)  # offset in the chain
        # Each holder's last use. Whoever holds a node holds its ancestors, as recently or more.
        self.holders: dict[Replica, int] = {}
        self.heat = 0.0
        self.heated_at = 0


class _Cache:
    """One replica's uses, oldest first: a chain's last node, or tokens we cannot name."""

    __slots__ = ("tokens", "uses")

    def __init__(self) -> None:
        self.uses: OrderedDict[_Node | int, int] = OrderedDict()  # node: stamp, or stamp: tokens
        self.tokens = 0


class Match(NamedTuple):
    held: dict[Replica, int]  # tokens of the prompt that each replica holds
    popular: int  # tokens of its opening that have too few holders for their traffic
    offloaded: Mapping[Replica, int] | None = None  # of those held, how many are not on the GPU


class Snapshot(NamedTuple):
    """One replica's cache, with each shared run written once."""

    runs: list[tuple[int, bytes]]  # index of the parent run or -1, and the fingerprints
    uses: list[int]  # oldest first: the index of a chain's last run, or minus unnamed tokens

    def replay(self) -> Iterator[tuple[bytes, int]]:
        """The chain and unnamed tokens of each use."""
        chains: list[bytes] = []
        for parent, run in self.runs:
            chains.append(chains[parent] + run if parent >= 0 else run)
        for use in self.uses:
            yield (chains[use], 0) if use >= 0 else (b"", -use)


class Occupancy:
    def __init__(self, stride: int = STRIDE, is_tier: bool = False) -> None:
        self.stride = stride
        self.stamp = 0  # of the latest use
        self.hit = 0  # the tokens that the latest request was expected to reuse
        self._is_tier = is_tier
        self._tier: Occupancy | None = None  # while any replica has one
        self._nodes: dict[tuple[_Node | None, bytes], _Node] = {}  # by parent and first fingerprint
        self._caches: dict[Replica, _Cache] = {}
        self._requests = 0
        self._total_heat = 0.0
        self._cooling = 1 - 1 / _RECENT_REQUESTS

    def set_members(self, replicas: list[Replica], leaving: Sequence[Replica] = ()) -> None:
        """The tiers of replicas that are `leaving` stay known, as others may still read them."""
        for replica in self._caches.keys() - replicas:
            self._evict(replica, self._caches[replica], 0)
        self._caches = {replica: self._caches.get(replica) or _Cache() for replica in replicas}
        if not self._is_tier:
            self._set_tiers([r for r in (*replicas, *leaving) if r.offload_tokens])
        recent = max(_RECENT_REQUESTS, _RECENT_REQUESTS_PER_REPLICA * len(replicas))
        self._cooling = 1 - 1 / recent

    def tokens_held(self, replica: Replica) -> int:
        return self._caches[replica].tokens if replica in self._caches else 0

    def tokens_offloaded(self, replica: Replica) -> int:
        return self._tier.tokens_held(replica) if self._tier else 0

    def tokens_since(self, replica: Replica, stamp: int) -> tuple[int, int]:
        """How much has been used from that stamp on: on the GPU, and in the tier."""
        return self._since(replica, stamp), self._tier._since(replica, stamp) if self._tier else 0

    def offloaded(self, chain: bytes, scale: float = 1.0) -> dict[Replica, int]:
        """Tokens of the prompt in each replica's tier, whether or not its GPU has them too."""
        return self._tier.match(chain, scale).held if self._tier else {}

    def match(self, chain: bytes, scale: float = 1.0) -> Match:
        """`scale` is the prompt's own, for a chain that does not follow the engine's tokens."""
        held: dict[Replica, int] = {}
        popular = offset = 0
        threshold = max(_MIN_POPULAR_REQUESTS, self._total_heat / max(1, len(self._caches)))
        node = None
        while node := self._nodes.get((node, chain[offset : offset + WIDTH])):
            offset += shared_bytes(node.run, chain, offset)
            tokens = int(offset // WIDTH * self.stride * scale)
            held.update(dict.fromkeys(node.holders, tokens))
            if node.heat > threshold and (shares := self._heat(node) / threshold) > 1:
                popular = tokens if len(node.holders) < _HOLDERS_PER_SHARE * shares else popular
            if offset < node.end:
                break
        if not self._tier:
            return Match(held, popular)
        offloaded = {}
        for replica, tokens in self.offloaded(chain, scale).items():
            if (more := tokens - held.get(replica, 0)) > 0:
                held[replica], offloaded[replica] = tokens, more
        return Match(held, popular, offloaded)

    def record(
        self,
        replica: Replica,
        chain: bytes,
        unnamed_tokens: int = 0,
        is_request: bool = False,
        taken: dict[int, int] | None = None,
    ) -> int:
        """Marks `chain` as the replica's latest use. Only a request adds to popularity.

        Gives the earlier stamp of the last part that the replica already held, or 0. `taken` is
        filled with the tokens that it held, in its largest tier, by their earlier stamps.
        """
        self.stamp = stamp = self.stamp + 2
        cache = self._caches.get(replica)
        if cache is None:
            return 0
        if is_request:
            self._requests += 1
            self._total_heat = self._total_heat * self._cooling + 1
        if unnamed_tokens:
            cache.uses[stamp] = unnamed_tokens
            cache.tokens += unnamed_tokens
        node, offset, last_used, shared = None, 0, 0, 0
        is_largest = self._is_largest(replica)
        while offset < len(chain):
            node = self._descend(node, chain, offset)
            offset = node.end
            if replica in node.holders:
                cache.uses.pop(node, None)
                last_used, shared = node.holders[replica], offset
                node.holders[replica] = stamp | _REUSED
                if taken is not None and is_largest:
                    tokens = len(node.run) // WIDTH * self.stride
                    taken[last_used & ~_REUSED] = taken.get(last_used & ~_REUSED, 0) + tokens
            else:
                cache.tokens += len(node.run) // WIDTH * self.stride
                node.holders[replica] = stamp
            if is_request:
                node.heat, node.heated_at = self._heat(node) + 1, self._requests
        if node:
            cache.uses[node] = stamp
        self.hit = shared // WIDTH * self.stride
        if is_largest and (checkpoints := replica.checkpoints):
            if is_request:
                self.hit = checkpoints.begin(chain, self.hit, stamp)
            checkpoints.keep_end(chain, stamp)
        if self._is_tier and len(cache.uses) > _MOST_OFFLOADED_USES:
            oldest = next(iter(cache.uses))
            assert isinstance(oldest, _Node)  # a tier has no unnamed tokens
            self._drop(replica, cache, oldest, oldest.end // WIDTH)
        size = replica.offload_tokens if self._is_tier else replica.cache_tokens
        if cache.tokens > (size := min(size, replica.capacity_tokens)):
            self._evict(replica, cache, size)
        if (tier := self._tier) and chain:
            tier.stamp = stamp - 2
            if in_tier := tier.record(replica, chain, 0, is_request, taken):
                self.hit = self.hit if is_largest else tier.hit
                return min(in_tier, last_used or in_tier)  # the deeper part is the older
        return last_used

    def record_offloaded(self, replica: Replica, chain: bytes) -> None:
        """Marks a use in the replica's tier alone."""
        if self._tier:
            self._tier.stamp, self.stamp = self.stamp, self.stamp + 2
            self._tier.record(replica, chain)

    def take_back(self, replica: Replica, chain: bytes) -> None:
        """Undoes a `record` for a request that never arrived, except what others used too."""
        if self._tier:
            self._tier.take_back(replica, chain)
        leaf, offset, strides = None, 0, 0
        while node := self._nodes.get((leaf, chain[offset : offset + WIDTH])):
            if replica not in node.holders or not chain.startswith(node.run, offset):
                return
            leaf, offset = node, offset + len(node.run)
            if not node.holders[replica] & _REUSED:
                strides += len(node.run) // WIDTH
        if leaf and strides and leaf in self._caches[replica].uses:
            self._drop(replica, self._caches[replica], leaf, strides)

    def clear(self, replica: Replica, kept: int = 0, kept_offloaded: int = 0) -> None:
        """Forgets all but so many of the most recently used tokens."""
        if cache := self._caches.get(replica):
            self._evict(replica, cache, kept)
        if self._tier:
            self._tier.clear(replica, kept_offloaded)

    def snapshot_offloaded(self, replica: Replica) -> Snapshot:
        if not self._tier or replica not in self._tier._caches:
            return Snapshot([], [])
        return self._tier.snapshot(replica)

    def snapshot(self, replica: Replica) -> Snapshot:
        snapshot = Snapshot([], [])
        indexes: dict[_Node | None, int] = {None: -1}
        for use, tokens in self._caches[replica].uses.items():
            if isinstance(use, int):
                snapshot.uses.append(-tokens)
                continue
            path: list[_Node] = []
            node: _Node | None = use
            while node and node not in indexes:
                path.append(node)
                node = node.parent
            for node in reversed(path):
                indexes[node] = len(snapshot.runs)
                snapshot.runs.append((indexes[node.parent], node.run))
            snapshot.uses.append(indexes[use])
        return snapshot

    def _is_largest(self, replica: Replica) -> bool:
        return self._is_tier == (replica.offload_tokens > replica.cache_tokens)

    def _set_tiers(self, replicas: list[Replica]) -> None:
        if not replicas:
            self._tier = None
            return
        self._tier = tier = self._tier or Occupancy(self.stride, is_tier=True)
        new = [r for r in replicas if r not in tier._caches and r in self._caches]
        tier.set_members(replicas)
        # A tier that has only now shown itself was there all along.
        for replica in new:
            for chain, _ in self.snapshot(replica).replay():
                self.record_offloaded(replica, chain)

    def _since(self, replica: Replica, stamp: int) -> int:
        cache, tokens = self._caches.get(replica), 0
        for use, value in reversed(cache.uses.items()) if cache else ():
            if (use if isinstance(use, int) else value) < stamp & ~_REUSED:
                break
            if isinstance(use, int):
                tokens += value
                continue
            node: _Node | None = use
            while node and node.holders[replica] & ~_REUSED == value:
                tokens += len(node.run) // WIDTH * self.stride
                node = node.parent
        return tokens

    def _heat(self, node: _Node) -> float:
        return node.heat * self._cooling ** (self._requests - node.heated_at)

    def _descend(self, parent: _Node | None, chain: bytes, offset: int) -> _Node:
        """The node that continues `chain` at `offset`, made or split to fit."""
        key = parent, chain[offset : offset + WIDTH]
        node = self._nodes.get(key)
        if node is None:
            node = self._nodes[key] = _Node(chain[offset:], parent)
        elif not chain.startswith(node.run, offset):
            node = self._split(node, shared_bytes(node.run, chain, offset))
        return node

    def _split(self, tail: _Node, at: int) -> _Node:
        """Returns the new head. The tail keeps its identity, since uses point at it."""
        head = _Node(tail.run[:at], tail.parent)
        head.holders, head.heat, head.heated_at = tail.holders.copy(), tail.heat, tail.heated_at
        tail.run, tail.parent = tail.run[at:], head
        self._nodes[head.parent, head.run[:WIDTH]] = head
        self._nodes[head, tail.run[:WIDTH]] = tail
        return head

    def _evict(self, replica: Replica, cache: _Cache, limit: int) -> None:
        while (excess := cache.tokens - limit) > 0:
            oldest = next(iter(cache.uses))
            if isinstance(oldest, int):
                cache.tokens -= cache.uses.pop(oldest)
            elif kept := self._drop(replica, cache, oldest, -(-excess // self.stride)):
                cache.uses.move_to_end(kept, last=False)
        if replica.checkpoints and self._is_largest(replica):
            use, value = next(iter(cache.uses.items()), (None, math.inf))
            replica.checkpoints.drop_before(use if isinstance(use, int) else value)

    def _drop(self, replica: Replica, cache: _Cache, leaf: _Node, strides: int) -> _Node | None:
        """Frees a use from its tail, up to what later uses share. Returns its new last node."""
        stamp = cache.uses.pop(leaf)
        node: _Node | None = leaf
        while node and node.holders[replica] & ~_REUSED == stamp:
            if strides <= 0:
                cache.uses[node] = stamp
                return node
            if len(node.run) > strides * WIDTH:
                self._split(node, len(node.run) - strides * WIDTH)
            strides -= len(node.run) // WIDTH
            cache.tokens -= len(node.run) // WIDTH * self.stride
            del node.holders[replica]
            if not node.holders:
                del self._nodes[node.parent, node.run[:WIDTH]]
            node = node.parent
        return None


def shared_bytes(run: bytes, chain: bytes, offset: int) -> int:
    if chain.startswith(run, offset):
        return len(run)
    # Each fingerprint covers all before it, so equal ones can be found by bisection.
    low, high = 1, min(len(run), len(chain) - offset) // WIDTH
    while low < high:
        end = (middle := (low + high + 1) // 2) * WIDTH
        if run[end - WIDTH : end] == chain[offset + end - WIDTH : offset + end]:
            low = middle
        else:
            high = middle - 1
    return low * WIDTH
