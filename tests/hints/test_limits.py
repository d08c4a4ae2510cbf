"""Limits that several routers hold together, through a real Redis under the documented ACL."""

import asyncio

import msgspec
import pytest

from router.api.errors import ApiError
from router.api.usage import Usage
from router.hints import client, limits
from tests.hints.test_access import USER
from tests.rig.limited import Limited
from tests.rig.redis import RedisServer
from tests.rig.stack import TENANTS, chat, key, until

KEY = "warmroute:{default}:v1:limits"


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path, config=USER) as server:
        yield server


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A busy machine is no slow Redis, and no dead router."""
    monkeypatch.setattr(limits, "SILENT_FOR_S", 60)
    for module in (limits, client):
        monkeypatch.setattr(module, "TIMEOUT_S", 60)


@pytest.fixture
async def routers(redis, monkeypatch):
    async def start(count, **limit):
        rigs = [Limited(f"redis://router:pw@127.0.0.1:{redis.port}", **limit) for _ in range(count)]
        tasks.extend(asyncio.create_task(rig.router.limit_sharing.run()) for rig in rigs)
        await until(lambda: all(rig.ledger.routers == len(tasks) for rig in rigs))
        return rigs

    tasks = []
    monkeypatch.setattr(limits, "_RECONNECT_S", 0.02)
    yield start
    while not all(task.done() for task in tasks):
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=0.1)


@pytest.mark.parametrize("limit", [{"requests_per_minute": 100}, {"tokens_per_minute": 20_000}])
async def test_a_burst_that_reaches_every_router_at_once_is_held_within_a_tenth(
    routers, redis, limit
):
    async def is_used_up():
        nonlocal served
        for rig in rigs:
            served += await rig.served(40, max_tokens=190, usage=usage)
        return served >= 99 and len({rig.used() for rig in rigs}) == 1

    rigs, served, usage = await routers(3, **limit), 0, Usage(10, 0, 190)
    redis.freeze()  # so that the burst is over before any router hears of another's part
    await is_used_up()
    redis.thaw()
    await until(is_used_up)
    await is_used_up()
    assert 99 <= served <= 110


async def test_a_router_leaves_a_share_for_one_that_has_not_answered(routers, redis, monkeypatch):
    (rig,) = await routers(1, requests_per_minute=100)
    quiet = {"router": "quiet", "clock": rig.ledger.now(), "entries": []}
    redis.client.xadd(KEY, {"u": msgspec.msgpack.encode(quiet)})
    await until(lambda: rig.ledger.routers == 2)
    assert await rig.served(60) == 52
    await until(lambda: not rig.ledger.has_unsent and rig.router.limit_sharing._heard_back.is_set())
    assert await rig.served(10) == 0
    monkeypatch.setattr(limits, "SILENT_FOR_S", 0)
    await until(lambda: rig.served(1))
    assert await rig.served(60) == 47


async def test_a_router_that_starts_knows_the_last_minute_and_one_that_stops_frees_its_share(
    routers,
):
    (first,) = await routers(1, requests_per_minute=10)
    assert await first.served(7) == 7
    (second,) = await routers(1, requests_per_minute=10)
    await until(lambda: second.used()[0] == 7)
    await first.router.limit_sharing.flush()
    await until(lambda: second.ledger.routers == 1)
    assert await second.served(10) == 3


async def test_each_router_keeps_to_its_share_while_redis_is_away(routers, redis, caplog):
    rigs = first, second = await routers(2, requests_per_minute=20)
    redis.kill()
    await until(lambda: first.ledger.is_cut_off and second.ledger.is_cut_off)
    assert (await first.served(15), await second.served(15)) == (10, 10)
    assert "keeps to its share" in caplog.text
    with pytest.raises(ApiError) as refused:
        await first.ask()
    assert int(refused.value.headers["Retry-After"]) > 30
    for rig in rigs:
        rig.ledger._epoch += 61
    assert (await first.served(15), await second.served(4)) == (10, 4)


async def test_limits_are_shared_again_when_redis_is_back(routers, redis):
    first, second = await routers(2, requests_per_minute=20)
    redis.kill()
    await until(lambda: first.ledger.is_cut_off and second.ledger.is_cut_off)
    assert await first.served(4) == 4
    await asyncio.to_thread(redis.start)
    await until(lambda: second.used()[0] == 4 and not second.ledger.is_cut_off)
    while second.used()[0] < 20:
        await until(lambda: second.served(20))


async def test_a_peers_wrong_clock_and_bad_entries_do_no_harm(routers, redis):
    (rig,) = await routers(1, requests_per_minute=10)
    then = rig.ledger.now() - 3600
    late = {"router": "late", "clock": then, "entries": [["acme", int(then), 4, 0]]}
    for entry in (
        b"",
        b"\xc1",
        msgspec.msgpack.encode({"router": 1}),
        msgspec.msgpack.encode(late),
    ):
        redis.client.xadd(KEY, {"u": entry})
    await until(lambda: rig.used()[0] == 4)
    await until(lambda: 0 < redis.client.ttl(KEY) <= 120)


async def test_routers_that_serve_hold_one_limit_between_them(stack, redis):
    replica, limited = await stack.replica(), [TENANTS[0] | {"requests_per_minute": 40}]
    routers = [await stack.router([replica], tenants=limited, redis=redis.url) for _ in range(2)]
    await until(lambda: all(r.app.decider.limits.ledger.routers == 2 for r in routers))
    calls = (routers[n % 2].post(chat("air"), headers=key("acme")) for n in range(100))
    statuses = [reply.status for reply in await asyncio.gather(*calls)]
    assert set(statuses) == {200, 429} and 36 <= statuses.count(200) <= 44
