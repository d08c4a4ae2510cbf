"""A trainer pauses its engines for new weights, with requests under way."""

import asyncio

import pytest
from aiohttp import web

from tests.rig.stack import chat, until

pytestmark = pytest.mark.virtual_time


async def started(stack, count=3, **options):
    replicas = await stack.replicas(count, step_s=0.1, **options)
    return replicas, await stack.router(replicas, health={"interval_s": 1})


def asking(router, count, **fields):
    return asyncio.gather(*(router.post(chat(seed, **fields)) for seed in range(count)))


async def in_turn(replicas, action):
    for replica in replicas:
        action(replica.ranks[0])
        await asyncio.sleep(3)


def pause(engine):
    engine.is_paused = True


def resume(engine):
    engine.resume()


@pytest.mark.slow
@pytest.mark.parametrize("stream", [True, False])
async def test_requests_under_way_outlast_a_pause_of_minutes(stack, stream):
    replicas, router = await started(stack)
    replies = asking(router, 2, stream=stream, max_tokens=200)
    await asyncio.sleep(2)
    await in_turn(replicas, pause)
    await asyncio.sleep(310)
    assert not router.app.why_unready()
    await in_turn(replicas, resume)
    assert all(b'"length"' in reply.body and b"error" not in reply.body for reply in await replies)
    assert sum(len(replica.seen) for replica in replicas) == 2
    assert {router.state(replica) for replica in replicas} == {"up"}


async def test_a_batch_that_comes_during_a_pause_waits_and_is_spread_over_every_replica(stack):
    replicas, router = await started(stack, refuses_when_paused=True)
    for replica in replicas:
        pause(replica.ranks[0])
    early = asking(router, 12)  # before any probe has seen the pause
    await asyncio.sleep(20)
    resume(replicas[0].ranks[0])
    await asyncio.sleep(1)
    late = asking(router, 24, user="late")
    await in_turn(replicas[1:], resume)
    for replies in (await early, await late):
        assert {reply.status for reply in replies} == {200}
        assert len({reply.replica for reply in replies}) == 3


async def test_the_first_requests_after_waking_are_served_at_once(stack):
    replicas, router = await started(stack)
    for replica in replicas:
        replica.ranks[0].asleep = True
    await until(lambda: {router.state(replica) for replica in replicas} == {"asleep"})
    for replica in replicas:
        resume(replica.ranks[0])
    assert {reply.status for reply in await asking(router, 24)} == {200}
    assert max(record.total_s for record in router.app.reporter.recent) < 0.6


async def test_a_replica_that_stays_paused_alone_gives_its_requests_up(stack):
    replicas, router = await started(stack, 2, refuses_when_paused=True)
    await in_turn(replicas, pause)
    replies = asking(router, 8)
    await asyncio.sleep(1)
    resume(replicas[0].ranks[0])
    assert {(reply.status, reply.replica) for reply in await replies} == {(200, replicas[0].name)}


async def test_what_was_cached_before_a_pause_takes_no_room(stack, long_pauses):
    (replica,), router = await started(stack, 1, cache_tokens=8192)
    for turn in range(1, 5):
        await asyncio.gather(*(router.post(chat(n, *range(2 * turn - 1))) for n in range(9, 15)))
        await asyncio.sleep(1)
    (engine,) = router.app.placer.replicas.values()
    assert engine.protected_tokens > 4096
    await in_turn([replica], pause)
    assert engine.protected_tokens == 0


async def test_a_replica_that_says_it_is_draining_gets_no_request(stack):
    (leaving, other), router = await started(stack, 2, shows_draining=True)
    leaving.draining = True
    await until(lambda: router.state(leaving) == "unready")
    assert {reply.replica for reply in await asking(router, 8)} == {other.name} and not leaving.seen


@pytest.mark.parametrize("probes_show_it", [True, False])
async def test_a_bound_on_waiting_holds_for_a_pause_too(stack, probes_show_it):
    async def refuse(request):
        return web.json_response({"error": {"message": "Generation is paused."}}, status=503)

    replica = await stack.replica()
    router = await stack.router([replica], health={"interval_s": 1}, queue={"max_wait_s": 5})
    replica.fault, replica.ranks[0].is_paused = refuse, probes_show_it
    reply = await asyncio.wait_for(router.post(chat(1)), 30)
    assert reply.status == 503 and "paused" in reply.json["error"]["message"]
