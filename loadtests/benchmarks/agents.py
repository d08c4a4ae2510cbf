"""Simulated agents in a closed loop, as their histories overflow the caches."""

import sys
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, NamedTuple

import typer
from matplotlib.figure import Figure

from router.lab.display import number, percent, print_table
from router.lab.simulation.baselines import PEER_RULES
from router.lab.simulation.closed_loop import run_agents
from router.lab.simulation.setup import Setup
from router.lab.workloads.agent_tasks import ClosedLoop, coding_task
from router.lab.workloads.generators import Size
from router.routing.patience import LONGEST_S, STREAM_S

TINY = ["--replicas 1 --seeds 1 --seconds 60 --times 1 --times 2 --rule product --jobs 1"]

FIT = 10  # agents for each replica. With more, and no hold, turns a second fall.
TIMES = (0.6, 1, 1.5, 2, 4)
LONG, SHORT, OFF, PEER = (
    f"Holds up to {LONGEST_S:g} s",
    f"Holds up to {STREAM_S:g} s",
    "No hold",
    "Best peer rule",
)

_HOLDS_S = {LONG: LONGEST_S, SHORT: STREAM_S, OFF: 0}
_COLOURS = {LONG: "#d9772b", SHORT: "#e3b04b", OFF: "#3d6fa5", PEER: "#6b7785"}

Answers = list[dict[str, Any]]  # one for each seed


class Cell(NamedTuple):
    name: str  # of one of our holds, or of a peer's rule
    times: float
    seed: int
    replicas: int
    seconds: float


def run(cell: Cell) -> dict[str, Any]:
    policy = "warm" if cell.name in _HOLDS_S else cell.name
    setup = Setup(cell.replicas, policy, longest_hold_s=_HOLDS_S.get(cell.name, 0), seed=cell.seed)
    agents = round(cell.times * FIT * cell.replicas)
    return run_agents(setup, ClosedLoop(agents, coding_task(Size(0)), cell.seconds, seed=cell.seed))


def rate(answers: Answers) -> float:
    return fmean(answer["turns_per_s"] for answer in answers)


def row(name: str, answers: Answers, peak: float) -> list[object]:
    def mean(read: Callable[[dict[str, Any]], float | None]) -> float:
        return fmean(read(answer) or 0 for answer in answers)

    rates = [answer["turns_per_s"] for answer in answers]
    return [
        *(name, answers[0]["agents"], f"{fmean(rates):.1f} ({min(rates):.1f}-{max(rates):.1f})"),
        *(percent(fmean(rates) / peak), percent(mean(lambda a: a["token_reuse"]))),
        *(
            number(mean(lambda a, p=p: a["first_token_ms"][p]) / 1000, 1)
            for p in ("p50", "p90", "p99")
        ),
        number(max(answer["longest_hold_s"] for answer in answers)),
        *(number(mean(lambda a, p=p: a["task_s"][p])) for p in ("p50", "p99")),
        sum(answer["refused"] for answer in answers),
    ]


def plot(lines: dict[str, list[Answers]], replicas: int, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.1), layout="constrained")
    axes = figure.subplots()
    for name, points in lines.items():
        agents, rates = [answers[0]["agents"] for answers in points], list(map(rate, points))
        label = name if name == PEER else f"warmroute, {name.lower()}"
        axes.plot(agents, rates, "o-", color=_COLOURS[name], label=label, markersize=4)
    axes.axvline(FIT * replicas, color="black", linewidth=0.8, linestyle=":")
    axes.annotate(" histories overflow the caches", (FIT * replicas, 0.3), size=9)
    axes.set_title(f"Turns a second on {replicas} replicas, simulated", loc="left")
    axes.set(xlabel="Agents", xlim=(0, None), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=2, fontsize=9)
    figure.savefig(path, dpi=110)


def main(
    replicas: int = 8,
    seeds: int = 3,
    seconds: float = ClosedLoop.seconds,
    times: Annotated[
        list[float] | None, typer.Option(help="The agents that fit, times this.")
    ] = None,
    rule: Annotated[list[str] | None, typer.Option(help="Only this peer rule.")] = None,
    picture: Annotated[Path | None, typer.Option(help="Where to save the plot.")] = None,
    brief: Annotated[bool, typer.Option(help="Compare only at once and twice the fit.")] = False,
    jobs: int = 2,
) -> None:
    loads, rules = times or TIMES, rule or list(PEER_RULES)
    found: dict[tuple[str, float], Answers] = {}
    with ProcessPoolExecutor(jobs) as pool:
        for load, name in product(loads, (*_HOLDS_S, *rules)):
            if brief and (name == OFF or (name != LONG and load not in (1, 2))):
                continue
            # The limit changes nothing in a run that held no turn.
            if name == SHORT and not any(a["longest_hold_s"] for a in found[LONG, load]):
                found[name, load] = found[LONG, load]
            else:
                cells = [Cell(name, load, seed, replicas, seconds) for seed in range(1, seeds + 1)]
                found[name, load] = list(pool.map(run, cells))
            print(f"{name}, {load:g} times: {rate(found[name, load]):.2f}", file=sys.stderr)
    peak = max(map(rate, found.values()))
    rows, lines = [], defaultdict[str, list[Answers]](list)
    for load in loads:
        best = max(rules, key=lambda name: rate(found[name, load]) if (name, load) in found else 0)
        for name in (*_HOLDS_S, best):
            if answers := found.get((name, load)):
                rows.append(row(name, answers, peak))
                lines[name if name in _HOLDS_S else PEER].append(answers)
    print_table(
        [
            *("", "Agents", "Turns a second", "Of the peak", "Token reuse", "First token p50, s"),
            *("p90", "p99", "Longest hold, s", "Task p50, s", "p99", "Refused"),
        ],
        rows,
    )
    if picture:
        plot(lines, replicas, picture)


if __name__ == "__main__":
    typer.run(main)
