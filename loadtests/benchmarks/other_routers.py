"""Installs and starts the routers that warmroute is compared with, on loopback."""

import contextlib
import subprocess
import time
from collections.abc import Iterator, Sequence

from router.lab import processes
from tests.rig import TOOLS

PEERS = {
    "SMG cache_aware": ("smg==1.13.0", "smg launch --policy cache_aware"),
    "SMG prefix_hash": ("smg==1.13.0", "smg launch --policy prefix_hash"),
    "vllm-router cache_aware": ("vllm-router==0.1.17", "vllm-router --policy cache_aware"),
}


@contextlib.contextmanager
def peer(name: str, replicas: Sequence[str]) -> Iterator[processes.Running]:
    package, command = PEERS[name]
    program, *arguments = command.split()
    home = TOOLS / package.replace("==", "-")
    if not (home / "bin" / program).exists():
        subprocess.run(["uv", "venv", "-q", "--clear", home], check=True)
        subprocess.run(["uv", "pip", "install", "-q", "-p", home, package], check=True)
    port, metrics_port = processes.free_ports(2)
    options = [
        *(
            "--host",
            "127.0.0.1",
            "--port",
            port,
            "--log-level",
            "warn" if program == "smg" else "warning",
        ),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port),
        *("--worker-urls", *replicas),
    ]
    with (
        (home / "log").open("wb") as log,
        processes.child([home / "bin" / program, *arguments, *options], log=log) as process,
    ):
        url = processes.local_url(port)
        processes.wait_until_ok(f"{url}/readiness", process)
        time.sleep(1)  # it is ready with its first replica, and the others follow
        try:
            yield processes.Running(process, [url])
        finally:
            process.kill()
