"""Gives each uncached token of a request a cause, from what its cache space has sent before.

    0 ....... cached ....... shared ....... repeated ....... the prompt's end
              evicted, moved or     model, tools, system      new
              replica_restarted     or messages changed

`shared` is the longest start that any earlier prompt had. `repeated` is how far that would have gone
if nothing earlier in the prompt had changed. Only hashes are kept, and only the most recent.
"""

from collections import deque
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

import msgspec

from router.prompt.chain import STRIDE, WIDTH
from router.prompt.outline import Outline
from router.routing.occupancy import shared_bytes
from router.routing.replica import Replica

CAUSES = ("new", "model_changed", "tools_changed", "system_changed", "messages_changed", "evicted",
          "moved", "replica_restarted")  # fmt: skip

_KEPT_TURNS = _KEPT_PIECES = 100_000  # at least, and at most twice as many
_KEPT_RUN_BYTES, _BYTES_PER_RUN = 32 << 20, 200
_MOST_PENDING = 256
_COUNT_ERROR = 0.2  # of a length that is worked out from characters

_K = TypeVar("_K")
_V = TypeVar("_V")


class _Recent(Generic[_K, _V]):
    """Two generations of a dict. Dropping the older whole costs less than an order of use does."""

    def __init__(self, size: int) -> None:
        self.new: dict[_K, _V] = {}
        self._old: dict[_K, _V] = {}
        self._size, self._used = size, 0

    def get(self, key: _K) -> _V | None:
        return self.new.get(key) or self._old.get(key)

    def swap_all(self, keys: list[_K], value: _V) -> list[_V]:
        """Gives the values that they had."""
        found = list(filter(None, map(self.new.get, keys, map(self._old.get, keys))))
        before = len(self.new)
        self.new.update(dict.fromkeys(keys, value))
        self._count(len(self.new) - before)
        return found

    def put(self, key: _K, value: _V, size: int = 1) -> None:
        self.new[key] = value
        self._count(size)

    def _count(self, size: int) -> None:
        self._used += size
        if self._used > self._size:
            self._old, self.new, self._used = self.new, {}, 0


class Sent(msgspec.Struct, array_like=True, gc=False):
    """An earlier request."""

    model: int
    tools: int
    system: int
    strides: int
    mark: bytes  # its last fingerprint but one, since a next turn may render the very end otherwise
    replica: str
    restarts: int

    def is_start_of(self, chain: bytes) -> bool:
        return chain.startswith(self.mark, max(0, self.strides - 2) * WIDTH)

    def change_in(self, outline: Outline, shared: int) -> str:
        if outline.model != self.model:
            return "model_changed"
        if outline.tools != self.tools:
            return "tools_changed"
        is_in_head = shared + STRIDE < (1 - _COUNT_ERROR) * outline.head_tokens
        return (
            "system_changed" if outline.system != self.system or is_in_head else "messages_changed"
        )


class Finding(NamedTuple):
    """Lengths are in the chain's tokens."""

    sent: Sent
    shared: int
    source: Sent | None  # the last request that had the shared start
    repeated: int = 0
    change: str = ""


class Case(msgspec.Struct, gc=False):
    chain: bytes
    outline: Outline
    replica: str
    restarts: int
    finding: Finding | None = None


class History:
    """Requests are only queued as they begin, and are compared later, in order."""

    def __init__(self) -> None:
        self._pending: deque[Case] = deque()
        self._turns = _Recent[int, Sent](_KEPT_TURNS)
        self._pieces = _Recent[int, Sent](_KEPT_PIECES)
        # A radix tree of chains: each run of fingerprints, by its first.
        self._runs = _Recent[bytes, tuple[bytes, Sent]](_KEPT_RUN_BYTES)
        self.named = _Recent[int, Sent](_KEPT_TURNS)  # by a digest of its reply's id

    def begin(self, replica: Replica, chain: bytes, outline: Outline) -> Case:
        self._pending.append(case := Case(chain, outline, replica.name, replica.restarts))
        if len(self._pending) > _MOST_PENDING:
            self._compare(self._pending.popleft())
        return case

    def finding(self, case: Case) -> Finding:
        while case.finding is None:
            self._compare(self._pending.popleft())
        return case.finding

    def _compare(self, case: Case) -> None:
        chain, outline = case.chain, case.outline
        strides, mark = len(chain) // WIDTH, chain[-2 * WIDTH :][:WIDTH]
        sent = Sent(
            outline.model, outline.tools, outline.system, strides, mark, case.replica, case.restarts
        )
        before = self._turns.get(outline.last_turn) if outline.last_turn else None
        again = self._turns.get(outline.turn)
        if outline.turn:
            self._turns.put(outline.turn, sent)
        for earlier in (again, before):
            if earlier and earlier.is_start_of(chain):
                case.finding = Finding(sent, STRIDE * min(strides, earlier.strides), earlier)
                return
        shared, source = self._walk(chain, sent)
        repeated, relative = self._repeated_pieces(outline, sent, source)
        if repeated <= (1 + _COUNT_ERROR) * shared + 2 * STRIDE:
            repeated = 0
        if before and STRIDE * before.strides > max(repeated, shared + 2 * STRIDE):
            repeated, relative = STRIDE * before.strides, before
        change = relative.change_in(outline, shared) if relative and repeated else ""
        case.finding = Finding(sent, shared, source, int(repeated), change)

    def _walk(self, chain: bytes, sent: Sent) -> tuple[int, Sent | None]:
        """Adds the chain to the tree, and gives how much of it was there."""
        runs, offset, source = self._runs, 0, None
        while found := runs.get(key := chain[offset : offset + WIDTH]):
            run, source = found
            runs.put(key, (run, sent), 0 if key in runs.new else len(run) + _BYTES_PER_RUN)
            offset += shared_bytes(run, chain, offset)
        if rest := chain[offset:]:
            runs.put(key, (rest, sent), len(rest) + _BYTES_PER_RUN)
        return offset // WIDTH * STRIDE, source

    def _repeated_pieces(
        self, outline: Outline, sent: Sent, source: Sent | None
    ) -> tuple[float, Sent | None]:
        """The tokens of the pieces that were sent before, and the request that had the last."""
        pieces, tokens, relative, groups = self._pieces, 0.0, None, outline.opening
        if source and (source.model, source.tools, source.system) == (
            sent.model,
            sent.tools,
            sent.system,
        ):
            tokens, relative = outline.head_tokens, source
        else:
            groups = outline.head + groups
        for each, hashes in groups:
            if seen := pieces.swap_all(hashes, sent):
                # Half of a piece more, for the text around the change.
                tokens, relative = tokens + each * (len(seen) + 0.5), seen[-1]
        return tokens, relative


def has_restarted(sent: Sent, replicas: Mapping[str, Replica]) -> bool:
    """Or has left the fleet."""
    return sent.replica not in replicas or replicas[sent.replica].restarts > sent.restarts


def split(prompt: int, cached: int, ends: list[tuple[str, int]]) -> tuple[tuple[str, int], ...]:
    """`ends` has each cause, and the token up to which it holds. What is left is new."""
    causes: dict[str, int] = {}
    for cause, end in ends:
        if (tokens := min(end, prompt) - cached) >= STRIDE:  # less than that is rounding
            causes[cause] = causes.get(cause, 0) + tokens
            cached += tokens
    if prompt > cached:
        causes["new"] = causes.get("new", 0) + prompt - cached
    return tuple(causes.items())
