import asyncio
import gzip
import json

import pytest
from aiohttp import web
from yarl import URL

from router.api.routes import ROUTES
from router.lab.processes import free_ports, local_url
from tests.rig.stack import CHAT, TENANTS, TOKEN, chat, key, open_stream, until


async def ok(request):
    return web.json_response({})


@pytest.fixture
async def replica(stack):
    return await stack.replica()


@pytest.fixture
async def router(stack, replica):
    return await stack.router([replica])


async def test_invented_fields_big_integers_and_key_order_arrive_intact(stack, replica, router):
    fields = f'"invented": [1.10, 1e400], "seed": {2**70}, "schema": {{"z": 1, "a": 2, "m": 3}}'
    body = f'{{{fields}, "messages": [{{"role": "user", "content": "air"}}]}}'.encode()
    assert (await router.post(body)).status == 200
    assert replica.seen[-1][2] == body

    salting = await stack.router([replica], tenants=TENANTS)
    assert (await salting.post(body, headers=key("acme"))).status == 200
    arrived = replica.seen[-1][2]
    assert list(json.loads(arrived)) == ["invented", "seed", "schema", "messages", "cache_salt"]
    assert all(
        part in arrived for part in (b"[1.10, 1e400]", b"%d" % 2**70, b'{"z": 1, "a": 2, "m": 3}')
    )


@pytest.mark.parametrize(
    "path",
    [path for path, route in ROUTES.items() if route.method == "POST" and not route.takes_form],
)
async def test_each_allowed_route_reaches_the_replica(replica, router, path):
    replica.fault = ok
    assert (await router.post({}, f"{path}?beta=true")).status == 200
    assert replica.seen[-1][0] == f"{path}?beta=true"


async def test_every_other_route_is_404(stack, replica, router):
    replica.fault = ok
    for path in (
        "/scale_elastic_ep", "/v1/load_lora_adapter", "/metrics", "/invocations", "/load",
        "/v1/completions/", "/v1/%63ompletions", "/v1/responses/render", "/v1/responses/%2e%2e/cancel",
        "/v1/responses/..%2f..%2fsleep/cancel", "/v1/responses/../cancel",
    ):  # fmt: skip
        async with stack.http.post(URL(router.url + path, encoded=True), json={}) as reply:
            assert reply.status == 404, path
    assert (await router.get(CHAT)).status == 405
    assert not replica.seen


async def test_a_9_mib_image_passes_and_one_over_the_limit_is_413(stack, replica):
    router = await stack.router([replica], limits={"body_bytes": 10 << 20})

    def with_image(mib):
        url = "data:image/png;base64," + "A" * (mib << 20)
        return json.dumps(
            chat("")
            | {
                "messages": [
                    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
                ]
            }
        ).encode()

    async def in_chunks(data):
        yield data

    assert (await router.post(in_chunks(with_image(9)))).status == 200
    assert replica.seen[-1][2] == with_image(9)
    packed = {"Content-Encoding": "gzip"}
    for body, headers in (
        (in_chunks(with_image(11)), None),
        (gzip.compress(with_image(11)), packed),
    ):
        reply = await router.post(body, headers=headers)
        assert (reply.status, reply.json["error"]["code"]) == (413, "body_too_large")
    await router.settled()


@pytest.mark.parametrize(
    ("answer", "status"), [(b"HTTP/1.1 413 No\r\nContent-Length: 2\r\n\r\n{}", 413), (None, 502)]
)
async def test_a_replica_may_answer_or_hang_up_without_reading_a_large_body(
    replica, router, monkeypatch, answer, status
):
    async def interrupt(request):
        request.transport.pause_reading()
        await asyncio.sleep(0.2)
        request.transport.write(answer) if answer else request.transport.abort()
        await asyncio.Future()

    with monkeypatch.context() as patch:
        patch.setattr(web.BaseRequest, "read", interrupt)
        async with asyncio.timeout(30):
            assert (await router.post(chat(1, padding="x" * (32 << 20)))).status == status
    async with asyncio.timeout(30):
        assert (await router.post(chat(1))).status == 200


async def test_a_compressed_body_arrives_plain(replica, router):
    body = json.dumps(chat(1)).encode()
    assert (
        await router.post(gzip.compress(body), headers={"Content-Encoding": "gzip"})
    ).status == 200
    _, headers, arrived = replica.seen[-1]
    assert arrived == body and "Content-Encoding" not in headers


async def test_each_chunk_is_relayed_before_the_next_exists(stack, replica, router):
    client_has_first = asyncio.Event()

    async def withhold(request):
        response = await open_stream(request)
        await response.write(TOKEN)
        await client_has_first.wait()
        await response.write(b"data: [DONE]\n\n")
        return response

    replica.fault = withhold
    async with (
        asyncio.timeout(10),
        stack.http.post(router.url + CHAT, json=chat(1, stream=True)) as reply,
    ):
        assert await reply.content.readexactly(len(TOKEN)) == TOKEN
        client_has_first.set()
        assert await reply.read() == b"data: [DONE]\n\n"


async def test_500_streams_all_reach_replicas(stack):
    replicas, done = await stack.replicas(2), asyncio.Event()

    async def hold(request):
        response = await open_stream(request)
        await response.write(TOKEN)
        await done.wait()
        return response

    router = await stack.router(replicas)
    for replica in replicas:
        replica.fault = hold
    calls = asyncio.gather(*(router.post(chat(n, stream=True)) for n in range(500)))
    await until(lambda: sum(replica.open_requests for replica in replicas) == 500, seconds=60)
    done.set()
    assert {reply.status for reply in await calls} == {200}
    await router.settled()


@pytest.mark.parametrize("moment", ["before headers", "mid-stream", "in a retry", "not streaming"])
async def test_a_hang_up_closes_the_upstream_call_and_frees_its_load(stack, moment):
    replicas, hanging = await stack.replicas(2), asyncio.Event()

    async def hang(request):
        if moment == "in a retry" and sum(len(replica.seen) for replica in replicas) == 1:
            raise web.HTTPServiceUnavailable
        if moment == "mid-stream":
            await (await open_stream(request)).write(TOKEN)
        hanging.set()
        await asyncio.Future()

    router = await stack.router(replicas)
    for replica in replicas:
        replica.fault = hang
    call = asyncio.create_task(router.post(chat(1, stream=moment != "not streaming")))
    await hanging.wait()
    await asyncio.sleep(0.05)
    assert router.load()[0] == 1
    call.cancel()
    await until(lambda: not any(replica.open_requests for replica in replicas))
    await router.settled()
    assert await router.metric("requests_total", status="499") == 1


async def test_a_connection_closed_as_it_is_reused_fails_no_request(replica, router):
    """The race with an idle timeout, made certain: every second use of a connection is dropped."""
    used = []

    async def close_if_reused(request):
        if request.transport in used:
            request.transport.abort()
        used.append(request.transport)
        return web.json_response({})

    replica.fault = close_if_reused
    assert [(await router.post(chat(n))).status for n in range(20)] == [200] * 20
    assert len(replica.seen) == 39
    assert router.state(replica) == "up" and await router.metric("retries_total") == 0


async def test_requests_sent_around_a_1_s_idle_timeout_all_succeed(stack):
    async def around(pause):
        replica = await stack.replica()
        router = await stack.router([replica], health={"interval_s": 1})

        async def close_when_idle(request):
            asyncio.get_running_loop().call_later(1, request.transport.close)
            return web.json_response({})

        replica.fault = close_when_idle
        first = await router.post(chat(1))
        await asyncio.sleep(pause)
        return first.status, (await router.post(chat(1))).status

    pauses = (0.99, 0.995, 0.998, 1, 1.005)
    assert set(await asyncio.gather(*map(around, pauses))) == {(200, 200)}


async def test_hop_by_hop_headers_stop_here_and_others_cross(replica, router):
    async def answer(request):
        return web.json_response({}, headers={"Connection": "X-Hop", "X-Hop": "1", "X-Kept": "2"})

    replica.fault = answer
    sent = {"Connection": "X-Own", "X-Own": "1", "Proxy-Authorization": "p", "Authorization": "Bearer k",
            "traceparent": "00-1-2-01", "X-Request-Id": "mine"}  # fmt: skip
    reply = await router.post(chat(1, cache_salt="own"), headers=sent)
    _, arrived, body = replica.seen[-1]
    assert not {"X-Own", "Proxy-Authorization", "Connection"} & set(arrived)
    assert all(
        arrived[name] == sent[name] for name in ("Authorization", "traceparent", "X-Request-Id")
    )
    assert json.loads(body)["cache_salt"] == "own"
    assert "X-Hop" not in reply.headers
    assert (reply.headers["X-Kept"], reply.headers["X-Request-Id"]) == ("2", "mine")

    reply = await router.post(chat(1), headers={"X-Request-Id": 'a b" level=error'})
    assert (
        reply.headers["X-Request-Id"] == replica.seen[-1][1]["X-Request-Id"] != 'a b" level=error'
    )


@pytest.mark.parametrize(
    ("version", "header", "replies"),
    [(b"1.1", b"Accept: */*", 2), (b"1.1", b"Connection: close", 1), (b"1.0", b"Accept: */*", 1)],
)
async def test_a_connection_is_kept_only_if_the_client_wants(router, version, header, replies):
    body = json.dumps(chat(1)).encode()
    request = b"POST %b HTTP/%b\r\nHost: a\r\n%b\r\nContent-Length: %d\r\n\r\n%b"
    reader, writer = await asyncio.open_connection("127.0.0.1", router.app.port)
    async with asyncio.timeout(10):
        for _ in range(replies):
            writer.write(request % (CHAT.encode(), version, header, len(body), body))
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/%b 200 OK" % version) and head.count(b"Date: ") == 1
            length = int(head.partition(b"Content-Length: ")[2].split()[0])
            assert json.loads(await reader.readexactly(length))["choices"]
        assert replies == 2 or await reader.read() == b""
    writer.close()


async def test_decision_headers_are_off_by_default(stack, replica):
    router = await stack.router([replica], decision_headers=None)
    assert (await router.post(chat(1))).replica is None


async def test_errors_take_the_shape_of_the_api_called(router):
    reply = await router.post(b"{nope")
    assert reply.status == 400 and "not valid JSON" in reply.json["error"]["message"]
    reply = await router.post(chat(1, model="nope"), "/v1/messages")
    assert (reply.status, reply.json["type"], reply.json["error"]["type"]) == (
        404,
        "error",
        "not_found_error",
    )
    assert "`nope` does not exist. Served here: simulated" in reply.json["error"]["message"]


async def test_the_router_may_start_before_its_replicas(stack):
    (port,) = free_ports(1)
    router = await stack.router([local_url(port)], ready=False)
    reply = await router.post(chat(1))
    assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
    assert [(await router.admin(path)).status for path in ("/healthz", "/readyz")] == [200, 503]
    await stack.replica(port)
    await until(lambda: not router.app.why_unready())
    assert (await router.post(chat(1))).status == (await router.admin("/readyz")).status == 200


async def test_a_replica_that_refuses_is_skipped_and_then_brought_back(stack):
    replicas = await stack.replicas(2)
    router = await stack.router(replicas, policy="round-robin", health={"interval_s": 0.5})
    await replicas[0].stop()
    assert {(await router.post(chat(n))).replica for n in range(4)} == {replicas[1].name}
    assert (
        router.app.placer.occupancy.tokens_held(router.app.placer.replicas[replicas[0].name]) == 0
    )
    back = await stack.replica(replicas[0].port)
    await until(lambda: router.state(back) == "up")
    assert len({(await router.post(chat(n))).replica for n in range(4)}) == 2


async def test_models_and_adapters_go_only_to_replicas_that_serve_them(stack):
    plain, tuned = await stack.replica(), await stack.replica(adapters=["lora"])
    other = await stack.replica(model="other")
    router = await stack.router([plain, tuned, other])
    listed = (await router.get("/v1/models")).json["data"]
    assert [card["id"] for card in listed] == ["simulated", "lora", "other"]
    for model, expected in (("simulated", {plain, tuned}), ("lora", {tuned}), ("other", {other})):
        served = {(await router.post(chat(n, model=model))).replica for n in range(30)}
        assert served == {replica.name for replica in expected}
    assert (await router.post(chat(1, model=None))).status == 400


async def test_a_long_prompt_avoids_a_replica_whose_context_is_too_short(stack):
    small, large = await stack.replica(cache_tokens=128), await stack.replica()
    router = await stack.router([small, large], policy="round-robin")
    assert {(await router.post(chat(n))).replica for n in range(4)} == {large.name}


async def test_replicas_that_hide_their_models_serve_callers_who_hold_the_key(stack):
    async def guarded(request):
        if request.path.startswith("/v1") and request.headers.get("Authorization") != "Bearer k":
            return web.json_response({"error": "Unauthorized"}, status=401)
        return web.json_response({"data": []})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", guarded)
    router = await stack.router([await stack.serve(app)])
    assert (await router.post(chat(1), headers={"Authorization": "Bearer k"})).status == 200
    assert (await router.post(chat(1))).status == (await router.get("/v1/models")).status == 401


async def test_responses_prefill_is_released_at_the_first_token_not_the_first_chunk(
    stack, replica, router
):
    go_on = asyncio.Queue()

    async def respond(request):
        response = await open_stream(request)
        for event in (b"response.created", b"response.output_text.delta"):
            await response.write(b"event: %b\ndata: {}\n\n" % event)
            await go_on.get()
        return response

    replica.fault = respond
    async with stack.http.post(
        f"{router.url}/v1/responses", json={"input": "air " * 99, "stream": True}
    ) as reply:
        await reply.content.readuntil(b"\n\n")
        assert router.load()[1] > 99
        go_on.put_nowait(None)
        await reply.content.readuntil(b"\n\n")
        assert router.load()[:2] == (1, 0)
