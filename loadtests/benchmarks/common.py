"""What the benchmarks share."""

import contextlib
import json
import os
import re
import tempfile
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from router.lab import processes
from router.lab.bench import client
from router.lab.engine.scheduler import EngineSpec
from router.lab.workloads.words import write_tokenizer
from tests.rig import vllm
from tests.rig.redis import RedisServer

SECRET = {"WARMROUTE_SALT_SECRET": "a secret for benchmarks, and long enough"}
RUNNING_FLEET = "BENCHMARK_REPLICAS"  # the variable that names replicas to use, with commas between

# vllm-router's `kv_aware` renders prompts on the replicas, and follows their KV events. Without
# these it stops routing by cache and does not say so. Port 0 binds a free port on loopback.
_KV_EVENTS = {
    "enable_kv_cache_events": True,
    "endpoint": "tcp://*:0",
    "replay_endpoint": "tcp://*:0",
}
FLAGS_FOR_PEERS = [
    *("--enable-scale-out", "--prefix-caching-hash-algo", "sha256_cbor"),
    *("--kv-events-config", json.dumps(_KV_EVENTS)),
]


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder that holds the simulated replicas' tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        yield write_tokenizer(Path(folder))


def simulated(
    folder: Path, count: int, spec: EngineSpec
) -> contextlib.AbstractContextManager[processes.Running]:
    return processes.sim_replicas(folder, processes.free_ports(count), spec)


@contextlib.contextmanager
def vllm_fleet(count: int = 3, for_peers: bool = False) -> Iterator[list[str]]:
    """Yields the URLs of real vLLM replicas: those that are named as running, or new ones."""
    if running := os.environ.get(RUNNING_FLEET):
        yield running.split(",")
        return
    flags = FLAGS_FOR_PEERS if for_peers else []
    with vllm.replicas(*[flags] * count, VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES="0") as urls:
        yield urls


@contextlib.contextmanager
def routers(count: int, replicas: Sequence[str], *flags: object) -> Iterator[list[str]]:
    """Yields the URLs of our routers. Several share a Redis."""
    with contextlib.ExitStack() as stack:
        if count > 1:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            flags += ("--redis", stack.enter_context(RedisServer(folder)).url)
        yield [stack.enter_context(processes.router(replicas, *flags)).url for _ in range(count)]


def config_flags(folder: Path, **settings: Any) -> list[str]:
    with tempfile.NamedTemporaryFile("w", dir=folder, suffix=".yaml", delete=False) as file:
        json.dump(settings, file)
    return ["--config", file.name]


def tenants(*names: str) -> list[dict[str, Any]]:
    return [{"name": name, "api_keys": [name]} for name in names]


async def measure(
    urls: Sequence[str], schedule: Sequence[client.ScheduledRequest]
) -> list[client.Result]:
    async with client.session(120) as http:
        return await client.play(http, urls, schedule)


def metric(router: processes.Running, name: str, label: str = "") -> float:
    with urllib.request.urlopen(f"{router.admin_url}/metrics") as reply:
        series = re.findall(rf"^warmroute_{name}(\{{.*\}})? (\S+)$", reply.read().decode(), re.M)
    return sum(float(value) for labels, value in series if label in labels)


def cpu_seconds(pid: int) -> float:
    """Of every thread of the process and its children, to the nanosecond."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    tasks = (task for member in family for task in Path(f"/proc/{member.pid}/task").iterdir())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def megabytes(pid: int) -> float:
    return float(psutil.Process(pid).memory_info().rss / 1e6)
