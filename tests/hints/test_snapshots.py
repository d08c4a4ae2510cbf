"""What routers share of replicas that have a CPU tier."""

import pytest

from router.hints import snapshots
from router.hints.format import Keys, read_saved
from router.lab.engine.scheduler import BlockStore
from tests.rig.stack import chat, until

KEYS = Keys("default")
SIZES = {"cache_tokens": 1024, "offload_tokens": 16_384}


@pytest.fixture(autouse=True)
def quick_saves(monkeypatch):
    monkeypatch.setattr(snapshots, "INTERVAL_S", 0.05)


def saved_tokens(redis, replica, cache):
    data = redis.client.get(KEYS.snapshot(replica.name))
    return sum(len(run) * 8 for _, run in getattr(read_saved(data), cache).runs) if data else 0


def offloaded(router):
    return sum(map(router.app.placer.occupancy.tokens_offloaded, router.app.fleet.server_of))


async def test_a_new_router_knows_the_tier(stack, redis):
    replica = await stack.replica(**SIZES)
    first = await stack.router([replica], redis=redis.url)
    for n in range(20):
        await first.post(chat(n))
    await until(lambda: saved_tokens(redis, replica, "tier") == 20 * 192)
    assert 0 < saved_tokens(redis, replica, "gpu") <= 1024
    await first.stop()
    redis.client.delete(KEYS.log)

    new = await stack.router([replica], redis=redis.url)
    assert [(await new.post(chat(n))).predicted for n in range(20)] == [192] * 20


async def test_peers_follow_the_tier_and_hear_that_it_was_emptied(stack, redis):
    replica = await stack.replica(**SIZES | {"cache_tokens": 4096})
    a, b = [await stack.router([replica], redis=redis.url) for _ in range(2)]
    for n in (0, *range(30)):
        await a.post(chat(n))
    await until(lambda: offloaded(b) == 30 * 192)
    engine = replica.ranks[0].engine
    engine.cache.idle.clear()
    engine.tier = BlockStore(1024)
    for n in range(3):
        assert (await a.post(chat(n))).cached == 0
    await until(lambda: offloaded(a) == offloaded(b) == 3 * 192)
