"""Whether the usage log's totals match real engines' counters when users stop streams early.

Conversations send the model's own answers back, as clients do, on all four APIs. It runs once with
--enable-prompt-tokens-details and once without, and fails if a total is off by over 3%.
"""

import asyncio
import json
import random
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
import typer
import uvloop

from loadtests.benchmarks.common import SECRET, config_flags, scratch, tenants
from router.lab import processes
from router.lab.bench import client
from router.lab.display import print_table
from router.lab.workloads.words import text_of
from tests.rig import vllm

TINY = ["--conversations 24 --replicas 1"]

TENANTS, AT_ONCE, STOPPED, TOLERANCE = ("acme", "bolt"), 8, 0.2, 0.03
COUNTERS = {
    "prompt_tokens": "prompt_tokens_total",
    "cached_tokens": "prefix_cache_hits_total",
    "output_tokens": "generation_tokens_total",
}
_NEW_TEXT = re.compile(
    rb'^data: .*?(?:"delta":\{.*?"(?:content|text)"|"delta"|"index":0,"text"):("[^"]*")'
)


def request_for(api: str, system: str, turns: list[str], tokens: int) -> dict[str, Any]:
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    return {
        "chat/completions": {"messages": [{"role": "system", "content": system}, *messages]},
        "completions": {"prompt": "".join([system, *turns])},
        "messages": {"system": system, "messages": messages},
        "responses": {"instructions": system, "input": messages, "max_output_tokens": tokens},
    }[api] | {"model": vllm.MODEL, "max_tokens": tokens, "stream": True}


async def converse(
    http: aiohttp.ClientSession, url: str, number: int, stops: Counter[bool]
) -> None:
    rng = random.Random(number)
    tenant, turns = rng.choice(TENANTS), []
    # One conversation in eight is plain completions, whose prompt does not show where an answer is.
    api = (
        "completions"
        if number % 8 == 0
        else rng.choice(["chat/completions", "messages", "responses"])
    )
    for turn in range(rng.randint(1, 5)):
        turns.append(" " + text_of(f"{number}.{turn}", rng.randint(20, 300)))
        tokens, is_stopped = rng.randint(30, 150), rng.random() < STOPPED
        body, texts = request_for(api, text_of(tenant, 500), turns, tokens), []
        wanted = rng.randint(1, tokens - 1) if is_stopped else None
        stops[is_stopped] += 1
        async with http.post(f"{url}/v1/{api}", json=body, headers=client.bearer(tenant)) as reply:
            reply.raise_for_status()
            async for line in reply.content:
                texts += filter(None, map(json.loads, _NEW_TEXT.findall(line)))
                if len(texts) == wanted:
                    reply.close()
                    break
        turns.append("".join(texts))


async def counters(http: aiohttp.ClientSession, replicas: list[str]) -> Counter[str]:
    await asyncio.sleep(1)  # for aborted requests to end
    found: Counter[str] = Counter()
    for url in replicas:
        async with http.get(f"{url}/metrics") as reply:
            page = await reply.text()
        for name, series in COUNTERS.items():
            values = re.findall(rf"^vllm:{series}\S* (\S+)", page, re.MULTILINE)
            found[name] += round(sum(map(float, values)))
    return found


async def play(
    url: str, replicas: list[str], conversations: int
) -> tuple[Counter[str], Counter[bool]]:
    async def in_turn() -> None:
        for number in numbers:
            await converse(http, url, number, stops)

    numbers, stops = iter(range(conversations)), Counter[bool]()
    async with client.session(120) as http:
        before = await counters(http, replicas)
        await asyncio.gather(*(in_turn() for _ in range(AT_ONCE)))
        return await counters(http, replicas) - before, stops


def logged(log: Path) -> dict[str, int]:
    command = [sys.executable, "-m", "router", "usage", log, "--by", "model", "--json"]
    (row,) = json.loads(subprocess.check_output(command))
    return dict(row)


def main(conversations: int = 300, replicas: int = 2) -> None:
    rows, is_off = [], False
    flags = {"With": [], "Without": ["--no-enable-prompt-tokens-details"]}
    fleets = [each for each in flags.values() for _ in range(replicas)]
    with scratch() as folder, vllm.replicas(*fleets, LAB_TOKEN_MS="0.02") as urls:
        for name, own in zip(flags, (urls[:replicas], urls[replicas:]), strict=True):
            log = folder / f"{name}.jsonl"
            config = config_flags(folder, tenants=tenants(*TENANTS), usage_log=str(log))
            with processes.router(own, *config, env=SECRET) as router:
                counted, stops = uvloop.run(play(router.url, own, conversations))
            billed = logged(log)
            errors = {kind: billed[kind] / counted[kind] - 1 for kind in COUNTERS}
            is_off |= any(abs(error) > TOLERANCE for error in errors.values())
            cells = (f"{billed[kind]:,} ({errors[kind]:+.1%})" for kind in COUNTERS)
            rows.append([name, f"{stops.total():,}", f"{stops[True]:,}", *cells])
    print_table(["Token details", "Streams", "Stopped", "Prompt", "Cached", "Output"], rows)
    raise typer.Exit(is_off)


if __name__ == "__main__":
    typer.run(main)
