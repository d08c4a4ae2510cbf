import asyncio
import contextlib
import random

import pytest

from router.api.errors import ApiError
from router.api.usage import Usage
from router.decision import eligibility
from router.lab.workloads.words import text_of
from tests.rig.decisions import Decisions
from tests.rig.stack import chat, until

NOTHING = (0, 0, 0, 0)
ORDERED = {"max_wait_s": 600}  # or else the engines would do the queueing


def big(seed):
    """One of these saturates a replica until its first token."""
    return chat(text_of(seed, 3000), stream=True)


async def test_a_decision_is_made_observed_and_settled_with_no_http_server():
    rig = Decisions()
    rig.set_servers(a=1, b=1)
    first = await rig.decide(chat(1, stream=True))
    replica = first.lease.replica
    assert b"".join(first.body_parts()).startswith(b'{"model"') and replica.own.prefill > 0
    first.saw_first_token()
    assert replica.own[:2] == (1, 0)
    first.saw_usage(Usage(prompt=210, cached=0, output=7))
    for _ in range(2):
        first.settle()
    assert rig.held() == NOTHING and first.request.record.output == 7

    again = await rig.decide(chat(1))
    assert (again.server, again.lease.reason) == (first.server, "warm")
    assert rig.router.retries.move_on(again, "reset", 0) and again.server is not first.server
    again.settle()
    assert rig.held() == NOTHING


async def test_a_waiting_request_is_placed_on_a_replica_that_joined_after_it():
    rig = Decisions(queue=ORDERED)
    rig.set_servers(a=2)
    rank = {"X-data-parallel-rank": "1"}
    await rig.decide(big(1), rank)
    waiting = asyncio.create_task(rig.decide(big(2), rank))
    await until(lambda: rig.router.scheduler.queue)
    rig.set_servers(a=2, b=2)
    assert (await waiting).lease.replica.name == "b#1"


async def test_a_request_whose_rank_leaves_is_refused_alone():
    rig = Decisions(queue=ORDERED)
    rig.set_servers(a=2, b=1)
    rank = {"X-data-parallel-rank": "1"}
    running = await rig.decide(big(1), rank)
    waiting = asyncio.create_task(rig.decide(big(2), rank))
    await until(lambda: rig.router.scheduler.queue)
    rig.set_servers(b=1)
    (await rig.decide(chat(3))).settle()
    with pytest.raises(ApiError, match="no_replica"):
        await waiting
    running.settle()
    assert rig.held() == NOTHING


class Fault(Exception):
    pass


async def test_a_waiting_request_that_cannot_be_placed_fails_alone(monkeypatch):
    rig = Decisions(queue=ORDERED)
    rig.set_servers(a=1)
    running = await rig.decide(big(1))
    poisoned, other = (asyncio.create_task(rig.decide(body)) for body in (chat(2), big(3)))
    queue, choose = rig.router.scheduler.queue, rig.router.placer.policy
    await until(lambda: len(queue) == 2)
    poison = next(iter(queue.jobs)).prompt
    monkeypatch.setattr(
        rig.router.placer,
        "policy",
        lambda p, match, among: choose(p, match, among if p is not poison else None),
    )
    running.settle()
    async with asyncio.timeout(10):
        with pytest.raises(TypeError):
            await poisoned
        (await other).settle()
    assert rig.held() == NOTHING


@pytest.mark.parametrize("seed", range(6))
async def test_no_fault_or_change_of_fleet_leaves_a_job_queued_or_a_lease_open(seed, monkeypatch):
    rng, rig, faulted = random.Random(seed), Decisions(queue=ORDERED | {"max_requests": 12}), set()
    router = rig.router
    asyncio.get_running_loop().set_exception_handler(
        lambda loop, context: faulted.add(type(context["exception"]))
    )
    phases = [
        (rig.decider, "_identify"), (rig.decider.limits, "enter"), (rig.decider.buffers, "reserve"),
        (rig.decider.offload, "inline"), (eligibility, "job_for"), (router.scheduler, "submit"),
        (router.placer, "policy"), (router.placer, "book"), (router.placer.occupancy, "take_back"),
        (router.placer.occupancy, "record"),
    ]  # fmt: skip
    for owner, name in phases:
        real = getattr(owner, name)

        def flaky(*arguments, real=real, name=name, **options):
            if rng.random() < 0.04:
                faulted.add(name)
                raise Fault
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, flaky)

    async def live(number):
        headers = {"X-data-parallel-rank": str(rng.randrange(2))} if number % 3 == 0 else {}
        with contextlib.suppress(Fault, ApiError):
            decision = await rig.decide({**bodies[number % 7], "stream": number % 5 > 0}, headers)
            try:
                for _ in range(rng.randrange(8)):
                    await asyncio.sleep(0)
                if rng.random() < 0.4:
                    router.retries.move_on(decision, rng.choice(["reset", "refused"]), 0)
                decision.saw_first_token()
            finally:
                decision.settle()

    bodies, tasks = [{**big(n), "cache_salt": str(n)} for n in range(7)], []
    for number in range(900):
        if number % 9 == 0:
            rig.set_servers(**{name: rng.randint(1, 2) for name in "ab" if rng.random() < 0.8})
        tasks.append(asyncio.create_task(live(number)))
        if rng.random() < 0.2:
            rng.choice(tasks[-10:]).cancel()
        if rng.random() < 0.4:
            await asyncio.sleep(0)
    await until(lambda: rig.set_servers(a=2) or all(task.done() for task in tasks))
    endings = await asyncio.gather(*tasks, return_exceptions=True)
    assert all(isinstance(ending, asyncio.CancelledError | None) for ending in endings)
    assert faulted - {Fault} <= {name for _, name in phases} and len(faulted) >= len(phases) - 1
    assert rig.held() == NOTHING
    monkeypatch.undo()
    rig.set_servers(a=2)
    assert (await rig.decide(big("after"))).server.name == "a"
