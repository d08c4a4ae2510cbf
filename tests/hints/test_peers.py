"""What routers do with a hint that was wrong, stale or missed."""

import asyncio

from aiohttp import web

from router.hints.format import BEGAN, VERSION, Batch, Hint, Keys, Saved, encode
from router.prompt.chain import STRIDE, WIDTH
from tests.rig.stack import chat, until

KEYS = Keys("default")


def chain(strides):
    return bytes([strides]) + bytes(range(strides * WIDTH - 1))


async def held(router):
    return await router.metric("replica_cache_held_tokens")


async def hear(router, redis, sequence, *hints):
    """Writes a batch as another router would, and waits until it has been read."""

    async def is_read():
        return await router.metric("hints_total", kind="received") > before

    before = await router.metric("hints_total", kind="received")
    redis.client.xadd(KEYS.log, {"b": encode(Batch(VERSION, "peer", sequence, 1.0, list(hints)))})
    await until(is_read)


async def test_a_prompt_that_was_refused_is_taken_back_here_and_at_a_peer(stack, redis):
    async def refuse(request):
        await may_answer.wait()
        return web.json_response({}, status=400)

    async def peer_forgot():
        return not await held(peer)

    replica, may_answer = await stack.replica(), asyncio.Event()
    router, peer = [await stack.router([replica], redis=redis.url) for _ in range(2)]
    replica.fault = refuse
    sending = asyncio.create_task(router.post(chat(1)))
    assert await until(lambda: held(peer)) == await held(router)
    may_answer.set()
    assert (await sending).status == 400 and not await held(router)
    await until(peer_forgot)


async def test_a_hint_about_an_earlier_life_of_the_replica_is_ignored(stack, redis):
    replica = await stack.replica()
    router = await stack.router([replica], redis=redis.url)
    life = router.app.placer.replicas[replica.name].incarnation
    stale, current = (Hint(BEGAN, replica.name, *h) for h in (("1.00", chain(2)), (life, chain(1))))
    await hear(router, redis, 1, stale, current)
    assert await held(router) == STRIDE


async def test_a_gap_in_a_peers_batches_is_filled_from_the_snapshot(stack, redis):
    async def is_restored():
        return await held(router) == (1 + 3) * STRIDE

    replica = await stack.replica()
    router = await stack.router([replica], redis=redis.url)
    hint = Hint(BEGAN, replica.name, "", chain(1))
    await hear(router, redis, 1, hint)
    # The peer has the turn to save, so this router leaves its snapshot alone.
    redis.client.set(KEYS.turn(replica.name), "")
    redis.client.set(
        KEYS.snapshot(replica.name),
        encode(Saved(VERSION, "", (0, 0), ([(-1, chain(3))], [0]), ([], []))),
    )
    await hear(router, redis, 2, hint)
    assert await held(router) == STRIDE
    await hear(router, redis, 4, hint)
    await until(is_restored)
