"""The router's own resources are shared fairly, and every reply ends in a way that shows."""

import asyncio
import json

import pytest
from aiohttp import web

from router.lab.workloads.words import text_of
from tests.rig.faults import cut_long_json
from tests.rig.packers import PACKERS
from tests.rig.stack import CHAT, TENANTS, TOKEN, chat, key, open_stream, until

LIMITS = {"body_bytes": 100_000, "buffered_bytes": 200_000}


@pytest.fixture
async def replica(stack):
    return await stack.replica()


@pytest.mark.parametrize("stream", [False, True], ids=["generating", "queued"])
async def test_room_for_bodies_comes_from_the_tenant_who_holds_it(stack, replica, stream):
    router = await stack.router([replica], tenants=TENANTS, limits=LIMITS)
    go_on = asyncio.Event()

    async def slow(request):
        await go_on.wait()
        return web.json_response({})

    def send(tenant, seed):
        body = chat(text_of(seed, 3000), stream=stream)
        body["padding"] = "x" * (45_000 - len(json.dumps(body)))
        return asyncio.create_task(router.post(body, headers=key(tenant)))

    replica.fault, buffers = slow, router.app.decider.buffers
    held = [send("acme", n) for n in range(4)]
    await until(lambda: buffers.bytes > 180_000)
    assert (await send("acme", 5)).json["error"]["code"] == "buffers_full"
    others = [send("bolt", n) for n in range(2)]
    await until(
        lambda: router.app.decider.limits.in_flight >= 5 and buffers._bytes_of["bolt"] > 90_000
    )
    assert buffers.bytes <= LIMITS["buffered_bytes"]
    go_on.set()
    assert [reply.status for reply in await asyncio.gather(*others)] == [200, 200]
    assert [reply.status for reply in await asyncio.gather(*held)].count(200) >= 4 - stream
    await router.settled()


async def test_with_no_tenants_bodies_that_were_sent_make_room_for_more(stack):
    router = await stack.router([replica := await stack.replica(step_s=0.02)], limits=LIMITS)
    calls = []
    for n in range(8):
        calls.append(asyncio.create_task(router.post(chat(n, max_tokens=50, pad="x" * 45_000))))
        await until(lambda: len(replica.seen) == len(calls))
    assert {reply.status for reply in await asyncio.gather(*calls)} == {200}


@pytest.mark.parametrize("name", PACKERS)
async def test_compressed_bodies_are_served_within_the_limit(stack, replica, name):
    router, compress = await stack.router([replica], limits=LIMITS), PACKERS[name]
    headers = {"Content-Encoding": name.split()[0]}
    body = json.dumps(chat(1)).encode()
    assert (await router.post(compress(body), headers=headers)).status == 200
    assert replica.seen[-1][2] == body
    assert (await router.post(compress(b" " * (8 << 20)), headers=headers)).status == 413


@pytest.mark.parametrize("name", ["gzip", "deflate", "zstd", "br", "compress", "gzip, br"])
async def test_a_body_that_cannot_be_decoded_gets_the_apis_error_and_a_log_line(
    stack, replica, caplog, name
):
    router = await stack.router([replica])
    reply = await router.post(b"\x1f\x9d\x90 not that", "/v1/messages", {"Content-Encoding": name})
    assert (reply.status, reply.json["type"]) == (400, "error")
    assert "Content-Encoding" in reply.json["error"]["message"]
    assert await router.metric("errors_total", code="bad_body") == 1


@pytest.mark.parametrize("echoes", [False, True])
async def test_a_long_error_arrives_whole_unless_it_quotes_the_salt(stack, replica, echoes):
    async def refuse(request):
        message = "x" * (3 << 20) + (await request.json())["cache_salt"] * echoes
        return web.json_response({"error": {"message": message}}, status=400)

    router = await stack.router([replica], tenants=TENANTS)
    replica.fault = refuse
    reply = await router.post(chat(1), headers=key("acme"))
    message = reply.json["error"]["message"]
    assert reply.status == 400 and ("echoed" in message if echoes else len(message) == 3 << 20)


async def test_requests_that_do_not_run_the_model_leave_nothing_behind(stack, replica):
    router = await stack.router([replica])
    created = await router.post({"input": "air", "max_output_tokens": 200}, "/v1/responses")
    held = await router.metric("replica_cache_held_tokens")
    for _ in range(20):
        assert (await router.get(f"/v1/responses/{created.json['id']}")).status == 200
        await router.post({"prompt": "air"}, "/tokenize")
    assert await router.metric("replica_cache_held_tokens") == held
    assert len(router.app.placer._deadlines) <= 1


async def http_1_0(router, body):
    reader, writer = await asyncio.open_connection("127.0.0.1", router.app.port)
    data = json.dumps(body).encode()
    head = f"POST {CHAT} HTTP/1.0\r\nConnection: keep-alive\r\nContent-Length: {len(data)}\r\n\r\n"
    writer.write(head.encode() + data)
    try:
        async with asyncio.timeout(10):
            return await reader.read()
    finally:
        writer.close()


@pytest.mark.parametrize("is_cut", [False, True])
async def test_a_stream_to_http_1_0_ends_with_the_connection(stack, replica, is_cut):
    async def answer(request):
        response = await open_stream(request)
        await response.write(TOKEN)
        await asyncio.sleep(0.05)
        if is_cut:
            request.transport.abort()
        return response

    router = await stack.router([replica])
    replica.fault = answer
    assert (b"stream_cut" in await http_1_0(router, chat(1, stream=True))) == is_cut


async def test_a_long_json_reply_that_is_cut_resets_an_http_1_0_client(stack, replica):
    router = await stack.router([replica])
    replica.fault = cut_long_json
    with pytest.raises(ConnectionResetError):
        await http_1_0(router, chat(1))
