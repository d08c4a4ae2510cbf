"""Simulated agents in a closed loop, against the best peer rule, as histories overflow the caches."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Annotated, Any, NamedTuple

import typer
from matplotlib.figure import Figure

from loadtests.benchmarks.capacity import span
from router.decision.patience import LONGEST_S
from router.lab.display import number, print_table
from router.lab.engine.profiles import PROFILES
from router.lab.simulation.baselines import PEER_RULES
from router.lab.simulation.closed_loop import run_agents
from router.lab.simulation.setup import Setup
from router.lab.traces.reading import read_trace
from router.lab.workloads.agent_tasks import AGENT_KINDS, ClosedLoop, Task, recorded_task
from router.lab.workloads.generators import Size

TINY = ["--gpu h100-8b --replicas 1 --tier 0 --times 2 --seconds 200 --rule product --jobs 1"]

# The cache that one agent needs. With more agents than fit, and no hold, reuse falls.
TOKENS_EACH = 54_750


class Cell(NamedTuple):
    agents: str = "paced"  # a built-in kind, or a trace's path
    gpu: str = "h100-8b"
    tier: int = 0  # times the GPU's cache
    times: float = 2  # as many agents as fit
    replicas: int = 4
    seed: int = 1
    seconds: float = 3000
    routers: int = 1
    policy: str = "warm"
    hold_s: float = LONGEST_S


Answer = dict[str, Any]
Pair = tuple[Answer, Answer]  # ours, and the best peer rule's


@cache
def task_of(agents: str) -> Task:
    if agents in AGENT_KINDS:
        return AGENT_KINDS[agents](Size(0))
    return recorded_task(read_trace(Path(agents)))


def run(cell: Cell) -> Answer:
    engine = PROFILES[cell.gpu]
    engine = replace(engine, block_tokens=512, offload_tokens=cell.tier * engine.cache_tokens)
    setup = Setup(cell.replicas, cell.policy, engine=engine, longest_hold_s=cell.hold_s)
    fit = cell.replicas * max(engine.cache_tokens, engine.offload_tokens) / TOKENS_EACH
    loop = ClosedLoop(round(cell.times * fit), task_of(cell.agents), cell.seconds, seed=cell.seed)
    answer = run_agents(replace(setup, routers=cell.routers, seed=cell.seed), loop)
    print(*cell[1:], answer["turns_per_s"], file=sys.stderr)
    return answer


def rivals(cell: Cell, rules: Iterable[str]) -> list[Cell]:
    """A peer always gets one router, which sees everything."""
    return [cell._replace(policy=rule, routers=1, hold_s=0) for rule in rules]


def ratios(pairs: Iterable[Pair]) -> list[float]:
    return [ours["turns_per_s"] / peer["turns_per_s"] for ours, peer in pairs]


def gain(pairs: list[Pair]) -> str:
    return span(ratios(pairs))


def first_tokens(answers: Iterable[Answer]) -> str:
    times = [answer["first_token_ms"] for answer in answers]
    means = (fmean(each[rank] for each in times) / 1000 for rank in ("p50", "p90", "p99"))
    return " / ".join(number(seconds, int(seconds < 10)) for seconds in means)


def plot(found: dict[Cell, Pair], path: Path) -> None:
    figure = Figure(figsize=(8.5, 3.8), layout="constrained")
    tiers = sorted({cell.tier for cell in found})
    panels = figure.subplots(1, len(tiers), sharey=True, squeeze=False)[0]
    for axes, tier in zip(panels, tiers, strict=True):
        for gpu in dict.fromkeys(cell.gpu for cell in found):
            points: defaultdict[float, list[Pair]] = defaultdict(list)
            for cell, pair in found.items():
                if (cell.gpu, cell.tier) == (gpu, tier):
                    points[cell.times].append(pair)
            gains = [geometric_mean(ratios(pairs)) for pairs in points.values()]
            axes.plot(list(points), gains, "o-", label=gpu, markersize=4)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_title(f"A CPU tier of {tier} times the cache" if tier else "No CPU tier", size=10)
        axes.set_xlabel("Sessions, in multiples of what fits")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False)
    figure.suptitle("Turns a second over the best peer rule, simulated", x=0.01, ha="left")
    figure.savefig(path, dpi=110)


def main(
    agents: Annotated[str, typer.Option(help="A trace of sessions, paced or quick.")] = "paced",
    gpu: list[str] = list(PROFILES),
    tier: Annotated[list[int], typer.Option(help="Times the GPU's cache.")] = [0, 4],
    times: Annotated[list[float], typer.Option(help="As many as fit.")] = [1, 2, 3],
    replicas: list[int] = [4, 16],
    routers: list[int] = [1, 2],
    hold: Annotated[list[float], typer.Option(help="In seconds.")] = [LONGEST_S],
    rule: Annotated[list[str], typer.Option(help="A peer's.")] = list(PEER_RULES),
    first_seed: int = 1,
    seeds: Annotated[int, typer.Option(help="For each fleet; no two fleets share one.")] = 1,
    seconds: float = Cell().seconds,
    picture: Annotated[Path | None, typer.Option(help="Where to plot the first hold.")] = None,
    jobs: int = 2,
) -> None:
    fleets = enumerate(product(gpu, tier, times, replicas, range(seeds)), first_seed)
    cells = [
        Cell(agents, *fleet[:4], seed, seconds, count, hold_s=hold_s)
        for (seed, fleet), count, hold_s in product(fleets, routers, hold)
    ]
    runs = list(dict.fromkeys(each for cell in cells for each in (cell, *rivals(cell, rule))))
    runs.sort(key=lambda cell: -cell.replicas)  # so that no long run starts last
    with ProcessPoolExecutor(jobs) as pool:
        answers = dict(zip(runs, pool.map(run, runs), strict=True))
    found = {
        cell: (
            answers[cell],
            max(map(answers.__getitem__, rivals(cell, rule)), key=lambda a: a["turns_per_s"]),
        )
        for cell in cells
    }
    rows = []
    for key in product(hold, times, tier):
        group = {c: pair for c, pair in found.items() if (c.hold_s, c.times, c.tier) == key}
        by_gpu = ([pair for c, pair in group.items() if c.gpu == name] for name in gpu)
        sides = map(first_tokens, zip(*group.values(), strict=True))
        rows.append([*(f"{value:g}" for value in key), *map(gain, by_gpu), *sides])
    headings = ["First token p50 / p90 / p99, s", "The peer's"]
    print_table(["Longest hold, s", "Times the fit", "Tier", *gpu, *headings], rows)
    crowded = {c: pair for c, pair in found.items() if c.times > 1 and c.hold_s == hold[0]}
    if crowded:
        print(f"With more than fit: {gain(list(crowded.values()))}")
    print(f"Refused: {sum(answers[cell]['refused'] for cell in cells)}")
    if picture:
        plot({cell: pair for cell, pair in found.items() if cell.hold_s == hold[0]}, picture)


if __name__ == "__main__":
    typer.run(main)
