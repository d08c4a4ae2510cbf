"""Predicted against actual reuse on real vLLM, with the caches of full-attention and hybrid models.

Each layout gets one replica. Its true size is measured first, by overflowing it with prompts, and
the same is done to the simulated engine.
"""

import asyncio
import contextlib
import os
import random
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import aiohttp
import typer

from loadtests.benchmarks.common import RUNNING_FLEET, metric
from router.fleet.metrics_page import parse_metrics
from router.lab import processes
from router.lab.display import number, percent, print_table
from router.lab.engine.hybrid import LAYOUTS, engine_for
from router.lab.engine.scheduler import EngineSpec, Request
from router.lab.workloads.words import text_of
from tests.rig import vllm

TINY = ["--layout full --seconds 4 --only document"]

AGENT_TOKENS, TURN_TOKENS, TURNS = 8000, 300, 10
THINK_S, TIMEOUT_S = 0.3, 60


class Turn(NamedTuple):
    prompt: int
    predicted: int
    cached: int
    history: int  # the tokens of the conversation's previous prompt


@dataclass
class Client:
    http: aiohttp.ClientSession
    url: str
    turns: list[Turn] = field(default_factory=list)
    salt: str = field(default_factory=secrets.token_hex)

    async def ask(self, messages: list[dict[str, str]], history: int = 0) -> Turn:
        """Adds the answer to the messages, as a client does."""
        body = {"messages": messages, "max_tokens": 32, "cache_salt": self.salt}
        headers = {"x-stainless-read-timeout": str(TIMEOUT_S)}
        url = f"{self.url}/v1/chat/completions"
        async with self.http.post(url, json=body, headers=headers, raise_for_status=True) as reply:
            answer = await reply.json()
        messages.append(
            {"role": "assistant", "content": answer["choices"][0]["message"]["content"]}
        )
        predicted = int(reply.headers.get("X-Warmroute-Predicted-Cached-Tokens", 0))
        usage = answer["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        self.turns.append(turn := Turn(usage["prompt_tokens"], predicted, cached, history))
        return turn


def says(role: str, seed: object, tokens: float) -> dict[str, str]:
    return {"role": role, "content": text_of(str(seed), int(tokens))}


async def converse(client: Client, messages: list[dict[str, str]], turn_tokens: int) -> None:
    history = 0
    for _ in range(random.randint(TURNS // 2, 3 * TURNS // 2)):
        messages.append(says("user", random.random(), turn_tokens * random.uniform(0.5, 1.5)))
        history = (await client.ask(messages, history)).prompt
        await asyncio.sleep(random.expovariate(1 / THINK_S))


async def chat(client: Client, fits: int) -> None:
    await converse(client, [says("system", random.randrange(3), 1500)], 150)


async def document(client: Client, fits: int) -> None:
    """The documents together are as large as the cache, and each question is new."""
    text = says("system", random.randrange(fits // 4000), 4000)
    await client.ask([text, says("user", random.random(), random.uniform(20, 200))])


async def agent(client: Client, fits: int) -> None:
    opening = says("system", random.random(), AGENT_TOKENS - TURN_TOKENS * TURNS / 2)
    await converse(client, [opening], TURN_TOKENS)


async def play(
    client: Client,
    task: Callable[[Client, int], Awaitable[None]],
    users: int,
    fits: int,
    seconds: float,
) -> list[Turn]:
    """The turns after the first third of the run."""

    async def user() -> None:
        await asyncio.sleep(random.uniform(0, seconds / 10))
        while True:
            await task(client, fits)

    began = time.monotonic()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as group:
            for _ in range(users):
                group.create_task(user())
            await asyncio.sleep(began + seconds / 3 - time.monotonic())
            client.turns.clear()
    return client.turns


async def tokens_that_stay(is_hit: Callable[[int], Awaitable[bool]], reported: int) -> int:
    count = reported // AGENT_TOKENS + 2
    for seed in range(count):
        await is_hit(seed)
    for stayed, seed in enumerate(reversed(range(count))):
        if not await is_hit(seed):
            return stayed * AGENT_TOKENS
    return count * AGENT_TOKENS


async def sizes(http: aiohttp.ClientSession, url: str, layout: str) -> tuple[int, int, int]:
    """As reported, as found, and as found in the simulated engine."""
    async with http.get(f"{url}/metrics") as reply:
        shown = parse_metrics(await reply.text()).engines[0]
    reported, block, client = shown.cache_tokens or 0, shown.block_tokens or 1, Client(http, url)
    engine = engine_for(EngineSpec(reported, block, layout=LAYOUTS[layout]))

    async def is_hit(seed: int) -> bool:
        return 2 * (await client.ask([says("user", seed, AGENT_TOKENS)])).cached > AGENT_TOKENS

    async def is_simulated_hit(seed: int) -> bool:
        blocks = range(seed * AGENT_TOKENS, seed * AGENT_TOKENS + AGENT_TOKENS // block)
        engine.add(request := Request(blocks, AGENT_TOKENS + 30, 32))
        while engine.has_work:
            engine.end_step(engine.begin_step().repeats)
        return 2 * request.cached > AGENT_TOKENS

    found, simulated = [await tokens_that_stay(f, reported) for f in (is_hit, is_simulated_hit)]
    return reported, found, simulated


async def measure(url: str, layout: str, seconds: float, only: str) -> list[list[Any]]:
    rows = []
    async with aiohttp.ClientSession() as http:
        reported, fits, simulated = await sizes(http, url, layout)
        for task, users, share in (
            (chat, 8, 1 / 3),
            (document, 2, 1 / 3),
            (agent, 2 * fits // AGENT_TOKENS, 1),
        ):
            if only not in task.__name__:
                continue
            with processes.router([url], "--decision-headers") as router:
                turns = await play(Client(http, router.url), task, users, fits, share * seconds)
                learnt = metric(router, "replica_capacity_tokens")
            prompt, predicted, cached, history = map(
                sum, zip(Turn(1, 0, 0, 0), *turns, strict=True)
            )
            kept = sum(min(turn.cached, turn.history) for turn in turns)
            rows.append(
                [
                    *(layout, task.__name__, users, len(turns)),
                    *(percent(part / prompt) for part in (predicted, cached)),
                    percent(kept / history) if history else "",
                    *(number(size / reported, 2) for size in (learnt, fits, simulated)),
                ]
            )
    return rows


def main(
    layout: Annotated[list[str] | None, typer.Option(help="Repeat it. Default: all.")] = None,
    seconds: Annotated[float, typer.Option(help="For agents; the others take a third.")] = 90,
    only: Annotated[str, typer.Option(help="chat, document or agent.")] = "",
) -> None:
    rows = []
    for name in layout or vllm.LAYOUTS:
        env, flags = vllm.LAYOUTS[name]
        if running := os.environ.get(RUNNING_FLEET):
            rows += asyncio.run(measure(running.split(",")[0], name, seconds, only))
            continue
        with vllm.replicas(flags, LAB_STEP_MS="3", LAB_TOKEN_MS="0.05", **env) as (url,):
            rows += asyncio.run(measure(url, name, seconds, only))
    print_table(
        [
            *(
                "Cache",
                "Traffic",
                "Users",
                "Turns",
                "Predicted reuse",
                "Actual",
                "Histories cached",
            ),
            *("Learnt size", "Size for idle prompts", "The same, simulated"),
        ],
        rows,
    )


if __name__ == "__main__":
    typer.run(main)
