import pytest

from router.routing.gate import Gate, Need
from router.routing.queue import Flow
from router.routing.replica import Load, Replica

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
