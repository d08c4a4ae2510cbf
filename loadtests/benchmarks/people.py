"""How long people and short jobs wait beside twice the agents that fit. Simulated."""

from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

import typer

from router.decision.patience import LONGEST_S
from router.lab.display import number, print_table
from router.lab.simulation.closed_loop import AgentRun
from router.lab.simulation.setup import Setup
from router.lab.statistics import percentile
from router.lab.workloads.agent_tasks import WARM_UP, ClosedLoop, coding_task
from router.lab.workloads.generators import Size

TINY = ["--replicas 1 --seconds 60 --seeds 1"]

AGENTS_EACH = 20


def crowd(replicas: int, seconds: float, seed: int) -> dict[str, ClosedLoop]:
    """People work on tasks as long as the agents'."""
    task = coding_task(Size(0))
    return {
        "Agents": ClosedLoop(AGENTS_EACH * replicas, task, seconds, 2, seed),
        "People": ClosedLoop(12, task, seconds, 30, seed + 1000),
        "Jobs of five turns": ClosedLoop(4, coding_task(Size(0), (5, 5)), seconds, 2, seed + 2000),
    }


def first_tokens_s(
    replicas: int, seconds: float, seed: int, hold_s: float
) -> dict[str, list[float]]:
    run = AgentRun(Setup(replicas, longest_hold_s=hold_s, seed=seed), WARM_UP * seconds)
    for name, loop in crowd(replicas, seconds, seed).items():
        run.start(loop, name)
    run.world.run_until(seconds)
    times = defaultdict(list)
    for outcome in run.served:
        times[outcome.group].append(outcome.first_token_s)
    return times


def main(replicas: int = 8, seconds: float = 1800, first_seed: int = 1, seeds: int = 2) -> None:
    rows = []
    with ProcessPoolExecutor(2) as pool:
        for hold_s in (0, LONGEST_S):
            futures = [
                pool.submit(first_tokens_s, replicas, seconds, first_seed + n, hold_s)
                for n in range(seeds)
            ]
            for name in crowd(replicas, seconds, 0):
                times = [time for future in futures for time in future.result()[name]]
                rate = len(times) / (seeds * seconds * (1 - WARM_UP))
                waits = (number(percentile(times, rank), 1) for rank in (50, 99, 100))
                rows.append([name, f"{hold_s:g}", number(rate, 2), *waits])
    print_table(
        ["", "Longest hold, s", "Turns a second", "First token p50, s", "p99", "Longest"], rows
    )


if __name__ == "__main__":
    typer.run(main)
