"""Admission for the cache, on simulated engines and by hand."""

from collections import Counter
from dataclasses import replace

import pytest

from loadtests.benchmarks.people import first_tokens_s
from router.lab.engine.profiles import DEFAULT_ENGINE
from router.lab.simulation import closed_loop
from router.lab.simulation.arrivals import arrivals_of
from router.lab.simulation.closed_loop import run_agents
from router.lab.simulation.setup import Setup
from router.lab.simulation.world import World
from router.lab.statistics import percentile
from router.lab.workloads.agent_tasks import ClosedLoop, coding_task, paced_task
from router.lab.workloads.generators import Size, plan
from router.routing.job import Flow, Job
from tests.rig.scheduling import Rig, prompt

SETUP = Setup(2, longest_hold_s=300)
QUICK, PACED = coding_task(Size(0)), paced_task(Size(0, prompt_tokens=12_000))


@pytest.mark.parametrize(
    ("task", "agents", "routers", "gain"),
    [(QUICK, 40, 1, 2), (QUICK, 40, 2, 2), (PACED, 48, 1, 1.15)],
)
def test_agents_that_overflow_the_caches_get_more_done_for_being_held(task, agents, routers, gain):
    setup, loop = replace(SETUP, routers=routers), ClosedLoop(agents, task, 1500)
    held, free = (run_agents(replace(setup, longest_hold_s=s), loop) for s in (300, 0))
    assert held["turns_per_s"] > gain * free["turns_per_s"]
    assert held["refused"] == free["held_turns"] == 0 and held["longest_hold_s"] <= 300.2


@pytest.mark.parametrize(("agents", "tier"), [(12, 0), (40, 4)])
def test_agents_that_fit_in_the_largest_tier_never_wait(agents, tier):
    engine = replace(SETUP.engine, offload_tokens=tier * DEFAULT_ENGINE.cache_tokens)
    figures = run_agents(replace(SETUP, engine=engine), ClosedLoop(agents, QUICK, 600))
    assert figures["held_turns"] == 0 and figures["token_reuse"] > 0.9


@pytest.mark.parametrize("workload", ["unique", "hot", "documents"])
def test_prompts_that_nobody_continues_are_never_held(workload):
    planned = plan(workload, Size(900_000, 20_000, working_set=3), 500, rate=8, seed=1)
    outcomes = World(SETUP).run(arrivals_of(planned, 512))
    assert not any(outcome.held_s for outcome in outcomes) and outcomes[-1].first_token_s > 20


class TwoTenants(ClosedLoop):
    def steps(self, agent):
        for step in super().steps(agent):
            yield step._replace(request=replace(step.request, tenant="ab"[agent % 2]))


@pytest.mark.parametrize(
    "loop",
    [TwoTenants(64, QUICK, 1500), ClosedLoop(128, QUICK, group=8)],
    ids=["tenants", "rollouts"],
)
def test_agents_that_queue_in_the_router_keep_their_histories(loop):
    assert run_agents(SETUP, loop)["token_reuse"] > 0.75


@pytest.mark.parametrize("routers", [1, 2])
@pytest.mark.parametrize(("terms", "least"), [((3, 0), 1.5), ((1, -1), 3)], ids=["weight", "class"])
def test_a_favoured_tenant_gets_more_of_the_room_even_at_a_router_of_its_own(routers, terms, least):
    setup = replace(SETUP, routers=routers, tenants={"a": terms}, deals_by_tenant=True)
    run = closed_loop.AgentRun(setup, 500)
    run.start(TwoTenants(48, QUICK, 1500))
    run.world.run_until(1500)
    turns = Counter(outcome.arrival.tenant for outcome in run.served)
    assert turns["a"] > least * turns["b"] > 0


class Crowd(Rig):
    """Histories of about 10,000 tokens, of which the one cache holds ten."""

    def __init__(self, agents=12, **limits):
        super().__init__(1, cache_tokens=102_400, **limits)
        self.replicas[0].prefill_rate = 1000
        for now in range(5):
            for agent in range(agents):
                self.scheduler.place(self.job(agent, now), self.replicas, now).close(now=now)
            self.scrape({}, now=now)

    def job(self, agent, turn=5, tokens=9984, **options):
        turns = ((n, 128) for n in range(turn))
        return Job(prompt((agent, tokens), *turns), max_hold_s=30, **options)

    def ask(self, *what, now=4.1, **options):
        return self.submit(what, self.job(*what, **options), now)


def test_text_that_requests_share_is_protected_once_and_only_for_the_keep_time():
    rig = Crowd(agents=4)
    rig.scheduler.tick(100)
    leases = [rig.place(("trunk", 6400), (n, 640)) for n in range(3)]
    assert rig.replicas[0].protected_tokens == 6400 + 3 * 640
    leases[0].close(now=100)
    rig.scheduler.tick(100.9)
    assert rig.replicas[0].protected_tokens == 6400 + 3 * 640
    for lease in leases[1:]:
        lease.close(now=101)
    rig.scheduler.tick(101.5)
    assert rig.replicas[0].protected_tokens == 6400 + 2 * 640


def test_a_cold_prompt_waits_until_protected_blocks_lapse():
    rig = Crowd()
    assert rig.ask("new").waits_for == "no_room" and rig.scheduler.highest_pressure > 1
    rig.scheduler.tick(4.9)
    assert not rig.outcomes
    rig.scheduler.tick(5.1)
    assert rig.outcomes[0][1].reason == "admitted"


def running(rig, count):
    rig.scheduler.tick(10)
    return [rig.place((n, 9984), *((turn, 128) for turn in range(5))) for n in range(count)]


def test_the_more_a_prompt_has_cached_the_fuller_it_may_make_a_replica():
    rig = Crowd()
    running(rig, 8)
    rig.place(("young", 6400)).close(now=10)
    jobs = [rig.ask("new", now=10), rig.ask("young", 40, 6400, now=10), rig.ask(0, 9, now=10)]
    assert [job.waits_for for job in jobs] == ["no_room", "no_room", None]


@pytest.mark.parametrize(
    ("agents", "options", "short_is_ahead", "waits_for"),
    [
        (12, {}, False, None),
        (12, {}, True, "saturated"),
        (12, {"indexed": False}, False, "saturated"),
        (4, {}, False, "saturated"),
    ],
)
def test_only_a_turn_with_room_in_a_contended_cache_joins_a_full_engine(
    agents, options, short_is_ahead, waits_for
):
    rig = Crowd(agents, max_wait_s=60)
    rig.scheduler.tick(10)
    rig.scheduler.place(Job(prompt(("long", 9984))), rig.replicas, 10)
    if short_is_ahead:
        rig.ask("short", 0, 1024, now=10)
    assert rig.ask(3, now=10, **options).waits_for == waits_for


def test_short_prompts_and_higher_classes_pass_those_that_wait():
    rig = Crowd()
    running(rig, 8)
    low, high = (Flow(n, priority=n, has_rivals=True) for n in (1, 0))
    jobs = [rig.ask("a", flow=low), rig.ask("b", 0, 1024, flow=low), rig.ask("c", flow=high)]
    assert [job.waits_for == "no_room" for job in jobs] == [True, False, False]


def test_a_hold_ends_when_it_is_due_or_the_line_is_full_and_refuses_nobody():
    rig = Crowd(max_requests=2)
    running(rig, 10)
    for name in "abc":
        rig.ask(name, now=10)
    rig.scheduler.tick(39.8)
    assert len(rig.outcomes) == 1
    rig.scheduler.tick(40)
    assert [lease.reason for _, lease in rig.outcomes] == ["overdue"] * 3


def test_a_request_whose_router_died_does_not_stay_protected():
    rig = Crowd(agents=4)
    rig.placer.protection.begin(rig.replicas[0], prompt(("theirs", 6400)).chain, 100)
    rig.scheduler.tick(100)
    assert rig.replicas[0].protected_tokens == 6400
    rig.scrape({}, now=101)
    assert rig.replicas[0].protected_tokens == 0


def test_people_and_short_jobs_are_not_held_behind_agents():
    free, held = (first_tokens_s(2, 900, 1, hold_s) for hold_s in (0, 300))
    assert len(held["Agents"]) > 2 * len(free["Agents"]) and max(held["Agents"]) > 100
    for name in ("People", "Jobs of five turns"):
        assert percentile(held[name], 99) < 2 * max(free[name])


def test_a_conversation_that_pauses_far_longer_than_the_rest_is_not_held():
    rig = Crowd()
    rig.scheduler.place(rig.job("person", 0), rig.replicas, 4).close(now=4)
    rig.scheduler.tick(30)
    for agent in range(12):
        rig.scheduler.place(rig.job(f"agent{agent}", 0), rig.replicas, 30).close(now=30)
    jobs = [rig.ask(name, 1, now=30.5) for name in ("agent0", "person")]
    assert [job.waits_for for job in jobs] == ["no_room", None]
