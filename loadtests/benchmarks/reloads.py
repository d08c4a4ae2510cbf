"""What it costs a running router when one of many tenants is edited, or their file is broken."""

import http.client
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import typer
from yarl import URL

from loadtests.benchmarks.common import SECRET, config_flags, megabytes, metric, scratch
from loadtests.benchmarks.stub_replica import stub_replicas
from router.lab import processes
from router.lab.display import print_table

TINY = ["--tenants 10 --linger-s 0.1"]

_PROBE_GAP_S = 0.002
_GIVE_UP_S = 60


def listing(count: int, first_key: str) -> str:
    keys = [first_key, *(f"key-of-tenant-{n}" for n in range(1, count))]
    entries = (
        f"- name: tenant{n}\n  api_keys: [{key}]\n  weight: 2\n" for n, key in enumerate(keys)
    )
    return "tenants:\n" + "".join(entries)


def watch(router: processes.Running, is_done: Callable[[], object], linger_s: float) -> list[str]:
    """Probes the router until the change has taken effect, and for a while after."""
    process, began = psutil.Process(router.process.pid), time.monotonic()
    admin = http.client.HTTPConnection(URL(router.admin_url).raw_authority)
    children_before, own_before = _children_s(process), _own_ms(process)
    done_at, stall_ms, probes = 0.0, 0.0, 0
    while not done_at or time.monotonic() < done_at + linger_s:
        before = _own_ms(process)
        time.sleep(_PROBE_GAP_S)
        admin.request("GET", "/healthz")
        admin.getresponse().read()
        stall_ms, probes = max(stall_ms, _own_ms(process) - before), probes + 1
        if not done_at and probes % 50 == 0 and is_done():
            done_at = time.monotonic()
        assert time.monotonic() < began + _GIVE_UP_S + linger_s, "the change never took effect"
    own_share = (_own_ms(process) - own_before) / 1000 / (time.monotonic() - began)
    return [
        f"{done_at - began:.1f}",
        f"{_children_s(process) - children_before:.2f}",
        f"{own_share:.0%}",
        f"{stall_ms:.0f}",
        f"{megabytes(process.pid):.0f}",
    ]


def _own_ms(process: psutil.Process) -> float:
    """The CPU of all its threads, since any of them may hold the interpreter lock."""
    return 1000 * time.clock_gettime(~process.pid << 3 | 2)  # as clock_getcpuclockid(3) makes it


def _children_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.children_user + times.children_system)


def accepts(router: processes.Running, key: str) -> bool:
    api = http.client.HTTPConnection(URL(router.url).raw_authority)
    api.request("GET", "/v1/models", headers={"X-Api-Key": key, "Connection": "close"})
    return api.getresponse().status == 200


def main(tenants: int = 10_000, linger_s: float = 5) -> None:
    with scratch() as folder, stub_replicas(1) as replicas:
        file: Path = folder / "tenants.yaml"
        file.write_text(listing(tenants, "old"))
        flags = config_flags(folder, tenants_file=str(file))
        with processes.router(replicas, *flags, env=SECRET) as router:
            rows = [["nothing", *watch(router, lambda: True, linger_s)]]
            file.write_text(listing(tenants, "new"))
            rows.append(["one key", *watch(router, lambda: accepts(router, "new"), linger_s)])
            file.write_text(listing(tenants, "new") + "- nom: typo\n")
            rows.append(
                ["a typo", *watch(router, lambda: metric(router, "tenants_stale"), linger_s)]
            )
    headings = ["Changed", "In force after, s", "Reader's CPU, s", "Router's share of a core"]
    print_table([*headings, "Longest stall, CPU ms", "Router, MB"], rows)


if __name__ == "__main__":
    typer.run(main)
