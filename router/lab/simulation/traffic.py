"""The requests of a simulation, for any seed and in any number."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from router.lab.simulation.arrivals import Arrival, Scope, arrivals_of
from router.lab.traces.reshaping import lengthened
from router.lab.workloads.generators import Planned, Size, plan, rate_of


@dataclass
class Traffic:
    make: Callable[[int, int], list[Planned]]  # from a number of requests and a seed
    requests: int  # unless a question needs more
    rate: float
    trace: list[Planned] | None = None
    allowed: int = 0  # requests that the user will wait for, if a search needs more than usual
    longest: int = 0  # the most requests that it has been asked for
    _kept: dict[tuple[object, ...], list[Arrival]] = field(default_factory=dict)

    @classmethod
    def generated(cls, workload: str, size: Size, requests: int, rate: float) -> "Traffic":
        return cls(lambda count, seed: plan(workload, size, count, rate, seed), requests, rate)

    @classmethod
    def recorded(cls, trace: list[Planned], allowed: int) -> "Traffic":
        longer = partial(lengthened, trace)
        return cls(lambda count, seed: longer(count), len(trace), rate_of(trace), trace, allowed)

    def arrivals(self, requests: int, seed: int, grain: int, scope: Scope) -> list[Arrival]:
        key = requests, None if self.trace else seed, grain, scope
        self.longest = max(self.longest, requests)
        if key not in self._kept:
            if len(self._kept) > 2:
                del self._kept[next(iter(self._kept))]
            self._kept[key] = arrivals_of(self.make(requests, seed), grain, scope)
        return self._kept[key]
