"""Six salted tenants chat through routers to three real vLLM replicas, for 45 s a run."""

import asyncio
import contextlib
import random
import secrets
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from loadtests.benchmarks.common import measure
from router.lab import processes
from router.lab.bench.client import Result
from router.lab.bench.schedule import schedule_of
from router.lab.bench.summary import summarise
from router.lab.display import number, percent, print_table
from router.lab.workloads.generators import Part, Planned
from tests.rig import vllm
from tests.rig.redis import RedisServer

CHATS, TENANTS, TURNS, GAP_S, SECONDS, BLOCK = 72, 6, 6, 4.5, 45, 16
SYSTEM = Part("system", 0, 1000)
SETUPS = {
    "round robin": (1, "round-robin"),
    "warm": (1, "warm"),
    "warm, two routers and Redis": (2, "warm"),
}


def plan(seed: int) -> list[Planned]:
    """Each user starts a new chat when the last one ends."""
    rng, planned = random.Random(seed), []
    for user in range(CHATS):
        history: tuple[Part, ...] = (SYSTEM,)
        at, left = rng.uniform(0, GAP_S), rng.randint(1, TURNS)
        while at < SECONDS:
            history += (Part("user", rng.getrandbits(48), 260),)
            planned.append(Planned(history, 16, f"tenant{user % TENANTS}", at=at))
            history += (Part("assistant", rng.getrandbits(48), 80),)
            at, left = at + GAP_S * rng.uniform(0.6, 1.4), left - 1
            if not left:
                history, left = (SYSTEM,), TURNS
    return sorted(planned, key=lambda request: request.at)


def ideal_reuse(planned: list[Planned], results: list[Result]) -> float:
    """With one endless cache, a turn reuses the turn before, or its tenant's system prompt."""
    lengths = {p.parts: r.prompt_tokens or 0 for p, r in zip(planned, results, strict=True)}
    hits, seen = 0, set()
    for request in planned:
        opening = SYSTEM.tokens if request.tenant in seen else 0
        hits += lengths.get(request.parts[:-2], opening) // BLOCK * BLOCK
        seen.add(request.tenant)
    return hits / sum(lengths.values())


def main(seed: Annotated[int, typer.Option()] = 1) -> None:
    rows, planned = [], plan(seed)
    with vllm.replicas([], [], []) as replicas, tempfile.TemporaryDirectory() as folder:
        for name, (count, policy) in SETUPS.items():
            with contextlib.ExitStack() as stack:
                flags = ["--policy", policy]
                if count > 1:
                    flags += ["--redis", stack.enter_context(RedisServer(Path(folder))).url]
                urls = [
                    stack.enter_context(processes.router(replicas, *flags)).url
                    for _ in range(count)
                ]
                results = asyncio.run(
                    measure(urls, schedule_of(planned, vllm.MODEL, secrets.token_hex(8)))
                )
            run = summarise(results)
            reuse = percent(run.token_reuse), percent(ideal_reuse(planned, results))
            rows.append(
                [
                    name,
                    *reuse,
                    *map(number, run.first_token_ms.values()),
                    sum(run.failures.values()),
                ]
            )
    print_table(["", "Token reuse", "Ideal", "First token p50, ms", "p90", "p99", "Failed"], rows)


if __name__ == "__main__":
    typer.run(main)
