"""Which large body each helper process reads next. No I/O and no clock.

Bodies go by their tenant's priority, and then so that tenants get bytes read in proportion to their
weights. A helper remembers the text that it has tokenized, so a conversation's next turn waits for
that helper, its home, unless the home has a backlog.
"""

import heapq
import re
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from xxhash import xxh3_64_intdigest

from router.routing.job import Flow

_REMEMBERED_CONVERSATIONS = 16_384
_BACKLOG = 2  # bodies waiting for one helper, from which on an idle one takes some
_SAMPLE_BYTES = 512
_HISTORY = re.compile(rb'"(?:messages|input|prompt)"')
_HISTORY_SEARCH_BYTES = 4096

Item = TypeVar("Item")


def conversation_keys(tenant: str, chunks: list[bytes]) -> list[int]:
    """Digests of two samples of a body, the later first, found without parsing it.

    They lie at powers of two from where the history starts, so a longer turn has one of them too.
    """
    found = _HISTORY.search(_read(chunks, 0, _HISTORY_SEARCH_BYTES))
    start = found.end() if found else 0
    offset = 1 << (sum(map(len, chunks)) * 3 // 4).bit_length() >> 1
    samples = (_read(chunks, start + at, _SAMPLE_BYTES) for at in (offset, offset // 2))
    return [xxh3_64_intdigest(tenant.encode() + sample) for sample in samples]


def cut_out(chunks: list[bytes], part: range) -> Iterator[bytes]:
    """A part of a body, in pieces. Chunks that lie wholly inside it are not copied."""
    offset = 0
    for chunk in chunks:
        if piece := chunk[max(0, part.start - offset) : max(0, part.stop - offset)]:
            yield piece
        offset += len(chunk)


def _read(chunks: list[bytes], offset: int, size: int) -> bytes:
    return b"".join(cut_out(chunks, range(offset, offset + size)))


class _Entry(NamedTuple, Generic[Item]):
    priority: int
    turn: float  # the bytes, over its weight, that its tenant has had read before this one
    order: int
    key: int
    item: Item


class HelperQueue(Generic[Item]):
    """Helpers are known by their numbers."""

    def __init__(self) -> None:
        # By home; under None are the bodies that have none.
        self._waiting: defaultdict[int | None, list[_Entry[Item]]] = defaultdict(list)
        self._homes: OrderedDict[int, int] = OrderedDict()
        self._next_turns: dict[int, float] = {}  # by tenant
        self._turns: defaultdict[int, float] = defaultdict(float)  # the latest taken, by priority
        self._order = count()

    def add(self, item: Item, flow: Flow, size: int, keys: list[int]) -> None:
        turn = max(self._turns[flow.priority], self._next_turns.get(flow.key, 0))
        self._next_turns[flow.key] = turn + size / flow.weight
        home = next((self._homes[key] for key in keys if key in self._homes), None)
        entry = _Entry(flow.priority, turn, next(self._order), keys[0], item)
        heapq.heappush(self._waiting[home], entry)

    def has_work_for(self, helper: int) -> bool:
        return bool(self._open_to(helper))

    def take(self, helper: int) -> Item:
        """The next body for a helper that has work. That helper becomes its conversation's home."""
        entry = heapq.heappop(min(self._open_to(helper), key=lambda heap: heap[0]))
        self._turns[entry.priority] = max(self._turns[entry.priority], entry.turn)
        self._homes[entry.key] = helper
        self._homes.move_to_end(entry.key)
        if len(self._homes) > _REMEMBERED_CONVERSATIONS:
            self._homes.popitem(last=False)
        if not any(self._waiting.values()):
            self._next_turns.clear()
            self._turns.clear()
        return entry.item

    def _open_to(self, helper: int) -> list[list[_Entry[Item]]]:
        own = [heap for heap in (self._waiting[helper], self._waiting[None]) if heap]
        return own or [heap for heap in self._waiting.values() if len(heap) >= _BACKLOG]
