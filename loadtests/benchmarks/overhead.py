"""A router's own CPU per request and per chunk, and the latency that it adds, against SMG's."""

import asyncio
import contextlib
import json
import os
import random
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from math import ceil
from pathlib import Path
from statistics import median
from typing import Annotated

import aiohttp
import typer
import uvloop

from loadtests.benchmarks.common import SECRET, config_flags, cpu_seconds, scratch, tenants
from loadtests.benchmarks.other_routers import peer
from loadtests.benchmarks.stub_replica import stream_fields, stub_replicas
from loadtests.benchmarks.texts import Kind, corpus, text
from router.lab import processes
from router.lab.bench import client
from router.lab.display import print_table
from router.lab.statistics import percentile
from tests.rig.redis import RedisServer
from tests.rig.vllm import MODEL

TINY = ["--rounds 1 --share 0.02 --text chinese"]

SMG = "SMG cache_aware"
OURS, FULL, METERED = "warmroute", "with tenants and Redis", "and with usage and limits"
BASELINES = {OURS: "baseline", FULL: "baseline with tenants and Redis"}
BASELINES[METERED] = BASELINES[FULL]
LIMITS = {"requests_per_minute": 10**7, "tokens_per_minute": 10**11}  # counted, and never reached
STREAMED, LATENCY = "Streamed chunk", "Latency added at 32 KB"
AT_ONCE, STREAMS, CHUNKS = 8, 32, 250
REQUESTS = {1: 1200, 32: 500, 256: 100}  # in a round, by kilobytes
UNSEEN = 150
# Kilobytes, and requests in a round.
HISTORIES = {"2 KB added to 256 KB": (256, 96), "2 KB added to 1 MB": (1024, 32)}
# For each replica. If the histories overflowed, the router would hold their turns back for seconds.
HISTORIES_CACHE_TOKENS = 2 << 20
TURN_BYTES = 2048
HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer acme"}


def encode(messages: list[tuple[str, str]]) -> bytes:
    chat = [{"role": role, "content": content} for role, content in messages]
    return json.dumps({"model": MODEL, "messages": chat}, ensure_ascii=False).encode()


def bodies(passages: list[str], kilobytes: int, count: int, seen: float = 7 / 8) -> list[bytes]:
    old, rng = int(kilobytes * 1024 * seen), random.Random()
    openings = [text(random.Random(n), old, passages) for n in range(4)]
    questions = (text(rng, kilobytes * 1024 - old, passages) for _ in range(count))
    return [encode([("system", rng.choice(openings)), ("user", new)]) for new in questions]


def histories_of(passages: list[str], kilobytes: int) -> list[list[tuple[str, str]]]:
    roles = ["user", "assistant"] * (kilobytes * 1024 // TURN_BYTES // 2)
    seeded = (random.Random(f"{kilobytes} {n}") for n in range(AT_ONCE))
    return [[(role, text(rng, TURN_BYTES, passages)) for role in roles] for rng in seeded]


def turns(passages: list[str], histories: list[list[tuple[str, str]]], count: int) -> list[bytes]:
    """Each adds a message to one of a few histories, which are the same in every round."""
    added = (text(random.Random(), TURN_BYTES, passages) for _ in range(count))
    return [encode([*histories[n % AT_ONCE], ("user", new)]) for n, new in enumerate(added)]


def streams(chunks: int, count: int) -> list[bytes]:
    body = {
        **stream_fields(chunks, 4),
        "model": MODEL,
        "messages": [{"role": "user", "content": "Hi"}],
    }
    return [json.dumps(body).encode()] * count


async def send(
    http: aiohttp.ClientSession, url: str, queue: list[bytes], at_once: int
) -> list[float]:
    remaining, seconds = iter(queue), []

    async def in_turn() -> None:
        for body in remaining:
            began = time.perf_counter()
            async with http.post(f"{url}/v1/chat/completions", data=body, headers=HEADERS) as reply:
                reply.raise_for_status()
                chunks = (await reply.read()).count(b'"delta"')
            assert chunks in ((CHUNKS, CHUNKS + 1) if body.startswith(b'{"stream"') else (0,))
            seconds.append(time.perf_counter() - began)

    await asyncio.gather(*(in_turn() for _ in range(at_once)))
    return seconds


async def compare(
    routers: dict[str, processes.Running],
    replica: str,
    rounds: int,
    share: float,
    passages: list[str],
    only: str,
) -> None:
    cpu: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    latency: dict[str, list[float]] = defaultdict(list)
    makers = {
        **{f"{kb} KB": (partial(bodies, passages, kb), n) for kb, n in REQUESTS.items()},
        "32 KB, all new": (partial(bodies, passages, 32, seen=0), UNSEEN),
        **{
            case: (partial(turns, passages, histories_of(passages, kb)), n)
            for case, (kb, n) in HISTORIES.items()
        },
        STREAMED: (partial(streams, CHUNKS), STREAMS),
    }
    some = ceil(share * UNSEEN)
    async with client.session() as http:
        # Routers take turns in a random order, so that the machine's noise falls on all alike.
        for _ in range(rounds + 1):
            for case, (make, count) in makers.items():
                if not re.search(only, case):
                    continue
                at_once = STREAMS if case == STREAMED else AT_ONCE
                queue = make(max(at_once, ceil(share * count)))
                units = len(queue) * (CHUNKS if case == STREAMED else 1)
                for name, router in random.sample(list(routers.items()), len(routers)):
                    before = cpu_seconds(router.process.pid)
                    await send(http, router.url, queue, at_once)
                    cpu[case][name].append(1e6 * (cpu_seconds(router.process.pid) - before) / units)
            if not re.search(only, LATENCY):
                continue
            for name, url in {"direct": replica, **{n: r.url for n, r in routers.items()}}.items():
                latency[name] += (await send(http, url, bodies(passages, 32, 10 + some), 1))[10:]

    def ratio(costs: dict[str, list[float]], name: str, other: str) -> str:
        ratios = [ours / theirs for ours, theirs in zip(costs[name], costs[other], strict=True)][1:]
        low, high = (percentile(ratios, percent) for percent in (25, 75))
        return f"{median(ratios):.2f}x; {low:.2f}-{high:.2f}"

    def cell(costs: dict[str, list[float]], name: str) -> str:
        return f"{median(costs[name][1:]):,.0f}" + f" ({ratio(costs, name, SMG)})" * (name != SMG)

    def added(name: str, percent: int) -> str:
        through, direct = (percentile(latency[key], percent) or 0 for key in (name, "direct"))
        return f"{1e6 * (through - direct):,.0f}"

    rows = [
        [f"CPU, {case}", *(cell(costs, name) for name in routers)] for case, costs in cpu.items()
    ]
    if latency:
        rows += [[f"{LATENCY}, p{p}", *(added(name, p) for name in routers)] for p in (50, 99)]
    print_table(["Microseconds", *routers], rows)
    if BASELINES[OURS] in routers:
        rows = [
            [f"CPU, {case}", *(ratio(costs, *pair) for pair in BASELINES.items())]
            for case, costs in cpu.items()
        ]
        print_table(["Against the baseline", *BASELINES], rows)


@contextlib.contextmanager
def router_of(
    checkout: Path, replicas: Sequence[str], *flags: object
) -> Iterator[processes.Running]:
    """The router of another checkout, run by that checkout's own environment."""
    port, admin_port = processes.free_ports(2)
    command = [
        *(checkout / ".venv/bin/python", "-P", "-m", "router", "serve"),
        *("--port", port, "--admin-port", admin_port),
        *(part for url in replicas for part in ("--replica", url)),
        *flags,
    ]
    with processes.child(command, SECRET) as process:
        processes.wait_until_ok(f"{processes.local_url(admin_port)}/readyz", process)
        yield processes.Running(process, [processes.local_url(port)])


def main(
    rounds: int = 15,
    share: Annotated[float, typer.Option(help="Of the usual requests in a round.")] = 1.0,
    baseline: Annotated[
        Path | None, typer.Option(help="Another checkout, with its .venv, to run alongside.")
    ] = None,
    tokenizer: Annotated[str, typer.Option(help="A folder or Hub name, with a template.")] = MODEL,
    kind: Annotated[Kind, typer.Option("--text", help="What the prompts are made of.")] = "english",
    only: Annotated[str, typer.Option(help="A pattern for the rows to run.")] = "",
) -> None:
    if baseline and not (baseline / ".venv/bin/python").exists():
        raise typer.BadParameter(f"{baseline} has no .venv; run `uv sync` there")
    # Routers get a core to themselves, as in a pod. Children inherit it.
    *others, own = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others)
    has_histories = any(re.search(only, case) for case in HISTORIES)
    stubs = stub_replicas(4, HISTORIES_CACHE_TOKENS * has_histories)
    with scratch() as folder, stubs as replicas, contextlib.ExitStack() as stack:
        quiet = ("--log-level", "warning", "--tokenizer", tokenizer)

        def full(name: str, is_metered: bool = False) -> list[str]:
            # Each router has a Redis of its own, or the two would exchange hints.
            (folder / name).mkdir()
            redis = stack.enter_context(RedisServer(folder / name))
            settings = {"tenants": tenants("acme"), "redis": redis.url}
            if is_metered:
                settings["tenants"][0] |= LIMITS
                settings["usage_log"] = str(folder / "usage.jsonl")
            return [*quiet, *config_flags(folder, **settings)]

        starts = {
            SMG: peer(SMG, replicas),
            OURS: processes.router(replicas, *quiet),
            FULL: processes.router(replicas, *full("ours"), env=SECRET),
            METERED: processes.router(replicas, *full("metered", is_metered=True), env=SECRET),
        }
        if baseline:
            starts[BASELINES[OURS]] = router_of(baseline, replicas, *quiet)
            starts[BASELINES[FULL]] = router_of(baseline, replicas, *full("baseline"))
        os.sched_setaffinity(0, [own])
        routers = {name: stack.enter_context(start) for name, start in starts.items()}
        os.sched_setaffinity(0, others)
        uvloop.run(compare(routers, replicas[0], rounds, share, corpus(kind, tokenizer), only))


if __name__ == "__main__":
    typer.run(main)
