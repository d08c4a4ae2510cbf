"""What a crowd of agents costs the scheduler in CPU and memory, with no network and no engine."""

import gc
import heapq
import os
import random
import time
from collections.abc import Sequence
from functools import partial
from itertools import count

import typer

from loadtests.benchmarks.common import megabytes
from router.lab.statistics import percentile
from router.prompt.chain import STRIDE, WIDTH, Prompt
from router.routing.constraint import Constraint
from router.routing.engine_stats import EngineReport
from router.routing.job import Job
from router.routing.placement import Lease, Placer
from router.routing.policies import Tuning
from router.routing.replica import Replica
from router.routing.scheduler import QueueLimits, Scheduler

TINY = ["--replicas 2 --seconds 12"]

CACHE_TOKENS = 460_800
OPENING = random.Random(0).randbytes(10_000 // STRIDE * WIDTH)
AGENTS_EACH = 16  # of 45,000 tokens of their own, so ten fit
TURN_S, THINK_S, HOLD_S = 3.0, 2.0, 10.0


class Pool:
    def __init__(self, replicas: int) -> None:
        self.replicas = [Replica(f"replica{n}", CACHE_TOKENS) for n in range(replicas)]

    def candidates(self, constraint: Constraint) -> Sequence[Replica]:
        return self.replicas

    def may_return(self, constraint: Constraint) -> bool:
        return False

    def ask_for_report(self, replica: Replica) -> None:
        pass


def prompt_of(number: int) -> Prompt:
    chain = OPENING + random.Random(number).randbytes(45_000 // STRIDE * WIDTH)
    return Prompt(chain, len(chain) // WIDTH * STRIDE, True, number + 1, 10_100)


def main(replicas: int = 512, seconds: float = 24) -> None:
    gc.disable()  # a collection would be charged to whichever step it fell in
    pool, placer = Pool(replicas), Placer("warm", Tuning())
    placer.set_members(pool.replicas)
    scheduler, order, rng = Scheduler(placer, pool, QueueLimits()), count(), random.Random(1)
    prompts = [prompt_of(number) for number in range(AGENTS_EACH * replicas)]
    events: list[tuple[float, int, Prompt | Lease | None]] = [(0, next(order), None)]
    events += [(rng.uniform(0, TURN_S + THINK_S), next(order), prompt) for prompt in prompts]
    heapq.heapify(events)
    decisions, ticks, now, before = [], [], 0.0, megabytes(os.getpid())

    def after(wait_s: float, event: Prompt | Lease | None) -> None:
        heapq.heappush(events, (now + wait_s, next(order), event))

    while now < seconds:
        now, _, event = heapq.heappop(events)
        began = time.thread_time()
        if event is None:
            scheduler.observe(first := pool.replicas[0], EngineReport(), first.booked, now)
            scheduler.tick(now)
            ticks.append(time.thread_time() - began)
            after(0.01, None)
        elif isinstance(event, Prompt):
            answer = scheduler.submit(job := Job(event, max_hold_s=HOLD_S), now)
            decisions.append(time.thread_time() - began)
            job.deliver = partial(after, TURN_S)
            if isinstance(answer, Lease):
                after(TURN_S, answer)
        else:
            event.close(now=now)
            after(rng.expovariate(1 / THINK_S), event.prompt)
    p50, p99 = (1e6 * (percentile(decisions[len(decisions) * 3 // 4 :], p) or 0) for p in (50, 99))
    print(f"{replicas} replicas, {len(prompts):,} agents, {len(scheduler.queue):,} held at the end")
    print(f"A decision: {p50:.0f} us at p50, {p99:.0f} at p99")
    print(f"Longest tick: {1e3 * max(ticks):.1f} ms")
    print(f"Memory, with the index: {megabytes(os.getpid()) - before:.0f} MB")


if __name__ == "__main__":
    typer.run(main)
