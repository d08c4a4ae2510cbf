"""Salted chats on two real vLLM replicas with CPU tiers. They need twice the GPUs' caches."""

import asyncio
import os
import secrets
import sys
from dataclasses import replace
from statistics import fmean

import typer

from loadtests.benchmarks.chat_fleet import SYSTEM, TENANTS, ideal_reuse, plan
from loadtests.benchmarks.common import (
    RUNNING_FLEET,
    config_flags,
    measure,
    routers,
    scratch,
    vllm_fleet,
)
from router.lab.bench.schedule import schedule_of
from router.lab.bench.summary import summarise
from router.lab.display import number, percent, print_table
from tests.rig import vllm

TINY = ["--chats 2 --seconds 1 --gap-s 0.5"]

REPLICAS, GPU_TOKENS = 2, 8192
FLAGS = [*vllm.gpu_cache(GPU_TOKENS), *vllm.cpu_tier(4 * GPU_TOKENS)]
SETUPS = {
    "tier ignored": (1, {vllm.MODEL: {"offload_tokens": 0}}),
    "tier known": (1, {}),
    "tier known, two routers and Redis": (2, {}),
}


def main(seed: int = 1, chats: int = 28, seconds: float = 45, gap_s: float = 7) -> None:
    rows = []
    # A cache this small runs three requests at once, so long answers would only measure its queue.
    planned = [replace(request, output_tokens=2) for request in plan(seed, chats, seconds, gap_s)]
    fleet = vllm_fleet() if RUNNING_FLEET in os.environ else vllm.replicas(*[FLAGS] * REPLICAS)
    with fleet as replicas, scratch() as folder:
        for name, (count, models) in SETUPS.items():
            schedule = schedule_of(planned, vllm.MODEL, secrets.token_hex(8))
            with routers(count, replicas, *config_flags(folder, models=models)) as urls:
                results = asyncio.run(measure(urls, schedule))
            run = summarise(results)
            reuse = percent(run.token_reuse), percent(ideal_reuse(planned, results))
            times = map(number, run.first_token_ms.values())
            rows.append([name, *reuse, *times, sum(run.failures.values())])
            print(*rows[-1], file=sys.stderr)
    history = fmean((r.prompt_tokens or 0) - SYSTEM.tokens for r in results[len(results) // 2 :])
    live = (chats * history + TENANTS * SYSTEM.tokens) / (len(replicas) * GPU_TOKENS)
    print_table(
        ["", "Token reuse", "Ideal", "First token p50, ms", "p90", "p99", "Failed"],
        rows,
        f"{len(planned)} requests; live prefixes are {live:.1f} times the GPUs' caches",
    )


if __name__ == "__main__":
    typer.run(main)
