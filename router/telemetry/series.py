"""Counters and histograms as plain dicts, read by prometheus-client only when scraped.

The library's own take a lock and resolve labels on each update, which one thread does not need.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice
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
