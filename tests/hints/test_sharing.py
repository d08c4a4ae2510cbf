import asyncio
import contextlib
import os
import subprocess

import msgspec
import pytest

from router.hints import outbox, peers, sharing
from router.hints.format import VERSION, Batch, Keys, encode
from router.lab.processes import free_ports
from router.prompt.chain import Prompt
from router.routing.job import Job
from tests.rig.programs import program
from tests.rig.redis import RedisServer
from tests.rig.stack import CHAT, chat, until

KEYS = Keys("default")


def held(router):
    occupancy = router.app.placer.occupancy
    return {name: occupancy.tokens_held(r) for name, r in router.app.placer.replicas.items()}


async def pair(stack, url, replicas=None, **config):
    replicas = replicas or await stack.replicas(4)
    return [await stack.router(replicas, redis=url, **config) for _ in range(2)]


async def shares_hints(routers, seed=1):
    await until(lambda: all(router.app.sharing.is_up for router in routers), seconds=40)
    before = len(routers[1].app.placer.occupancy._nodes)
    first = await routers[0].post(chat(seed))
    await until(lambda: len(routers[1].app.placer.occupancy._nodes) > before)
    second = await routers[1].post(chat(seed))
    return (second.replica, second.reason, second.predicted) == (first.replica, "warm", 192)


async def homes_of_alternating_chats(routers, seeds, settle):
    homes = {seed: set() for seed in seeds}
    for turn in range(4):
        for seed in seeds:
            reply = await routers[(turn + seed) % 2].post(
                chat(0, *range(100 * seed, 100 * seed + 2 * turn + 1))
            )
            assert reply.status == 200
            homes[seed].add(reply.replica)
        await settle()
    return homes.values()


async def test_turns_that_alternate_between_routers_stay_put(stack, redis):
    a, b = routers = await pair(stack, redis.url)
    homes = await homes_of_alternating_chats(
        routers, range(1, 17), lambda: until(lambda: held(a) == held(b))
    )
    assert all(len(home) == 1 for home in homes) and len(set.union(*homes)) > 1
    assert await a.metric("hint_lag_seconds_count") > 0 and await a.metric("redis_peers") == 1


async def test_with_redis_frozen_nothing_waits_and_routers_still_agree(stack, redis, caplog):
    routers = await pair(stack, redis.url)
    redis.freeze()
    # If a request waited for Redis it could not be answered at all.
    assert (await routers[0].post(chat(9999))).status == 200
    await until(lambda: not any(router.app.sharing.is_up for router in routers))
    homes = await homes_of_alternating_chats(routers, range(1, 17), lambda: asyncio.sleep(0))
    assert all(len(home) == 1 for home in homes) and len(set.union(*homes)) > 1
    assert await routers[0].metric("redis_up") == 0
    redis.thaw()
    await until(lambda: held(routers[0]) == held(routers[1]))
    assert caplog.text.count("is away") == 2 and caplog.text.count("is back") == 2


@pytest.mark.parametrize("fault", ["killed", "frozen", "flushed", "full"])
@pytest.mark.slow
async def test_a_fault_under_load_fails_no_request_and_heals(stack, redis, fault):
    routers, statuses = await pair(stack, redis.url), []

    async def load():
        while True:
            statuses.append(
                (await routers[len(statuses) % 2].post(chat(len(statuses) % 40))).status
            )

    loading = asyncio.create_task(load())
    await until(lambda: len(statuses) > 20)
    harm, mend = {
        "killed": (redis.kill, redis.start),
        "frozen": (redis.freeze, redis.thaw),
        "flushed": (redis.client.flushall, None),
        "full": (
            lambda: redis.client.config_set("maxmemory", 1),
            lambda: redis.client.config_set("maxmemory", 0),
        ),
    }[fault]
    harm()
    if mend:
        await until(lambda: not any(router.app.sharing.is_up for router in routers))
        mend()
    served = len(statuses)
    await until(lambda: len(statuses) > served + 20 and len(redis.client.keys("*:cache:*")) == 4)
    loading.cancel()
    assert set(statuses) == {200}
    await until(lambda: not any(router.app.sharing.outbox.bytes for router in routers))
    await asyncio.sleep(0.3)
    assert await shares_hints(routers, seed=777)


@pytest.mark.parametrize("source", ["log", "snapshots"])
async def test_a_new_router_is_warm_when_it_reports_ready(stack, redis, source):
    replicas = await stack.replicas(4)
    old = await stack.router(replicas, redis=redis.url)
    homes = [(await old.post(chat(n))).replica for n in range(20)]
    await old.app.sharing.flush()
    if source == "snapshots":
        await until(lambda: not old.app.sharing.outbox.changed_caches)
        await asyncio.sleep(0.1)
        redis.client.xtrim(KEYS.log, 0, approximate=False)
    expected = held(old)
    await old.stop()
    new = await stack.router(replicas, redis=redis.url)
    assert held(new) == expected
    replies = [await new.post(chat(n)) for n in range(20)]
    assert [(reply.replica, reply.predicted) for reply in replies] == [
        (home, 192) for home in homes
    ]


async def test_a_router_is_ready_without_redis(stack):
    router = await stack.router(
        [await stack.replica()], redis=f"redis://127.0.0.1:{free_ports(1)[0]}"
    )
    assert (await router.post(chat(1))).status == 200 and await router.metric("redis_up") == 0


async def test_a_peers_load_is_seen_and_expires_when_it_dies(stack, redis, monkeypatch):
    monkeypatch.setattr(peers, "SILENT_FOR_S", 1.5)
    replica = await stack.replica(step_s=0.02)
    a, b = await pair(stack, redis.url, [replica])
    seen_by_b = b.app.placer.replicas[replica.name]
    async with stack.http.post(a.url + CHAT, json=chat(1, stream=True, max_tokens=9000)):
        sender = a.app.sharing.outbox.router
        await until(lambda: seen_by_b.other(sender).requests == 1)
        await asyncio.sleep(0.3)
        assert seen_by_b.requests == 1  # not counted again from the replica's metrics
        await a.app._stop_background_work()
        await until(lambda: seen_by_b.other(sender).requests == 0)


async def test_a_replicas_restart_voids_its_hints_everywhere(stack, redis):
    replica = await stack.replica()
    routers = await pair(stack, redis.url, [replica])
    assert await shares_hints(routers)
    await until(lambda: redis.client.keys("*:cache:*"))
    await replica.stop()
    await stack.replica(replica.port)
    await until(lambda: not any(held(router)[replica.name] for router in routers))
    assert held(await stack.router([replica], redis=redis.url)) == {replica.name: 0}


async def test_routers_whose_schemes_differ_say_so(stack, redis, tmp_path, caplog):
    (tmp_path / "t.jinja").write_text("{{ messages }}")
    replicas = [await stack.replica()]
    router = await stack.router(replicas, redis=redis.url)
    await stack.router(replicas, redis=redis.url, chat_template=str(tmp_path / "t.jinja"))
    await until(lambda: router.metric("redis_differing_peers"))
    assert "by a different scheme" in caplog.text


async def test_pools_do_not_hear_each_other(stack, redis):
    replicas = [await stack.replica()]
    routers = await pair(stack, redis.url, replicas)
    apart = await stack.router(replicas, redis=redis.url, pool="other")
    assert await shares_hints(routers) and not any(held(apart).values())


async def test_malformed_and_newer_entries_are_skipped(stack, redis):
    replicas = await stack.replicas(2)
    redis.client.set(KEYS.snapshot(replicas[0].name), b"junk")
    routers = await pair(stack, redis.url, replicas)
    odd_chain = {
        "version": VERSION,
        "router": "x",
        "sequence": 1,
        "decided_at": 1.0,
        "hints": [[0, "r", "", b"abc"]],
    }
    for fields in (
        {"b": b"\xff"},
        {"x": b""},
        {"b": encode(Batch(VERSION + 1, "x", 1, 1.0))},
        {"b": msgspec.msgpack.encode(odd_chain)},
    ):
        redis.client.xadd(KEYS.log, fields)
    assert await shares_hints(routers)
    assert await routers[1].metric("hints_total", kind="skipped") == 5


@pytest.mark.slow
async def test_endless_distinct_prompts_level_off_here_and_in_redis(stack, redis, monkeypatch):
    monkeypatch.setattr(sharing, "BATCH_GAP_S", 0)
    router = await stack.router(await stack.replicas(2), redis=redis.url, policy="round-robin")
    replicas, dispatcher = list(router.app.fleet.server_of), router.app.scheduler
    sizes = []
    for batch in range(400):
        for _ in range(500):
            dispatcher.place(Job(Prompt(os.urandom(16), 128)), replicas, 0).close()
        await until(lambda: not router.app.sharing.outbox.bytes) if batch % 4 == 0 else None
        if batch % 100 == 99:
            in_redis = sum(
                redis.client.memory_usage(name, samples=0) or 0 for name in redis.client.keys()
            )
            sizes.append((len(router.app.placer.occupancy._nodes), in_redis))
    assert {nodes for nodes, _ in sizes} == {2 * 65_536 // 128}
    assert max(size for _, size in sizes) < 6 * sharing.MIN_LOG_BYTES
    await until(lambda: all(redis.client.ttl(name) != -1 for name in redis.client.keys()))


async def test_the_outbox_is_bounded_while_redis_is_away(stack, redis, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_BYTES", 2000)
    router = await stack.router([await stack.replica()], redis=redis.url)
    redis.kill()
    for n in range(30):
        await router.post(chat(n))
    assert await router.metric("redis_outbox_bytes") <= 2400
    assert await router.metric("hints_total", kind="dropped") > 0


async def test_valkey(stack, tmp_path):
    with RedisServer(tmp_path, name="valkey-server") as server:
        assert await shares_hints(await pair(stack, server.url))


async def test_password_and_acl_user(stack, tmp_path, caplog):
    commands = "+xadd +xread +xrange +get +set +expire"
    config = f"requirepass p@ss/word\nuser router on >pw ~warmroute:* {commands}\n"
    with RedisServer(tmp_path, config=config) as server:
        place = f"127.0.0.1:{server.port}"
        assert await shares_hints(await pair(stack, f"redis://router:pw@{place}"))
        assert await shares_hints(await pair(stack, f"redis://:p%40ss%2Fword@{place}/3"))
        assert await shares_hints(await pair(stack, f"redis://{place}", redis_password="p@ss/word"))
        wrong = await stack.router([await stack.replica()], redis=f"redis://:hunter2@{place}")
        assert not wrong.app.sharing.is_up and "hunter2" not in caplog.text


async def test_tls(stack, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=redis", "-out", cert,
         "-keyout", key, "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True,
    )  # fmt: skip
    options = (
        "--port",
        0,
        "--tls-cert-file",
        cert,
        "--tls-key-file",
        key,
        "--tls-ca-cert-file",
        cert,
    )
    with RedisServer(tmp_path, *options, port_option="--tls-port") as server:
        url = f"rediss://127.0.0.1:{server.port}"
        tls = {"ca_file": str(cert), "cert_file": str(cert), "key_file": str(key)}
        assert await shares_hints(await pair(stack, url, redis_tls=tls))
        untrusting = await stack.router(
            [await stack.replica()], redis=url, redis_tls={**tls, "ca_file": None}
        )
        assert not untrusting.app.sharing.is_up


async def test_sentinel_fails_over(stack, tmp_path):
    with contextlib.ExitStack() as servers:
        master = servers.enter_context(RedisServer(tmp_path, "--repl-diskless-sync-delay", 0))
        spare = servers.enter_context(
            RedisServer(tmp_path, "--replicaof", "127.0.0.1", master.port)
        )
        await until(lambda: spare.client.info("replication")["master_link_status"] == "up")
        config = f"sentinel monitor m 127.0.0.1 {master.port} 1\nsentinel down-after-milliseconds m 500\n"
        sentinel = servers.enter_context(RedisServer(tmp_path, "--sentinel", config=config))
        routers = await pair(stack, f"redis+sentinel://127.0.0.1:{sentinel.port}/m")
        assert await shares_hints(routers)
        master.kill()
        await until(lambda: spare.client.info("replication")["role"] == "master", seconds=40)
        assert await shares_hints(routers, seed=2)


@pytest.mark.slow
async def test_cluster(stack, tmp_path):
    with contextlib.ExitStack() as servers:
        nodes = [
            servers.enter_context(
                RedisServer(tmp_path, "--cluster-enabled", "yes", "--cluster-port", bus)
            )
            for bus in free_ports(3)
        ]
        places = [f"127.0.0.1:{node.port}" for node in nodes]
        create = [program("redis-cli"), "--cluster", "create", *places, "--cluster-yes"]
        subprocess.run(create, check=True, capture_output=True)
        routers = await pair(stack, f"redis+cluster://{','.join(places)}")
        assert await shares_hints(routers)
        await until(lambda: any(node.client.keys("*:cache:*") for node in nodes))
