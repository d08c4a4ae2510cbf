"""`warmroute demo`: chats through round robin and `warm`, then agents with and without the hold."""

import asyncio
import contextlib
import json
import shlex
import signal
import tempfile
from dataclasses import replace
from pathlib import Path

from router.lab import processes
from router.lab.bench import client
from router.lab.bench.agents import AgentFigures, play_agents, sdk_turns
from router.lab.bench.schedule import schedule_of
from router.lab.bench.summary import Summary, summarise
from router.lab.display import number, percent, print_table, progress
from router.lab.engine.replica import MODEL
from router.lab.engine.scheduler import EngineSpec
from router.lab.workloads.agent_tasks import ClosedLoop, paced_task
from router.lab.workloads.generators import Size, plan
from router.lab.workloads.words import write_tokenizer

REPLICAS = 4
RATE = 24.0
SPEC = EngineSpec(cache_tokens=40_000, step_s=0.01, prefill_tokens_per_s=12_000)
SIZE = Size(REPLICAS * SPEC.cache_tokens, prompt_tokens=2000, output_tokens=12, working_set=0.5)

AGENTS, AGENT_REPLICAS = 44, 2  # about twice as many as fit
AGENT_SPEC = replace(SPEC, cache_tokens=20_000, prefill_tokens_per_s=8000)
# They pause as recorded coding sessions do, at a pace to suit these small caches.
AGENT_TASK = paced_task(Size(0, prompt_tokens=1200, output_tokens=6), turns=(14, 26), pace=0.02)


def run_demo(seconds: float, keep: bool) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the children stop too
    planned = plan("chat", SIZE, max(1, round(RATE * seconds)), RATE, seed=1)
    print(f"{len(planned)} turns of multi-turn chat, on {REPLICAS} simulated replicas, twice.")
    summaries: dict[str, Summary] = {}
    with contextlib.ExitStack() as stack:
        tokenizer = write_tokenizer(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        last = stack.enter_context(contextlib.ExitStack())
        for policy in ("round-robin", "warm"):
            last.close()
            ports = processes.free_ports(REPLICAS)
            fleet = last.enter_context(processes.sim_replicas(tokenizer, ports, SPEC))
            router = last.enter_context(
                processes.router(fleet.urls, "--policy", policy, "--decision-headers")
            )
            summaries[policy] = asyncio.run(_play(router.url, policy, schedule_of(planned, MODEL)))
        _report(summaries)
        summaries |= _compare_agents(tokenizer, 2 * seconds)
        print("The routers are real and the figures are measured; the replicas are simulated.")
        if keep:
            _stay_up(router)
    return int(any(summary.failures for summary in summaries.values()))


async def _play(url: str, policy: str, schedule: list[client.ScheduledRequest]) -> Summary:
    with progress(f"{policy:11}", len(schedule)) as advance:
        async with client.session() as http:
            return summarise(await client.play(http, [url], schedule, advance))


def _report(summaries: dict[str, Summary]) -> None:
    runs = summaries.values()
    print_table(
        ["", *summaries],
        [
            ["Token reuse", *(percent(run.token_reuse) for run in runs)],
            *(
                [f"First token {p}, ms", *(number(run.first_token_ms[p]) for run in runs)]
                for p in ("p50", "p90", "p99")
            ),
            ["Failed requests", *(sum(run.failures.values()) for run in runs)],
        ],
    )


def _compare_agents(tokenizer: Path, seconds: float) -> dict[str, Summary]:
    """Both run at once, each on replicas of its own."""
    print(f"{AGENTS} agents, whose histories overflow the caches of {AGENT_REPLICAS} replicas.")
    off = tokenizer / "no-hold.yaml"
    off.write_text("queue: {max_hold_s: 0}")
    sides = {"warm, no hold": ("--config", off), "warm": ()}
    ports = processes.free_ports(len(sides) * AGENT_REPLICAS)
    with contextlib.ExitStack() as stack:
        replicas = stack.enter_context(processes.sim_replicas(tokenizer, ports, AGENT_SPEC)).urls
        urls = [
            stack.enter_context(processes.router(replicas[side :: len(sides)], *flags)).url
            for side, flags in enumerate(sides.values())
        ]
        runs = asyncio.run(_play_agents(urls, ClosedLoop(AGENTS, AGENT_TASK, seconds)))
    summaries = [summarise(results) for results, _ in runs]
    print_table(
        ["", *sides],
        [
            ["Turns a second", *(number(agents.turns_per_s, 1) for _, agents in runs)],
            ["History found cached", *(percent(run.token_reuse) for run in summaries)],
            ["First token p50, ms", *(number(run.first_token_ms["p50"]) for run in summaries)],
            ["Longest wait, s", *(number(agents.longest_wait_s, 1) for _, agents in runs)],
            ["Failed requests", *(sum(run.failures.values()) for run in summaries)],
        ],
    )
    return {f"agents, {side}": run for side, run in zip(sides, summaries, strict=True)}


async def _play_agents(
    urls: list[str], loop: ClosedLoop
) -> list[tuple[list[client.Result], AgentFigures]]:
    turn = sdk_turns(MODEL, "", timeout_s=None)
    with progress("agents' turns", None) as advance:
        async with client.session() as http:
            return await asyncio.gather(
                *(play_agents(http, [u], loop, turn, advance) for u in urls)
            )


def _stay_up(router: processes.Running) -> None:
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}]}
    print(f"\nThe router stays up until Ctrl-C. Its status page: {router.admin_url}/\n")
    print(
        f"curl -i {router.url}/v1/chat/completions -H 'Content-Type: application/json' "
        f"-d {shlex.quote(json.dumps(body))}",
        flush=True,
    )
    with contextlib.suppress(KeyboardInterrupt):
        router.process.wait()
