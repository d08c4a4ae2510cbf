"""The cost of a decision, and memory here and in Redis, as the fleet grows. Caches are full."""

import asyncio
import gc
import os
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from random import Random
from typing import Annotated

import typer
import uvloop

from loadtests.benchmarks.common import megabytes, scratch
from router.config.settings import Settings
from router.fleet.fleet import Fleet
from router.fleet.model_list import list_of
from router.fleet.server import Endpoint
from router.hints.format import encode
from router.hints.outbox import Outbox
from router.hints.sharing import Sharing
from router.lab.display import print_table
from router.lab.simulation.arrivals import arrivals_of
from router.lab.statistics import percentile
from router.lab.workloads.generators import Size, chat
from router.prompt.chain import STRIDE
from router.routing.job import Job
from router.routing.placement import Lease, Placer
from router.routing.policies import Tuning
from router.routing.scheduler import QueueLimits, Scheduler
from router.telemetry.metrics import Metrics
from router.telemetry.miss_causes import History
from tests.rig.redis import RedisServer

TINY = ["--replicas 2"]

CACHE_TOKENS, TIMED = 460_800, 3000


def view_of(replicas: int, settings: Settings) -> tuple[Fleet, Scheduler, Sharing]:
    """A router's state for a fleet that is never contacted."""
    outbox = Outbox((metrics := Metrics()).hints)
    fleet = Fleet(settings, Placer("warm", Tuning(), listener=outbox), time.monotonic)
    names = [f"pool/vllm-7d9f8c6b5-{n:05}" for n in range(replicas)]
    fleet.set_endpoints(
        "", [Endpoint(name, "http://127.0.0.1:1", cache_tokens=CACHE_TOKENS) for name in names]
    )
    for server in fleet.servers.values():
        server.note_models(list_of({"id": "m"}), hidden=False)
        server.note_up()
    scheduler = Scheduler(fleet.placer, fleet, QueueLimits(max_requests=0))
    return fleet, scheduler, Sharing(settings, fleet, scheduler, outbox, metrics, History())


async def measure(replicas: int, redis: RedisServer) -> list[str]:
    settings = Settings.model_validate({"redis": redis.url})
    workload = chat(Random(1), Size(replicas * CACHE_TOKENS, working_set=0.3))
    next(workload)
    before = megabytes(os.getpid())
    fleet, scheduler, sharing = view_of(replicas, settings)
    task = asyncio.create_task(sharing.run())
    in_flight: list[Lease] = []

    async def route(count: int) -> list[float]:
        seconds = []
        for index, request in enumerate(islice(workload, count)):
            job = Job(arrivals_of([request], STRIDE)[0].prompt)
            began = time.perf_counter()
            lease = scheduler.submit(job, 0)
            seconds.append(time.perf_counter() - began)
            assert isinstance(lease, Lease)
            lease.prefilled()
            in_flight.append(lease)
            if len(in_flight) > 4 * replicas:
                in_flight.pop(0).close(output_tokens=150)
            while index % 50 == 0 and sharing.outbox.bytes:
                await asyncio.sleep(0.001)
        return seconds

    while min(map(fleet.placer.occupancy.tokens_held, fleet.server_of)) < 0.98 * CACHE_TOKENS:
        await route(1000)
    gc.collect()
    grown = megabytes(os.getpid()) - before
    *_, peer = view_of(replicas, settings)
    while len(redis.client.keys("*:cache:*")) < replicas or sharing.outbox.changed_caches:
        await asyncio.sleep(0.2)
    in_redis = sum(
        redis.client.memory_usage(key, samples=0) or 0 for key in redis.client.scan_iter()
    )
    began = time.perf_counter()
    peer_task = asyncio.create_task(peer.run())
    while not peer.has_loaded:
        await asyncio.sleep(0.01)
    restored_s = time.perf_counter() - began
    peer_task.cancel()

    batches = []
    take = sharing.outbox.take
    sharing.outbox.take = lambda line: (batches.append(take(line)), batches[-1])[1]  # type: ignore[method-assign, func-returns-value]
    seconds = await route(TIMED)
    encoded = [encode(batch) for batch in batches]
    began = time.perf_counter()
    for data in encoded:
        peer._receive(data)
    applying = (time.perf_counter() - began) / TIMED
    task.cancel()
    snapshot = int(redis.client.strlen(redis.client.keys("*:cache:*")[0]))
    return [
        str(replicas),
        *(f"{1e6 * (percentile(seconds, p) or 0):.0f}" for p in (50, 99)),
        f"{1e6 * applying:.0f}",
        f"{grown:.0f}",
        f"{in_redis / 1e6:.1f}",
        f"{sum(map(len, encoded)) / TIMED:,.0f}",
        f"{snapshot / 1e3:.0f}",
        f"{restored_s:.1f}",
    ]


def row(replicas: int) -> list[str]:
    gc.set_threshold(20_000, 10, 100)  # as the server sets it
    with scratch() as folder, RedisServer(folder) as redis:
        return uvloop.run(measure(replicas, redis))


def main(replicas: Annotated[list[int] | None, typer.Option(help="Repeat it.")] = None) -> None:
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh_processes:
        rows = list(fresh_processes.map(row, replicas or (8, 64, 512)))
    headings = ["Replicas", "Decision p50, us", "p99", "Peer's hint, us", "Index, MB", "Redis, MB",
                "Log, bytes a request", "Snapshot, KB", "New router warm, s"]  # fmt: skip
    print_table(headings, rows)


if __name__ == "__main__":
    typer.run(main)
