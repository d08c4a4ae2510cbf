"""The consistent-hash ring. Routers that know the same replicas agree on it without talking."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence

import numpy
from xxhash import xxh3_64_intdigest

from router.routing.replica import Replica

POINTS = 256  # for the largest replica; gives shares within about 6% of even
_SIZE_STEPS = 8  # sizes are rounded, so that a few blocks more or less move no key


class Ring:
    """Every replica has all its points on the ring, and a smaller one uses only the first of them.
    So a change of size moves nothing here, and a change of members costs one copy of two arrays."""

    def __init__(self) -> None:
        self._points = numpy.empty(0, numpy.uint64)
        self._marks = numpy.empty(0, numpy.uint64)  # for each, its owner's number and its index
        self._views: tuple[Sequence[int], Sequence[int]] = (), ()
        self._numbers: dict[Replica, int] = {}
        self._owners: dict[int, tuple[Replica, int]] = {}  # by number, with the points in use
        self._next_number = 0

    def set_members(self, replicas: Iterable[Replica]) -> None:
        """Gives each replica points in proportion to its weight and cache size."""
        sizes = {replica: replica.weight * max(1, replica.cache_tokens) for replica in replicas}
        if gone := [self._numbers.pop(r) for r in list(self._numbers) if r not in sizes]:
            kept = ~numpy.isin(self._marks // POINTS, gone)
            self._points, self._marks = self._points[kept], self._marks[kept]
        if new := [replica for replica in sizes if replica not in self._numbers]:
            self._add(new)
        self._views = self._points.data, self._marks.data
        largest = max(sizes.values(), default=1)
        self._owners = {
            self._numbers[r]: (
                r,
                max(1, round(_SIZE_STEPS * size / largest)) * POINTS // _SIZE_STEPS,
            )
            for r, size in sizes.items()
        }

    def home(self, key: int, candidates: Collection[Replica]) -> Replica:
        """The first candidate at or after `key`."""
        if len(candidates) == 1:
            return next(iter(candidates))
        points, marks = self._views
        if 8 * len(candidates) < len(self._owners):
            candidates = set(candidates)  # the walk is long, and asks often
        start = bisect_left(points, key) - len(points)
        for place in range(start, start + len(points)):
            owner, in_use = self._owners[marks[place] // POINTS]
            if marks[place] % POINTS < in_use and owner in candidates:
                return owner
        raise LookupError("no candidate is on the ring")

    def _add(self, replicas: list[Replica]) -> None:
        first = self._next_number
        self._next_number += len(replicas)
        self._numbers.update({replica: first + n for n, replica in enumerate(replicas)})
        points = numpy.array([p for replica in replicas for p in _points(replica)], numpy.uint64)
        marks = numpy.arange(first * POINTS, self._next_number * POINTS, dtype=numpy.uint64)
        order = points.argsort()
        places = self._points.searchsorted(points[order])
        self._points = numpy.insert(self._points, places, points[order])
        self._marks = numpy.insert(self._marks, places, marks[order])


def _points(replica: Replica) -> list[int]:
    name = replica.name.encode()
    return [xxh3_64_intdigest(b"%b#%d" % (name, index)) for index in range(POINTS)]
