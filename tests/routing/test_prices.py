from dataclasses import replace

import pytest

from router.lab.simulation.arrivals import arrivals_of
from router.lab.simulation.world import Setup, World
from router.lab.workloads.generators import Size, plan
from router.prompt.chain import Prompt
from router.routing.occupancy import Match
from router.routing.policies import LeastLoad, Tuning
from router.routing.prices import LEAST_PRICE
from router.routing.replica import Replica


def learnt(workload, requests, rate, **engine):
    setup = Setup(replicas=3)
    world = World(replace(setup, engine=replace(setup.engine, **engine)))
    world.run(
        arrivals_of(plan(workload, Size(3 * 460_800, working_set=0.4), requests, rate, 1), 512)
    )
    return world.routers[0].replicas[0].load_price


def test_load_is_dear_only_where_a_request_slows_decoding():
    # A prompt of 55,000 tokens adds 2.75 ms to a step of 7 ms.
    assert learnt("long-agents", 300, 1.2) == pytest.approx(0.4, abs=0.12)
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
