"""How a batch is split between engines whose sizes differ, or have not been shown."""

from collections import Counter

import pytest

from router.prompt.chain import Prompt
from router.routing.constraint import Constraint
from router.routing.dispatch import Dispatcher, QueueLimits
from router.routing.placement import Placer
from router.routing.policies import Tuning
from router.routing.queue import Job
from router.routing.replica import Replica
from router.routing.spread import is_blind, within_part


class Fleet:
    """Only the second replica has the adapter."""

    def __init__(self, is_late=True, has_shown_size=True):
        self.plain, self.with_adapter = self.replicas = [Replica("plain"), Replica("with adapter")]
        self.with_adapter.hides_senders = is_late
        for replica in self.replicas:
            replica.slots.running = 64 if has_shown_size else 1
        placer = Placer("warm", Tuning())
        placer.set_members(self.replicas)
        self.dispatcher = Dispatcher(placer, QueueLimits(), lambda _: self.replicas)

    def send(self, model, count, tokens=100, chain=b""):
        candidates = self.replicas if model == "base" else [self.with_adapter]
        job = Job(Prompt(tokens=tokens, chain=chain), Constraint(model))
        return [self.dispatcher.place(job, candidates, 0) for _ in range(count)]

    def on_plain(self, leases):
        return Counter(lease.replica for lease in leases)[self.plain]


@pytest.mark.parametrize(
    ("is_late", "weight", "expected"), [(True, 1, 60), (True, 2, 80), (False, 1, 110)]
)
def test_work_that_only_others_can_do_earns_a_replica_of_unknown_size_no_more(
    is_late, weight, expected
):
    fleet = Fleet(is_late)
    fleet.plain.effective_weight = weight
    fleet.send("adapter", 100)
    assert fleet.on_plain(fleet.send("base", 120)) == pytest.approx(expected, abs=2)


def test_a_burst_is_split_evenly_until_its_first_step_has_ended():
    fleet = Fleet(is_late=False, has_shown_size=False)
    fleet.send("adapter", 100)
    assert fleet.on_plain(fleet.send("base", 120)) == pytest.approx(60, abs=2)


def test_an_idle_engine_that_has_shown_nothing_does_not_even_out_the_others():
    fleet = Fleet(is_late=False)
    fleet.plain.slots.running = 1
    fleet.send("adapter", 100)
    assert not is_blind(fleet.replicas)


def test_a_few_requests_still_avoid_a_long_prompt():
    fleet = Fleet()
    fleet.send("adapter", 1, tokens=100_000)
    assert fleet.on_plain(fleet.send("base", 8)) == 8


def test_a_hit_is_not_given_up_for_an_even_split():
    fleet = Fleet()
    fleet.send("adapter", 100)
    asked = {"tokens": 25_600, "chain": bytes(range(200)) * 4}
    assert fleet.on_plain(fleet.send("base", 1, **asked)) == 1
    fleet.plain.kinds[Constraint("base")] += 20
    assert fleet.on_plain(fleet.send("base", 1, **asked)) == 1


def share_an_opening(fleet):
    asked = {"tokens": 6500, "chain": bytes(range(200)) * 4}
    for replica in fleet.replicas:
        fleet.dispatcher.placer.occupancy.record(replica, asked["chain"])
    return asked


def test_an_opening_that_every_replica_holds_does_not_stop_the_even_split():
    fleet = Fleet()
    asked = share_an_opening(fleet)
    fleet.send("adapter", 100, tokens=6500, chain=bytes(800))
    leases = fleet.send("base", 120, **asked)
    assert {lease.reason for lease in leases} == {"warm"}
    assert fleet.on_plain(leases) == pytest.approx(60, abs=2)


def test_an_opening_that_every_replica_holds_does_not_tie_a_request_to_a_full_one():
    fleet = Fleet(is_late=False)
    job = Job(Prompt(**share_an_opening(fleet)), Constraint("base"))
    fleet.send("adapter", 1, tokens=100_000)
    lease = fleet.dispatcher.place(job, fleet.replicas, 0, lambda r: r is fleet.with_adapter)
    assert (lease.replica, lease.reason) == (fleet.with_adapter, "warm")


def test_requests_that_have_ended_leave_no_count():
    fleet = Fleet()
    for lease in fleet.send("base", 20):
        lease.close()
    assert [replica.kinds for replica in fleet.replicas] == [{}, {}]


@pytest.mark.parametrize(
    ("ended", "seconds_ago", "next_one"),
    [(6, 0.1, "with adapter"), (6, 0.3, "plain"), (30, 0.1, "plain")],
    ids=["just now", "a while ago", "so many that the other has more than its part"],
)
def test_an_engine_does_not_draw_a_batch_by_being_the_last_to_end_a_step(
    ended, seconds_ago, next_one
):
    fleet = Fleet()
    leases = [lease for lease in fleet.send("base", 128) if lease.replica is fleet.plain]
    fleet.plain.kinds[Constraint("base")] += 1
    for lease in leases[:ended]:
        lease.close(now=1)
    chosen = within_part(fleet.replicas, Constraint("base"), 1 + seconds_ago)
    assert [replica.name for replica in chosen] == [next_one]


def test_equal_counts_leave_every_replica_even_where_their_mean_is_rounded_down():
    replicas = [Replica(str(n)) for n in range(7)]
    for replica in replicas:
        replica.effective_weight = 0.7
    for count in range(100):
        for replica in replicas:
            replica.kinds["base"] = count
        assert within_part(replicas, "base", 0) == replicas


@pytest.mark.parametrize(("slots", "stands_in"), [(4, False), (16, True)])
def test_a_full_engine_that_is_far_smaller_does_not_stand_in_for_a_larger_one(slots, stands_in):
    fleet = Fleet(is_late=False)
    fleet.plain.slots.running, fleet.with_adapter.slots.running = 16, slots
    for replica in fleet.replicas:
        replica.slots.was_full = True
    fleet.send("adapter", 1, tokens=100_000)
    job = Job(Prompt(tokens=100, chain=b""), Constraint("base"))
    lease = fleet.dispatcher.place(job, fleet.replicas, 0, lambda r: r is fleet.with_adapter)
    assert (lease.replica is fleet.with_adapter) == stands_in
