"""Installs and starts the routers that warmroute is compared with, on loopback."""

import contextlib
import json
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from router.lab import processes
from tests.rig import TOOLS
from tests.rig.vllm import MODEL

# In its first minute SMG sends one hit in eight to a replica with a thin index. A fleet in service
# is past that minute, and a short run never would be.
_SMG = "smg launch --log-level warn --worker-warmup-secs 0"
_VLLM_ROUTER = "vllm-router --log-level warning"
_PACKAGES = {"smg": "smg==1.13.0", "vllm-router": "vllm-router==0.1.17"}
_SETTLE_S = 1.0  # a router is ready with its first replica, and the others follow
_MESH_SETTLE_S = 3.0  # members gossip once a second

PEERS = {
    # Its guide says to raise the default threshold of 0.3 where there are hot spots.
    "SMG cache_aware": f"{_SMG} --policy cache_aware --cache-threshold 0.5",
    "SMG prefix_hash": f"{_SMG} --policy prefix_hash",
    "vllm-router cache_aware": f"{_VLLM_ROUTER} --policy cache_aware",
    "vllm-router kv_aware": f"{_VLLM_ROUTER} --policy kv_aware",
    "vllm-router consistent_hash": f"{_VLLM_ROUTER} --policy consistent_hash",
}


# Its README's form, its help's, and the one that follows the prefillers' KV events.
SPLITTING_PEERS = {
    "vllm-router consistent_hash": "--policy consistent_hash",
    "vllm-router cache_aware": "--prefill-policy cache_aware --decode-policy power_of_two",
    "vllm-router kv_aware": "--policy kv_aware --kv-aware-session-affinity-ttl-secs 600",
}


def peer(
    name: str, replicas: Sequence[str], *flags: object
) -> AbstractContextManager[processes.Running]:
    program, *arguments = PEERS[name].split()
    if "kv_aware" in arguments:
        arguments += _kv_event_flags(replicas)
    return _started(program, *arguments, *flags, "--worker-urls", *replicas)


def splitting_peer(
    name: str, prefillers: Sequence[str], decoders: Sequence[str]
) -> AbstractContextManager[processes.Running]:
    flags = [*_VLLM_ROUTER.split(), "--vllm-pd-disaggregation", *SPLITTING_PEERS[name].split()]
    if len(decoders) == 1:  # it refuses to choose between two
        flags = [flag.replace("power_of_two", "round_robin") for flag in flags]
    # By default it looks at its workers' health once a minute.
    flags += ["--health-check-interval-secs", "1"]
    for url in prefillers:
        flags += ["--prefill", url]
        if "kv_aware" in name:
            flags += ["--pd-kv-events", f"{url}={_kv_event_source(url)['endpoint']}"]
    for url in decoders:
        flags += ["--decode", url]
    return _started(*flags)


@contextlib.contextmanager
def _started(program: str, *flags: object) -> Iterator[processes.Running]:
    home = _installed(program)
    port, metrics_port = processes.free_ports(2)
    command = [
        *(home / "bin" / program, *flags),
        *("--host", "127.0.0.1", "--port", port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port),
    ]
    with (home / "log").open("ab") as log, processes.child(command, log=log) as process:
        url = processes.local_url(port)
        try:
            processes.wait_until_ok(f"{url}/readiness", process)
            time.sleep(_SETTLE_S)
            yield processes.Running(process, [url], processes.local_url(metrics_port))
        finally:
            process.kill()


@contextlib.contextmanager
def peers(name: str, count: int, replicas: Sequence[str]) -> Iterator[list[str]]:
    """Yields the URLs of several routers. SMG's share their trees through its mesh."""
    has_mesh = name == "SMG cache_aware" and count > 1
    mesh_ports = processes.free_ports(count)
    with contextlib.ExitStack() as stack:
        urls = []
        for port in mesh_ports:
            flags = _mesh_flags(port, mesh_ports) if has_mesh else []
            urls.append(stack.enter_context(peer(name, replicas, *flags)).url)
        if has_mesh:
            time.sleep(_MESH_SETTLE_S)
        yield urls


def _mesh_flags(port: int, members: list[int]) -> list[object]:
    return [
        *("--enable-mesh", "--mesh-server-name", f"router{port}"),
        *("--mesh-host", "127.0.0.1", "--mesh-port", port),
        *("--mesh-peer-urls", *(f"127.0.0.1:{other}" for other in members if other != port)),
    ]


def _kv_event_flags(replicas: Sequence[str]) -> list[str]:
    """This version cannot discover a replica's event sockets by itself."""
    flags = ["--kv-event-model", MODEL]
    for url in replicas:
        source = _kv_event_source(url)
        flags += ["--kv-event-source", f"{url}={source['endpoint']}"]
        flags += ["--kv-event-replay-source", f"{url}={source['replay_endpoint']}"]
    return flags


def _kv_event_source(url: str) -> dict[str, str]:
    with urllib.request.urlopen(f"{url}/kv_event_sources") as reply:
        return dict(json.load(reply)["0"])


def _installed(program: str) -> Path:
    package = _PACKAGES[program]
    home = TOOLS / package.replace("==", "-")
    if not (home / "bin" / program).exists():
        subprocess.run(["uv", "venv", "-q", "--clear", home], check=True)
        subprocess.run(["uv", "pip", "install", "-q", "-p", home, package], check=True)
    return home
