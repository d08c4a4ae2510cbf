"""The cost, and the ledger that it reads."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.lab.engine.scheduler import EngineSpec
from router.lab.simulation.arrivals import arrivals_of
from router.lab.simulation.capacity import Slo, summarise
from router.lab.simulation.setup import Setup
from router.lab.simulation.world import World
from router.lab.workloads.generators import Size, plan
from router.routing.replica import Load
from tests.rig.scheduling import Rig

POLICIES = ("warm", "prefix-hash", "least-load", "round-robin")
STEPS = st.tuples(
    st.sampled_from(["send", "send", "token", "end", "lose", "withdraw", "peer"]),
    st.integers(0, 99),
)


@given(st.sampled_from(POLICIES), st.lists(STEPS, max_size=60))
def test_the_ledger_always_returns_to_zero(policy, steps):
    rig, jobs = Rig(2, policy, max_requests=5, max_wait_s=20), []
    rig.placer.protection.pauses[""].keep_s = 3

    def leases():
        return [outcome for _, outcome in rig.outcomes if not isinstance(outcome, str)]

    for now, (action, n) in enumerate(steps):
        if action == "send":
            jobs.append(rig.queue(n, 64 * n + 64, now))
            rig.outcomes.append((n, rig.place((n % 3, 640), (n, 64), shows_first_token=n % 2)))
        elif action == "peer":
            rig.replicas[n % 2].set_other("peer", Load(n % 3, n, n))
        elif action == "withdraw" and jobs and jobs[n % len(jobs)].waits_for:
            rig.scheduler.deliver(jobs[n % len(jobs)], "shutting_down", now)
        elif leases():
            lease = leases()[n % len(leases())]
            lease.prefilled() if action == "token" else lease.close(
                arrived=action == "end", output_tokens=n
            )
        rig.scheduler.tick(now)
        assert all(min(replica.own) >= 0 for replica in rig.replicas)
    rig.scheduler.tick(1000)
    for lease in leases():
        lease.close()
    rig.scheduler.tick(1e9)
    for replica in rig.replicas:
        replica.set_other("peer", Load())
        assert (replica.requests, replica.prefill, replica.tokens, replica.backlog) == (0,) * 4
        assert replica.protected_tokens == 0
    assert rig.scheduler.queue.tokens == 0


@pytest.mark.parametrize("policy", ["warm", "least-load", "round-robin"])
@pytest.mark.parametrize("tokens", [0, 64, 4096])
def test_64_requests_at_once_with_equal_scores_get_even_counts(policy, tokens):
    rig = Rig(8, policy)
    assert set(Counter(rig.place((n, tokens)).replica for n in range(64)).values()) == {8}


def test_each_decision_names_its_reason():
    rig = Rig()
    first = rig.place((1, 1024))
    first.close()
    again = rig.place((1, 1024), (2, 64))
    assert (first.reason, again.reason, again.replica, again.cached) == (
        "ring",
        "warm",
        first.replica,
        1024,
    )
    first.replica.set_other("peer", Load(9, 50_000, 50_000))
    spilled = rig.place((1, 1024), (3, 64))
    assert spilled.reason == "overload" and spilled.replica is not first.replica
    assert rig.place((1, 1024), (4, 64)).replica is spilled.replica
    assert rig.place().reason == "no_prefix"


def test_routers_agree_on_a_new_prefix_without_talking():
    homes = [[Rig().place((n, 256)).replica.name for n in range(20)] for _ in range(2)]
    assert homes[0] == homes[1] and len(set(homes[0])) == 4


def test_when_one_replica_is_saturated_chats_on_another_stay_there():
    rig = Rig()
    homes = {}
    for n in range(20):
        (lease := rig.place((n, 2048))).close()
        homes[n] = lease.replica
    rig.replicas[0].set_other("peer", Load(500, 900_000, 900_000))
    for n, home in homes.items():
        assert (rig.place((n, 2048), (0, 64)).replica is home) == (home is not rig.replicas[0])


def test_a_lone_long_conversation_never_moves():
    rig, homes = Rig(8), set()
    for turn in range(1, 60):
        (lease := rig.place(*((n, 256) for n in range(turn)))).close()
        homes.add(lease.replica)
    assert len(homes) == 1


def test_prefix_hash_keeps_to_the_ring_within_its_load_bound():
    rig = Rig(4, "prefix-hash")
    leases = [rig.place((0, 512), (n, 512)) for n in range(40)]
    assert len({lease.replica for lease in leases if lease.reason == "ring"}) == 1
    assert max(replica.requests for replica in rig.replicas) == 13


def test_one_long_document_with_long_answers_is_as_good_as_least_load():
    arrivals = arrivals_of(plan("one-document", Size(1), 1200, rate=20, seed=1), 512)
    warm, least = (
        summarise(World(Setup(policy=p)).run(arrivals), Slo()) for p in ("warm", "least-load")
    )
    assert warm["slo_met"] >= least["slo_met"]
    assert warm["total_ms"]["p90"] <= 1.03 * least["total_ms"]["p90"]


def test_without_a_first_token_prefill_is_released_by_estimate():
    rig = Rig(1)
    replica = rig.place((1, 19_968), shows_first_token=False).replica
    rig.placer.advance(0.9)
    assert replica.prefill == 19_969
    rig.placer.advance(1.1)
    assert (replica.prefill, replica.requests) == (0, 1)


def test_a_long_prefill_avoids_the_replica_where_it_would_stall_more_requests():
    rig = Rig(2)
    rig.replicas[0].set_other("peer", Load(4, 0, 1000))
    rig.replicas[1].set_other("peer", Load(1, 0, 8000))
    for seed in range(8):
        (lease := rig.place((seed, 8192))).close()
        assert lease.replica is rig.replicas[1]


def test_a_simulated_peer_rule_does_not_learn_from_misses_as_we_do(caplog):
    planned = plan("documents", Size(120_000, working_set=2), 400, rate=1, seed=1)
    engine = EngineSpec(cache_tokens=60_000, block_tokens=512)
    outcomes = World(Setup(2, "match-threshold", engine=engine)).run(arrivals_of(planned, 512))
    assert sum(outcome.lease.cached > outcome.cached for outcome in outcomes) > 100
    assert "emptied" not in caplog.text


def test_the_scores_in_a_decision_follow_from_the_documented_cost():
    rig = Rig(3)
    (first := rig.place(("history", 6400))).close()
    first.replica.set_other("peer", Load(2, 1000, 30_000))
    own, rival = rig.place(("history", 6400), ("question", 640)).choice.scores
    load = 1000 + 0.2 * 30_000 + 2 * (500 + 0.1 * 641)
    assert own == (first.replica.name, pytest.approx(load), 6400, pytest.approx(load + 8 * 641))
    assert rival[1:] == (0, 0, 8 * 7041)
