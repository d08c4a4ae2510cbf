"""Counters and histograms as plain dicts, read by prometheus-client only when scraped.

The library's own take a lock and resolve labels on each update, which one thread does not need.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, product
from typing import TypeVar

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

PREFIX = "warmroute_"

Labels = tuple[str, ...]

_SAMPLES_PER_PART = 300
_T = TypeVar("_T")


def in_parts(series: Iterable[_T], samples_each: int = 1) -> Iterator[list[_T]]:
    """At least one part, of a copy, since series may come and go between two parts."""
    rest, size = iter(list(series)), _SAMPLES_PER_PART // samples_each
    yield list(islice(rest, size))
    while part := list(islice(rest, size)):
        yield part


class Counter(defaultdict[Labels, float]):
    def __init__(self, name: str, meaning: str, *labels: str) -> None:
        super().__init__(float, {} if labels else {(): 0.0})
        self.name, self.meaning, self.labels = name, meaning, labels

    def parts(self) -> Iterator[CounterMetricFamily]:
        for part in in_parts(self):
            family = CounterMetricFamily(PREFIX + self.name, self.meaning, labels=self.labels)
            for labels in part:
                family.add_metric(labels, self.get(labels, 0))
            yield family


class Table(defaultdict[Labels, list[int]]):
    """Counters that one request updates together, and so finds with one look-up: a row for each set
    of labels, and a column for each counter."""

    def __init__(self, columns: int, *labels: str) -> None:
        super().__init__(lambda: [0] * columns)
        self.labels = labels


@dataclass(frozen=True)
class Columns:
    """A metric in a table. One with `kinds` has a column for each, and the label `kind`."""

    name: str
    meaning: str
    table: Table
    first: int
    kinds: Labels = ()

    def __getitem__(self, labels: Labels) -> int:
        if self.kinds:
            return self.table[labels[:-1]][self.first + self.kinds.index(labels[-1])]
        return self.table[labels][self.first]

    def parts(self) -> Iterator[CounterMetricFamily]:
        names = (*self.table.labels, "kind") if self.kinds else self.table.labels
        endings = list[Labels](zip(self.kinds)) or [()]
        for part in in_parts(self.table, len(endings)):
            family = CounterMetricFamily(PREFIX + self.name, self.meaning, labels=names)
            for labels, ending in product(part, endings):
                family.add_metric(labels + ending, self[labels + ending])
            yield family


class Histogram:
    def __init__(self, name: str, meaning: str, bounds: Sequence[float], *labels: str) -> None:
        self.name, self.meaning, self.labels, self._bounds = name, meaning, labels, bounds
        # For each series: a count per bucket, one for the overflow, and the sum.
        self._series: defaultdict[Labels, list[float]] = defaultdict(
            lambda: [0.0] * (len(bounds) + 2)
        )

    def observe(self, value: float, labels: Labels = ()) -> None:
        series = self._series[labels]
        series[bisect_left(self._bounds, value)] += 1
        series[-1] += value

    def parts(self) -> Iterator[HistogramMetricFamily]:
        bounds = [*map(floatToGoString, self._bounds), "+Inf"]
        for part in in_parts(self._series, len(bounds)):
            family = HistogramMetricFamily(PREFIX + self.name, self.meaning, labels=self.labels)
            for labels in part:
                series = self._series[labels]
                buckets = list(zip(bounds, accumulate(series[:-1]), strict=True))
                family.add_metric(labels, buckets, series[-1])
            yield family
