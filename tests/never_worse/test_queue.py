"""The queue orders work, and neither loses nor withholds it."""

import asyncio
import time

import pytest

from router.lab.statistics import percentile
from router.lab.workloads.words import text_of
from tests.rig.stack import CHAT, chat, key, until

CLASSES = [
    {"name": "batch", "api_keys": ["batch-key"], "priority": "low"},
    {"name": "live", "api_keys": ["live-key"], "priority": "high"},
]
DEFAULTS = {"health": {"interval_s": 1}}
virtual_time = pytest.mark.virtual_time


def lasting(seconds, seed, words=20, step_s=0.25, **fields):
    return chat(text_of(seed, words), max_tokens=round(seconds / step_s), **fields)


async def timed(router, body, tenant=None):
    began = time.monotonic()
    reply = await router.post(body, headers=tenant and key(tenant))
    return reply.status, time.monotonic() - began


def start(stack, requests):
    tasks = [asyncio.create_task(request) for request in requests]
    for task in tasks:
        stack.callback(task.cancel)
    return tasks


@virtual_time
@pytest.mark.parametrize("gives_reasons", [True, False], ids=["with reasons", "older vLLM"])
@pytest.mark.parametrize(("waiting", "words"), [(1, 20), (12, 3000)])
async def test_deferred_requests_hold_nobody_else_back(stack, gives_reasons, waiting, words):
    replica = await stack.replica(adapters=["a", "b"], step_s=0.05, gives_reasons=gives_reasons)
    router = await stack.router([replica], **DEFAULTS, queue={"max_wait_s": 600})
    start(stack, [router.post(chat("air", model="a", max_tokens=4000, stream=True))])
    await asyncio.sleep(0.5)
    start(
        stack,
        (router.post(chat(text_of(n, words), model="b", stream=True)) for n in range(waiting)),
    )
    for pause in (0.3, 3, 3):
        await asyncio.sleep(pause)
        status, seconds = await timed(router, chat("air"))
        assert status == 200 and seconds < 0.3


@virtual_time
@pytest.mark.parametrize(("count", "words"), [(1, 20_000), (200, 5)])
async def test_streams_that_wait_outside_the_engine_hold_others_back_only_briefly(
    stack, count, words
):
    async def download(request):
        if len(replica.seen) == count:
            replica.fault = None
        await asyncio.Future()

    replica = await stack.replica()
    router = await stack.router([replica], **DEFAULTS, queue={"max_wait_s": 600})
    replica.fault = download
    start(stack, (router.post(chat(text_of(n, words), stream=True)) for n in range(count)))
    await asyncio.sleep(0.1)
    status, seconds = await asyncio.wait_for(timed(router, chat(2)), 60)
    assert status == 200 and seconds < 5


@virtual_time
async def test_a_batch_that_takes_minutes_loses_no_request(stack):
    replicas = await stack.replicas(2, max_num_seqs=16, step_s=2.5)
    router = await stack.router(replicas, tenants=CLASSES, **DEFAULTS)
    bodies = [lasting(20, n, words=400, step_s=2.5, stream=True) for n in range(300)]
    results = await asyncio.gather(*(timed(router, body, "batch") for body in bodies))
    statuses, seconds = zip(*results, strict=True)
    assert set(statuses) == {200} and max(seconds) < 1.05 * 10 * 20
    assert await router.metric("queue_wait_seconds_bucket", le="60.0") < await router.metric(
        "queue_wait_seconds_count"
    )


@virtual_time
@pytest.mark.parametrize("stream", [True, False])
async def test_a_closed_loop_is_served_in_order(stack, stream):
    replica = await stack.replica(max_num_seqs=16, step_s=0.25)
    router = await stack.router([replica], queue={"max_wait_s": 30}, **DEFAULTS)

    async def client(number):
        return [await timed(router, lasting(1, (number, n), stream=stream)) for n in range(8)]

    results = [result for own in await asyncio.gather(*map(client, range(80))) for result in own]
    assert {status for status, _ in results} == {200}
    assert percentile([seconds for _, seconds in results], 99) < 8  # five rounds are ahead of each


@virtual_time
@pytest.mark.parametrize(("load", "seconds"), [(2, 20), (2, 5), (1.15, 30)])
async def test_fresh_requests_go_first_only_when_some_must_be_refused(stack, load, seconds):
    replica = await stack.replica(step_s=0.01, prefill_tokens_per_s=25_000, cache_tokens=400_000)
    router = await stack.router([replica], queue={"max_wait_s": 10}, **DEFAULTS)

    async def arrive(number):
        await asyncio.sleep(number / (10 * load))
        return await timed(router, chat(text_of(number, 2200), stream=True))

    results = await asyncio.gather(*map(arrive, range(round(10 * load * seconds))))
    if seconds * (load - 1) < 10:
        assert {status for status, _ in results} == {200}
    else:
        in_time = [status == 200 and took < 2 for status, took in results[len(results) // 4 :]]
        assert sum(in_time) > 0.85 * len(in_time) / load


@virtual_time
@pytest.mark.parametrize("tenants", [None, CLASSES], ids=["no tenants", "tenants"])
async def test_we_keep_our_part_of_an_engine_that_others_keep_full(stack, tenants):
    replica = await stack.replica(max_num_seqs=8, step_s=0.25)
    router = await stack.router([replica], **DEFAULTS, **({"tenants": tenants} if tenants else {}))

    async def go_round(number):
        while True:
            async with stack.http.post(replica.url + CHAT, json=lasting(1, number)) as reply:
                await reply.read()

    start(stack, map(go_round, range(40)))
    await asyncio.sleep(5)
    results = await asyncio.gather(*(timed(router, lasting(1, n), "batch") for n in range(40)))
    assert {status for status, _ in results} == {200} and max(s for _, s in results) < 12


@virtual_time
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("after_s", [0.5, 4.5])
async def test_a_higher_class_goes_next_whether_or_not_the_batch_streams(stack, stream, after_s):
    replica = await stack.replica(max_num_seqs=16, step_s=0.05)
    router = await stack.router([replica], tenants=CLASSES, **DEFAULTS)
    start(
        stack,
        (timed(router, lasting(1, n, step_s=0.05, stream=stream), "batch") for n in range(300)),
    )
    await asyncio.sleep(after_s)
    assert len(replica.ranks[0].engine.waiting) <= 8
    status, seconds = await timed(router, chat("air"), "live")
    assert status == 200 and seconds < 1.2


@virtual_time
async def test_a_batch_of_long_prompts_does_not_take_all_the_room_as_it_comes(stack):
    replica = await stack.replica(adapters=["a"], prefill_tokens_per_s=20_000, step_s=0.01)
    router = await stack.router([replica], **DEFAULTS, tenants=CLASSES)
    batch = (chat(text_of(n, 5000), model="a", stream=True) for n in range(40))
    start(stack, (timed(router, body, "batch") for body in batch))
    await asyncio.sleep(0.5)
    status, seconds = await timed(router, chat("air"), "live")
    assert status == 200 and seconds < 1.2  # the batch takes 10 s


@virtual_time
@pytest.mark.parametrize("metrics_s", [0, 2.5])
async def test_a_low_class_soon_fills_a_large_engine(stack, metrics_s):
    replica = await stack.replica(step_s=0.02, probe_s={"/metrics": metrics_s})
    router = await stack.router([replica], tenants=CLASSES, **DEFAULTS)
    start(stack, (timed(router, lasting(60, n, step_s=0.02), "batch") for n in range(200)))
    await asyncio.sleep(1.5 + metrics_s)
    assert replica.ranks[0].engine.running == 200


async def test_a_higher_class_at_another_router_is_served_first(stack, redis):
    replica = await stack.replica(max_num_seqs=4, step_s=0.05)
    a, b = [await stack.router([replica], tenants=CLASSES, redis=redis.url) for _ in range(2)]
    start(stack, (timed(a, lasting(0.3, n, step_s=0.05), "batch") for n in range(200)))
    await until(lambda: all(next(iter(r.app.fleet.server_of)).has_queue for r in (a, b)))
    replica.seen.clear()
    live = [timed(b, lasting(0.3, n, step_s=0.05, user="live"), "live") for n in range(32)]
    assert {status for status, _ in await asyncio.gather(*live)} == {200}
    order = [b'"live"' in body for _, _, body in replica.seen]
    while not order[-1]:
        order.pop()
    assert order.count(False) <= 12  # with an even split, it would be about 30


@virtual_time
@pytest.mark.parametrize("fault", ["fails a health check", "restarts"])
async def test_waiting_requests_outlast_a_brief_loss_of_their_last_replica(stack, fault):
    options = {"step_s": 0.25, "prefill_tokens_per_s": 5000}
    replica = await stack.replica(**options)
    router = await stack.router([replica], **DEFAULTS, tenants=CLASSES)
    calls = start(
        stack, (timed(router, chat(text_of(n, 3000), stream=True), "live") for n in range(40))
    )
    await asyncio.sleep(0.5)
    waiting = len(router.app.scheduler.queue)
    if fault == "restarts":
        await replica.stop()
        await asyncio.sleep(20)
        await stack.replica(replica.port, **options)
    else:
        replica.health_status = 503
        await until(lambda: router.state(replica) == "down")
        calls += start(stack, [timed(router, chat(1), "live")])
        await asyncio.sleep(0.1)
        replica.health_status, waiting = 200, len(calls)
    assert waiting > 30
    assert [status for status, _ in await asyncio.gather(*calls)].count(200) == waiting


@virtual_time
async def test_waiting_requests_are_refused_a_minute_after_their_last_replica_died(stack):
    replica = await stack.replica(step_s=0.25, prefill_tokens_per_s=5000)
    router = await stack.router([replica], **DEFAULTS, tenants=CLASSES)
    bodies = (chat(text_of(n, 3000), stream=True) for n in range(20))
    began, calls = (
        time.monotonic(),
        start(stack, (router.post(b, headers=key("live")) for b in bodies)),
    )
    await asyncio.sleep(0.5)
    await replica.stop()
    assert sum(b"no_replica" in reply.body for reply in await asyncio.gather(*calls)) > 15
    assert time.monotonic() - began == pytest.approx(61, abs=1.5)


@virtual_time
async def test_one_long_prompt_does_not_send_a_burst_of_short_ones_to_the_other_replica(stack):
    replicas = await stack.replicas(2, step_s=0.25, max_num_seqs=16)
    router = await stack.router(replicas, **DEFAULTS)
    start(stack, [router.post(lasting(60, "long", words=50_000, stream=True))])
    await asyncio.sleep(5)
    results = await asyncio.gather(*(timed(router, lasting(2, n)) for n in range(120)))
    assert max(seconds for _, seconds in results) < 11  # four rounds, where one replica takes eight


@virtual_time
async def test_a_first_burst_soon_fills_large_engines(stack):
    replicas = await stack.replicas(2, step_s=0.02, prefill_tokens_per_s=100_000)
    router = await stack.router(replicas, **DEFAULTS)
    start(stack, (timed(router, lasting(60, n, step_s=0.02)) for n in range(500)))
    await asyncio.sleep(0.45)
    assert sum(replica.ranks[0].engine.running for replica in replicas) == 500


@virtual_time
async def test_a_batch_of_long_prompts_keeps_the_steps_full(stack):
    replica = await stack.replica(step_s=0.04, prefill_tokens_per_s=25_000, cache_tokens=400_000)
    router = await stack.router([replica], **DEFAULTS)
    await asyncio.gather(*(timed(router, chat(text_of(n, 1000), stream=True)) for n in range(200)))
    assert replica.ranks[0].engine.steps < 1.2 * 200 * 1050 / 8192
