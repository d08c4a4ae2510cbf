"""Batches of rollouts, on the simulated engine."""

import asyncio
import json
from dataclasses import replace

import pytest

from router.lab.simulation.closed_loop import AgentRun
from router.lab.simulation.setup import Setup
from router.lab.workloads.agent_tasks import ClosedLoop
from router.lab.workloads.generators import Part, Planned
from router.routing.job import Job
from tests.rig.scheduling import Rig, prompt


def one_long_answer(rng):
    return [Planned((Part("user", rng.getrandbits(48), 600),), int(300 * rng.paretovariate(1.5)))]


@pytest.mark.parametrize("seed", range(3))
def test_no_replica_idles_while_another_has_a_queue(seed):
    run, idle_s = AgentRun(Setup(4, engine=replace(Setup().engine, max_num_seqs=4)), 0), []
    run.start(ClosedLoop(200, one_long_answer, seed=seed, group=1))

    def look():
        engines = [gpu.engine for gpu in run.world.gpus.values()]
        idle_s.append(any(e.waiting for e in engines) and not all(e.has_work for e in engines))
        run.world.after(1, look)

    run.world.after(1, look)
    run.world.run_until(3600)
    assert len(run.served) == 200 and sum(idle_s) <= 2


def test_a_new_batch_does_not_wait_for_the_histories_of_the_last():
    rig = Rig(1, cache_tokens=65_536)
    rig.placer.protection.pauses[""].keep_s = 100
    for seed in range(8):
        rig.place((seed, 8192)).close(now=0)
    (replica,) = rig.replicas
    rig.submit("next turn", Job(prompt((0, 8192), (9, 64)), is_rollout=True))
    assert replica.protected_tokens > 60_000
    rig.outcomes[0][1].close(now=0)
    rig.submit("new batch", Job(prompt((10, 8192)), is_rollout=True))
    assert replica.protected_tokens == 8192


@pytest.mark.slow
def test_simulate_times_a_batch_and_holding_shortens_it(warmroute):
    options = (
        "--rollouts 24 --replicas 1 --cache-tokens 100000 --prompt-tokens 1000 --layout gpt-oss"
    )
    printed = warmroute(
        "simulate", *options.split(), "--sweep", "max_hold_s=0,300", "--json"
    ).stdout
    unheld, held = (answer["batch_s"] for answer in json.loads(printed)["sweep"])
    assert held < unheld


async def test_bench_times_a_batch(stack, warmroute, tmp_path):
    replica = await stack.replica()
    options = "--rollouts 2 --group 2 --think-s 0 --prompt-tokens 16 --output-tokens 1 --warm-up 0"
    arguments = "bench", replica.url, *options.split(), "--out", tmp_path / "run.json"
    assert "Time to finish the batch" in (await asyncio.to_thread(warmroute, *arguments)).stdout
    agents = json.loads((tmp_path / "run.json").read_text())["agents"]
    assert agents["tasks"] == 2 and agents["batch_s"] >= agents["task_s"]["p99"] - 0.1
