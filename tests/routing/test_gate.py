import pytest

from router.routing.engine_stats import EngineReport, EngineStats
from router.routing.gate import Gate, Need
from router.routing.queue import Flow
from router.routing.replica import UNKNOWN_SENDER, Load, Replica

LOW = Flow("batch", priority=1, has_rivals=True, is_outranked=True)


@pytest.mark.parametrize(
    ("waiting_at_peer", "peer_requests", "has_room"),
    [(1, 3, True), (-1, 3, False), (-1, 2, True)],
    ids=["the same class", "a higher class", "a higher class, and a slot is free"],
)
def test_spare_places_in_a_full_engine_are_left_to_a_higher_class_at_another_router(
    waiting_at_peer, peer_requests, has_room
):
    replica, gate = Replica("gpu"), Gate(0.1, bounds_wait=False)
    for _ in range(2):
        replica.slots.observe(running=4, deferred=0, blocked=2, in_flight=6)
    replica.add(requests=1, prefill=0, tokens=100, backlog=0)
    replica.set_other("peer", Load(peer_requests))
    gate.peer_priorities = {replica: waiting_at_peer}
    assert gate.has_room(replica, Need(LOW), 0) is has_room


def test_a_deferred_request_excuses_only_the_backlog_that_its_engine_has_looked_at():
    replica, gate = Replica("gpu"), Gate(0.1, bounds_wait=False)
    engine = EngineStats(replica)

    def has_room_after(steps):
        engine.observe(EngineReport(1, 1, deferred=1, steps=steps), engine.booked())
        return gate.has_room(replica, Need(Flow()), 0)

    replica.add(requests=2, prefill=9000, tokens=9000, backlog=9000)
    assert has_room_after(steps=1)
    replica.add(requests=1, prefill=9000, tokens=9000, backlog=9000)
    assert not has_room_after(steps=1)
    assert has_room_after(steps=2)


@pytest.mark.parametrize(
    ("for_adapters", "flow", "bounds_wait", "has_room"),
    [
        (1, Flow(), False, True),
        (0, Flow(), False, False),
        (1, Flow(has_rivals=True), False, False),
        (1, Flow(), True, False),
    ],
    ids=["adapters", "base model", "tenants to order", "a limit on waiting"],
)
def test_a_backlog_that_may_be_deferred_is_kept_deeper(for_adapters, flow, bounds_wait, has_room):
    replica = Replica("gpu")
    replica.add(requests=2, prefill=9000, tokens=9000, backlog=9000)
    replica.adapter_requests = for_adapters
    assert Gate(0.1, bounds_wait).has_room(replica, Need(flow), 0) is has_room


@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_full_engine_is_asked_for_reports_until_it_has_stopped_filling(has_stepped):
    replica, gate, asked = Replica("gpu"), Gate(0.1, bounds_wait=False), []
    gate.ask_for_report = asked.append
    replica.add(requests=32, prefill=0, tokens=100, backlog=0)
    for _ in range(2):
        replica.slots.observe(4, 0, 28, 32, has_stepped)
    assert not gate.has_room(replica, Need(Flow()), 0)
    assert bool(asked) is not has_stepped


@pytest.mark.parametrize("is_brief", [False, True])
def test_brief_requests_give_other_senders_no_extra_turn(is_brief):
    replica, gate = Replica("gpu"), Gate(0.1, bounds_wait=False)
    replica.slots.observe(4, 0, 62, 66)
    replica.add(requests=64, prefill=0, tokens=100, backlog=0)
    replica.set_other(UNKNOWN_SENDER, Load(2))
    replica.is_shared = True
    assert gate.has_room(replica, Need(Flow(), is_brief=is_brief), 0) is is_brief
