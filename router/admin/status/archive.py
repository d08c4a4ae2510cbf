"""Finished requests, packed so that minutes of them fit in a few megabytes."""

import pickle
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter

from router.admin.status.query import ID_MARK, NAMES, Query, index_of, words_for
from router.telemetry.record import Record

# The admin port has no key, so what a caller has written, other than an id, is not kept.
_LEFT_OUT = ("user", "unlisted_model", "limit_headers", "scores")
_FIELDS = tuple(name for name in Record.__struct_fields__ if name not in _LEFT_OUT)
_ROW = attrgetter(*_FIELDS)
_BATCH_OVERHEAD_BYTES = 200


@dataclass(slots=True)
class _Batch:
    ended_at: float
    names: bytes  # every text that can be searched for, one a line
    packed: bytes
    # The page repeats its search each second, and a batch can hold each word yet no match.
    missed_by: Query | None = None

    @property
    def size(self) -> int:
        return len(self.names) + len(self.packed) + _BATCH_OVERHEAD_BYTES


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


class Archive:
    def __init__(self, most_bytes: int, longest_s: float, now: float) -> None:
        self._most_bytes, self._longest_s = most_bytes, longest_s
        self._batches: deque[_Batch] = deque()
        self.bytes = 0
        self.whole_since = now  # every request that ended later is here

    def add(self, records: Sequence[Record], now: float) -> None:
        batches = self._batches
        if records:
            names = index_of(
                ID_MARK + f"\n{ID_MARK}".join(map(attrgetter("request_id"), records)),
                *map(words_for, set(map(attrgetter("status"), records))),
                *set(chain.from_iterable(map(NAMES, records))),
            )
            batches.append(_Batch(now, _bytes(names), pickle.dumps(list(map(_ROW, records)))))
            self.bytes += batches[-1].size
        self.whole_since = max(self.whole_since, now - self._longest_s)
        while batches and (self.bytes > self._most_bytes or batches[0].ended_at < self.whole_since):
            dropped = batches.popleft()
            self.bytes -= dropped.size
            self.whole_since = max(self.whole_since, dropped.ended_at)

    def search(self, query: Query) -> Iterator[list[Record]]:
        """The matches in each batch, newest first. Only a batch that holds the texts is unpacked."""
        wanted = list(map(_bytes, query.texts))
        for batch in reversed(self._batches.copy()):
            found = []
            if batch.missed_by != query and all(text in batch.names for text in wanted):
                rows = reversed(pickle.loads(batch.packed))
                records = (Record(**dict(zip(_FIELDS, row, strict=True))) for row in rows)
                if not (found := list(filter(query.matches, records))):
                    batch.missed_by = query
            yield found
