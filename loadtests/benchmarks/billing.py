"""Whether the usage log equals what real engines counted, through hang-ups and a router's restart.

A tap in front of each replica reads the engine's own usage with a JSON parser, since a client that
did not ask for usage is never shown it.
"""

import asyncio
import contextlib
import json
import random
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import aiohttp
import typer
import uvloop
from aiohttp import web

from loadtests.benchmarks.common import SECRET, config_flags, scratch, tenants, vllm_fleet
from router.lab import processes
from router.lab.display import print_table
from router.lab.engine.fleet import listen
from tests.rig.redis import RedisServer
from tests.rig.vllm import MODEL

TINY = ["--requests 60"]

TENANTS = ("acme", "bolt", "carl")
KINDS = ("prompt_tokens", "cached_tokens", "output_tokens")
AT_ONCE, HANG_UPS = 32, 0.1
OPENING = "Answer in as few words as you can, and never repeat the question. " * 2

Counts = tuple[int, int, int]


def counts_in(usage: dict[str, Any]) -> Counts:
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    read, written = (usage.get(f"cache_{k}_input_tokens", 0) for k in ("read", "creation"))
    prompt = usage.get("prompt_tokens") or usage["input_tokens"] + read + written
    output = usage.get("completion_tokens", usage.get("output_tokens"))
    return prompt, details.get("cached_tokens", read), output


def usage_in(reply: bytes) -> Counts | None:
    texts = re.findall(rb"^data: (\{.*)$", reply, re.MULTILINE) or [reply]
    found = (event.get("response", event).get("usage") for event in map(json.loads, texts[::-1]))
    return next((counts_in(usage) for usage in found if usage), None)


@dataclass
class Run:
    http: aiohttp.ClientSession
    url: str = ""
    arrived: dict[str, asyncio.Event] = field(default_factory=dict)  # at a tap, by request id
    engines: dict[str, Counts | None] = field(default_factory=dict)
    canary_output: int = 0
    tenant_of: dict[str, str] = field(default_factory=dict)
    completed: set[str] = field(default_factory=set)
    shown_unasked: int = 0

    async def tap(self, replica: str) -> web.AppRunner:
        async def relay(request: web.Request) -> web.StreamResponse:
            name, body = request.headers.get("X-Request-Id", ""), await request.read()
            self.arrived.get(name, asyncio.Event()).set()
            headers = {"Content-Type": "application/json"}
            url = replica + request.path
            async with self.http.request(request.method, url, data=body, headers=headers) as reply:
                kind = {"Content-Type": reply.headers.get("Content-Type", "")}
                response, whole = web.StreamResponse(status=reply.status, headers=kind), b""
                with contextlib.suppress(ConnectionError):
                    await response.prepare(request)
                    async for chunk in reply.content.iter_any():
                        whole += chunk
                        await response.write(chunk)
                    if name:
                        self.engines[name] = usage_in(whole)
                    elif reply.status == 200 and request.method == "POST":
                        self.canary_output += (usage_in(whole) or (0, 0, 0))[2]
            return response

        app = web.Application()
        app.router.add_route("*", "/{path:.*}", relay)
        return await listen(app)

    async def send(self, name: str, how: str) -> None:
        """`how` is whole, hang up, or endless for a stream that the router's exit will cut."""
        rng = random.Random(name)
        text, tokens = (
            f"{OPENING}{rng.randrange(1000)}",
            rng.randint(1, 4) if how == "whole" else 4000,
        )
        chat = {"messages": [{"role": "user", "content": text}], "max_tokens": tokens}
        path, body = rng.choice([
            ("chat/completions", chat), ("messages", chat),
            ("completions", {"prompt": text, "max_tokens": tokens}),
            ("responses", {"input": text, "max_output_tokens": tokens, "store": False}),
        ])  # fmt: skip
        body |= {"model": MODEL, "stream": how == "endless" or rng.random() < 0.7}
        is_hidden = body["stream"] and "completions" in path
        if is_hidden and rng.random() < 0.3:
            body["stream_options"], is_hidden = {"include_usage": True}, False
        self.tenant_of[name], self.arrived[name] = rng.choice(TENANTS), asyncio.Event()
        headers = {"Authorization": f"Bearer {self.tenant_of[name]}", "X-Request-Id": name}
        call = asyncio.ensure_future(
            self.http.post(f"{self.url}/v1/{path}", json=body, headers=headers)
        )
        if how == "hang up" and not body["stream"]:
            await asyncio.wait(
                [call, asyncio.create_task(self.arrived[name].wait())],
                return_when=asyncio.FIRST_COMPLETED,
            )
            call.cancel()
            return
        async with await call as reply:
            if how == "hang up":
                for _ in range(rng.randint(1, 30)):
                    await reply.content.readline()
                reply.close()
                return
            whole = await reply.read()
        self.shown_unasked += is_hidden and b"usage" in whole
        if reply.status == 200 and b"shutting down" not in whole:
            self.completed.add(name)


async def generated(http: aiohttp.ClientSession, replicas: list[str]) -> int:
    total = 0.0
    for url in replicas:
        async with http.get(f"{url}/metrics") as reply:
            found = re.findall(r"^vllm:generation_tokens_total\S* (\S+)", await reply.text(), re.M)
        total += sum(map(float, found))
    return round(total)


async def load(replicas: list[str], flags: list[str], requests: int) -> tuple[Run, int]:
    """Also gives the tokens that the engines generated for these requests."""

    async def start() -> processes.Running:
        starting = processes.router(taps, *flags, env=SECRET)
        return await asyncio.to_thread(stack.enter_context, starting)

    async def in_turn() -> None:
        for number in numbers:
            await run.send(f"r{number}", "hang up" if rng.random() < HANG_UPS else "whole")
            if number == requests // 2:
                await restart()

    async def restart() -> None:
        following = await start()
        endless = asyncio.create_task(run.send("cut", "endless"))
        await asyncio.sleep(0)
        await run.arrived["cut"].wait()
        run.url = following.url
        routers.append(following)
        await stop(routers[0])
        await endless

    async def stop(router: processes.Running) -> None:
        router.process.terminate()
        assert await asyncio.to_thread(router.process.wait) == 0

    async with contextlib.AsyncExitStack() as stack:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        run = Run(await stack.enter_async_context(aiohttp.ClientSession(connector=connector)))
        before, taps = await generated(run.http, replicas), []
        for replica in replicas:
            stack.push_async_callback((runner := await run.tap(replica)).cleanup)
            taps.append(processes.local_url(runner.addresses[0][1]))
        routers, numbers, rng = [await start()], iter(range(requests - 1)), random.Random(0)
        run.url = routers[0].url
        await asyncio.gather(*(in_turn() for _ in range(AT_ONCE)))
        await stop(routers[1])
        return run, await generated(run.http, replicas) - before - run.canary_output


def report(run: Run, generated_tokens: int, log: Path) -> bool:
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    exact = [line for line in lines if line["id"] in run.completed and not line["estimated"]]
    (completed := log.with_name("completed.jsonl")).write_text(
        "".join(f"{json.dumps(line)}\n" for line in exact)
    )
    command = [sys.executable, "-m", "router", "usage", completed, "--by", "tenant", "--json"]
    billed = {row["tenant"]: row for row in json.loads(subprocess.check_output(command))}
    rows = []
    for tenant in TENANTS:
        own = [
            run.engines[name] or (0, 0, 0)
            for name in run.completed
            if run.tenant_of[name] == tenant
        ]
        counted = (len(own), *map(sum, zip(*own, strict=True)))
        logged = (billed[tenant][name] for name in ("requests", *KINDS))
        rows.append([tenant, *zip(logged, counted, strict=True)])
    headings = ["Completed: logged / engines", "Requests", "Prompt", "Cached", "Output"]
    print_table(headings, [[name, *(f"{a:,} / {b:,}" for a, b in pairs)] for name, *pairs in rows])

    ids = Counter(line["id"] for line in lines)
    others = [line for line in lines if line["id"] not in run.completed]
    faults = {
        "Totals that differ": sum(a != b for _, *pairs in rows for a, b in pairs),
        "Lines that differ": sum(
            tuple(line[k] for k in KINDS) != run.engines[line["id"]] for line in exact
        ),
        "Requests without exactly one line": sum(
            ids[name] != 1 for name in ids | Counter(run.tenant_of.keys())
        ),
        "Abandoned, and not marked as an estimate": sum(
            line["status"] == 499 and bool(line["prompt_tokens"]) and not line["estimated"]
            for line in others
        ),
        "Streams that showed usage unasked": run.shown_unasked,
    }
    unfinished = generated_tokens - sum(line["output_tokens"] for line in exact)
    figures = {
        "Requests": len(run.tenant_of),
        "Hung up or cut": len(others),
        "Their output tokens, as logged": sum(line["output_tokens"] for line in others),
        "Their output tokens, by the engines' counters": unfinished,
    }
    print_table(["", "Count"], [[name, f"{n:,}"] for name, n in (figures | faults).items()])
    return not any(faults.values())


def main(requests: Annotated[int, typer.Option(min=40)] = 10_000, replicas: int = 2) -> None:
    with scratch() as folder, RedisServer(folder) as redis, vllm_fleet(replicas) as urls:
        limits = {"requests_per_minute": 10**6, "tokens_per_minute": 10**9}
        flags = config_flags(
            folder,
            tenants=[tenant | limits for tenant in tenants(*TENANTS)],
            usage_log=str(log := folder / "usage.jsonl"),
            redis=redis.url,
            shutdown={"delay_s": 1, "deadline_s": 0},
        )
        if not report(*uvloop.run(load(urls, flags, requests)), log):
            raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
