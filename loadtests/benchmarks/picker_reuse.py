"""Token reuse through Envoy and the picker, beside the proxy's, on three real vLLM replicas."""

import asyncio
import secrets

import typer

from loadtests.benchmarks.chat_fleet import plan
from loadtests.benchmarks.common import measure, scratch, vllm_fleet
from loadtests.benchmarks.picker_cpu import front_ends
from router.lab.bench.schedule import schedule_of
from router.lab.bench.summary import summarise
from router.lab.display import number, percent, print_table
from tests.rig import vllm

TINY = ["--chats 2 --seconds 1 --gap-s 0.5"]


def main(seed: int = 1, chats: int = 72, seconds: float = 45, gap_s: float = 4.5) -> None:
    rows, planned = [], plan(seed, chats, seconds, gap_s)
    with vllm_fleet() as replicas, scratch() as folder:
        for name in ("proxy", "gateway"):
            # A new router and new salts, so that each run starts cold.
            schedule = schedule_of(planned, vllm.MODEL, secrets.token_hex(8))
            with front_ends(folder, replicas) as ends:
                results = asyncio.run(measure([getattr(ends, name).url], schedule))
            run = summarise(results)
            first_token, failed = number(run.first_token_ms["p50"]), sum(run.failures.values())
            rows.append([name, len(results), percent(run.token_reuse), first_token, failed])
    print_table(["Through", "Requests", "Token reuse", "First token p50, ms", "Failed"], rows)


if __name__ == "__main__":
    typer.run(main)
