"""The time to finish a batch of rollouts on real vLLM's token route: warmroute against vllm-router."""

import asyncio
import contextlib
import json
import random
import secrets
import sys
import time
from collections.abc import Iterator
from typing import Annotated

import aiohttp
import typer

from loadtests.benchmarks.agents_live import PROGRAM_SCHEDULING, small_fleet
from loadtests.benchmarks.common import routers
from loadtests.benchmarks.other_routers import peer
from router.lab.display import number, percent, print_table
from tests.rig import vllm

TINY = ["--only warmroute:4 --only consistent_hash:4 --turns 2"]

GROUP, PROMPT_TOKENS, TOOL_TOKENS, ANSWER_TOKENS, TOOL_S = 4, 1000, 250, 16, 0.2
FIT = 16  # rollouts whose histories fill the caches, three quarters of the way through
KINDS = ("warmroute", "consistent_hash", "programs")


@contextlib.contextmanager
def started(kind: str, replicas: list[str]) -> Iterator[str]:
    if kind == "warmroute":
        with routers(1, replicas) as (url,):
            yield url
        return
    config = json.dumps(PROGRAM_SCHEDULING | {"exact_text_endpoints": []})
    flags = "--enable-program-scheduling", "--program-scheduling-config-json", config
    with peer("vllm-router consistent_hash", replicas, *flags * (kind == "programs")) as running:
        yield running.url


async def batch(url: str, rollouts: int, turns: int, seed: int, names_programs: bool) -> list[str]:
    salt, totals = secrets.token_hex(8), [0, 0]

    async def rollout(http: aiohttp.ClientSession, number: int) -> None:
        rng, session = random.Random(f"{seed} {number}"), f"{salt}-{number}"
        ids = random.Random(f"{seed} group {number // GROUP}").choices(range(999), k=PROMPT_TOKENS)
        for left in reversed(range(rng.randint(turns * 3 // 4, turns * 5 // 4))):
            ids += rng.choices(range(999), k=int(TOOL_TOKENS * rng.uniform(0.5, 1.5)))
            body = {"model": vllm.MODEL, "token_ids": ids, "cache_salt": salt}
            body["sampling_params"] = {"max_tokens": ANSWER_TOKENS}
            if names_programs:
                context = {"program_id": session, "expected_resume": left > 0}
                body["vllm_xargs"] = {"agentic_context": json.dumps(context)}
            async with http.post(route, json=body, headers={"X-Session-ID": session}) as reply:
                answer = await reply.json()
            ids += answer["choices"][0]["token_ids"]
            totals[0] += answer["usage"]["prompt_tokens"]
            totals[1] += answer["usage"]["prompt_tokens_details"]["cached_tokens"]
            await asyncio.sleep(rng.expovariate(1 / TOOL_S) * (left > 0))

    route, began = f"{url}/inference/v1/generate", time.monotonic()
    options = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(raise_for_status=True, **options) as http:
        await asyncio.gather(*(rollout(http, n) for n in range(rollouts)))
    return [number(time.monotonic() - began, 1), percent(totals[1] / totals[0])]


def main(
    only: Annotated[list[str] | None, typer.Option(help="KIND:ROLLOUTS. Repeat it.")] = None,
    turns: Annotated[int, typer.Option(help="Of a rollout, give or take a quarter.")] = 12,
    batches: Annotated[int, typer.Option(help="One after another, through one router.")] = 2,
    window: Annotated[int, typer.Option(help="vLLM's --cache-aware-admission-window.")] = 0,
) -> None:
    rows = []
    with small_fleet(*("--cache-aware-admission-window", window) * bool(window)) as replicas:
        for run in only or [f"{kind}:{n}" for n in (FIT * 3 // 4, 2 * FIT) for kind in KINDS]:
            kind, rollouts = run.split(":")
            with started(kind, replicas) as url:
                plays = (
                    batch(url, int(rollouts), turns, n, kind == "programs") for n in range(batches)
                )
                times, reuse = zip(*map(asyncio.run, plays), strict=True)
            rows.append([kind, rollouts, ", ".join(times), ", ".join(reuse)])
            print(*rows[-1], sep=" | ", file=sys.stderr)
    print_table(["Router", "Rollouts", "Time for each batch, s", "Token reuse"], rows)


if __name__ == "__main__":
    typer.run(main)
