"""Starts routers and simulated replicas as child processes, on loopback, and stops them again."""

import contextlib
import itertools
import os
import random
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec

from router.config.loading import ENV_PREFIX
from router.lab.engine.scheduler import EngineSpec

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Below those that the kernel gives to connections, any of which could take one before a child binds it.
_PORTS = range(10_000, 32_768)


@dataclass
class Running:
    process: subprocess.Popen[bytes]
    urls: list[str]
    admin_url: str = ""

    @property
    def url(self) -> str:
        return self.urls[0]


def free_ports(count: int) -> list[int]:
    choices = random.SystemRandom().sample(_PORTS, 2 * count + 100)
    return list(itertools.islice(filter(_is_free, choices), count))


def _is_free(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def local_url(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def wait_until_ok(url: str, process: subprocess.Popen[bytes], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), _DIRECT.open(url, timeout=2):
            return
        time.sleep(0.05)
    raise RuntimeError(f"{url} did not come up; its process's exit status is {process.poll()}")


@contextlib.contextmanager
def child(
    command: Sequence[object], env: Mapping[str, str] | None = None, log: IO[bytes] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    # The user's own router settings must not reach a router that we start.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(ENV_PREFIX)}
    process = subprocess.Popen(
        [str(part) for part in command],
        env={**inherited, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        process_group=0,  # Ctrl-C reaches us alone, and we stop the children in order
    )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(timeout=8)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextlib.contextmanager
def sim_replicas(tokenizer: Path, ports: Sequence[int], spec: EngineSpec) -> Iterator[Running]:
    options = ["--spec", msgspec.json.encode(spec).decode()]
    command = [sys.executable, "-P", "-m", "router.lab.engine.fleet", tokenizer, *ports, *options]
    with child(command) as process:
        urls = [local_url(port) for port in ports]
        wait_until_ok(f"{urls[-1]}/health", process)
        yield Running(process, urls)


@contextlib.contextmanager
def router(
    replicas: Sequence[str],
    *flags: object,
    env: Mapping[str, str] | None = None,
    log: IO[bytes] | None = None,
) -> Iterator[Running]:
    port, admin_port = free_ports(2)
    command = [
        *(sys.executable, "-P", "-m", "router", "serve", "--log-level", "error"),
        *("--port", port, "--admin-port", admin_port),
        *(part for url in replicas for part in ("--replica", url)),
        *flags,
    ]
    with child(command, env, log) as process:
        wait_until_ok(f"{local_url(admin_port)}/readyz", process)
        yield Running(process, [local_url(port)], local_url(admin_port))
