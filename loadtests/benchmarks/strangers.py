"""What hostile input at each stated limit costs a router that has a cap on its memory.

Each case has a router of its own. It fails if the router dies, or then refuses a good request.
"""

import asyncio
import contextlib
import re
import resource
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import brotli
import typer
import uvloop
from yarl import URL

from loadtests.benchmarks.common import (
    SECRET,
    config_flags,
    cpu_seconds,
    scratch,
    simulated,
    tenants,
)
from router.lab import processes
from router.lab.bench import client
from router.lab.display import print_table
from router.lab.engine.scheduler import EngineSpec

TINY = ["--share 0.02 --seconds 0.1"]

CAP_BYTES = 1 << 30  # half of the chart's limit
START = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n"
KEY = b"Authorization: Bearer acme\r\n"
FIELD = b"X-Long: %b\r\n" % (b"a" * 16_000)


class Case(NamedTuple):
    name: str
    connections: int
    opening: bytes
    then: bytes = b""  # sent again and again


def cases(share: float) -> Iterator[Case]:
    packer = brotli.Compressor(quality=5, lgwin=24)
    pieces = [packer.process(bytes(16 << 20)) for _ in range(round(256 * share))]
    bomb = b"".join([*pieces, packer.finish()])
    packed = b"Content-Encoding: br\r\nContent-Length: %d\r\n\r\n%b" % (len(bomb), bomb)
    yield Case("Brotli that expands to 4 GiB", 200, START + packed)
    yield Case("120 headers of 16 KB, with no end", 200, START + FIELD * 120)
    yield Case(
        "The same, whole, with a body that never comes",
        200,
        START + FIELD * 120 + b"Content-Length: 9\r\n\r\n",
    )
    yield Case(
        "An endless body in chunks of one byte",
        20,
        START + b"Transfer-Encoding: chunked\r\n\r\n",
        b"1\r\na\r\n" * 50_000,
    )
    yield Case("Requests in a pipeline, never read", 200, b"", (START + b"\r\n") * 5000)
    yield Case("Silence", 10_000, b"")
    yield Case("With a key: that brotli", 20, START + KEY + packed)
    yield Case(
        "With a key: bodies of 64 MiB that stop short",
        20,
        START + KEY + b"Content-Length: %d\r\n\r\n" % (64 << 20) + b" " * (63 << 20),
    )


def peak_megabytes(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1e3


async def attack(router: processes.Running, case: Case, count: int, seconds: float) -> float:
    """Gives the longest that a probe took meanwhile."""

    async def send() -> None:
        with contextlib.suppress(OSError):
            async with connecting:
                _, writer = await asyncio.open_connection("127.0.0.1", URL(router.url).port)
            writers.append(writer)
            opening = memoryview(case.opening)
            for start in range(0, len(opening), 1 << 16):
                writer.write(opening[start : start + (1 << 16)])
                await writer.drain()
            while case.then and not writer.is_closing():
                writer.write(case.then)
                await writer.drain()
                await asyncio.sleep(0)

    writers: list[asyncio.StreamWriter] = []
    connecting, slowest_s = asyncio.Semaphore(100), 0.0
    sending = asyncio.gather(*(send() for _ in range(count)))
    async with client.session(30) as http:
        until = time.monotonic() + seconds
        while (began := time.monotonic()) < until:
            await (await http.get(f"{router.admin_url}/healthz")).read()
            slowest_s = max(slowest_s, time.monotonic() - began)
            await asyncio.sleep(0.01)
        for writer in writers:
            writer.transport.abort()
        sending.cancel()
        await asyncio.gather(sending, return_exceptions=True)
        await asyncio.sleep(0.2)
        good = {"json": {"prompt": "air", "max_tokens": 1}, "headers": client.bearer("acme")}
        (await http.post(f"{router.url}/v1/completions", **good)).raise_for_status()
    return slowest_s


def main(share: float = 1.0, seconds: float = 5) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    rows = []
    with scratch() as folder, simulated(folder, 1, EngineSpec()) as fleet:
        flags = config_flags(folder, tenants=tenants("acme"))
        for case in cases(share):
            with processes.router(fleet.urls, *flags, env=SECRET) as router:
                pid, count = router.process.pid, max(1, round(case.connections * share))
                resource.prlimit(pid, resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
                memory, cpu_s = peak_megabytes(pid), cpu_seconds(pid)
                slowest_s = uvloop.run(attack(router, case, count, seconds))
                costs = (
                    peak_megabytes(pid) - memory,
                    1e3 * (cpu_seconds(pid) - cpu_s),
                    1e3 * slowest_s,
                )
                rows.append([case.name, f"{count:,}", *(f"{cost:,.0f}" for cost in costs)])
    print_table(["Input", "Connections", "More memory, MB", "CPU, ms", "Slowest probe, ms"], rows)


if __name__ == "__main__":
    typer.run(main)
