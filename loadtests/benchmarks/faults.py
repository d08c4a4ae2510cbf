"""Failing replicas and overload, on eight simulated replicas behind a real router."""

import asyncio
import contextlib
import secrets
import signal
import time
from dataclasses import replace
from pathlib import Path

import typer

from loadtests.benchmarks.common import SECRET, config_flags, measure, scratch, simulated, tenants
from router.lab import processes
from router.lab.bench.client import Result
from router.lab.bench.schedule import schedule_of
from router.lab.display import number, print_table
from router.lab.engine.replica import MODEL
from router.lab.engine.scheduler import EngineSpec
from router.lab.statistics import percentiles_ms
from router.lab.workloads.generators import Part, Planned, Size, plan

TINY = ["replicas --seconds 0.6 --count 3", "overload --seconds 0.5"]

REPLICAS = 8
SPEC = EngineSpec(cache_tokens=100_000, step_s=0.015, prefill_tokens_per_s=12_000)
FAULTS = {
    "kill": signal.SIGKILL,
    "freeze": signal.SIGSTOP,
    "drain": signal.SIGTERM,
    "restart": signal.SIGKILL,
}
SLO_S, RATE = 2.0, 3.75  # requests a second for each replica

app = typer.Typer()


@app.command()
def replicas(seconds: float = 12, count: int = REPLICAS) -> None:
    """Kill, freeze, drain and restart one replica at a time, under steady streaming load."""
    with scratch() as folder, contextlib.ExitStack() as stack:
        ports = processes.free_ports(count)
        fleet = [
            stack.enter_context(processes.sim_replicas(folder, [port], SPEC)) for port in ports
        ]
        router = stack.enter_context(processes.router([replica.url for replica in fleet]))
        size = Size(count * SPEC.cache_tokens, 2000, output_tokens=60, working_set=0.2)
        rows = []
        for seed, (fault, signal_number) in enumerate(FAULTS.items()):
            victim = seed % count

            def harm(victim: int = victim, fault: str = fault, sent: int = signal_number) -> None:
                time.sleep(seconds / 6)
                process = fleet[victim].process
                process.send_signal(sent)
                if fault != "restart":
                    time.sleep(seconds * 5 / 6)
                if fault == "freeze":
                    process.send_signal(signal.SIGCONT)
                else:
                    process.wait()
                    again = processes.sim_replicas(folder, [ports[victim]], SPEC)
                    fleet[victim] = stack.enter_context(again)

            async def run(planned: list[Planned]) -> list[Result]:
                schedule = schedule_of(planned, MODEL)
                return (
                    await asyncio.gather(measure([router.url], schedule), asyncio.to_thread(harm))
                )[0]

            rate = RATE * count
            results = asyncio.run(run(plan("chat", size, round(rate * seconds), rate, seed)))
            failed = [result for result in results if result.error]
            cut = sum(r.error == "error event" and r.first_token_s is not None for r in failed)
            slowest = max(result.first_token_s or 0 for result in results)
            rows.append([fault, len(results), cut, len(failed) - cut, f"{slowest:.1f}"])
    print_table(
        [
            "Fault",
            "Requests",
            "Cut, with an error event",
            "Other failures",
            "Slowest first token, s",
        ],
        rows,
    )


def flood(rate: float, seconds: float, tenant: str, seed: int) -> list[Planned]:
    """Unique prompts of 4,000 tokens."""
    timing = plan("unique", Size(1, output_tokens=16), round(rate * seconds), rate, seed)
    return [
        replace(r, parts=(Part("user", secrets.randbits(48), 4000),), tenant=tenant) for r in timing
    ]


def serve(folder: Path, urls: list[str], planned: list[Planned]) -> list[Result]:
    flags = config_flags(folder, tenants=tenants("loud", "quiet"), queue={"max_wait_s": 10})
    schedule = schedule_of(
        sorted(planned, key=lambda r: r.at), MODEL, keys={"loud": "loud", "quiet": "quiet"}
    )
    with processes.router(urls, *flags, env=SECRET) as router:
        return asyncio.run(measure([router.url], schedule))


@app.command()
def overload(seconds: float = 30) -> None:
    """One tenant offers up to twice the fleet's capacity, while another stays quiet."""
    ceiling = REPLICAS * SPEC.prefill_tokens_per_s / 4000
    rows = []
    with scratch() as folder, simulated(folder, REPLICAS, SPEC) as fleet:
        for load in (0, 0.9, 1, 2):
            quiet = flood(3, seconds, "quiet", 2)
            loud = flood(load * ceiling - 3, seconds, "loud", 1) if load else []
            results = [r for r in serve(folder, fleet.urls, quiet + loud) if r.at > seconds / 6]
            good = sum(not r.error and (r.first_token_s or 0) <= SLO_S for r in results)
            calm = [r.first_token_s or float("inf") for r in results if r.tenant == "quiet"]
            rows.append([
                f"{len(results) / (seconds * 5 / 6):.1f}",
                f"{good / (seconds * 5 / 6):.1f}",
                sum(bool(r.error) for r in results),
                *(number(percentiles_ms(calm)[p]) for p in ("p50", "p99")),
            ])  # fmt: skip
    print_table(
        ["Offered, per s", "First token in 2 s, per s", "Refused", "Quiet tenant p50, ms", "p99"],
        rows,
    )


if __name__ == "__main__":
    app()
