"""Switches off each part of the scheduler's rule, on traffic that needs it. Simulated.

A part stays in the rule only while switching it off costs 3% or more here.
"""

import contextlib
import math
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from statistics import geometric_mean
from typing import Annotated, Any, NamedTuple
from unittest.mock import patch

import typer

from loadtests.benchmarks import agents, capacity, differential
from router.lab.display import print_table
from router.lab.simulation.capacity import RESOLUTION, Slo
from router.lab.simulation.capacity import capacity as highest_rate
from router.routing import admission, occupancy, pauses, policies, scheduler

TINY = ["--only hold --seeds 1 --jobs 1 --seconds 200"]


class Run(NamedTuple):
    seed: int
    sessions: str
    seconds: float


class Traffic(NamedTuple):
    name: str
    figure: Callable[[Run], float]  # more is better


def closed_loop(name: str, **cell: Any) -> Traffic:
    def turns_per_s(run: Run) -> float:
        base = agents.Cell(run.sessions, seed=run.seed, seconds=run.seconds)
        return float(agents.run(base._replace(**cell))["turns_per_s"])

    return Traffic(name, turns_per_s)


def open_loop(name: str, workload: str, **changes: Any) -> Traffic:
    def rate(run: Run) -> float:
        setup, arrivals = capacity.prepare(capacity.Cell(workload, 4, 438_000, run.seed, 0.7, 3000))
        return highest_rate(replace(setup, **changes), arrivals, Slo(), 20, RESOLUTION**8)

    return Traffic(name, rate)


def batches(run: Run) -> float:
    return 1 / geometric_mean(differential.compare(10 * run.seed + n)[1] for n in range(10))


CROWDED = closed_loop("Sessions, twice the fit")
QUICK = closed_loop("Quick agents, twice the fit", agents="quick", times=2.5, seconds=1200)
CHAT, AGENTS = (open_loop(f"`{name}`", name) for name in ("chat", "long-agents"))


def tuning(**changes: float) -> Any:
    loads = policies.LeastLoad.__init__
    return patch.object(
        policies.LeastLoad, "__init__", lambda self, old: loads(self, replace(old, **changes))
    )


def with_miss_cost(cost: float) -> Any:
    warm = policies.Warm.__init__
    return patch.object(
        policies.Warm,
        "__init__",
        lambda self, old, *rest: warm(self, replace(old, miss_cost=cost), *rest),
    )


def without_popular_openings() -> Any:
    match = occupancy.Occupancy.match
    return patch.object(
        occupancy.Occupancy, "match", lambda *args: match(*args)._replace(popular=0)
    )


PARTS: dict[str, tuple[Any, Traffic]] = {
    "hold": (patch.object(scheduler, "SHORT", math.inf), CROWDED),
    "room-to-grow": (patch.object(admission, "FILL", admission.FULL), QUICK),
    "larger-hits-first": (patch.object(admission, "FULL", admission.FILL), QUICK),
    "cap-on-keep-time": (patch.object(pauses, "_MOST_OF_REFILL", math.inf), CROWDED),
    "hold-only-under-pressure": (patch.object(scheduler, "_CONTENDED_FOR_S", math.inf), AGENTS),
    "miss-cost": (with_miss_cost(1), CHAT),
    "popular-openings": (without_popular_openings(), open_loop("`hot`", "hot")),
    "in-flight-cost": (tuning(in_flight_cost=0), AGENTS),
    "stall-cost": (tuning(stall_cost=0), AGENTS),
    "request-cost": (patch.object(policies, "_REQUEST_COST", 0), Traffic("Random fleets", batches)),
    "measured-speeds": (
        patch.object(scheduler, "compare_speeds", lambda engines: None),
        open_loop("`unique`, on mixed GPUs", "unique", speeds=(1, 0.4)),
    ),
}


def measure(part: str, is_off: bool, run: Run) -> float:
    switch, traffic = PARTS[part]
    with switch if is_off else contextlib.nullcontext():
        return traffic.figure(run)


def main(
    sessions: Annotated[str, typer.Option(help="A trace of sessions, or paced.")] = "paced",
    only: Annotated[list[str], typer.Option(help="Switch off only this.")] = list(PARTS),
    first_seed: int = 1,
    seeds: int = 3,
    seconds: float = agents.Cell().seconds,
    jobs: int = 2,
) -> None:
    runs = [Run(seed, sessions, seconds) for seed in range(first_seed, first_seed + seeds)]
    rows = []
    with ProcessPoolExecutor(jobs) as pool:
        one_part_of = {PARTS[part][1]: part for part in only}
        whole = {
            traffic: [pool.submit(measure, part, False, run) for run in runs]
            for traffic, part in one_part_of.items()
        }
        without = {part: [pool.submit(measure, part, True, run) for run in runs] for part in only}
        for part, offs in without.items():
            traffic = PARTS[part][1]
            pairs = zip(offs, whole[traffic], strict=True)
            ratios = [off.result() / on.result() for off, on in pairs]
            rows.append([part, traffic.name, capacity.span(ratios)])
    print_table(["Switched off", "Traffic", "Of the whole rule's throughput"], rows)


if __name__ == "__main__":
    typer.run(main)
