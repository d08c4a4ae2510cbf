"""The endpoint picker's CPU for a request and for a chunk, beside the proxy's, in one router."""

import contextlib
import os
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import ceil
from pathlib import Path
from statistics import median
from typing import Annotated, NamedTuple

import typer
import uvloop

from loadtests.benchmarks.common import SECRET, config_flags, cpu_seconds, scratch, tenants
from loadtests.benchmarks.overhead import AT_ONCE, CHUNKS, bodies, send, streams
from loadtests.benchmarks.stub_replica import stub_replicas
from loadtests.benchmarks.texts import corpus
from router.lab import processes
from router.lab.bench import client
from router.lab.display import print_table
from tests.rig import envoy
from tests.rig.vllm import MODEL

TINY = ["--rounds 1 --share 0.05"]

REQUESTS = {1: 400, 32: 200, 256: 50}  # in a round, by kilobytes


class FrontEnds(NamedTuple):
    proxy: processes.Running
    gateway: processes.Running  # Envoy, which asks the same router's picker over TLS


@contextlib.contextmanager
def front_ends(
    folder: Path, replicas: Sequence[str], *flags: object, **settings: object
) -> Iterator[FrontEnds]:
    (port,) = envoy.lasting_ports(1)
    config = config_flags(folder, picker={"port": port}, **settings)
    with (
        processes.router(replicas, *flags, *config, env=SECRET) as router,
        envoy.gateway(f"127.0.0.1:{port}", replicas, tls={}, hooks=False) as gateway,
    ):
        yield FrontEnds(router, gateway)


async def compare(ends: FrontEnds, rounds: int, share: float) -> None:
    passages = corpus("english", MODEL)
    cpu: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    pids = ends.proxy.process.pid, ends.gateway.process.pid
    async with client.session() as http:
        for _ in range(rounds + 1):  # the first warms up
            for name, url in random.sample(
                [("proxy", ends.proxy.url), ("picker", ends.gateway.url)], 2
            ):
                counts = {kilobytes: ceil(share * n) for kilobytes, n in REQUESTS.items()}
                cases = {
                    f"{kb} KB": (bodies(passages, kb, n), n, AT_ONCE) for kb, n in counts.items()
                }
                some = ceil(share * 32)
                cases["Streamed chunk"] = streams(CHUNKS, some), some * CHUNKS, some
                for case, (queue, units, at_once) in cases.items():
                    before = list(map(cpu_seconds, pids))
                    await send(http, url, queue, at_once)
                    for column, pid, began in zip(
                        (name, f"{name} Envoy"), pids, before, strict=True
                    ):
                        cpu[case][column].append(1e6 * (cpu_seconds(pid) - began) / units)

    def row(costs: dict[str, list[float]]) -> list[str]:
        ratios = [ours / other for ours, other in zip(costs["picker"], costs["proxy"], strict=True)]
        spread = f"{median(ratios[1:]):.1f}x; {min(ratios[1:]):.1f}-{max(ratios[1:]):.1f}"
        proxy, picker, gateway = (median(costs[n][1:]) for n in ("proxy", "picker", "picker Envoy"))
        return [f"{proxy:,.0f}", f"{picker:,.0f} ({spread})", f"{gateway:,.0f}"]

    rows = [[case, *row(costs)] for case, costs in cpu.items()]
    print_table(["CPU, microseconds", "Proxy", "Picker", "Envoy in front of it"], rows)


def main(
    rounds: int = 7,
    share: Annotated[float, typer.Option(help="Of the usual requests in a round.")] = 1.0,
) -> None:
    *others, own = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others)
    with (
        scratch() as folder,
        stub_replicas(4) as replicas,
        front_ends(folder, replicas, "--tokenizer", MODEL, tenants=tenants("acme")) as ends,
    ):
        # The router gets a core to itself, as in a pod. Threads that start later inherit it.
        for thread in os.listdir(f"/proc/{ends.proxy.process.pid}/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), [own])
        uvloop.run(compare(ends, rounds, share))


if __name__ == "__main__":
    typer.run(main)
