"""Simulated capacity with a CPU tier on each replica, by what the router knows of that tier."""

from dataclasses import replace
from typing import Annotated

import typer

from router.lab.display import print_table
from router.lab.engine.profiles import DEFAULT_ENGINE
from router.lab.simulation.arrivals import arrivals_of
from router.lab.simulation.capacity import Slo, capacity
from router.lab.simulation.setup import Setup
from router.lab.workloads.generators import Size, plan

TINY = ["--only chat --replicas 2 --requests 100"]

# Requests a second for each replica, to start each search near: with the tier ignored, and known.
GUESSES = {"chat": (2.6, 5.8), "agents": (2.1, 3.4), "documents": (3.3, 5.4)}


def main(
    only: Annotated[list[str] | None, typer.Option(help="Run only this workload.")] = None,
    replicas: int = 8,
    working_set: Annotated[float, typer.Option(help="Live prefixes over the GPUs' caches.")] = 2,
    tier: Annotated[float, typer.Option(help="Each tier over its GPU's cache.")] = 4,
    requests: int = 8000,
    seed: int = 1,
) -> None:
    gpu_tokens, rows = DEFAULT_ENGINE.cache_tokens, []
    engine = replace(DEFAULT_ENGINE, block_tokens=512, offload_tokens=int(tier * gpu_tokens))
    setup = Setup(replicas=replicas, engine=engine, seed=seed)
    size = Size(replicas * gpu_tokens, working_set=working_set)
    for workload in only or GUESSES:
        arrivals = arrivals_of(plan(workload, size, requests, 1, seed), 512)
        low, high = (replicas * rate for rate in GUESSES.get(workload, (3, 3)))
        ignored = capacity(replace(setup, tier_size="ignored"), arrivals, Slo(), low, 1.04)
        reported = capacity(setup, arrivals, Slo(), high, 1.04)
        assumed = capacity(replace(setup, tier_size="assumed"), arrivals, Slo(), reported, 1.02)
        known = (f"{rate:.1f} ({rate / ignored:.2f} times)" for rate in (reported, assumed))
        rows.append([workload, f"{ignored:.1f}", *known])
    headings = ["", "Tier ignored", "Size reported", "Size assumed"]
    print_table(headings, rows, "Simulated capacity, in requests a second")


if __name__ == "__main__":
    typer.run(main)
