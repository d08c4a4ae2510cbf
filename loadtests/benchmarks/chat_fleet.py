"""Six salted tenants chat through routers to three real vLLM replicas, for 45 s a run."""

import asyncio
import random
import secrets

import typer

from loadtests.benchmarks.common import measure, routers, vllm_fleet
from router.lab.bench.client import Result
from router.lab.bench.schedule import schedule_of
from router.lab.bench.summary import summarise
from router.lab.display import number, percent, print_table
from router.lab.workloads.generators import Part, Planned
from tests.rig import vllm

TINY = ["--chats 2 --seconds 1 --gap-s 0.5"]

TENANTS, TURNS, BLOCK = 6, 6, 16
SYSTEM = Part("system", 0, 1000)
SETUPS = {
    "round robin": (1, "round-robin"),
    "warm": (1, "warm"),
    "warm, two routers and Redis": (2, "warm"),
}


def plan(seed: int, chats: int, seconds: float, gap_s: float) -> list[Planned]:
    """Each user starts a new chat when the last one ends."""
    rng, planned = random.Random(seed), []
    for user in range(chats):
        history: tuple[Part, ...] = (SYSTEM,)
        at, left = rng.uniform(0, gap_s), rng.randint(1, TURNS)
        while at < seconds:
            history += (Part("user", rng.getrandbits(48), 260),)
            planned.append(Planned(history, 16, f"tenant{user % TENANTS}", at=at))
            history += (Part("assistant", rng.getrandbits(48), 80),)
            at, left = at + gap_s * rng.uniform(0.6, 1.4), left - 1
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


def main(seed: int = 1, chats: int = 72, seconds: float = 45, gap_s: float = 4.5) -> None:
    rows, planned = [], plan(seed, chats, seconds, gap_s)
    with vllm_fleet() as replicas:
        for name, (count, policy) in SETUPS.items():
            schedule = schedule_of(planned, vllm.MODEL, secrets.token_hex(8))
            with routers(count, replicas, "--policy", policy) as urls:
                results = asyncio.run(measure(urls, schedule))
            run = summarise(results)
            reuse = percent(run.token_reuse), percent(ideal_reuse(planned, results))
            times = map(number, run.first_token_ms.values())
            rows.append([name, *reuse, *times, sum(run.failures.values())])
    print_table(["", "Token reuse", "Ideal", "First token p50, ms", "p90", "p99", "Failed"], rows)


if __name__ == "__main__":
    typer.run(main)
