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
    router = await stack.router([replica], **DEFAULTS)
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
    router = await stack.router([replica], **DEFAULTS)
    replica.fault = download
    start(stack, (router.post(chat(text_of(n, words), stream=True)) for n in range(count)))
    await asyncio.sleep(0.1)
    status, seconds = await asyncio.wait_for(timed(router, chat(2)), 60)
    assert status == 200 and seconds < 5


@virtual_time
async def test_a_batch_that_takes_minutes_loses_no_request(stack):
    replicas = await stack.replicas(2, max_num_seqs=16, step_s=2.5)
    router = await stack.router(replicas, **DEFAULTS)
    bodies = [lasting(20, n, words=400, step_s=2.5, stream=True) for n in range(300)]
    statuses, seconds = zip(*await asyncio.gather(*(timed(router, b) for b in bodies)), strict=True)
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
@pytest.mark.parametrize("tenants", [None, CLASSES], ids=["no tenants", "tenants"])
async def test_a_batch_of_long_prompts_does_not_take_all_the_room_as_it_comes(stack, tenants):
    replica = await stack.replica(adapters=["a"], prefill_tokens_per_s=20_000, step_s=0.01)
    router = await stack.router([replica], **DEFAULTS, **({"tenants": tenants} if tenants else {}))
    batch = (chat(text_of(n, 5000), model="a", stream=True) for n in range(40))
    start(stack, (timed(router, body, "batch") for body in batch))
    await asyncio.sleep(0.5)
    status, seconds = await timed(router, chat("air"), "live")
    assert status == 200 and seconds < (1.2 if tenants else 3.5)  # the batch takes 10 s


@virtual_time
@pytest.mark.parametrize(
    ("config", "recovers", "is_queued"),
    [
        ({}, False, False),
        ({}, True, True),
        ({"tenants": CLASSES}, False, True),
        ({"queue": {"max_wait_s": 60}}, False, True),
    ],
    ids=["defaults", "timely again", "tenants", "a bound on waiting"],
)
async def test_late_metrics_could_hide_other_senders_so_nothing_waits_without_a_reason(
    stack, config, recovers, is_queued
):
    replica = await stack.replica(prefill_tokens_per_s=5000, probe_s={"/metrics": 4})
    router = await stack.router([replica], **DEFAULTS, **config)
    await asyncio.sleep(10)
    if recovers:
        replica.probe_s = {}
        await asyncio.sleep(10)
    batch = (chat(text_of(n, 2000), stream=True) for n in range(40))
    start(stack, (timed(router, body, "batch") for body in batch))
    await asyncio.sleep(1)
    assert bool(router.app.dispatcher.queue) is is_queued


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
    await until(lambda: all(next(iter(r.app.fleet.server_of)).slots.is_known for r in (a, b)))
    replica.seen.clear()
    live = [timed(b, lasting(0.3, n, step_s=0.05, user="live"), "live") for n in range(32)]
    assert {status for status, _ in await asyncio.gather(*live)} == {200}
    order = [b'"live"' in body for _, _, body in replica.seen]
    while not order[-1]:
        order.pop()
    assert order.count(False) <= 12  # with an even split, it would be about 30


@virtual_time
@pytest.mark.parametrize("fault", ["fails a health check", "restarts"])
@pytest.mark.parametrize("tenants", [None, CLASSES], ids=["no tenants", "tenants"])
async def test_waiting_requests_outlast_a_brief_loss_of_their_last_replica(stack, fault, tenants):
    options = {"step_s": 0.25, "prefill_tokens_per_s": 5000}
    replica = await stack.replica(**options)
    router = await stack.router([replica], **DEFAULTS, **({"tenants": tenants} if tenants else {}))
    calls = start(
        stack, (timed(router, chat(text_of(n, 3000), stream=True), "live") for n in range(40))
    )
    await asyncio.sleep(0.5)
    waiting = len(router.app.dispatcher.queue)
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
    router = await stack.router([replica], **DEFAULTS)
    calls = start(stack, (timed(router, chat(text_of(n, 3000), stream=True)) for n in range(20)))
    await asyncio.sleep(0.5)
    await replica.stop()
    assert max(await asyncio.gather(*calls)) == (503, pytest.approx(61, abs=1.5))


@virtual_time
async def test_past_prefill_does_not_outweigh_present_load(stack):
    replicas = await stack.replicas(2, step_s=0.25, prefill_tokens_per_s=20_000)
    router = await stack.router(replicas, **DEFAULTS)
    await asyncio.sleep(2)
    for n in range(5):
        await stack.http.post(replicas[0].url + CHAT, json=chat(text_of(n, 8000)))
    await asyncio.sleep(3)
    assert any(replica.churn for replica in router.app.fleet.server_of)
    start(stack, (router.post(lasting(30, n)) for n in range(24)))
    await asyncio.sleep(1)
    assert [replica.ranks[0].engine.running for replica in replicas] == pytest.approx(
        [12, 12], abs=1
    )


@virtual_time
async def test_one_long_prompt_does_not_send_a_burst_of_short_ones_to_the_other_replica(stack):
    replicas = await stack.replicas(2, step_s=0.25, max_num_seqs=16)
    router = await stack.router(replicas, **DEFAULTS)
    start(stack, [router.post(lasting(60, "long", words=50_000, stream=True))])
    await asyncio.sleep(5)
    results = await asyncio.gather(*(timed(router, lasting(2, n)) for n in range(120)))
    assert max(seconds for _, seconds in results) < 11  # four rounds, where one replica takes eight


@virtual_time
async def test_a_first_burst_is_not_split_evenly_between_a_small_engine_and_a_large_one(stack):
    replicas = [await stack.replica(step_s=0.04, max_num_seqs=slots) for slots in (4, 128)]
    router = await stack.router(replicas, **DEFAULTS)
    await asyncio.gather(*(timed(router, lasting(1, n, step_s=0.04)) for n in range(300)))
    assert len(replicas[0].seen) <= 40


@virtual_time
async def test_a_first_burst_soon_fills_large_engines(stack):
    replicas = await stack.replicas(2, step_s=0.02, prefill_tokens_per_s=100_000)
    router = await stack.router(replicas, **DEFAULTS)
    start(stack, (timed(router, lasting(60, n, step_s=0.02)) for n in range(500)))
    await asyncio.sleep(0.45)
    assert sum(replica.ranks[0].engine.running for replica in replicas) == 500


@virtual_time
@pytest.mark.parametrize(
    ("words", "max_tokens", "sent"),
    [(20, 2, 155), (20, 99, 32), (300, 2, 32)],
    ids=["brief", "long answers", "long prompts"],
)
async def test_most_of_a_first_burst_of_brief_requests_waits_for_no_report(
    stack, words, max_tokens, sent
):
    replica = await stack.replica(step_s=0.25)
    router = await stack.router([replica], **DEFAULTS)
    await asyncio.sleep(2)
    start(stack, (router.post(chat(text_of(n, words), max_tokens=max_tokens)) for n in range(200)))
    await asyncio.sleep(0.03)
    assert len(replica.seen) == pytest.approx(sent, abs=10)


@virtual_time
async def test_only_requests_for_adapters_are_counted_as_such_and_only_while_they_last(stack):
    replica = await stack.replica(adapters=["a"], loadable=["b"], step_s=0.25)
    router = await stack.router([replica], **DEFAULTS)
    (ours,) = router.app.placer.replicas.values()
    bodies = [lasting(2, 0), lasting(2, 1, model="a"), lasting(2, 2, model="b")]
    requests = start(stack, map(router.post, bodies))
    await asyncio.sleep(1)
    assert (ours.requests, ours.adapter_requests) == (3, 2)
    await asyncio.gather(*requests)
    assert ours.adapter_requests == 0


@virtual_time
async def test_a_batch_of_long_prompts_keeps_the_steps_full(stack):
    replica = await stack.replica(step_s=0.04, prefill_tokens_per_s=25_000, cache_tokens=400_000)
    router = await stack.router([replica], **DEFAULTS)
    await asyncio.gather(*(timed(router, chat(text_of(n, 1000), stream=True)) for n in range(200)))
    assert replica.ranks[0].engine.steps < 1.2 * 200 * 1050 / 8192
