"""What a client sees of a wait."""

import asyncio
import contextlib
import socket
import time

import aiohttp
import openai
import pytest
from aiohttp import web

from router.api.events import KEEP_ALIVE, KEEP_ALIVE_EVENT, PING
from router.lab.engine.replica import MODEL
from router.lab.workloads.agent_tasks import ClosedLoop, coding_task
from router.lab.workloads.generators import Size
from router.lab.workloads.words import text_of
from tests.rig.stack import CHAT, TENANTS, TOKEN, chat, key, open_stream, until

pytestmark = pytest.mark.virtual_time

PYTHON = {"x-stainless-lang": "python", "x-stainless-read-timeout": "600"}
NODE = {"x-stainless-lang": "js", "x-stainless-timeout": "600"}
PROXY = {"X-Forwarded-For": "203.0.113.9"}
SLOW_SCRAPES = {"interval_s": 5}


async def held_router(stack, **config):
    replica = await stack.replica(**config.pop("replica", {}))
    return replica, await stack.router([replica], health=SLOW_SCRAPES, **config)


async def timed(router, body, headers=None, path=CHAT):
    began = time.monotonic()
    reply = await router.post(body, path, headers)
    return reply, time.monotonic() - began


async def hang_up(router, body, after_s, headers=None):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(router.post(body, headers=headers), after_s)
    await asyncio.sleep(0.1)


@pytest.mark.usefixtures("no_room")
class TestHeld:
    async def test_each_client_is_held_and_kept_alive_as_it_can_bear(self, stack):
        cases = [  # its headers and whether it streams; its hold and its keep-alives
            (PYTHON, True, 300, 0),
            (PYTHON, False, 300, 0),
            (PYTHON | {"x-stainless-read-timeout": "20"}, True, 10, 0),
            (PYTHON | PROXY, True, 300, 19),
            (PYTHON | PROXY, False, 30, 0),
            (PYTHON | {"Connection": "close"}, False, 30, 0),
            (NODE, True, 300, 5),
            (NODE, False, 150, 0),
            ({"x-stainless-lang": "js"}, True, 300, 19),
            ({"originator": "codex_cli_rs"}, True, 300, 19),
            ({}, True, 45, 2),
            ({}, False, 30, 0),
        ]
        _, router = await held_router(stack)
        replies = await asyncio.gather(
            *(timed(router, chat(n, stream=case[1]), case[0]) for n, case in enumerate(cases))
        )
        for (reply, seconds), case in zip(replies, cases, strict=True):
            assert reply.status == 200 and seconds == pytest.approx(case[2], abs=0.5), case
            assert 0 <= reply.body.count(KEEP_ALIVE) - case[3] <= bool(case[3]), case

    async def test_each_api_gets_the_keep_alive_that_its_clients_count(self, stack):
        _, router = await held_router(stack, queue={"max_hold_s": 20})
        responses = {"model": MODEL, "input": "air", "max_output_tokens": 1, "stream": True}
        for path, body, headers, expected in (
            ("/v1/responses", responses, {}, KEEP_ALIVE_EVENT),
            ("/v1/responses", responses, PYTHON | PROXY, KEEP_ALIVE),
            ("/v1/messages", chat(1, stream=True), {}, PING),
        ):
            assert (await router.post(body, path, headers)).body.startswith(expected)

    @pytest.mark.parametrize(
        ("status", "error"), [(400, openai.BadRequestError), (503, openai.InternalServerError)]
    )
    async def test_an_sdk_gets_the_replicas_status_after_a_long_hold(self, stack, status, error):
        async def refuse(request):
            return web.json_response({"error": {"message": "no", "code": status}}, status=status)

        replica, router = await held_router(stack)
        replica.fault = refuse
        async with openai.AsyncOpenAI(
            base_url=f"{router.url}/v1", api_key="-", max_retries=0
        ) as sdk:
            with pytest.raises(error):
                await sdk.chat.completions.create(**chat(1, stream=True))
        assert await router.metric("hold_seconds_sum") > 299

    @pytest.mark.parametrize(
        ("status", "failures", "tries", "is_served"),
        [(503, 2, 3, True), (429, 1, 2, True), (503, 9, 3, False), (400, 9, 1, False)],
    )
    async def test_after_a_keep_alive_the_router_retries_as_the_sdk_would_have(
        self, stack, status, failures, tries, is_served
    ):
        async def fail_at_first(request):
            if len(replica.seen) == failures:
                replica.fault = None
            return web.json_response({"error": {"message": "not now"}}, status=status)

        replica, router = await held_router(stack)
        replica.fault = fail_at_first
        body = (await router.post(chat(1, stream=True), headers=PYTHON | PROXY)).body
        assert len(replica.seen) == tries and body.startswith(KEEP_ALIVE)
        assert (b"[DONE]" in body, b"not now" in body) == (is_served, not is_served)
        await router.settled()

    async def test_keep_alives_go_on_while_the_engine_queues_and_stop_at_its_answer(self, stack):
        async def slowly(request):
            await asyncio.sleep(20)
            await (response := await open_stream(request)).write(TOKEN)
            await asyncio.sleep(20)
            await response.write(b"data: [DONE]\n\n")
            return response

        replica, router = await held_router(stack, queue={"max_hold_s": 1})
        replica.fault = slowly
        reply = await router.post(chat(1, stream=True))
        assert reply.body == KEEP_ALIVE + TOKEN + b"data: [DONE]\n\n"

    @pytest.mark.parametrize(("words", "max_tokens"), [(3000, 1), (1000, 1500)])
    async def test_a_request_that_is_too_long_is_refused_at_once(self, stack, words, max_tokens):
        _, router = await held_router(stack, replica={"context": 2048})
        await until(lambda: router.app.fleet.models[MODEL].tokenizer)
        body = chat(text_of(1, words), max_tokens=max_tokens, stream=True)
        reply, seconds = await timed(router, body, PYTHON | PROXY)
        assert reply.status == 400 and seconds < 1

    async def test_a_hang_up_shortens_that_conversations_holds_and_no_others(self, stack):
        _, router = await held_router(stack)
        turns = "rules", 1, "one", 2
        await hang_up(router, chat(*turns), 40, PYTHON)
        bodies = chat(*turns), chat(*turns, "two", 3), chat("rules", 1, "one", 4)
        replies = await asyncio.gather(*(timed(router, body, PYTHON) for body in bodies))
        assert [round(seconds) for _, seconds in replies] == [20, 20, 300]

    @pytest.mark.parametrize(("second_s", "hold_s"), [(60, 30), (70, 300)], ids=["timer", "people"])
    async def test_two_hang_ups_after_the_same_wait_are_a_proxys(self, stack, second_s, hold_s):
        _, router = await held_router(stack)
        await hang_up(router, chat(1), 60, PYTHON)
        await hang_up(router, chat(2), second_s, PYTHON)
        (_, whole_s), (stream, stream_s), (_, other_s) = await asyncio.gather(
            timed(router, chat(3), PYTHON),
            timed(router, chat(4, stream=True), PYTHON),
            timed(router, chat(5), PYTHON | {"User-Agent": "another"}),
        )
        assert [round(s) for s in (whole_s, stream_s, other_s)] == [hold_s, 300, 300]
        assert (KEEP_ALIVE in stream.body) == (hold_s == 30)

    async def test_a_job_that_is_stopped_teaches_nothing(self, stack):
        _, router = await held_router(stack)
        await asyncio.gather(*(hang_up(router, chat(n), 10, PYTHON) for n in range(4)))
        assert round((await timed(router, chat(9), PYTHON))[1]) == 300

    @pytest.mark.parametrize("queue", [{}, {"max_wait_s": 10}])
    async def test_each_tenant_has_its_own_bounds(self, stack, queue):
        tenants = [TENANTS[0] | {"max_wait_s": 8}, TENANTS[1] | {"max_hold_s": 200}]
        tenants.append({"name": "chat", "api_keys": ["chat-key"], "max_hold_s": 0})
        _, router = await held_router(stack, tenants=tenants, queue=queue)
        names = "acme", "bolt", "chat"
        replies = await asyncio.gather(*(timed(router, chat(1), PYTHON | key(n)) for n in names))
        assert [(reply.status, round(s)) for reply, s in replies] == [
            (200, 4),
            (200, 200),
            (200, 0),
        ]

    async def test_a_held_request_whose_body_is_dropped_is_refused_at_once(self, stack):
        limits = {"body_bytes": 40_000, "buffered_bytes": 40_000}
        _, router = await held_router(stack, tenants=TENANTS, limits=limits)
        large = asyncio.create_task(timed(router, chat(1, padding="x" * 35_000), key("acme")))
        await until(lambda: router.waiting("no_room"))
        assert (await router.post(chat(2, padding="x" * 9000), headers=key("bolt"))).status == 200
        reply, seconds = await large
        assert reply.json["error"]["code"] == "buffers_full" and seconds < 1


async def saturated(stack, seconds, **config):
    """A router whose one replica is taken up for that long."""
    replica = await stack.replica(prefill_tokens_per_s=4000 / seconds, batch_tokens=100)
    router = await stack.router([replica], health={"interval_s": 1}, **config)
    busy = asyncio.create_task(
        router.post(chat(text_of(0, 4000), stream=True), headers=key("acme"))
    )
    stack.callback(busy.cancel)
    await until(lambda: router.load()[0])
    router.app.placer._deadlines.clear()  # it expects an engine of a usual speed
    return replica, router


async def test_a_queued_stream_is_kept_alive(stack):
    _, router = await saturated(stack, 65, queue={"max_wait_s": 600})
    timeout = aiohttp.ClientTimeout(sock_read=16)
    async with stack.http.post(
        router.url + CHAT, json=chat(1, stream=True), timeout=timeout
    ) as reply:
        assert (await reply.read()).startswith(KEEP_ALIVE * 4)
    assert await router.metric("queue_wait_seconds_sum") > 60


async def test_an_sdk_that_has_been_told_200_gets_the_tries_that_it_would_have_made(stack):
    _, router = await saturated(stack, 50, queue={"max_wait_s": 20})
    sdk, other = await asyncio.gather(
        router.post(chat(1, stream=True), headers=PYTHON | PROXY), router.post(chat(2, stream=True))
    )
    assert b"[DONE]" in sdk.body and b"queue_timeout" in other.body


async def test_a_retry_keeps_its_place_in_line(stack):
    replica, router = await saturated(stack, 60, queue={"max_wait_s": 600})
    first = asyncio.create_task(hang_up(router, chat(1, user="first"), 20))
    await asyncio.sleep(10)
    second = asyncio.create_task(router.post(chat(2, user="second")))
    await first
    await asyncio.gather(router.post(chat(1, user="first")), second)
    assert [b"first" in body for *_, body in replica.seen[-2:]] == [True, False]


@pytest.mark.skipif(not hasattr(socket, "TCP_KEEPIDLE"), reason="Linux only")
async def test_tcp_probes_keep_a_silent_connection_known_to_balancers(stack):
    _, router = await held_router(stack)
    await router.post(chat(1))
    (connection,) = router.app._api.connections
    accepted = connection.transport.get_extra_info("socket")
    assert accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) < 60


@pytest.mark.slow
async def test_agents_that_do_not_stream_gain_as_much_as_those_that_do(stack):
    async def turns(streams, **queue):
        replica = await stack.replica(cache_tokens=20_000, prefill_tokens_per_s=2000, step_s=0.05)
        router, answered = await stack.router([replica], health={"interval_s": 1}, queue=queue), []
        loop = ClosedLoop(14, coding_task(Size(0, 1200, 6), (14, 26)), 600)

        async def agent(number):
            for step in loop.steps(number):
                await asyncio.sleep(step.wait_s)
                body = step.request.body() | {"model": MODEL, "stream": streams}
                answered.append((await router.post(body, headers=PYTHON)).status)

        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*map(agent, range(loop.agents))), loop.seconds)
        return answered.count(200)

    unheld, streamed, whole = await asyncio.gather(
        turns(True, max_hold_s=0), turns(True), turns(False)
    )
    assert streamed > 1.5 * unheld and whole - unheld > 0.9 * (streamed - unheld)
