"""warmroute against SMG and vllm-router, with one router and with two, on the same requests."""

import asyncio
import secrets
from dataclasses import replace
from typing import Annotated

import typer

from loadtests.benchmarks.common import measure, routers, vllm_fleet
from loadtests.benchmarks.other_routers import PEERS, peers
from router.lab.bench.schedule import schedule_of
from router.lab.bench.summary import summarise
from router.lab.display import number, percent, print_table
from router.lab.workloads.generators import Planned, Size, plan
from tests.rig.vllm import MODEL

TINY = ["--only chat --seconds 0.5"]

RATES = {"chat": 4.0, "tenants": 4.0, "agents": 3.0, "hot": 3.0}  # a second, for each replica
CACHE_TOKENS = 46_592
# Two routers run only in the forms that are documented to agree: by a shared tree, by a hash, or
# by the replicas' own events. A hash places the same with one router as with two.
SETUPS = (
    ("warmroute", 1),
    ("SMG cache_aware", 1),
    ("vllm-router cache_aware", 1),
    ("warmroute", 2),
    ("SMG cache_aware", 2),
    ("SMG prefix_hash", 2),
    ("vllm-router kv_aware", 2),
    ("vllm-router consistent_hash", 2),
)


def reworded(planned: list[Planned]) -> list[Planned]:
    """The same lengths and sharing in other words, so that no run finds another's cached."""
    mask = secrets.randbits(48)
    return [
        replace(request, parts=tuple(part._replace(key=part.key ^ mask) for part in request.parts))
        for request in planned
    ]


def run(
    name: str, count: int, replicas: list[str], workload: str, planned: list[Planned]
) -> list[object]:
    # `kv_aware` gives a salted request no cache credit, so salts go only where tenants need them.
    schedule = schedule_of(reworded(planned), MODEL, "salt" if workload == "tenants" else "")
    for scheduled, request in zip(schedule, planned, strict=True):
        # Every router is told the conversation, though only `consistent_hash` reads it.
        scheduled.headers["X-Session-ID"] = request.user
    with peers(name, count, replicas) if name in PEERS else routers(count, replicas) as urls:
        results = asyncio.run(measure(urls, schedule))
    summary = summarise(results[len(results) // 4 :])  # the first quarter fills the caches
    times = (number(summary.first_token_ms[rank]) for rank in ("p50", "p90"))
    failed = sum(bool(result.error) for result in results)
    return [name, count, percent(summary.token_reuse), *times, failed]


def main(
    seconds: float = 20,
    seed: int = 1,
    only: Annotated[list[str] | None, typer.Option(help="Run only this workload.")] = None,
) -> None:
    with vllm_fleet(for_peers=True) as replicas:
        size = Size(len(replicas) * CACHE_TOKENS, 1500, output_tokens=8, working_set=0.4)
        for workload in only or RATES:
            rate = RATES[workload] * len(replicas)
            planned = plan(workload, size, round(rate * seconds), rate, seed)
            print_table(
                [workload, "Routers", "Token reuse", "First token p50, ms", "p90", "Failed"],
                [run(name, count, replicas, workload, planned) for name, count in SETUPS],
            )


if __name__ == "__main__":
    typer.run(main)
