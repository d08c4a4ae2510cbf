"""Simulated capacity of `warm` against the best peer rule, least load and a pooled cache."""

import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import groupby, product
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from matplotlib.figure import Figure

from router.lab.display import print_table
from router.lab.engine.profiles import DEFAULT_ENGINE
from router.lab.simulation.arrivals import Arrival, arrivals_of
from router.lab.simulation.baselines import PEER_RULES, POOLED
from router.lab.simulation.capacity import (
    RESOLUTION,
    WARM_UP,
    Slo,
    capacity,
    carries,
    summarise,
    times_at,
)
from router.lab.simulation.setup import Setup
from router.lab.simulation.world import World
from router.lab.statistics import geometric_mean
from router.lab.traces.reading import read_trace
from router.lab.workloads.generators import WORKLOADS, Size, plan

TINY = ["--only unique --seeds 1 --jobs 1 --replicas 2 --requests 100"]

FLEETS = ((8, 230_400), (8, 460_800), (32, 230_400), (32, 460_800))
IDLE_RATE = 0.05  # requests a second for each replica


class Cell(NamedTuple):
    workload: str
    replicas: int
    cache_tokens: int
    seed: int
    working_set: float
    requests: int | None


class Ratios(NamedTuple):
    peer: float
    pooled: float
    p99: float  # of first-token time, ours over the best peer rule's, at that rule's capacity
    least_load: float | None
    best_rule: str
    slo_s: float


_guesses: dict[str, float] = {}  # a workload's last rate for each replica, to start a search near


def prepare(cell: Cell) -> tuple[Setup, list[Arrival]]:
    fleet_tokens = cell.replicas * cell.cache_tokens
    if cell.workload in WORKLOADS:
        size = Size(fleet_tokens, working_set=cell.working_set)
        planned = plan(cell.workload, size, cell.requests or size.steady_requests, 1, cell.seed)
    else:
        planned = read_trace(Path(cell.workload))[: cell.requests or 4000]
    engine = replace(DEFAULT_ENGINE, cache_tokens=cell.cache_tokens, block_tokens=512)
    return Setup(replicas=cell.replicas, engine=engine, seed=cell.seed), arrivals_of(planned, 512)


def attainable(setup: Setup, arrivals: list[Arrival]) -> Slo:
    """The default SLO, with longer for a first token if even idle engines would miss it."""
    for times in (1, 2, 4, 8):
        slo = Slo(first_token_s=times * Slo.first_token_s)
        if carries(replace(setup, policy=POOLED), arrivals, IDLE_RATE * setup.replicas, slo):
            return slo
    sys.exit(f"Even idle engines miss a first token within {slo.first_token_s:g} s.")


def compare(cell: Cell) -> Ratios:
    warm, arrivals = prepare(cell)
    slo = attainable(warm, arrivals)
    guess = _guesses.get(cell.workload, 3) * cell.replicas
    pooled = capacity(replace(warm, policy=POOLED), arrivals, slo, guess, RESOLUTION**2)
    _guesses[cell.workload] = pooled / cell.replicas
    ours = capacity(warm, arrivals, slo, pooled / RESOLUTION, RESOLUTION)
    best, best_rule = 0.0, ""
    for rule in reversed(PEER_RULES):
        setup = replace(warm, policy=rule)
        if not best or carries(setup, arrivals, best * RESOLUTION, slo):
            best, best_rule = (
                capacity(setup, arrivals, slo, best * RESOLUTION or ours, RESOLUTION),
                rule,
            )
    runs = (
        World(s).run(arrivals, times_at(arrivals, best))[int(len(arrivals) * WARM_UP) :]
        for s in (warm, replace(warm, policy=best_rule))
    )
    our_p99, their_p99 = (summarise(run, slo)["first_token_ms"]["p99"] for run in runs)
    least_load = None
    if cell.workload == "unique":
        least_load = ours / capacity(
            replace(warm, policy="least-load"), arrivals, slo, ours, RESOLUTION
        )
    ratios = ours / best, ours / pooled, our_p99 / their_p99
    return Ratios(*ratios, least_load, best_rule, slo.first_token_s)


def span(values: list[float]) -> str:
    mean, low, high = (f"{figure(values):.2f}" for figure in (geometric_mean, min, max))
    return mean if low == high else f"{mean} ({low}-{high})"


def plot(results: dict[str, list[Ratios]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = zip(
        figure.subplots(1, 2, sharey=True), ("the best peer rule", "one pooled cache"), strict=True
    )
    for index, (axes, title) in enumerate(panels):
        for place, ratios in enumerate(results.values()):
            values = [float(ratio[index] or 0) for ratio in ratios]
            axes.scatter(values, [place] * len(values), 14, "#6b7785", alpha=0.4)
            axes.scatter(geometric_mean(values), place, 60, "#d9772b", marker="D")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(f"Capacity over {title}", loc="left")
        axes.set_yticks(range(len(results)), list(results))
        axes.set_ylim(len(results) - 0.5, -0.5)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Simulated. Dots are fleets and seeds; diamonds are geometric means.", size=9)
    figure.savefig(path, dpi=110)


def main(
    trace: Annotated[list[Path] | None, typer.Option(help="Also replay this trace.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Run only this workload.")] = None,
    working_set: Annotated[float, typer.Option(help="Over the cache.")] = Size.working_set,
    seeds: Annotated[int, typer.Option(help="For each fleet; no two fleets share one.")] = 2,
    picture: Annotated[Path | None, typer.Option(help="Where to save the plot.")] = None,
    jobs: int = 2,
    replicas: Annotated[int | None, typer.Option(help="One fleet of this size.")] = None,
    requests: Annotated[int | None, typer.Option(help="Default: enough to fill caches.")] = None,
) -> None:
    workloads = [*(only or WORKLOADS), *map(str, trace or ())]
    fleets = [(replicas, FLEETS[0][1])] if replicas else FLEETS
    runs = enumerate(fleet for fleet in fleets for _ in range(seeds))
    cells = [
        Cell(name, *fleet, seed, working_set, requests)
        for name, (seed, fleet) in product(workloads, runs)
    ]
    ratios_of: dict[Cell, Ratios] = {}
    # Small fleets are quickest, so they go first.
    in_order = sorted(cells, key=lambda cell: cell.replicas * cell.cache_tokens)
    with ProcessPoolExecutor(jobs) as pool:
        for cell, ratios in zip(in_order, pool.map(compare, in_order), strict=True):
            ratios_of[cell] = ratios
            figures = (f"{ratio:.2f}" for ratio in ratios[:3])
            print(Path(cell.workload).stem, *cell[1:4], *figures, ratios.best_rule, file=sys.stderr)
    found = [ratios_of[cell] for cell in cells]
    pairs = groupby(zip(cells, found, strict=True), lambda pair: Path(pair[0].workload).stem)
    results = {name: [ratios for _, ratios in group] for name, group in pairs}
    rows = []
    for name, group in {**results, "all": found}.items():
        rules = [ratios.best_rule for ratios in group]
        spans = (span([float(r[n] or 0) for r in group]) for n in range(3))
        slo_s = max(ratios.slo_s for ratios in group)
        rows.append([name, *spans, max(rules, key=rules.count), f"{slo_s:g}"])
    headings = ["Over the best peer rule", "Over pooled", "p99 first token"]
    print_table(["", *headings, "Most often best", "Longest SLO, s"], rows)
    if unique := [ratios.least_load for ratios in found if ratios.least_load]:
        print(f"Over least-load on unique prompts: {span(unique)}")
    if picture:
        plot(results, picture)


if __name__ == "__main__":
    typer.run(main)
