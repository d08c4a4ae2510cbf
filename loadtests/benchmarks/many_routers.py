"""Whether four routers route as well as one: with Redis, without it, and with it away."""

import asyncio
import contextlib
import random
import secrets

import typer

from loadtests.benchmarks.common import measure, metric, scratch, simulated
from router.lab import processes
from router.lab.bench.schedule import schedule_of
from router.lab.bench.summary import summarise
from router.lab.display import number, percent, print_table
from router.lab.engine.replica import MODEL
from router.lab.engine.scheduler import EngineSpec
from router.lab.workloads.generators import Size, plan
from tests.rig.redis import RedisServer

TINY = ["--seconds 0.3 --routers 2"]

REPLICAS, RATE = 8, 50
SPEC = EngineSpec(cache_tokens=40_000, step_s=0.01, prefill_tokens_per_s=12_000)
SHARING = ("Redis", "no Redis", "Redis killed")


def main(seconds: float = 20, seed: int = 1, routers: int = 4) -> None:
    setups = [(1, "no Redis"), *((routers, setup) for setup in SHARING), (1, "round robin")]
    size = Size(REPLICAS * SPEC.cache_tokens, 2000, output_tokens=8, working_set=0.5)
    planned, rows = plan("chat", size, round(RATE * seconds), RATE, seed), []
    with scratch() as folder, simulated(folder, REPLICAS, SPEC) as fleet:
        for count, setup in setups:
            with contextlib.ExitStack() as stack:
                redis = stack.enter_context(RedisServer(folder))
                flags = {"no Redis": (), "round robin": ("--policy", "round-robin")}.get(
                    setup, ("--redis", redis.url)
                )
                started = [
                    stack.enter_context(processes.router(fleet.urls, *flags)) for _ in range(count)
                ]
                if setup == "Redis killed":
                    redis.kill()
                dealt = random.Random(seed).choices(
                    [router.url for router in started], k=len(planned)
                )
                results = asyncio.run(
                    measure(dealt, schedule_of(planned, MODEL, secrets.token_hex(8)))
                )
                heard = metric(started[0], "hint_lag_seconds_count")
                prompt = metric(started[0], "hint_lag_seconds_bucket", 'le="0.05"')
            run = summarise(results[len(results) // 4 :])
            times = map(number, run.first_token_ms.values())
            in_time = percent(prompt / heard) if heard else ""
            failed = sum(bool(result.error) for result in results)
            rows.append([f"{count}, {setup}", percent(run.token_reuse), *times, failed, in_time])
    print_table(
        ["Routers", "Token reuse", "First token p50, ms", "p90", "p99", "Failed", "Hints in 50 ms"],
        rows,
    )


if __name__ == "__main__":
    typer.run(main)
