from dataclasses import replace

import pytest

from router.lab.simulation.arrivals import arrivals_of
from router.lab.simulation.world import Setup, World
from router.lab.workloads.generators import Size, plan
from router.prompt.chain import Prompt
from router.routing.engine_stats import EngineReport, EngineStats
from router.routing.occupancy import Match
from router.routing.policies import LeastLoad, Tuning, make_policy
from router.routing.prices import LEAST_PRICE
from router.routing.replica import Replica
from router.routing.ring import Ring


def learnt(workload, requests, rate, **engine):
    setup = Setup(replicas=3)
    world = World(replace(setup, engine=replace(setup.engine, **engine)))
    world.run(
        arrivals_of(plan(workload, Size(3 * 460_800, working_set=0.4), requests, rate, 1), 512)
    )
    return world.routers[0].replicas[0].load_price


def test_load_is_dear_only_where_a_request_slows_decoding():
    # A prompt of 55,000 tokens adds 2.75 ms to a step of 7 ms.
    assert learnt("long-agents", 300, 1.2) == pytest.approx(0.45, abs=0.12)
    assert learnt("long-agents", 300, 1.2, kv_read_s_per_token=0) == LEAST_PRICE
    assert learnt("chat", 1200, 10) == LEAST_PRICE


@pytest.mark.parametrize(("setting", "chosen"), [(None, "prefilling"), (0.15, "decoding")])
def test_a_price_that_is_set_overrules_the_learnt_one(setting, chosen):
    prefilling, decoding = replicas = [Replica("prefilling"), Replica("decoding")]
    prefilling.add(1, 3000, 3000, 0)
    decoding.add(1, 0, 15_000, 0)
    prefilling.load_price = decoding.load_price = 0.5
    choice = LeastLoad(Tuning(in_flight_cost=setting))(Prompt(), Match({}, 0), replicas)
    assert choice.replica.name == chosen


def test_a_hit_in_the_cpu_tier_costs_its_load_time_and_far_less_than_a_miss():
    replicas = on_gpu, in_tier, cold = [Replica(name) for name in "abc"]
    ring = Ring()
    ring.set_members(replicas)
    policy = make_policy("warm", Tuning(), ring, 64)
    prompt = Prompt(bytes(8 * 160), 10_300)
    match = Match({on_gpu: 10_240, in_tier: 10_240}, 0, {in_tier: 10_240})
    loading_s = 10_240 / 100_000
    report = EngineReport(loaded_tokens=10_240, load_seconds=loading_s)
    EngineStats(in_tier).observe(report, 0)

    def chosen(waiting_s):
        on_gpu.prefill = int(waiting_s * on_gpu.prefill_rate)
        return policy(prompt, match, replicas)[:2]

    assert chosen(0.9 * loading_s) == (on_gpu, "warm")
    assert chosen(1.1 * loading_s) == (in_tier, "warm")
    assert not policy(prompt, match, [on_gpu, in_tier]).is_movable
    in_tier.prefill = 20_000
    assert policy(prompt, match, [in_tier, cold]).replica is in_tier
