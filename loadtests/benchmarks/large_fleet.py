"""The longest stall, and memory, of one router with a very large fleet and many tenants.

The router is the real command, with a timer added that notes the CPU spent between two of its turns.
"""

import asyncio
import contextlib
import json
import random
import resource
import signal
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Coroutine
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import typer
import uvloop
from aiohttp import web

from loadtests.benchmarks.common import SECRET, config_flags, megabytes, scratch
from loadtests.benchmarks.reloads import listing
from router.cli import main as warmroute
from router.lab import processes
from router.lab.bench import client
from router.lab.display import print_table
from router.lab.engine.fleet import listen
from router.lab.workloads.words import text_of

TINY = ["measure --replicas 3 --adapters 5 --tenants 10 --queued 10 --seconds 0.3"]

_SLOTS = 2
_FILLING, _MOST_EACH = 7, 40  # requests for each replica
_OTHER_SERIES = 'vllm:other_bucket{engine="0",le="0.5",model_name="base"} 1.0\n' * 1000

app = typer.Typer()


class StubFleet:
    """Every replica under its own path on one port. They answer at once, or not at all."""

    def __init__(self, root: Path, adapters: int) -> None:
        self._root, self.is_stuck = str(root), False
        self.sick: set[str] = set()
        self.in_flight: Counter[str] = Counter()
        self._tokens = 0
        self.list_adapters(adapters)

    def list_adapters(self, count: int) -> None:
        padding = {"object": "model", "owned_by": "vllm", "permission": [{"id": "x" * 300}]}
        cards = [{"id": "base", "root": self._root, "max_model_len": 32_768, **padding}]
        cards += [
            {"id": f"lora{n}", "root": f"/{n}", "parent": "base", **padding} for n in range(count)
        ]
        self._models = json.dumps({"data": cards}).encode()

    async def answer(self, request: web.Request) -> web.Response:
        name, path = request.match_info["name"], request.match_info["path"]
        if path == "health":
            return web.Response(status=503 if name in self.sick else 200)
        if path == "v1/models":
            return web.Response(body=self._models)
        if path == "metrics":
            running, self._tokens = min(_SLOTS, self.in_flight[name]), self._tokens + 1
            waiting = self.in_flight[name] - running
            return web.Response(
                text=f"vllm:num_requests_running {running}\nvllm:num_requests_waiting {waiting}\n"
                'vllm:num_requests_waiting_by_reason{reason="deferred"} 0\n'
                f"vllm:generation_tokens_total {self._tokens}\n{_OTHER_SERIES}"
            )
        if path != "v1/chat/completions":
            return web.Response(status=404)
        if b'"cache_salt": [1]' in await request.read():
            return web.json_response({"error": {"param": "cache_salt"}}, status=400)
        if self.is_stuck and "X-Request-Id" in request.headers:
            self.in_flight[name] += 1
            try:
                await asyncio.Future()
            finally:
                self.in_flight[name] -= 1
        return web.json_response({})


@app.command(
    hidden=True, context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)
def serve(context: typer.Context, stalls: Path) -> None:
    async def timed(work: Coroutine[Any, Any, int]) -> int:
        loop, spent = asyncio.get_running_loop(), 0.0

        def tick() -> None:
            nonlocal spent
            before, spent = spent, time.thread_time()
            if before and spent - before > 0.001:
                print(time.monotonic(), 1000 * (spent - before), file=file)
            loop.call_later(0.001, tick)

        with stalls.open("w", buffering=1) as file:
            loop.call_later(0.001, tick)
            return await work

    run, sys.argv[1:] = uvloop.run, ["serve", *context.args]
    uvloop.run = lambda work: run(timed(work))  # type: ignore[assignment]
    warmroute()


@app.command()
def measure(
    replicas: int = 500,
    adapters: int = 1000,
    tenants: int = 10_000,
    queued: int = 3000,
    seconds: float = 8,
) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    rng, rows = random.Random(1), []

    async def run(
        folder: Path, http: aiohttp.ClientSession, stack: contextlib.AsyncExitStack
    ) -> None:
        fleet, stubs = StubFleet(folder, adapters), web.Application()
        stubs.router.add_route("*", "/{name}/{path:.*}", fleet.answer)
        stub_url = processes.local_url((await listen(stubs)).addresses[0][1])
        (tenants_file := folder / "tenants.yaml").write_text(listing(tenants, "old"))
        port, admin_port = processes.free_ports(2)
        url, admin_url, stalls = *map(processes.local_url, (port, admin_port)), folder / "stalls"
        urls = [f"{stub_url}/r{n}" for n in range(replicas)]
        settings = {"port": port, "admin_port": admin_port, "tenants_file": str(tenants_file)}
        flags = config_flags(folder, replicas=urls, log_level="error", **settings)
        command = [sys.executable, "-m", __spec__.name, "serve", stalls, *flags]
        router = psutil.Process(stack.enter_context(processes.child(command, SECRET)).pid)
        stack.callback(router.kill)

        async def get(url: str, **options: Any) -> bytes:
            with contextlib.suppress(aiohttp.ClientError):
                async with http.get(url, **options) as reply:
                    return await reply.read() if reply.status == 200 else b""
            return b""

        async def wait_for(url: str, text: str, **options: Any) -> None:
            async with asyncio.timeout(300):
                while text.encode() not in await get(url, **options):
                    await asyncio.sleep(0.2)

        async def send(tenant: int) -> int:
            message = {"role": "user", "content": text_of(rng.random(), 2500)}
            body = {
                "model": f"lora{rng.randrange(adapters)}",
                "messages": [message],
                "stream": True,
            }
            headers = client.bearer(f"key-of-tenant-{tenant}")
            async with http.post(f"{url}/v1/chat/completions", json=body, headers=headers) as reply:
                return reply.status

        @contextlib.asynccontextmanager
        async def phase(name: str) -> AsyncIterator[None]:
            began, cpu_s = time.monotonic(), sum(router.cpu_times()[:2])
            yield
            seen = [line.split() for line in stalls.read_text().splitlines()]
            longest = max((float(ms) for at, ms in seen if float(at) > began), default=1)
            share = (sum(router.cpu_times()[:2]) - cpu_s) / (time.monotonic() - began)
            rows.append([name, f"{longest:.0f}", f"{share:.0%}", f"{megabytes(router.pid):.0f}"])

        await wait_for(f"{admin_url}/healthz", "ok")
        async with phase("Finding and checking the fleet"):
            await wait_for(f"{admin_url}/readyz", "ready")
            await wait_for(f"{admin_url}/metrics", f"replicas_up {replicas}.0")
            await asyncio.sleep(seconds)
        async with phase("Idle"):
            await asyncio.sleep(seconds)
        async with phase("Requests from random tenants, to random adapters"):
            for _ in range(round(250 * seconds)):
                assert await send(rng.randrange(1, tenants)) == 200
        async with phase("/metrics, /fleet and /v1/models"):
            assert await get(f"{admin_url}/metrics") and await get(f"{admin_url}/fleet")
            assert await get(f"{url}/v1/models", headers=client.bearer("old"))
        async with phase("The status page open, and a search for a request"):
            for _ in range(1 + round(seconds / 2.5)):
                assert await get(f"{admin_url}/status") and await get(f"{admin_url}/requests?q=z")
                await asyncio.sleep(min(2.5, seconds))
        async with phase("One tenant edited"):
            tenants_file.write_text(listing(tenants, "new"))
            await wait_for(f"{url}/v1/models", "base", headers=client.bearer("new"))
        fleet.is_stuck, waiting = True, []
        async with phase("A queue filling, from 1,000 tenants"):
            # The router first has to see, in two scrapes of each, that the engines are full.
            while len(waiting) - sum(fleet.in_flight.values()) < queued:
                assert len(waiting) < queued + _MOST_EACH * replicas, "no queue has formed"
                waiting.append(asyncio.create_task(send(1 + len(waiting) % min(1000, tenants - 1))))
                await asyncio.sleep(replicas / 30 if len(waiting) == _FILLING * replicas else 0.005)
        async with phase("With it, replicas failing and an adapter added"):
            fleet.list_adapters(adapters + 1)
            fleet.sick = {f"r{n}" for n in range(0, replicas, 10)}
            await asyncio.sleep(seconds)
            fleet.sick = set()
            await asyncio.sleep(seconds)
        left = json.loads(await get(f"{admin_url}/fleet"))["queue"]["requests"]
        for task in waiting:
            task.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)
        print_table(["", "Longest stall, CPU ms", "Share of a core", "MB"], rows)
        print(f"{left:,} requests were waiting at the end.")

    async def in_context() -> None:
        async with contextlib.AsyncExitStack() as stack:
            folder = stack.enter_context(scratch())
            await run(folder, await stack.enter_async_context(client.session(900)), stack)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the router stops too
    uvloop.run(in_context())


if __name__ == "__main__":
    app()
