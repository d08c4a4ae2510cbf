"""Admission for order: who waits while the engines are saturated, and who goes next."""

from collections import Counter

import pytest

from router.routing.constraint import Constraint
from router.routing.job import Job
from router.routing.peer_lines import LineNews
from tests.rig.scheduling import Rig, prompt


@pytest.fixture
def busy():
    """Its tenants have a limit on waiting, so it takes one request at a time."""
    rig = Rig(1, max_requests=100, max_wait_s=600)
    rig.queue("first")
    return rig


def test_tenants_share_by_weighted_tokens(busy):
    for _ in range(30):
        busy.queue("heavy", tenant="heavy", weight=2)
        busy.queue("light", tenant="light")
        busy.queue("long", 8192, tenant="long")
    counts = Counter(busy.serve(35))
    assert [counts[name] for name in ("heavy", "light", "long")] == pytest.approx(
        [20, 10, 5], abs=1
    )


def test_a_higher_class_goes_first(busy):
    for label, priority in (("low", 1), ("normal", 0), ("high", -1)):
        busy.queue(label, tenant=label, priority=priority)
    assert busy.serve(3) == ["high", "normal", "low"]


def test_short_prefills_overtake_a_long_one_only_for_a_while(busy):
    busy.queue("long", 8192)
    busy.queue("short", 4096, now=0.1)
    busy.queue("later", 4096, now=0.9)
    assert busy.serve(3, now=0.9) == ["short", "long", "later"]


def test_late_requests_keep_their_turn_while_nobody_has_to_be_refused(busy):
    busy.queue("late")
    for _ in range(30):
        busy.queue("fresh", now=5)
    assert busy.serve(1, now=5) == ["late"]


def test_a_full_queue_refuses_the_flood_and_not_the_newcomer(busy):
    for _ in range(100):
        busy.queue("flood", tenant="flood")
    busy.queue("quiet", tenant="quiet")
    assert busy.outcomes[1:] == [("flood", "queue_full")]


def test_time_spent_idle_earns_credit_for_a_short_burst_only(busy):
    for _ in range(60):
        busy.queue("steady", tenant="steady")
    busy.serve(40)
    for _ in range(20):
        busy.queue("returning", tenant="returning")
    assert 3 <= busy.serve(10).index("steady") <= 6


def test_under_overload_late_requests_give_way_to_fresh_ones(busy):
    for label in ("refused", "late"):
        busy.queue(label, 64)
    for _ in range(99):
        busy.queue("fresh", now=1.1)
    assert busy.outcomes.pop() == ("refused", "queue_full")
    assert busy.serve(100, now=1.1).index("late") == 99


def test_with_nothing_to_order_the_engines_queue():
    rig = Rig(2)
    rig.scrape(*[{"running": 4, "waiting": 50}] * 2)
    for _ in range(500):
        rig.queue("any")
    assert len(rig.outcomes) == 500


def test_a_full_queue_refuses_nobody_for_a_request_that_has_room():
    rig = Rig(2, max_requests=2, max_wait_s=600)
    lists = [[replica] for replica in rig.replicas]
    rig.candidates = lambda constraint: lists[constraint.model == "idle"]
    for _ in range(3):
        rig.queue("busy")
    rig.submit("idle", Job(prompt((1, 64)), Constraint("idle")))
    assert [(label, lease.replica.name) for label, lease in rig.outcomes] == [
        ("busy", "r0"),
        ("idle", "r1"),
    ]


def burst(rig, count, **share):
    for _ in range(count):
        rig.queue("burst", 0, **share)
    return rig.replicas[0].own.requests


def test_an_engine_is_sent_half_as_many_again_as_it_has_run_until_it_reports_a_queue():
    rig = Rig(1, max_wait_s=600)
    rig.scrape({})
    assert burst(rig, 100) == 8 and rig.asked
    for report, sent in (({"running": 8}, 20), ({"running": 16, "waiting": 4}, 20), (None, 36)):
        rig.scrape(report)
        rig.scheduler.tick(0)
        assert rig.replicas[0].requests == sent
    rig.scrape({"running": 16, "waiting": 20})
    for _, lease in rig.outcomes[:19]:
        lease.close()
    rig.scheduler.tick(0)
    assert rig.replicas[0].requests == 16 + 2


def test_a_request_goes_to_a_saturated_replica_only_for_a_hit():
    rig = Rig(2, max_wait_s=600)
    rig.queue("first", 8192)
    first = rig.outcomes[0][1]
    again = rig.scheduler.submit(Job(first.prompt), 0)
    others = [rig.scheduler.submit(Job(prompt((n, 64))), 0) for n in range(30)]
    assert again.replica is first.replica
    assert {(lease.replica is first.replica, lease.passed_over) for lease in others} == {(False, 1)}


def test_a_full_engine_leaves_its_margin_to_a_higher_class_at_another_router():
    ours, theirs = Rig(1, max_wait_s=600), Rig(1, max_wait_s=600)
    theirs.queue("first")
    theirs.queue("waits", tenant="live", priority=-1)
    ours.scrape({})
    ours.scheduler.peer_lines.hear("peer", theirs.scheduler.peer_lines.news())
    while_it_waits = burst(ours, 20)
    ours.scheduler.peer_lines.hear("peer", LineNews())
    ours.scheduler.tick(0)
    assert while_it_waits < ours.replicas[0].requests == 8


def test_by_default_no_count_bounds_the_line():
    rig = Rig(1, max_wait_s=600)
    for number in range(5000):
        rig.queue(number, 2100)
    assert len(rig.outcomes) == 1 and len(rig.scheduler.queue) == 4999


def test_a_long_prompt_is_late_by_its_arrival_and_not_by_its_turn(busy):
    busy.queue("refused", 8192)
    busy.queue("late", 8192, now=0.5)
    for _ in range(99):
        busy.queue("fresh", 8192, now=1.6)
    assert busy.outcomes.pop() == ("refused", "queue_full")
    assert busy.serve(100, now=1.6).index("late") == 99
