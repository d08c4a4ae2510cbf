"""warmroute against SMG and vllm-router, with one router and with two, on the same requests."""

import asyncio
import contextlib
import secrets
from pathlib import Path
from typing import Annotated

import typer

from loadtests.benchmarks.common import measure, scratch, simulated
from loadtests.benchmarks.other_routers import PEERS, peer
from router.lab import processes
from router.lab.bench.schedule import schedule_of
from router.lab.bench.summary import summarise
from router.lab.display import number, percent, print_table
from router.lab.engine.replica import MODEL
from router.lab.engine.scheduler import EngineSpec
from router.lab.workloads.generators import Size, plan
from tests.rig import vllm
from tests.rig.redis import RedisServer

RATES = {"chat": 4.0, "tenants": 4.0, "agents": 3.0, "hot": 3.0}  # a second, for each replica
SPEC = EngineSpec(cache_tokens=46_592, step_s=0.01, prefill_tokens_per_s=5000)  # as the real ones


def start(
    stack: contextlib.ExitStack, name: str, count: int, replicas: list[str], folder: Path
) -> list[str]:
    if name in PEERS:
        return [stack.enter_context(peer(name, replicas)).url for _ in range(count)]
    flags = ["--redis", stack.enter_context(RedisServer(folder)).url] if count > 1 else []
    return [stack.enter_context(processes.router(replicas, *flags)).url for _ in range(count)]


def main(
    real: Annotated[bool, typer.Option(help="Three real vLLM replicas, or four simulated.")] = True,
    seconds: float = 24,
    seed: int = 1,
    only: Annotated[str | None, typer.Option(help="One workload.")] = None,
) -> None:
    with scratch() as folder, contextlib.ExitStack() as fleet:
        if real:
            # Without these routes, vllm-router stops routing by cache and does not say so.
            replicas = fleet.enter_context(vllm.replicas(*[["--enable-scale-out"]] * 3))
        else:
            replicas = fleet.enter_context(simulated(folder, 4, SPEC)).urls
        size = Size(len(replicas) * SPEC.cache_tokens, 1500, output_tokens=8, working_set=0.4)
        for workload, each in RATES.items():
            if only not in (None, workload):
                continue
            rate = each * len(replicas)
            planned, rows = plan(workload, size, round(rate * seconds), rate, seed), []
            for name in ("warmroute", *PEERS):
                row = [name]
                for count in (1, 2):
                    # With a fresh salt, no run finds another's prompts cached.
                    schedule = schedule_of(
                        planned, vllm.MODEL if real else MODEL, secrets.token_hex(8)
                    )
                    with contextlib.ExitStack() as stack:
                        urls = start(stack, name, count, replicas, folder)
                        results = asyncio.run(measure(urls, schedule))
                    # The first quarter fills the caches.
                    run = summarise(results[len(results) // 4 :])
                    row += [percent(run.token_reuse), number(run.first_token_ms["p90"])]
                    row[-1] += f" ({sum(run.failures.values())} failed)" if run.failures else ""
                rows.append(row)
            print_table([workload, "One: reuse", "p90, ms", "Two: reuse", "p90, ms"], rows)


if __name__ == "__main__":
    typer.run(main)
