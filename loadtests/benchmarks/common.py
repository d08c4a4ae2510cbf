"""What the benchmarks share."""

import contextlib
import json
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

SECRET = {"WARMROUTE_SALT_SECRET": "a secret for benchmarks, and long enough"}


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder that holds the simulated replicas' tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        yield write_tokenizer(Path(folder))


def simulated(
    folder: Path, count: int, spec: EngineSpec
) -> contextlib.AbstractContextManager[processes.Running]:
    return processes.sim_replicas(folder, processes.free_ports(count), spec)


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
