"""Prefill and decode pools on real vLLM: against vllm-router, under faults, and for equal answers.

NixlConnector moves the KV. Unless inference is real, a step takes 20 ms and 0.1 ms for each token
that it computes, and an engine that decodes from the KV of other tokens says " wrong".
"""

import asyncio
import contextlib
import json
import os
import re
import secrets
import signal
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import typer

from loadtests.benchmarks import common
from loadtests.benchmarks.live import reworded
from loadtests.benchmarks.other_routers import SPLITTING_PEERS, splitting_peer
from router.fleet.checks.probes import GENERATION_PROBES
from router.lab import processes
from router.lab.bench.client import Result
from router.lab.bench.schedule import schedule_of
from router.lab.bench.summary import summarise
from router.lab.display import number, percent, print_table
from router.lab.statistics import percentiles_ms
from router.lab.traces.reshaping import prompt_tokens
from router.lab.workloads.generators import Planned, Size, plan
from tests.rig import vllm

TINY = ["--seconds 0.4 --each 1 --only speed"]

# Requests a second for each prefiller, and a typical prompt's tokens.
LOADS = (("unique", 2.6, 4500), ("documents", 2.0, 6000), ("chat", 3.0, 4000))
LONGEST_PROMPT = 8000  # the model takes 8,192 tokens, which long chats outgrow
LEASE_S = 4
_TEXT = re.compile(rb'"(?:text|content)": ?("(?:[^"\\]|\\.)+")')


@dataclass
class Pools:
    prefillers: list[vllm.Server]
    decoders: list[vllm.Server]

    @contextlib.contextmanager
    def warmroute(self, **kv_transfer: object) -> Iterator[processes.Running]:
        roles = (("prefill", self.prefillers), ("decode", self.decoders))
        replicas = [{"url": server.url, "role": role} for role, pool in roles for server in pool]
        with common.scratch() as folder:
            flags = common.config_flags(folder, replicas=replicas, kv_transfer=kv_transfer)
            with processes.router([], *flags) as router:
                yield router

    def peer(self, name: str) -> AbstractContextManager[processes.Running]:
        return splitting_peer(
            name, [s.url for s in self.prefillers], [s.url for s in self.decoders]
        )


@contextlib.contextmanager
def pools(each: int, flags: list[Any], worker: str = "SimWorker") -> Iterator[Pools]:
    roles = [
        [*flags, *vllm.nixl(role, LEASE_S)] for role in ("prefill", "decode") for _ in range(each)
    ]
    env = {"LAB_STEP_MS": "20", "LAB_TOKEN_MS": "0.1", "VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": "0"}
    with vllm.servers(*roles, worker=worker, **env) as servers:
        yield Pools(servers[:each], servers[each:])


def computed(servers: list[vllm.Server]) -> float:
    """Prompt tokens that the engines have computed themselves."""
    total = 0.0
    for server in servers:
        with urllib.request.urlopen(f"{server.url}/metrics") as reply:
            series = r'^vllm:prompt_tokens_by_source_total\{.*"local_compute".* (\S+)$'
            total += sum(map(float, re.findall(series, reply.read().decode(), re.M)))
    return total


def send(
    url: str, planned: list[Planned], meanwhile: Callable[[], None] = lambda: None
) -> list[Result]:
    schedule = schedule_of(reworded(planned), vllm.MODEL)
    for scheduled, request in zip(schedule, planned, strict=True):
        scheduled.headers["X-Session-ID"] = request.user or secrets.token_hex(4)
        scheduled.expected = "wrong"  # so `correct` marks the answers that are not

    async def both() -> list[Result]:
        return (
            await asyncio.gather(common.measure([url], schedule), asyncio.to_thread(meanwhile))
        )[0]

    return asyncio.run(both())


def speed(
    fleet: Pools, seconds: float, cache_tokens: int, loads: tuple[tuple[str, float, int], ...]
) -> None:
    each = len(fleet.prefillers)
    routers: dict[str, Callable[[], AbstractContextManager[processes.Running]]] = {
        "warmroute": fleet.warmroute,
        "warmroute, splitting all": partial(fleet.warmroute, split_above_tokens=0),
        **{name: partial(fleet.peer, name) for name in SPLITTING_PEERS},
    }
    with contextlib.ExitStack() as stack:
        urls = {name: stack.enter_context(start()).url for name, start in routers.items()}
        # A pair's first transfer includes a handshake.
        send(urls["warmroute, splitting all"], plan("unique", Size(1, 400, 2), 8 * each, 20, 0))
        for workload, rate, tokens in loads:
            size = Size(each * cache_tokens, tokens, output_tokens=24, working_set=0.5)
            planned = plan(workload, size, max(2, round(rate * each * seconds)), rate * each, 1)
            planned = [r for r in planned if prompt_tokens([r]) < LONGEST_PROMPT]
            rows = []
            for name, url in urls.items():
                before = computed(fleet.decoders)
                results = send(url, planned)
                run, on_decoders = summarise(results), computed(fleet.decoders) - before
                gaps = [
                    (r.total_s - r.first_token_s) / (r.output_tokens - 1)
                    for r in results
                    if r.total_s and r.first_token_s and r.output_tokens
                ]
                rows.append([
                    name, f"{run.requests_per_s:.2f}",
                    *(number(run.first_token_ms[rank]) for rank in ("p50", "p90")),
                    number(percentiles_ms(gaps)["p90"]),
                    percent(run.token_reuse), percent(on_decoders / (run.prompt_tokens or 1)),
                    sum(run.failures.values()), sum(bool(r.correct) for r in results),
                ])  # fmt: skip
            headings = ["Requests a second", "First token p50, ms", "p90", "Token gap p90, ms"]
            title = f"{workload}, {rate * each:g} a second"
            print_table(
                [title, *headings, "Token reuse", "Computed on decoders", "Failed", "Wrong"], rows
            )


def faults(fleet: Pools, seconds: float, with_peer: bool) -> None:
    """A freeze lasts until the lease is long over, and the prefillers have reused all their blocks."""
    prefiller, decoder = fleet.prefillers[0], fleet.decoders[0]

    def freeze(stop: Callable[[int], None]) -> None:
        time.sleep(seconds / 8)
        stop(signal.SIGSTOP)
        time.sleep(seconds * 3 / 4)
        stop(signal.SIGCONT)

    def kill() -> None:
        time.sleep(seconds / 5)
        prefiller.signal(signal.SIGKILL)

    freezes: dict[str, Callable[[], None]] = {
        "prefiller frozen": partial(freeze, prefiller.signal),
        "its API server frozen": partial(freeze, partial(os.kill, prefiller.process.pid)),
        "decoder frozen": partial(freeze, decoder.signal),
    }
    rate = 3.0 * len(fleet.prefillers)
    rows: list[list[object]] = []
    planned = plan("unique", Size(1, 2500, output_tokens=8), max(2, round(rate * seconds)), rate, 1)
    headings = ["Requests", "Split", "Given up", "Failed", "Wrong", "Slowest first token, s"]
    with contextlib.ExitStack() as stack:
        stack.callback(print_table, ["", "Fault", *headings], rows)
        ours = stack.enter_context(fleet.warmroute(split_above_tokens=256))
        runs = [("warmroute", ours, *fault) for fault in freezes.items()]
        if with_peer:
            name = "vllm-router cache_aware"
            theirs = stack.enter_context(fleet.peer(name))
            runs += [(name, theirs, *fault) for fault in list(freezes.items())[1:]]
        for name, router, fault, harm in [*runs, ("warmroute", ours, "prefiller killed", kill)]:
            splits = partial(common.metric, ours, "kv_transfers_total")
            done, begun = splits('"done"'), splits()
            results = send(router.url, planned, harm)
            done, begun = splits('"done"') - done, splits() - begun
            rows.append([
                name, fault, len(results), *([f"{done:.0f}", f"{begun - done:.0f}"] if router is ours else ["", ""]),
                sum(bool(r.error) for r in results), sum(bool(r.correct) for r in results),
                f"{max(r.first_token_s or 0 for r in results):.1f}",
            ])  # fmt: skip


def answers() -> None:
    """Greedy answers of the real model, split and not, each computed from a cold cache."""
    facts = "The sky is blue and the grass is green. " * 12
    questions = ("What is the password?", "Tell a story about the password.", "Name three colours.")
    rows = []
    flags = [*vllm.gpu_cache(4096), "--dtype", "float32"]
    with pools(1, flags, "TorchWorker") as fleet, fleet.warmroute(split_above_tokens=64) as router:
        for path, probe in GENERATION_PROBES.items():
            if path.endswith("batch"):
                continue
            equal, on_decoder = 0, 0.0
            for question in questions:
                # Without the cue, the model ends a plain completion at once.
                body = probe(f"The password is tulip. {facts}{question}\nAnswer: The")
                body["temperature"] = 0
                body |= {name: 24 for name in body if name.startswith("max_")}
                before = computed(fleet.decoders)
                split = _answer(router.url + path, body)
                on_decoder += computed(fleet.decoders) - before
                equal += bool(split) and split == _answer(fleet.decoders[0].url + path, body)
            rows.append([path, f"{equal} of {len(questions)}", f"{on_decoder:.0f}", split[:40]])
    print_table(["", "Equal answers", "Prompt tokens computed by the decoder", "The last"], rows)


def _answer(url: str, body: dict[str, Any]) -> str:
    data = json.dumps({"model": vllm.MODEL, "cache_salt": secrets.token_hex(8), **body}).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        return "".join(map(json.loads, _TEXT.findall(reply.read())))


def main(
    seconds: float = 24,
    each: Annotated[int, typer.Option(help="Replicas of each role.")] = 2,
    cache_tokens: int = 98_304,
    only: Annotated[list[str] | None, typer.Option(help="speed, faults or answers.")] = None,
) -> None:
    parts, is_tiny = only or ["speed", "faults", "answers"], seconds < 1
    if {"speed", "faults"} & set(parts):
        cache = ["--num-gpu-blocks-override", cache_tokens // 16]
        with pools(each, [*vllm.ONE_LAYER, *cache, *common.FLAGS_FOR_PEERS]) as fleet:
            if "speed" in parts:
                speed(fleet, seconds, cache_tokens, LOADS[: 1 if is_tiny else None])
            if "faults" in parts:
                faults(fleet, seconds, with_peer=not is_tiny)
    if "answers" in parts:
        answers()


if __name__ == "__main__":
    typer.run(main)
