"""An estimate of which replica holds which prefixes, evicted in the order that vLLM evicts.

Chains share one radix tree, so a request costs a step per branch, not one per fingerprint.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from router.prompt.chain import STRIDE, WIDTH
from router.routing.replica import Replica

# An opening is popular once it is in more than 1/N of the last few hundred requests.
_RECENT_REQUESTS = 256
_RECENT_REQUESTS_PER_REPLICA = 8
_MIN_POPULAR_REQUESTS = 4
# It stays so until it has this many holders for each 1/N. More copies would only waste cache.
_HOLDERS_PER_SHARE = 1.5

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
    def __init__(self, stride: int = STRIDE) -> None:
        self.stride = stride
        self._nodes: dict[tuple[_Node | None, bytes], _Node] = {}  # by parent and first fingerprint
        self._caches: dict[Replica, _Cache] = {}
        self._stamp = 0
        self._requests = 0
        self._total_heat = 0.0
        self._cooling = 1 - 1 / _RECENT_REQUESTS

    def set_members(self, replicas: list[Replica]) -> None:
        for replica in self._caches.keys() - replicas:
            self.clear(replica)
        self._caches = {replica: self._caches.get(replica) or _Cache() for replica in replicas}
        recent = max(_RECENT_REQUESTS, _RECENT_REQUESTS_PER_REPLICA * len(replicas))
        self._cooling = 1 - 1 / recent

    def tokens_held(self, replica: Replica) -> int:
        return self._caches[replica].tokens if replica in self._caches else 0

    def match(self, chain: bytes, scale: float = 1.0) -> Match:
        """`scale` is the prompt's own, for a chain that does not follow the engine's tokens."""
        held: dict[Replica, int] = {}
        popular = offset = 0
        threshold = max(_MIN_POPULAR_REQUESTS, self._total_heat / max(1, len(self._caches)))
        node = None
        while node := self._nodes.get((node, chain[offset : offset + WIDTH])):
            offset += _shared_bytes(node.run, chain, offset)
            tokens = int(offset // WIDTH * self.stride * scale)
            held.update(dict.fromkeys(node.holders, tokens))
            if node.heat > threshold and (shares := self._heat(node) / threshold) > 1:
                popular = tokens if len(node.holders) < _HOLDERS_PER_SHARE * shares else popular
            if offset < node.end:
                break
        return Match(held, popular)

    def record(
        self, replica: Replica, chain: bytes, unnamed_tokens: int = 0, *, is_request: bool = False
    ) -> None:
        """Marks `chain` as the replica's latest use. Only a request adds to popularity."""
        cache = self._caches.get(replica)
        if cache is None:
            return
        self._stamp = stamp = self._stamp + 2
        if is_request:
            self._requests += 1
            self._total_heat = self._total_heat * self._cooling + 1
        if unnamed_tokens:
            cache.uses[stamp] = unnamed_tokens
            cache.tokens += unnamed_tokens
        node, offset = None, 0
        while offset < len(chain):
            node = self._descend(node, chain, offset)
            offset = node.end
            if replica in node.holders:
                cache.uses.pop(node, None)
                node.holders[replica] = stamp | _REUSED
            else:
                cache.tokens += len(node.run) // WIDTH * self.stride
                node.holders[replica] = stamp
            if is_request:
                node.heat, node.heated_at = self._heat(node) + 1, self._requests
        if node:
            cache.uses[node] = stamp
        if cache.tokens > replica.cache_tokens:
            self._evict(replica, cache, replica.cache_tokens)

    def take_back(self, replica: Replica, chain: bytes) -> None:
        """Undoes a `record` for a request that never arrived, except what others used too."""
        leaf, offset, strides = None, 0, 0
        while node := self._nodes.get((leaf, chain[offset : offset + WIDTH])):
            if replica not in node.holders or not chain.startswith(node.run, offset):
                return
            leaf, offset = node, offset + len(node.run)
            if not node.holders[replica] & _REUSED:
                strides += len(node.run) // WIDTH
        if leaf and strides and leaf in self._caches[replica].uses:
            self._drop(replica, self._caches[replica], leaf, strides)

    def clear(self, replica: Replica) -> None:
        if cache := self._caches.get(replica):
            self._evict(replica, cache, 0)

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

    def _heat(self, node: _Node) -> float:
        return node.heat * self._cooling ** (self._requests - node.heated_at)

    def _descend(self, parent: _Node | None, chain: bytes, offset: int) -> _Node:
        """The node that continues `chain` at `offset`, made or split to fit."""
        key = parent, chain[offset : offset + WIDTH]
        node = self._nodes.get(key)
        if node is None:
            node = self._nodes[key] = _Node(chain[offset:], parent)
        elif not chain.startswith(node.run, offset):
            node = self._split(node, _shared_bytes(node.run, chain, offset))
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


def _shared_bytes(run: bytes, chain: bytes, offset: int) -> int:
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
