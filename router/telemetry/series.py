"""Counters and histograms as plain dicts, read by prometheus-client only when scraped.

The library's own take a lock and resolve labels on each update, which one thread does not need.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

PREFIX = "warmroute_"

Labels = tuple[str, ...]


class Counter(defaultdict[Labels, float]):
    def __init__(self, name: str, meaning: str, *labels: str) -> None:
        super().__init__(float, {} if labels else {(): 0.0})
        self.name, self.meaning, self.labels = name, meaning, labels

    def family(self) -> CounterMetricFamily:
        family = CounterMetricFamily(PREFIX + self.name, self.meaning, labels=self.labels)
        for labels, value in self.items():
            family.add_metric(labels, value)
        return family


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

    def family(self) -> HistogramMetricFamily:
        family = HistogramMetricFamily(PREFIX + self.name, self.meaning, labels=self.labels)
        bounds = [*map(floatToGoString, self._bounds), "+Inf"]
        for labels, series in self._series.items():
            buckets = list(zip(bounds, accumulate(series[:-1]), strict=True))
            family.add_metric(labels, buckets, series[-1])
        return family
