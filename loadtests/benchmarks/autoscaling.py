"""A pool that Kubernetes' HPA sizes by `warmroute_replicas_needed`, over a day. Simulated.

The HPA's settings are those of docs/examples/keda.yaml.
"""

import math
import random
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import groupby, pairwise, product, takewhile
from statistics import fmean
from typing import Annotated, NamedTuple

import typer
import yaml

from loadtests.benchmarks.agents import TOKENS_EACH, task_of
from router.fleet.demand import SAMPLE_S, Demand
from router.lab.display import percent, print_table
from router.lab.engine.profiles import PROFILES
from router.lab.simulation.capacity import Slo
from router.lab.simulation.closed_loop import AgentRun, run_agents
from router.lab.simulation.setup import Setup
from router.lab.simulation.sizing import Sizing
from router.lab.simulation.traffic import Traffic
from router.lab.simulation.world import World
from router.lab.workloads.agent_tasks import ClosedLoop, Step
from router.lab.workloads.generators import WORKLOADS, Size
from tests.rig import ROOT

TINY = ["--only answers --hours 0.3 --gpu h100-70b --peak 3 --jobs 1"]

START_S, SYNC_S, TOLERANCE, QUERY_MEAN_S = 300, 15, 0.1, 120
# The day's load, as shares of the peak. Each lasts a quarter of the day, and ramps for half of that.
DAY = (0.4, 1, 0.7, 0.4)
SPEC = list(yaml.safe_load_all((ROOT / "docs/examples/keda.yaml").read_text()))[1]["spec"]


class Case(NamedTuple):
    traffic: str  # chat, answers, or agents as the `agents` benchmark names them
    gpu: str
    peak: int  # about this many replicas' worth
    hours: float
    seed: int

    @property
    def setup(self) -> Setup:
        return Setup(1, engine=replace(PROFILES[self.gpu], block_tokens=512), seed=self.seed)

    @property
    def size(self) -> Size:
        tokens = round(min(DAY) * self.peak * self.setup.engine.cache_tokens)
        return Size(tokens) if self.traffic == "chat" else Size(tokens, 1000, 3000)

    @property
    def workload(self) -> str | None:
        return {"chat": "chat", "answers": "unique"}.get(self.traffic)

    def load(self, share: float) -> float:
        """Requests a second, or agents."""
        engine = self.setup.engine
        each = {"chat": engine.prefill_tokens_per_s / 4000, "answers": 0.02 / engine.step_s}
        return share * self.peak * each.get(self.traffic, 0.8 * engine.cache_tokens / TOKENS_EACH)

    def load_at(self, now: float) -> float:
        part, within = divmod(len(DAY) * now / (3600 * self.hours), 1)
        before, share = (DAY[min(max(0, int(part) + n), len(DAY) - 1)] for n in (-1, 0))
        return self.load(before + (share - before) * min(1, 2 * within))


class Hpa:
    """The controller's algorithm for an external metric with an AverageValue target of 1."""

    def __init__(self, replicas: int) -> None:
        down = SPEC["advanced"]["horizontalPodAutoscalerConfig"]["behavior"]["scaleDown"]
        self.replicas, self._policies = replicas, down["policies"]
        self._advice = deque([replicas], down["stabilizationWindowSeconds"] // SYNC_S)
        self._removed: list[tuple[float, int]] = []

    def sync(self, metric: float, now: float) -> None:
        current = self.replicas
        advice = current if abs(metric / current - 1) <= TOLERANCE else math.ceil(metric)
        self._advice.append(advice)
        wanted = min(max(current, advice), max(self._advice), max(2 * current, current + 4))
        floors = []
        for policy in self._policies:
            start = current + sum(
                n for at, n in self._removed if at > now - policy["periodSeconds"]
            )
            most = policy["value"] * (start / 100 if policy["type"] == "Percent" else 1)
            floors.append(min(current, int(start - most)))
        self.replicas = max(wanted, min(floors), 1)
        if self.replicas < current:
            self._removed.append((now, current - self.replicas))


class Pool:
    def __init__(self, world: World) -> None:
        self._world, self._router = world, world.routers[0]
        self._demand, self._hpa = Demand(self._router.scheduler), Hpa(world.setup.replicas)
        self._signal: deque[float] = deque(maxlen=QUERY_MEAN_S // SYNC_S)
        self._ready_at: list[float] = []
        self.sizes: list[tuple[float, int]] = []
        self.shrunk_while_waiting = 0
        world.after(SAMPLE_S, self._sample)
        world.after(SYNC_S, self._sync)

    def _sample(self) -> None:
        self._demand.sample(self._world.now, self._router.replicas)
        self._world.after(SAMPLE_S, self._sample)

    def _sync(self) -> None:
        world, hpa, before = self._world, self._hpa, self._hpa.replicas
        self._signal.append(sum(needed for *_, needed in self._demand.by_model()))
        hpa.sync(fmean(self._signal), world.now)
        self._ready_at += [world.now + START_S] * (hpa.replicas - before)
        for _ in range(before - hpa.replicas):
            queued = sum(len(world.gpus[r.name].engine.waiting) for r in self._router.replicas)
            is_waiting = self._router.scheduler.queue.jobs or queued >= len(self._router.replicas)
            self.shrunk_while_waiting += bool(is_waiting)
            self._ready_at.pop() if self._ready_at else world.remove_replica()
        while self._ready_at and self._ready_at[0] <= world.now:
            del self._ready_at[0]
            world.add_replica()
        self.sizes.append((world.now, hpa.replicas))
        world.after(SYNC_S, self._sync)


def needed(case: Case, share: float) -> int:
    """What `simulate --replicas-needed` says; for agents, the fewest that meet its first-token SLO."""
    if case.workload:
        traffic = Traffic.generated(case.workload, case.size, 4000, case.load(share))
        return (
            Sizing(traffic, "organisation", Slo(), case.setup).replicas_needed(case.setup, 4) or 0
        )
    loop = ClosedLoop(round(case.load(share)), task_of(case.traffic), 3000, seed=case.seed)
    replicas = max(1, round(0.6 * share * case.peak))
    while (
        run_agents(replace(case.setup, replicas=replicas), loop)["first_token_ms"]["p90"]
        > 1000 * Slo.first_token_s
    ):
        replicas += 1
    return replicas


def start_traffic(case: Case, run: AgentRun) -> None:
    world, rng = run.world, random.Random(case.seed)
    if case.workload:
        requests = WORKLOADS[case.workload](rng, case.size)

        def arrive() -> None:
            run.add(iter([Step(0, 0, next(requests), True, True)]))
            world.after(rng.expovariate(case.load_at(world.now)), arrive)

        arrive()
        return
    loop, at_work = ClosedLoop(0, task_of(case.traffic), 3000, seed=case.seed), set()

    def shift(agent: int) -> Iterator[Step]:
        yield from takewhile(lambda _: agent < case.load_at(world.now), loop.steps(agent))
        at_work.remove(agent)

    def call_in() -> None:
        for agent in set(range(int(case.load_at(world.now)))) - at_work:
            at_work.add(agent)
            run.add(shift(agent))
        world.after(SYNC_S, call_in)

    call_in()


def day(case: Case) -> list[object]:
    wanted = {share: needed(case, share) for share in set(DAY)}
    run, seconds = AgentRun(replace(case.setup, replicas=wanted[DAY[0]]), 0), 3600 * case.hours
    pool = Pool(run.world)
    start_traffic(case, run)
    run.world.run_until(seconds)
    part_s = seconds / len(DAY)
    settled = [
        fmean(size for at, size in pool.sizes if part + 0.75 <= at / part_s < part + 1)
        for part in range(len(DAY))
    ]
    sizes = [size for size, _ in groupby(size for _, size in pool.sizes)]
    turns = len(list(groupby(after > before for before, after in pairwise(sizes)))) - 1
    print(case, sizes, settled, wanted, file=sys.stderr)
    return [
        *(case.traffic if case.workload else "agents", case.gpu),
        *(f"{size:.1f} of {wanted[share]}" for size, share in zip(settled, DAY, strict=True)),
        *(max(sizes), max(0, turns), pool.shrunk_while_waiting),
        percent(fmean(outcome.first_token_s <= Slo.first_token_s for outcome in run.served)),
    ]


def main(
    only: Annotated[list[str], typer.Option(help="chat, answers, paced or a trace.")] = [
        "chat",
        "answers",
        "paced",
    ],
    gpu: list[str] = list(PROFILES),
    peak: Annotated[int, typer.Option(help="About this many replicas.")] = 8,
    hours: float = 24,
    seed: int = 1,
    jobs: int = 2,
) -> None:
    with ProcessPoolExecutor(jobs) as pool:
        rows = list(pool.map(day, [Case(*pair, peak, hours, seed) for pair in product(only, gpu)]))
    parts = ("Night", "Peak", "Evening", "Night")
    endings = ("Most", "Changes of direction", "Shrunk while any waited", "First token in 2 s")
    print_table(["", "GPU", *parts, *endings], rows)


if __name__ == "__main__":
    typer.run(main)
