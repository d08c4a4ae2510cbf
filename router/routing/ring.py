"""The consistent-hash ring. Routers that know the same replicas agree on it without talking."""

from bisect import bisect_left
from collections.abc import Collection, Iterable

from xxhash import xxh3_64_intdigest

from router.routing.replica import Replica

POINTS = 256  # for the largest replica; gives shares within about 6% of even
_SIZE_STEPS = 8  # sizes are rounded, so that a few blocks more or less move no key


class Ring:
    def __init__(self) -> None:
        self._points: list[int] = []
        self._owners: dict[int, Replica] = {}
        self._counts: dict[Replica, int] = {}

    def set_members(self, replicas: Iterable[Replica]) -> None:
        """Gives each replica points in proportion to its weight and cache size."""
        sizes = {replica: replica.weight * max(1, replica.cache_tokens) for replica in replicas}
        largest = max(sizes.values(), default=1)
        counts = {
            replica: max(1, round(_SIZE_STEPS * size / largest)) * POINTS // _SIZE_STEPS
            for replica, size in sizes.items()
        }
        stale = [(r, count) for r, count in self._counts.items() if counts.get(r) != count]
        for replica, count in stale:
            for point in _points(replica, count):
                del self._owners[point]
        if stale:
            self._points = [point for point in self._points if point in self._owners]
        fresh = [(r, count) for r, count in counts.items() if self._counts.get(r) != count]
        for replica, count in fresh:
            points = _points(replica, count)
            self._owners.update(dict.fromkeys(points, replica))
            self._points += points
        if fresh:
            self._points.sort()
        self._counts = counts

    def home(self, key: int, candidates: Collection[Replica]) -> Replica:
        """The first candidate at or after `key`."""
        points = self._points
        start = bisect_left(points, key) - len(points)
        for index in range(start, start + len(points)):
            if (owner := self._owners[points[index]]) in candidates:
                return owner
        raise LookupError("no candidate is on the ring")


def _points(replica: Replica, count: int) -> list[int]:
    name = replica.name.encode()
    return [xxh3_64_intdigest(b"%b#%d" % (name, index)) for index in range(count)]
