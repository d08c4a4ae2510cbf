"""Switches off each part of the scheduler's rule, on traffic that needs it. Simulated.

A part earns its place if switching it off costs 3% or more.
"""

import contextlib
import math
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Annotated, Any, NamedTuple
from unittest.mock import patch

import typer

from loadtests.benchmarks import agents, capacity
from router.lab.display import print_table
from router.lab.engine.profiles import PROFILES
from router.lab.simulation.arrivals import arrivals_of
from router.lab.simulation.capacity import RESOLUTION, Slo, summarise, times_at
from router.lab.simulation.capacity import capacity as highest_rate
from router.lab.simulation.setup import Setup
from router.lab.simulation.world import World
from router.lab.workloads.generators import Planned, Size, plan
from router.routing import admission, occupancy, pauses, policies, scheduler

TINY = ["--only hold --seeds 1 --jobs 1 --seconds 200"]

REPLICAS = 4
SIZE = Size(REPLICAS * Setup().engine.cache_tokens)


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


def open_loop(name: str, planned: Callable[[int], list[Planned]], **changes: Any) -> Traffic:
    def rate(run: Run) -> float:
        setup = replace(Setup(REPLICAS, seed=run.seed), **changes)
        arrivals = arrivals_of(planned(run.seed), setup.engine.block_tokens)
        return highest_rate(setup, arrivals, Slo(), 20, RESOLUTION**8)

    return Traffic(name, rate)


def workload(name: str, size: Size = SIZE) -> Callable[[int], list[Planned]]:
    return lambda seed: plan(name, size, 3000, 1, seed)


def questions_and_documents(seed: int) -> list[Planned]:
    short, long = (workload("unique", Size(0, tokens, 400))(seed) for tokens in (100, 16_000))
    return [replace(long[n], at=one.at) if n % 20 == 0 else one for n, one in enumerate(short)]


def promptness(run: Run) -> float:
    """At a rate that the fleet carries."""
    arrivals = arrivals_of(workload("chat")(run.seed), 512)
    outcomes = World(Setup(REPLICAS, seed=run.seed)).run(arrivals, times_at(arrivals, 26))
    return 1 / summarise(outcomes, Slo())["first_token_ms"]["p99"]


CROWDED = closed_loop("Sessions, twice the fit")
QUICK = closed_loop("Quick agents, 20 a replica", agents="quick", times=2.5, seconds=1200)
CHAT, HOT = (open_loop(f"`{name}`", workload(name)) for name in ("chat", "hot"))
LONG_AGENTS = open_loop(
    "`long-agents`, on 8 of h100-70b",
    workload("long-agents", Size(2 * SIZE.fleet_cache_tokens)),
    replicas=8,
    engine=replace(PROFILES["h100-70b"], block_tokens=512),
)
MIXED = open_loop("Short and long prompts", questions_and_documents)
FEW_SLOTS = open_loop(
    "The same, with 32 slots",
    questions_and_documents,
    engine=replace(Setup().engine, max_num_seqs=32),
)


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
    "hold-only-under-pressure": (
        patch.object(scheduler, "_CONTENDED_ABOVE", 0),
        Traffic("`chat`, by 1 / p99 first token", promptness),
    ),
    "miss-cost": (with_miss_cost(1), CHAT),
    "popular-openings": (without_popular_openings(), HOT),
    "in-flight-cost": (
        tuning(in_flight_cost=0),
        LONG_AGENTS,
    ),
    "stall-cost": (tuning(stall_cost=0), MIXED),
    "request-cost": (patch.object(policies, "_REQUEST_COST", 0), FEW_SLOTS),
    "measured-speeds": (
        patch.object(scheduler, "compare_speeds", lambda engines: None),
        open_loop("`unique`, on mixed GPUs", workload("unique"), speeds=(1, 0.4)),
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
    print_table(["Switched off", "Traffic", "Of the whole rule's figure"], rows)


if __name__ == "__main__":
    typer.run(main)
