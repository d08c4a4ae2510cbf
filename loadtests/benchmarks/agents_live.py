"""Sessions in a closed loop on real vLLM with small caches: warmroute against SMG and vllm-router."""

import asyncio
import contextlib
import json
import os
import secrets
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import typer
from huggingface_hub import snapshot_download

from loadtests.benchmarks.agents import task_of
from loadtests.benchmarks.common import RUNNING_FLEET, config_flags, routers, scratch
from loadtests.benchmarks.other_routers import peer, peers
from router.decision.patience import LONGEST_S
from router.lab.bench import client
from router.lab.bench.agents import play_agents, sdk_turns
from router.lab.bench.summary import summarise
from router.lab.display import number, percent, print_table
from router.lab.engine.scheduler import EngineSpec
from router.lab.simulation.closed_loop import run_agents
from router.lab.simulation.setup import Setup
from router.lab.workloads.agent_tasks import ClosedLoop, Step, Task
from router.lab.workloads.generators import Planned
from router.prompt.chain import STRIDE
from tests.rig import vllm

TINY = ["--only warmroute:1:2 --only programs:1:2 --seconds 6"]

REPLICAS = 2
# The stand-in forward pass, and roughly what vLLM's API server adds to a request.
ENGINE = EngineSpec(
    24_576, STRIDE, 0.01, 5000, kv_read_s_per_token=0, batch_tokens=2048, overhead_s=0.03
)
FIT = 16
# These make a replica stand for the h100-70b profile: its cache, the time to fill it, and a step.
TOKENS_SCALE, TIME_SCALE, OUTPUT_SCALE = 18, 10, 6
SDK_TIMEOUT_S = 600 / TIME_SCALE

_NAMES = {
    "warmroute": "warmroute",
    "unheld": "warmroute, hold off",
    "smg": "SMG cache_aware",
    "vllm-router": "vllm-router cache_aware",
    "programs": "vllm-router program scheduling",
}
_HOLDS_S = {"warmroute": LONGEST_S / TIME_SCALE, "unheld": 0}
# As its guide recommends, with the true size of the caches, exact counts and calibrated costs.
PROGRAM_SCHEDULING = {
    "global_queue": True,
    "token_capacity_per_dp_rank": ENGINE.cache_tokens,
    "exact_text_endpoints": ["/v1/chat/completions"],
    "prefill_cost_model": {
        "intercept_seconds": ENGINE.step_s,
        "linear_seconds_per_1k_tokens": 1000 / ENGINE.prefill_tokens_per_s,
        "quadratic_seconds_per_1k_tokens_squared": 0,
        "decode_throughput_alpha": 0.15,
    },
    "decode_throughput_model": {
        "fixed_step_seconds": ENGINE.step_s,
        "batch_step_seconds_per_request": 1 / ENGINE.prefill_tokens_per_s,
        "context_step_seconds_per_token": 0,
    },
}


def scaled_down(task: Task) -> Task:
    def smaller(turn: Planned) -> Planned:
        parts = tuple(p._replace(tokens=max(1, p.tokens // TOKENS_SCALE)) for p in turn.parts)
        output_tokens = min(600, 1 + turn.output_tokens // OUTPUT_SCALE)  # the context is 8,192
        think_s = (turn.think_s or 0) / TIME_SCALE
        return replace(turn, parts=parts, output_tokens=output_tokens, think_s=think_s)

    return lambda rng: list(map(smaller, task(rng)))


@contextlib.contextmanager
def small_fleet(*flags: object) -> Iterator[list[str]]:
    if running := os.environ.get(RUNNING_FLEET):
        yield running.split(",")
        return
    with vllm.replicas(
        *[["--num-gpu-blocks-override", ENGINE.cache_tokens // 16, "--enable-scale-out", *flags]]
        * REPLICAS
    ) as urls:
        yield urls


@contextlib.contextmanager
def started(kind: str, count: int, replicas: list[str]) -> Iterator[list[str]]:
    with contextlib.ExitStack() as stack:
        if kind == "programs":
            os.environ["VLLM_ROUTER_TOKENIZER"] = snapshot_download(
                vllm.MODEL, local_files_only=True, allow_patterns="*.json"
            )
            flags = "--enable-program-scheduling", "--program-scheduling-config-json"
            options = (_NAMES["vllm-router"], replicas, *flags, json.dumps(PROGRAM_SCHEDULING))
            yield [stack.enter_context(peer(*options)).url for _ in range(count)]
        elif kind in ("smg", "vllm-router"):
            yield stack.enter_context(peers(_NAMES[kind], count, replicas))
        else:
            off = config_flags(stack.enter_context(scratch()), queue={"max_hold_s": 0})
            yield stack.enter_context(routers(count, replicas, *(off if kind == "unheld" else ())))


async def play(kind: str, urls: list[str], loop: ClosedLoop) -> list[object]:
    plain = sdk_turns(vllm.MODEL, secrets.token_hex(8), SDK_TIMEOUT_S)

    def with_ids(step: Step) -> client.ScheduledRequest:
        request = plain(step)
        context = {"program_id": step.request.user, "expected_resume": not step.is_last}
        extra = {"vllm_xargs": {"agentic_context": json.dumps(context)}}  # vLLM refuses an object
        return replace(request, body=lambda: request.body() | extra)

    async with client.session() as http:
        results, agents = await play_agents(
            http, urls, loop, with_ids if kind == "programs" else plain
        )
    summary = summarise(results)
    return [
        number(agents.turns_per_s, 2),
        percent(summary.token_reuse),
        *map(number, summary.first_token_ms.values()),
        number(agents.longest_wait_s),
        agents.tasks,
        number(agents.task_s["p50"]),
        ", ".join(f"{n} {cause}" for cause, n in summary.failures.items()) or 0,
    ]


def simulated(kind: str, count: int, loop: ClosedLoop) -> str:
    if kind not in _HOLDS_S:
        return ""
    setup = Setup(REPLICAS, engine=ENGINE, longest_hold_s=_HOLDS_S[kind], routers=count)
    return number(run_agents(setup, loop)["turns_per_s"], 2)


def main(
    agents: Annotated[str, typer.Option(help="A trace of sessions, or paced.")] = "paced",
    only: Annotated[list[str] | None, typer.Option(help="KIND:ROUTERS:AGENTS. Repeat it.")] = None,
    seconds: Annotated[float, typer.Option(help="Several tasks long, as all start at once.")] = 240,
    seed: int = 1,
) -> None:
    every = [f"{k}:{n}:{FIT * x:g}" for k in _NAMES for n in (1, 2) for x in (1, 2, 3)]
    rows, task = [], scaled_down(task_of(agents))
    with small_fleet() as replicas:
        for kind, count, sessions in (run.split(":") for run in only or every):
            loop = ClosedLoop(int(sessions), task, seconds, seed=seed)
            with started(kind, int(count), replicas) as urls:
                figures = asyncio.run(play(kind, urls, loop))
            rows.append(
                [_NAMES[kind], count, sessions, *figures, simulated(kind, int(count), loop)]
            )
            print(*rows[-1], sep=" | ", file=sys.stderr)
    print_table(
        [
            *(
                "",
                "Routers",
                "Agents",
                "Turns a second",
                "Token reuse",
                "First token p50, ms",
                "p90",
            ),
            *("p99", "Longest wait, s", "Tasks", "Task p50, s", "Failed", "Simulated turns"),
        ],
        rows,
    )


if __name__ == "__main__":
    typer.run(main)
