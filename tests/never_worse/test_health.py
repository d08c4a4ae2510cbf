"""Health follows evidence, and back-pressure is no failure."""

import asyncio
import json
import resource
import time

import pytest
from aiohttp import web

from router.api.events import KEEP_ALIVE
from router.lab import processes
from router.lab.workloads.words import text_of
from tests.rig.stack import CHAT, TENANTS, TOKEN, chat, key, open_stream, until

DEFAULTS = {"health": {"interval_s": 1}}
ERROR = b'data: {"error": {"message": "EngineDeadError", "code": 500}}\n\ndata: [DONE]\n\n'
PROBES = ("/health", "/metrics", "/v1/models")
virtual_time = pytest.mark.virtual_time


def is_whole(reply):
    return reply.status == 200 and b'"length"' in reply.body


@virtual_time
@pytest.mark.parametrize(
    "slow",
    [{"/health": 3.5}, {"/health": 1e6}, dict.fromkeys(PROBES, 3.5), dict.fromkeys(PROBES, 20)],
    ids=["health", "health for ever", "all", "all very"],
)
async def test_slow_probes_end_no_generation_and_refuse_no_request(stack, slow):
    replicas = await stack.replicas(2, step_s=0.5)
    router = await stack.router(replicas, tenants=TENANTS, **DEFAULTS)
    running = asyncio.gather(
        *(router.post(chat(n, max_tokens=120), headers=key("acme")) for n in range(20))
    )
    for replica in replicas:
        replica.probe_s = slow
    for n in range(9):
        await asyncio.sleep(7)
        assert is_whole(await router.post(chat(n, stream=True), headers=key("acme")))
        assert not router.app.why_unready()
    assert all(map(is_whole, await running)) and await router.metric("retries_total") == 0
    await asyncio.sleep(45)
    assert is_whole(await router.post(chat("after a lull"), headers=key("acme")))


@virtual_time
async def test_a_frozen_replica_gives_up_new_streams_soon_and_other_requests_later(stack):
    async def silence(request):
        await asyncio.Future()

    frozen, well = replicas = await stack.replicas(2)
    router = await stack.router(replicas, policy="round-robin", **DEFAULTS)
    frozen.probe_s, frozen.fault = dict.fromkeys(PROBES, 1e6), silence

    async def seconds_for(stream):
        began = time.monotonic()
        assert (await router.post(chat(1, stream=stream))).replica == well.name
        return time.monotonic() - began

    seconds = await asyncio.gather(*map(seconds_for, (True, True, False, False)))
    assert 6 < max(seconds[:2]) < 9 and 30 < max(seconds[2:]) < 33
    assert router.state(frozen) == "frozen"


def pause(replica):
    """As vLLM's /pause, which no metric shows."""
    engine = replica.ranks[0].engine
    begin_step, add, held = engine.begin_step, engine.add, []
    engine.add = held.append

    def resume():
        engine.begin_step, engine.add = begin_step, add
        for request in held:
            add(request)
        replica.ranks[0]._has_work.set()

    return resume


@virtual_time
async def test_streams_that_get_only_comments_move_off_a_paused_engine(stack):
    paused, well = replicas = await stack.replicas(2, keep_alive_s=1)
    router = await stack.router(replicas, policy="round-robin", health={"first_ejection_s": 60})
    pause(paused)
    replies = await asyncio.gather(*(router.post(chat(n, stream=True)) for n in range(4)))
    assert all(map(is_whole, replies)) and router.state(paused) == "ejected"
    assert sum(reply.body.startswith(KEEP_ALIVE * 29) for reply in replies) == 2
    assert len(well.seen) == 4


@virtual_time
async def test_when_every_engine_pauses_their_requests_wait(stack):
    replicas = await stack.replicas(2)
    router = await stack.router(replicas, policy="round-robin", **DEFAULTS)
    resumes = [pause(replica) for replica in replicas]
    calls = asyncio.gather(*(router.post(chat(n, stream=n < 2)) for n in range(4)))
    await asyncio.sleep(100)
    for resume in resumes:
        resume()
    assert all(map(is_whole, await calls)) and await router.metric("retries_total") == 0


@virtual_time
@pytest.mark.parametrize(("tokens", "limit"), [(0, "first_byte_s"), (3, "silence_s")])
async def test_comments_put_off_no_timeout_and_are_no_first_token(stack, tokens, limit):
    async def comments(request):
        response = await open_stream(request)
        for event in [TOKEN] * tokens + [KEEP_ALIVE] * 1000:
            await response.write(event)
            await asyncio.sleep(0.1)

    replica = await stack.replica()
    router = await stack.router([replica], timeouts={limit: 2})
    replica.fault = comments
    body = (await router.post(chat(1, stream=True))).body
    assert 15 < body.count(KEEP_ALIVE) < 30 and b'\n\ndata: {"error"' in body
    assert ("first_token_ms" in (await router.admin("/fleet")).json["recent"][0]) == bool(tokens)


async def test_a_refusal_after_comments_reaches_the_client_as_an_error_event(stack):
    async def comment_or_refuse(request):
        if sum(len(replica.seen) for replica in replicas) > 1:
            return web.json_response({"error": {"message": 'A "bad" field.'}}, status=400)
        await (await open_stream(request)).write(KEEP_ALIVE)
        await asyncio.sleep(0.05)
        return request.transport.abort()

    replicas = await stack.replicas(2)
    router = await stack.router(replicas)
    replicas[0].fault = replicas[1].fault = comment_or_refuse
    event = (await router.post(chat(1, stream=True))).body.removeprefix(KEEP_ALIVE + b"data: ")
    assert json.loads(event)["error"]["message"] == 'A "bad" field.'


@virtual_time
@pytest.mark.parametrize("how", ["vLLM's 503", "a proxy's 503", "429"])
async def test_a_busy_replica_is_passed_over_and_not_ejected(stack, how):
    async def decline(request):
        return web.Response(status=429 if how == "429" else 503)

    busy, other = await stack.replica(step_s=0.1), await stack.replica(step_s=0.1)
    retries = {"attempts": 1, "budget_reserve": 0}
    router = await stack.router([busy, other], policy="round-robin", retries=retries)
    async with stack.http.post(router.url + CHAT, json=chat(1, stream=True, max_tokens=3000)):
        await asyncio.sleep(1)
        busy.max_queued, busy.fault = 1, None if how == "vLLM's 503" else decline
        replies = await asyncio.gather(*(router.post(chat(n)) for n in range(40)))
    assert {(reply.status, reply.replica) for reply in replies} == {(200, other.name)}
    assert router.state(busy) == "up" and await router.metric("retries_total", cause="busy") > 5


@virtual_time
async def test_a_replica_without_metrics_stays_while_a_stream_waits_behind_long_work(stack):
    async def unreachable(request):
        return web.Response(status=404)

    replicas = await stack.replicas(2, max_num_seqs=1, step_s=0.5)
    for replica in replicas:
        replica.metrics_fault = unreachable
    router = await stack.router(replicas, policy="round-robin", **DEFAULTS)
    bodies = [chat(1, max_tokens=200), chat(2), chat(3, stream=True)]
    assert all(map(is_whole, await asyncio.gather(*map(router.post, bodies))))
    assert await router.metric("retries_total") == 0


async def test_a_router_that_runs_out_of_files_refuses_the_excess_and_blames_no_replica(stack):
    replica, done = await stack.replica(), asyncio.Event()

    async def hold(request):
        response = await open_stream(request)
        await response.write(TOKEN)
        await done.wait()
        return response

    starting = processes.router([replica.url], env={"WARMROUTE_HEALTH__INTERVAL_S": "0.05"})
    router = await asyncio.to_thread(stack.enter_context, starting)
    resource.prlimit(router.process.pid, resource.RLIMIT_NOFILE, (256, 256))
    replica.fault, body = hold, chat("air", stream=True)
    replies = []
    # A wave of silent connections that outnumbered the files kept back would be reset, not answered.
    for _ in range(11):
        replies += await asyncio.gather(
            *(stack.http.post(router.url + CHAT, json=body) for _ in range(16))
        )
    refusals = [(await reply.json())["error"] for reply in replies if reply.status != 200]
    done.set()
    for reply in replies:
        await reply.read()
    assert 0 < len(refusals) < 80  # about 100 streams fit
    assert all("out of open files" in refusal["message"] for refusal in refusals)
    async with stack.http.get(f"{router.admin_url}/fleet") as reply:
        assert (await reply.json())["replicas"][0]["state"] == "up"


@pytest.mark.parametrize("tokens", [0, 1, 4], ids=["opens with", "ends in", "spliced"])
async def test_a_stream_with_an_error_event_counts_as_a_failure(stack, tokens):
    async def fail(request):
        response = await open_stream(request)
        for event in [*[TOKEN] * tokens, ERROR]:
            await response.write(event)
            await asyncio.sleep(0.005)
        return response

    bad, _ = replicas = await stack.replicas(2)
    router = await stack.router(
        replicas, policy="round-robin", retries={"attempts": 1}, health={"first_ejection_s": 60}
    )
    bad.fault = fail
    replies = [await router.post(chat(n, stream=True)) for n in range(10)]
    assert sum(reply.body.endswith(ERROR) for reply in replies) == 5
    assert await router.metric("requests_total", status="500") == 5
    assert await router.metric("first_token_seconds_count") == 5
    assert (router.state(bad) == "ejected") == bool(tokens)  # else the request may be to blame


@virtual_time
@pytest.mark.parametrize(("attempts", "status"), [(1, 502), (2, 200)])
async def test_a_late_reset_of_a_reused_connection_is_retried_within_the_budget(
    stack, attempts, status
):
    async def reset_late(request):
        replica.fault = None
        await asyncio.sleep(2)
        request.transport.abort()

    replica = await stack.replica()
    router = await stack.router([replica], retries={"attempts": attempts})
    await router.post(chat(1))
    replica.fault = reset_late
    assert (await router.post(chat(text_of(2, 9)))).status == status
    assert len(replica.seen) - 1 == attempts == await router.metric("retries_total") + 1
    await until(lambda: not replica.open_requests)


@virtual_time
async def test_few_pages_are_awaited_at_once_and_hung_ones_keep_no_other_waiting(
    stack, monkeypatch
):
    monkeypatch.setattr("router.fleet.fleet._MOST_SCRAPES", 2)
    replicas = await stack.replicas(6)
    await stack.router(replicas, **DEFAULTS)
    under_way, seen = set(), []

    async def slow(request):
        under_way.add(request.url)
        seen.append(len(under_way))
        await asyncio.sleep(2)
        under_way.remove(request.url)
        return web.Response()

    for replica in replicas:
        replica.metrics_fault = slow
    await asyncio.sleep(10)
    assert max(seen) == 2

    for replica in replicas[1:]:
        replica.metrics_fault = lambda request: asyncio.sleep(1e6)
    await asyncio.sleep(20)
    seen.clear()
    await asyncio.sleep(21)
    assert len(seen) >= 6
