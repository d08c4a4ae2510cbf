import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.lab.engine.scheduler import EngineSpec
from router.lab.simulation import baselines
from router.lab.simulation.arrivals import arrivals_of
from router.lab.simulation.capacity import Slo, summarise
from router.lab.simulation.world import Setup, World
from router.lab.workloads.generators import Size, plan
from router.prompt.chain import STRIDE, Prompt
from router.routing.constraint import Constraint
from router.routing.dispatch import Dispatcher, QueueLimits
from router.routing.engine_stats import (
    EngineReport,
    EngineStats,
    guess_unknown_senders,
    set_effective_weights,
)
from router.routing.gate import Need
from router.routing.outliers import EjectionRules, Outlier
from router.routing.placement import Placer
from router.routing.policies import Tuning
from router.routing.queue import Flow, Job
from router.routing.replica import Load, Replica

POLICIES = ("warm", "prefix-hash", "least-load", "round-robin")


def prompt(*parts):
    """Each part is a seed and a number of tokens."""
    chain = b"".join(
        random.Random(str(parts[: n + 1])).randbytes(tokens // 8)
        for n, (_, tokens) in enumerate(parts)
    )
    return Prompt(chain, len(chain) // 8 * STRIDE + 1)


class Rig:
    def __init__(self, count=4, policy="warm", **limits):
        self.replicas = [Replica(f"r{n}") for n in range(count)]
        self.placer = Placer(policy, Tuning())
        self.placer.set_members(self.replicas)
        self.dispatcher = Dispatcher(self.placer, QueueLimits(**limits), lambda _: self.replicas)
        self.outcomes, self.has_rivals = [], "max_wait_s" in limits

    def place(self, *parts, **options):
        return self.dispatcher.place(Job(prompt(*parts), **options), self.replicas, 0)

    def queue(self, label, tokens=4096, now=0, **share):
        job = Job(prompt((random.random(), tokens)), flow=Flow(has_rivals=self.has_rivals, **share))
        job.deliver = lambda outcome: self.outcomes.append((label, outcome))
        self.dispatcher.wait(job, now)
        return job

    def serve(self, count, now=0):
        """The labels of the next jobs released, as each earlier one finishes."""
        before = len(self.outcomes)
        while len(self.outcomes) < before + count:
            self.outcomes[-1][1].close()
            self.dispatcher.release(now)
        return [label for label, _ in self.outcomes[before:]]


STEPS = st.tuples(
    st.sampled_from(["send", "send", "token", "end", "lose", "withdraw", "peer"]),
    st.integers(0, 99),
)


@given(st.sampled_from(POLICIES), st.lists(STEPS, max_size=60))
def test_the_ledger_always_returns_to_zero(policy, steps):
    rig, jobs = Rig(2, policy, max_requests=5, max_wait_s=20), []

    def leases():
        return [outcome for _, outcome in rig.outcomes if not isinstance(outcome, str)]

    for now, (action, n) in enumerate(steps):
        if action == "send":
            jobs.append(rig.queue(n, 64 * n + 64, now))
            rig.outcomes.append((n, rig.place((n % 3, 640), (n, 64), shows_first_token=n % 2)))
        elif action == "peer":
            rig.replicas[n % 2].set_other("peer", Load(n % 3, n, n))
        elif action == "withdraw" and jobs:
            rig.dispatcher.withdraw(jobs[n % len(jobs)])
        elif leases():
            lease = leases()[n % len(leases())]
            lease.prefilled() if action == "token" else lease.close(
                arrived=action == "end", output_tokens=n
            )
        rig.dispatcher.release(now)
        assert all(min(replica.own) >= 0 for replica in rig.replicas)
    rig.dispatcher.refuse_all("shutting_down")
    for lease in leases():
        lease.close()
    rig.dispatcher.release(1e9)
    for replica in rig.replicas:
        replica.set_other("peer", Load())
    assert {(r.requests, r.prefill, r.tokens, r.backlog) for r in rig.replicas} == {(0,) * 4}
    assert rig.dispatcher.queue.tokens == 0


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


def report(replica, times=2, **gauges):
    engine = EngineStats(replica)
    for _ in range(times):
        engine.observe(EngineReport(**gauges), engine.booked())


def test_estimated_prefill_fills_a_replica_only_when_its_engine_is_behind():
    rig = Rig(1)
    leases = [rig.place((n, 19_968), shows_first_token=False) for n in range(4)]
    replica, has_room = leases[0].replica, rig.dispatcher.gate.has_room
    assert has_room(replica, Need(Flow()), 0) and replica.published.prefill == 0
    report(replica, running=1, waiting=3)
    assert not has_room(replica, Need(Flow()), 0)


def test_a_queue_of_plain_requests_is_not_emptied_onto_the_first_replica_with_room():
    rig = Rig(4)
    leases = [rig.place((n, 4096), shows_first_token=False) for n in range(40)]
    for replica in rig.replicas:
        report(replica, running=8, waiting=2)
    for _ in range(40):
        rig.queue("plain").shows_first_token = False
    next(lease for lease in leases if lease.replica is rig.replicas[0]).close(now=2)
    rig.dispatcher.release(0)
    counts = [replica.requests for replica in rig.replicas]
    assert max(counts) - min(counts) <= 1 and rig.dispatcher.queue


def test_quick_requests_in_the_past_do_not_open_a_full_engine():
    rig = Rig(1)
    rig.place((0, 64)).close(now=0.002)
    for n in range(16):
        rig.place((n, 64), shows_first_token=False)
    report(rig.replicas[0], running=8, waiting=8)
    assert not rig.dispatcher.gate.has_room(rig.replicas[0], Need(Flow()), 0)


def test_a_replica_whose_limit_is_not_known_does_not_draw_the_whole_queue():
    rig = Rig(2)
    for n in range(20):
        rig.place((n, 64), shows_first_token=False)
    report(rig.replicas[0], running=8, waiting=2)
    for _ in range(200):
        rig.queue("plain", 64).shows_first_token = False
    while rig.dispatcher.queue:
        rig.dispatcher.release(0)
    assert [replica.requests for replica in rig.replicas] == pytest.approx([110, 110], abs=8)


def test_a_replica_that_joins_a_busy_fleet_is_warmed_gradually():
    def share_at(now):
        rig = Rig(4)
        engines = [EngineStats(replica) for replica in rig.replicas]
        engines[0].joined_at = 0
        set_effective_weights(engines, now, ramp_s=30)
        for replica in rig.replicas[1:]:
            replica.set_other("peer", Load(20, 0, 40_000))
        return sum(rig.place((n, 2048)).replica is rig.replicas[0] for n in range(20))

    assert share_at(0) <= 2 < share_at(15) < share_at(30)


def test_load_follows_measured_speed_on_mixed_gpus():
    engines = [EngineStats(Replica(name)) for name in "abc"]
    for step in range(1, 12):
        for engine, seconds in zip(engines, (0.4, 0.44, 0.8), strict=True):
            engine.observe(EngineReport(0, 0, 10_000 * step, seconds * step, step), 0)
    set_effective_weights(engines, 0, 0)
    assert [engine.replica.effective_weight for engine in engines] == pytest.approx([1, 1, 0.55])
    assert engines[0].replica.prefill_rate == pytest.approx(25_000)


@pytest.mark.parametrize(
    ("first_s", "later_s"), [(1, 1), (0.1, 1), (0.4, 3)], ids=["no luck", "luck", "busier"]
)
def test_neither_luck_nor_load_makes_a_gpu_of_the_same_kind_look_different(first_s, later_s):
    engines = [EngineStats(Replica(name)) for name in "abc"]
    for engine, times in zip(engines, [(first_s, later_s), (0.4, 1), (0.4, 1)], strict=True):
        for step in range(1, 12):
            seconds = times[0] + times[1] * (step - 1)
            engine.observe(EngineReport(0, 0, 10_000 * step, seconds, step), 0)
    set_effective_weights(engines, 0, 0)
    assert [engine.replica.effective_weight for engine in engines] == [1, 1, 1]


def test_an_engine_has_the_others_prefill_speed_until_it_shows_its_own():
    engines = [EngineStats(Replica(name)) for name in "abc"]
    rates = []
    for engine, seconds in zip(engines, (10, 5, 20), strict=True):
        engine.observe(EngineReport(0, 0, 10_000, seconds, 1), 0)
        set_effective_weights(engines, 0, 0)
        rates.append([engine.replica.prefill_rate for engine in engines])
    assert rates == [[1000, 1000, 1000], [1000, 2000, 1500], [1000, 2000, 500]]


def test_a_saturated_engine_is_not_taken_for_a_slow_one():
    engines = [EngineStats(Replica(name)) for name in "abc"]
    for now in range(1, 12):
        # All compute as much, but the last has four prompts in each step.
        for engine, sharing in zip(engines, (1, 1, 4), strict=True):
            engine.observe(EngineReport(0, 0, 10_000 * now, sharing * now, now), 0, now)
    set_effective_weights(engines, 12, 0)
    assert [engine.replica.effective_weight for engine in engines] == [1, 1, 1]


def churn_after(written, caches=None, joined_at=None):
    engines = [
        EngineStats(Replica(str(n), (caches or {}).get(n, 100_000))) for n in range(len(written))
    ]
    engines[0].joined_at = joined_at
    for report in ([5e6] * len(written), [5e6 + tokens for tokens in written]):
        for engine, tokens in zip(engines, report, strict=True):
            engine.observe(EngineReport(prefill_tokens=tokens), 0)
        set_effective_weights(engines, 1, ramp_s=30)
    return [engine.replica.churn for engine in engines]


def test_churn_is_the_bounded_distance_from_a_fair_part():
    assert churn_after([50_000, 54_000, 46_000]) == [0, 0, 0]
    assert churn_after([40_000, 50_000, 60_000]) == pytest.approx([-5000, 0, 5000])
    assert churn_after([0, 900_000]) == [-25_000, 25_000]


def test_neither_a_larger_cache_nor_a_newcomer_counts_as_uneven():
    assert churn_after([50_000, 50_000], {0: 300_000}) == [0, 0]
    assert churn_after([75_000, 25_000], {0: 300_000}) == [0, 0]
    assert churn_after([0, 50_000, 50_000], joined_at=0) == [0, 0, 0]


def test_a_quiet_fleet_spreads_its_tenants_over_all_its_caches():
    engine = EngineSpec(cache_tokens=230_400, block_tokens=512)
    arrivals = arrivals_of(plan("agents", Size(8 * 230_400), 2500, rate=6, seed=1), 512)
    priced, unpriced = (
        summarise(World(Setup(engine=engine, tuning=tuning)).run(arrivals), Slo())["token_reuse"]
        for tuning in (Tuning(), Tuning(churn_cost=0))
    )
    assert priced > unpriced + 0.01


def test_a_scrape_adds_only_load_that_nobody_booked():
    engine = EngineStats(Replica("a"))
    for _ in range(2):
        engine.observe(EngineReport(running=5), booked_before=5)  # all five ended during the scrape
    assert engine.replica.requests == 0
    for _ in range(2):
        engine.observe(EngineReport(running=2, waiting=1), booked_before=0)
    assert (engine.replica.requests, engine.replica.slots.was_full) == (3, True)


@pytest.mark.parametrize(("slots", "waiting"), [(4, 36), (40, 0)], ids=["full", "with room"])
def test_a_replica_with_no_report_is_taken_to_have_the_usual_unknown_senders(slots, waiting):
    rig = Rig(2)
    shown, silent = engines = [EngineStats(replica) for replica in rig.replicas]
    for _ in range(8):
        for engine in engines:
            engine.observe(EngineReport(slots, waiting), 0)
    silent.forget_report()
    guess_unknown_senders(engines)
    assert silent.replica.requests == 0  # health must not take a guess for work
    for n in range(40):
        rig.place((n, 2048))
    assert shown.replica.own.requests == pytest.approx(20, abs=2)
    silent.observe(EngineReport(), 0)
    assert not silent.replica.guessed


def test_ejections_grow_to_a_limit():
    outlier = Outlier(EjectionRules(longest_s=10))
    assert [outlier.eject(0) for _ in range(5)] == [2, 4, 8, 10, 10]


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


def test_under_overload_late_requests_give_way_to_fresh_ones_and_are_not_starved(busy):
    for label in ("refused", "late"):
        busy.queue(label, 64)
    for _ in range(99):
        busy.queue("fresh", now=1.1)
    assert busy.outcomes.pop() == ("refused", "queue_full")
    assert busy.serve(30, now=1.1).index("late") == 20


def test_a_full_queue_refuses_nobody_for_a_request_that_has_room():
    rig = Rig(2, max_requests=2, max_wait_s=600)
    rig.dispatcher.candidates = lambda constraint: [rig.replicas[constraint.model == "idle"]]
    for _ in range(3):
        rig.queue("busy")
    job = Job(prompt((1, 64)), Constraint("idle"), deliver=lambda lease: None)
    rig.dispatcher.wait(job, 0)
    assert not job.waiting and len(rig.outcomes) == 1


def test_a_full_queue_refuses_the_flood_and_not_the_newcomer(busy):
    for _ in range(100):
        busy.queue("flood", tenant="flood")
    busy.queue("quiet", tenant="quiet")
    assert busy.outcomes[1:] == [("flood", "queue_full")]


def test_a_long_prefill_avoids_the_replica_where_it_would_stall_more_requests():
    rig = Rig(2)
    rig.replicas[0].set_other("peer", Load(4, 0, 1000))
    rig.replicas[1].set_other("peer", Load(1, 0, 8000))
    for seed in range(8):
        (lease := rig.place((seed, 8192))).close()
        assert lease.replica is rig.replicas[1]


def test_time_spent_idle_earns_credit_for_a_short_burst_only(busy):
    for _ in range(60):
        busy.queue("steady", tenant="steady")
    busy.serve(40)
    for _ in range(20):
        busy.queue("returning", tenant="returning")
    assert 3 <= busy.serve(10).index("steady") <= 6


@pytest.mark.parametrize(
    ("slot_counts", "seconds_each", "shares"),
    [
        ((16, 4), (0.4, 0.4), (30, 50)),
        ((16, 4), (0.1, 0.4), (10, 22)),
        ((12, 8), (0.4, 0.4), (37, 43)),
    ],
)
def test_full_engines_get_a_queue_by_their_pace_and_not_by_their_slots(
    slot_counts, seconds_each, shares
):
    rig = Rig(2, "least-load")
    for replica, slots, each in zip(rig.replicas, slot_counts, seconds_each, strict=True):
        for finished in (0, 10, 20):
            replica.slots.observe(slots, 0, 20, slots + 20)
            replica.slots.note_finished(finished, finished * slots * each)
    placed = Counter(rig.place((n, 64)).replica for n in range(80))
    assert shares[0] <= placed[rig.replicas[1]] <= shares[1]


def test_the_pace_of_a_full_engine_counts_the_slots_that_it_really_uses():
    slots = Replica("r").slots
    slots.observe(1, 0, 0, 1)
    for report, running in enumerate((12, 6, 6, 8)):
        slots.observe(running, 0, 20, running + 20)
        slots.note_finished(8 * report, 2 * 8 * report)
    assert slots.running / slots.held_s == 8 / 2


def test_requests_that_end_while_an_engine_has_room_do_not_set_its_pace():
    slots = Replica("r").slots
    for finished in (0, 50, 100):
        slots.observe(4, 0, 0, 4)
        slots.note_finished(finished, finished)
    assert not slots.held_s


def test_unknown_senders_that_one_replica_has_shown_first_do_not_drive_a_batch_to_another():
    rig = Rig(2)
    for replica, counts in zip(rig.replicas, ((0, 60, 60), (0, 0, 60)), strict=True):
        engine = EngineStats(replica)
        for count in counts:
            engine.observe(EngineReport(min(4, count), max(0, count - 4)), 0)
    placed = Counter(rig.place((n, 2048)).replica for n in range(80))
    assert placed[rig.replicas[0]] == pytest.approx(40, abs=2)


@pytest.mark.parametrize(("reports", "shares"), [((8, 8), (38, 42)), ((8,) * 8, (8, 14))])
def test_an_engine_that_is_still_filling_is_not_taken_for_a_small_one(reports, shares):
    rig = Rig(2, "least-load")
    for replica, counts in zip(rig.replicas, ((64,) * 8, reports), strict=True):
        replica.request_s = 6
        for running in counts:
            replica.slots.observe(running, 0, 20, running + 20)
    placed = Counter(rig.place((n, 64)).replica for n in range(80))
    assert shares[0] <= placed[rig.replicas[1]] <= shares[1]


def test_a_queue_for_prefill_is_not_taken_for_a_lack_of_slots():
    rig = Rig(2)
    (first := rig.place(("document", 2048))).close()
    holder, other = sorted(rig.replicas, key=lambda replica: replica is not first.replica)
    for running, blocked in ((40, 0), (20, 1), (20, 1)):
        holder.slots.observe(running, 0, blocked, running + blocked)
    other.slots.observe(20, 0, 0, 20)
    holder.request_s = 6
    for replica, requests in ((holder, 30), (other, 25)):
        replica.set_other("peer", Load(requests, 0, requests * 2048))
    assert rig.place(("document", 2048), ("question", 64)).replica is holder


@pytest.mark.parametrize(("blocked", "has_room"), [(1, True), (60, False)])
def test_one_report_closes_the_gate_only_if_a_whole_round_is_waiting(blocked, has_room):
    rig = Rig(1)
    (replica,) = rig.replicas
    replica.slots.observe(4, 0, blocked, 4 + blocked)
    replica.add(64, 0, 0, 0)
    assert rig.dispatcher.gate.has_room(replica, Need(Flow()), 0) is has_room


def test_a_simulated_peer_rule_does_not_learn_from_misses_as_we_do(caplog):
    planned = plan("documents", Size(120_000, working_set=2), 400, rate=1, seed=1)
    engine = EngineSpec(cache_tokens=60_000, block_tokens=512)
    outcomes = World(Setup(2, "match-threshold", engine=engine)).run(arrivals_of(planned, 512))
    assert sum(outcome.lease.cached > outcome.cached for outcome in outcomes) > 100
    assert "emptied" not in caplog.text


@pytest.mark.parametrize("rule", [*baselines.PEER_RULES, baselines.POOLED])
def test_a_simulated_peer_rule_has_the_last_word_under_load(rule):
    planned = plan("documents", Size(120_000, working_set=2), 200, rate=50, seed=1)
    world = World(Setup(2, rule, engine=EngineSpec(cache_tokens=60_000, block_tokens=512)))
    placer, choices = world.routers[0].placer, []
    choose = placer.choose
    placer.choose = lambda *asked: choices.append(choose(*asked)) or choices[-1]
    outcomes = world.run(arrivals_of(planned, 512))
    assert [o.lease.replica for o in outcomes] == [choice.replica for choice, _ in choices]
