"""One router's memory with many streams and after many requests, and stalls from huge prompts."""

import asyncio
import contextlib
import json
import os
import random
import resource
import time
from collections.abc import Iterator

import aiohttp
import psutil
import typer
import uvloop
from yarl import URL

from loadtests.benchmarks.common import SECRET, config_flags, megabytes, metric, scratch, tenants
from loadtests.benchmarks.overhead import HEADERS, text
from loadtests.benchmarks.stub_replica import stream_fields, stub_replicas
from router.lab import processes
from router.lab.bench import client
from router.lab.display import print_table

TINY = ["streams --count 100", "soak --requests 100", "stalls --prose-mb 1"]

app = typer.Typer()


@contextlib.contextmanager
def router(*flags: object) -> Iterator[processes.Running]:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with scratch() as folder, stub_replicas(8) as replicas:
        config = config_flags(folder, tenants=tenants("acme"))
        with processes.router(replicas, *config, *flags, env=SECRET) as running:
            yield running


def body(content: object, **fields: object) -> bytes:
    return json.dumps({**fields, "messages": [{"role": "user", "content": content}]}).encode()


async def post(
    http: aiohttp.ClientSession, running: processes.Running, data: object
) -> aiohttp.ClientResponse:
    return await http.post(f"{running.url}/v1/chat/completions", data=data, headers=HEADERS)


@app.command()
def streams(count: int = 5000) -> None:
    """Hold streams open, each with an 8 KB prompt and a token a second."""

    async def hold(running: processes.Running) -> None:
        async with client.session() as http:
            replies: list[aiohttp.ClientResponse] = []
            while len(replies) < count:
                bodies = (
                    body(text(random.Random(), 8192), **stream_fields(200, 1000))
                    for _ in range(100)
                )
                replies += await asyncio.gather(*(post(http, running, data) for data in bodies))
            await asyncio.sleep(3)
            held = metric(running, "replica_requests")
            print(f"{held:,.0f} streams: {megabytes(running.process.pid):.0f} MB")

    with router() as running:
        print(f"idle: {megabytes(running.process.pid):.0f} MB")
        uvloop.run(hold(running))


@app.command()
def soak(requests: int = 500_000) -> None:
    """Plain, streamed, malformed and abandoned requests, each with its own prompt and salt."""
    filler = text(random.Random(1), 600)

    async def one(http: aiohttp.ClientSession, running: processes.Running, kind: int) -> None:
        fields = stream_fields(2, 0) if kind < 4 else stream_fields(100, 50) if kind == 4 else {}
        data = body(filler + os.urandom(8).hex(), **fields, cache_salt=os.urandom(8).hex())
        async with await post(http, running, data[:-9] if kind == 5 else data) as reply:
            assert reply.status == (400 if kind == 5 else 200)
            if kind == 4:
                reply.close()
            else:
                await reply.read()

    async def run(running: processes.Running) -> None:
        process, rows = psutil.Process(running.process.pid), []

        async def note(when: str) -> None:
            port = URL(running.url).port
            api_sockets = sum(c.laddr.port == port for c in process.net_connections() if c.raddr)
            async with client.session() as http:
                fleet = await (await http.get(f"{running.admin_url}/fleet")).json()
                stubs = fleet["replicas"][0]["url"]  # one process runs them all
                api_sockets += await (await http.get(f"{stubs}/open-sockets")).json()
            load = metric(running, "replica_tokens") + metric(running, "buffered_bytes")
            rows.append([when, f"{megabytes(process.pid):.0f}", api_sockets, f"{load:.0f}"])

        await note("start")
        for fifth in range(1, 6):
            turns = iter(range(requests // 5))
            async with client.session() as http:

                async def in_turn(turns: Iterator[int] = turns) -> None:
                    for turn in turns:
                        await one(http, running, turn % 20)

                await asyncio.gather(*(in_turn() for _ in range(32)))
            await asyncio.sleep(4 if fifth == 5 else 0.2)  # idle connections close after 3 s
            await note(f"{fifth * requests // 5:,}")
        print_table(["After", "MB", "Open sockets for requests", "Booked tokens and bytes"], rows)

    with router() as running:
        uvloop.run(run(running))


@app.command()
def stalls(prose_mb: int = 60) -> None:
    """The most CPU that the router spends between two answers to a probe, beside a costly request."""
    rng = random.Random(1)
    han = "".join(chr(rng.randrange(0x4E00, 0x9FA5)) for _ in range(93_000))
    costly = {
        "nothing": body("Hi"),
        "280 KB of prose": body(text(rng, 280_000)),
        "280 KB with no spaces": body(os.urandom(140_000).hex()),
        "280 KB of Chinese": json.dumps(
            {"messages": [{"role": "user", "content": han}]}, ensure_ascii=False
        ).encode(),
        "280 KB of empty lists": body("Hi", prompt=[[]] * 70_000, input=[]).replace(
            b'"prompt"', b'"tools"'
        ),
        "8,000 messages": json.dumps(
            {"messages": [{"role": "user", "content": "a"}] * 8000}
        ).encode(),
        f"{prose_mb} MB of prose": body(text(rng, 970_000) * prose_mb),
        "endless template": body("Hi", chat_template_kwargs={"n": 99_999}),
    }

    async def pieces(data: bytes):  # type: ignore[no-untyped-def]
        for start in range(0, len(data), 65_536):
            yield data[start : start + 65_536]
            await asyncio.sleep(0)

    async def run(running: processes.Running) -> None:
        rows, loop_thread = [], f"/proc/{running.process.pid}/schedstat"

        def cpu_ms() -> float:
            with open(loop_thread) as file:
                return int(file.read().split()[0]) / 1e6

        async with client.session() as http:
            for name, data in costly.items():
                request = asyncio.create_task(post(http, running, pieces(data)))
                spent, waits, until = [], [], time.monotonic() + 0.5
                while not request.done() or time.monotonic() < until:
                    began, before = time.perf_counter(), cpu_ms()
                    async with http.get(f"{running.admin_url}/healthz") as reply:
                        await reply.read()
                    spent.append(cpu_ms() - before)
                    waits.append(1000 * (time.perf_counter() - began))
                rows.append(
                    [name, request.result().status, f"{max(spent):.0f}", f"{max(waits):.0f}"]
                )
        print_table(["Beside", "Its status", "Longest stall, CPU ms", "By the clock, ms"], rows)

    with scratch() as folder:
        loops = "{% for a in range(n or 0) %}{% for b in range(n) %}{% endfor %}{% endfor %}"
        (folder / "t.jinja").write_text(
            loops + "{% for m in messages %}{{ m.content }}{% endfor %}"
        )
        with router("--chat-template", folder / "t.jinja") as running:
            uvloop.run(run(running))


if __name__ == "__main__":
    app()
