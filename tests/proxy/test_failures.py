import asyncio

import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web

from tests.rig.faults import cut_long_json
from tests.rig.stack import CHAT, TOKEN, chat, open_stream, until


def answers(status):
    async def answer(request):
        return web.json_response({"error": {"message": "no"}}, status=status)

    return answer


async def silence(request):
    await asyncio.Future()


def cuts_after(data):
    async def cut(request):
        response = await open_stream(request)
        await response.write(data)
        await asyncio.sleep(0.05)
        request.transport.abort()
        return response

    return cut


async def opens_with_an_error(request):
    response = await open_stream(request)
    await response.write(b'data: {"error": {"message": "EngineDeadError", "code": 500}}\n\n')
    return response


async def statuses(router, count, **fields):
    return {(await router.post(chat(n, **fields))).status for n in range(count)}


@pytest.mark.parametrize(
    "fault",
    [answers(500), answers(503), cuts_after(b""), opens_with_an_error],
    ids=["500", "503", "cut", "event"],
)
async def test_a_replica_that_fails_fast_is_ejected_and_loses_no_request(stack, fault):
    bad, *_ = replicas = await stack.replicas(3)
    router = await stack.router(replicas, policy="least-load", health={"first_ejection_s": 60})
    bad.fault = fault
    assert await statuses(router, 60, stream=True) == {200}
    assert router.state(bad) == "ejected" and len(bad.seen) == 5
    await router.settled()


async def test_a_replica_that_cuts_every_stream_is_ejected(stack):
    bad, _ = replicas = await stack.replicas(2)
    router = await stack.router(replicas, policy="round-robin", health={"first_ejection_s": 60})
    bad.fault = cuts_after(TOKEN)
    await statuses(router, 14, stream=True)
    assert router.state(bad) == "ejected" and len(bad.seen) == 5


async def test_an_ejected_replica_gets_a_trial_and_returns_when_well(stack):
    bad, _ = replicas = await stack.replicas(2)
    router = await stack.router(replicas, policy="round-robin", health={"first_ejection_s": 0.2})
    bad.fault = answers(500)
    await statuses(router, 10)
    await until(lambda: router.state(bad) == "up")
    await statuses(router, 2)
    assert router.state(bad) == "ejected"
    bad.fault = None
    await until(lambda: router.state(bad) == "up")
    assert bad.name in {(await router.post(chat(n))).replica for n in range(2)}


async def test_fifty_400s_are_neither_a_failure_nor_a_recovery(stack):
    bad, good = await stack.replicas(2)
    router = await stack.router([bad, good], policy="round-robin", health={"first_ejection_s": 60})

    async def send_until_seen(total):
        while len(bad.seen) < total:
            await router.post(chat(1))

    bad.fault = answers(500)
    await send_until_seen(4)
    bad.fault = answers(400)
    await send_until_seen(54)
    assert router.state(bad) == "up" and await router.metric("retries_total") == 4
    bad.fault = answers(500)
    await send_until_seen(55)
    assert router.state(bad) == "ejected"


async def test_a_poisonous_request_ejects_nobody(stack):
    replicas = await stack.replicas(4)
    router = await stack.router(replicas)
    for replica in replicas:
        replica.fault = answers(500)
    assert await statuses(router, 30) == {500}
    assert {router.state(replica) for replica in replicas} == {"up"}
    assert sum(len(replica.seen) for replica in replicas) == 90


async def test_retries_cannot_multiply_an_outage_nor_eject_the_fleet(stack):
    replicas = await stack.replicas(4)
    router = await stack.router(
        replicas, retries={"budget_reserve": 5}, health={"first_ejection_s": 60}
    )
    for replica in replicas:
        replica.fault = answers(503)
    assert await statuses(router, 200) == {503}
    assert 200 < sum(len(replica.seen) for replica in replicas) <= 200 * 1.2 + 5
    assert [router.state(replica) for replica in replicas].count("up") == 2


async def test_a_silent_replica_and_one_without_metrics_leave_the_rest_serving(stack):
    silent, mute, _ = replicas = await stack.replicas(3)
    silent.fault, mute.metrics_fault = silence, silence
    health = {"stalled_after_s": 0.5, "timeout_s": 1, "first_ejection_s": 60}
    router = await stack.router(replicas, policy="round-robin", health=health)
    replies = await asyncio.gather(*(router.post(chat(n, stream=n % 2 == 0)) for n in range(12)))
    assert {reply.status for reply in replies} == {200}
    assert [router.state(replica) for replica in replicas] == ["ejected", "up", "up"]
    assert mute.seen and (await router.admin("/readyz")).status == 200


async def test_a_long_answer_is_not_a_stall_while_the_engine_counts_tokens(stack):
    router = await stack.router(
        await stack.replicas(2, step_s=0.02), health={"stalled_after_s": 0.6}
    )
    assert (await router.post(chat(1, max_tokens=90))).status == 200
    assert await router.metric("retries_total") == 0


async def test_a_sleeping_engine_gives_up_its_requests_though_its_health_is_200(stack):
    asleep, awake = replicas = await stack.replicas(2)
    router = await stack.router(replicas, policy="round-robin")
    asleep.ranks[0].asleep = True
    replies = await asyncio.gather(*(router.post(chat(n)) for n in range(4)))
    assert {(reply.status, reply.replica) for reply in replies} == {(200, awake.name)}
    assert router.state(asleep) == "asleep"


async def test_ten_streams_held_across_many_health_checks_stay_ten(stack):
    router = await stack.router([await stack.replica(step_s=0.02)])
    body = chat(1, stream=True, max_tokens=3000)
    streams = [await stack.http.post(router.url + CHAT, json=body) for _ in range(10)]
    for _ in range(10):
        await asyncio.sleep(0.1)
        assert await router.metric("replica_requests") == 10
    for stream in streams:
        stream.close()


async def test_load_from_other_senders_is_seen_in_the_metrics(stack):
    replica = await stack.replica(step_s=0.02)
    router = await stack.router([replica])
    async with stack.http.post(replica.url + CHAT, json=chat(1, stream=True, max_tokens=3000)):
        assert await until(lambda: router.metric("replica_requests")) == 1
        assert router.load() == (0, 0, 0)


async def test_no_first_byte_in_time_is_504(stack):
    replica = await stack.replica()
    router = await stack.router([replica], timeouts={"first_byte_s": 0.3})
    replica.fault = silence
    assert (await router.post(chat(1))).json["error"]["code"] == "upstream_timeout"
    await until(lambda: not replica.open_requests)


async def test_silence_within_a_stream_that_cannot_resume_ends_it_with_an_error(stack):
    async def trail_off(request):
        await (await open_stream(request)).write(TOKEN)
        await asyncio.Future()

    replicas = await stack.replicas(2)
    router = await stack.router(replicas, timeouts={"silence_s": 0.3})
    replicas[0].fault = replicas[1].fault = trail_off
    reply = await router.post(chat(1, stream=True, n=2))
    assert reply.body.startswith(TOKEN + b'data: {"error"') and b"[DONE]" not in reply.body
    assert sum(len(replica.seen) for replica in replicas) == 1


@pytest.mark.parametrize("api", ["chat", "completions", "responses", "messages"])
async def test_each_sdk_raises_on_a_cut_stream(stack, api):
    replica = await stack.replica(step_s=0.01)
    router = await stack.router([replica])
    sdk = openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="k", max_retries=0)
    claude = anthropic.AsyncAnthropic(base_url=router.url, api_key="k", max_retries=0)
    common = {"model": "simulated", "stream": True}
    turns = {"messages": chat(1)["messages"], "max_tokens": 3000}
    stream = await {
        "chat": lambda: sdk.chat.completions.create(**common, **turns),
        "completions": lambda: sdk.completions.create(**common, prompt="air", max_tokens=3000),
        "responses": lambda: sdk.responses.create(**common, input="air", max_output_tokens=3000),
        "messages": lambda: claude.messages.create(**common, **turns),
    }[api]()
    await replica.stop()
    with pytest.raises(
        (openai.APIError, anthropic.APIError), match="before its answer was complete"
    ):
        async for _ in stream:
            pass
    assert await router.metric("errors_total", code="stream_cut") == 1


async def test_a_stream_with_no_framing_is_whole_only_with_its_last_event(stack):
    async def close_early(request):
        request.transport.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + TOKEN
        )
        request.transport.close()
        await asyncio.Future()

    replica = await stack.replica()
    router = await stack.router([replica])
    replica.fault = close_early
    assert b"stream_cut" in (await router.post(chat(1, stream=True))).body


async def test_a_drain_finishes_streams_and_cuts_those_past_the_deadline(stack):
    shutdown = {"delay_s": 0.3, "deadline_s": 1.5}
    router = await stack.router([await stack.replica(step_s=0.01)], shutdown=shutdown)
    calls = asyncio.gather(*(router.post(chat(1, stream=True, max_tokens=n)) for n in (60, 9000)))
    await until(lambda: router.load()[0] == 2)
    draining = asyncio.create_task(router.app.drain())
    assert (await router.admin("/readyz")).status == 503
    for stream in (False, True):
        late = await router.post(chat(2, stream=stream))
        assert (late.status, late.headers["Connection"]) == (200, "close")
    short, long = await calls
    await draining
    assert short.body.endswith(b"[DONE]\n\n") and b"shutting down" in long.body


async def test_a_long_json_reply_that_is_cut_does_not_look_whole(stack):
    replica = await stack.replica()
    router = await stack.router([replica])
    replica.fault = cut_long_json
    with pytest.raises(aiohttp.ClientPayloadError):
        await router.post(chat(1))
