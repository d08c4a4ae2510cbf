"""Requests through real Envoy, which asks the picker over TLS."""

import asyncio
import gzip
import json

import aiohttp
import anthropic
import openai
from aiohttp import web

from router.lab.engine.replica import MODEL
from router.picker.call import Call
from tests.decision.test_holding import crowd
from tests.rig.envoy import SUBSET_HEADER
from tests.rig.packers import PACKERS
from tests.rig.stack import CHAT, TENANTS, TOKEN, chat, key, open_stream, until


def subset(*replicas):
    return {SUBSET_HEADER: json.dumps([replica.name for replica in replicas])}


def requests_of(replica):
    return [seen for seen in replica.seen if "X-Request-Id" in seen[1]]


async def test_each_conversation_goes_to_the_replica_that_has_cached_it(gateway):
    replicas = await gateway.replicas(3)
    router = await gateway.router(replicas)
    firsts = [await router.post(chat(n)) for n in range(12)]
    forged = {"x-gateway-destination-endpoint": replicas[0].name}
    seconds = [await router.post(chat(n), headers=forged) for n in range(12)]
    assert len({reply.replica for reply in firsts}) > 1
    assert {(reply.reason, reply.predicted, reply.cached) for reply in seconds} == {
        ("warm", 192, 192)
    }
    for replica in replicas:
        for _, headers, _ in requests_of(replica):
            listed = headers["x-gateway-destination-endpoint"].split(",")
            assert listed[0] == replica.name and len(set(listed)) == 3
    assert await router.metric("checked_tokens_total", kind="actual") == 12 * 192
    await router.settled()


async def test_the_official_sdks_work_and_their_usage_is_logged(gateway, tmp_path):
    log = tmp_path / "usage.jsonl"
    router = await gateway.router(await gateway.replicas(2), tenants=TENANTS, usage_log=str(log))
    sdk = openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="acme-key", max_retries=0)
    claude = anthropic.AsyncAnthropic(base_url=router.url, api_key="bolt-key", max_retries=0)
    turns = chat(1, max_tokens=7)
    assert [model.id async for model in sdk.models.list()] == [MODEL]
    whole = await sdk.chat.completions.create(**turns)
    chunks = [chunk async for chunk in await sdk.chat.completions.create(**turns, stream=True)]
    assert all(chunk.choices for chunk in chunks), "the client did not ask for usage"
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    async with claude.messages.stream(**turns) as stream:
        assert await stream.get_final_text() == text == whole.choices[0].message.content
    stored = await sdk.responses.create(model=MODEL, input="air", max_output_tokens=7)
    assert (await sdk.responses.retrieve(stored.id)).id == stored.id
    assert (await router.get(f"/v1/responses/{stored.id}", key("bolt"))).status == 404
    assert await router.metric("first_token_seconds_count") == 2
    await router.settled()
    await router.stop()
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    used = [
        (u["tenant"], u["prompt_tokens"], u["output_tokens"]) for u in lines if u["output_tokens"]
    ]
    tokens = whole.usage.prompt_tokens
    assert used[:3] == [("acme", tokens, 7), ("acme", tokens, 7), ("bolt", tokens, 7)]


async def test_tenants_get_their_own_salts_and_their_credentials_go_no_further(gateway):
    (replica,) = await gateway.replicas(1)
    router = await gateway.router([replica], tenants=TENANTS, upstream_api_key="routers-own")
    body = chat(1, cache_salt="agreed", priority=-5)
    extra = {"Cookie": "a=b", "X-Api-Key": "other", "X-data-parallel-rank": "0", "Origin": "o"}
    replies = [await router.post(body, headers=key(t) | extra) for t in ("acme", "bolt", "acme")]
    assert [reply.cached for reply in replies] == [0, 0, 192]
    _, headers, sent = replica.seen[-1]
    assert json.loads(sent)["cache_salt"] != "agreed" and b"priority" not in sent
    assert headers["Authorization"] == "Bearer routers-own"
    assert [name for name in extra if name in headers] == ["Origin"]
    assert headers["X-Request-Id"] == replies[-1].headers["X-Request-Id"]


async def test_aliases_and_limits_apply_and_the_sdks_are_told_what_is_left(gateway):
    (replica,) = await gateway.replicas(1)
    tenants = [{**TENANTS[0], "requests_per_minute": 2}]
    router = await gateway.router([replica], tenants=tenants, aliases={"claude-*": MODEL})
    body = chat(1, model="claude-any")
    first, _, third = [await router.post(body, headers=key("acme")) for _ in range(3)]
    assert json.loads(replica.seen[-1][2])["model"] == MODEL
    assert (first.status, first.headers["x-ratelimit-remaining-requests"]) == (200, "1")
    assert third.status == 429 and int(third.headers["Retry-After"]) > 1


async def test_probes_cors_and_the_operators_routes_are_as_in_the_proxy(gateway):
    (replica,) = await gateway.replicas(1)
    ours, other = {"Origin": "https://app.example"}, {"Origin": "https://other.example"}
    config = {"cors_origins": [ours["Origin"]], "pass_routes": ["GET /load"]}
    router = await gateway.router([replica], **config)

    async def for_anyone(request):
        return web.json_response({}, headers={"Access-Control-Allow-Origin": "*"})

    replica.fault = for_anyone
    assert (await router.get("/health")).status == 200 and not replica.seen
    assert (await router.post(None, "/v1/models", method="HEAD")).status == 200
    asking = ours | {"Access-Control-Request-Method": "POST"}
    replies = [
        await router.post(None, CHAT, asking, "OPTIONS"),
        await router.post(b"{", headers=ours),
        await router.get("/load", ours),
        await router.get("/load", other),
    ]
    assert [reply.status for reply in replies] == [204, 400, 200, 200]
    allowed = [reply.headers.get("Access-Control-Allow-Origin") for reply in replies]
    assert allowed == [ours["Origin"]] * 3 + [None]


async def test_an_audio_form_keeps_its_parts(gateway):
    (replica,) = await gateway.replicas(1)
    router = await gateway.router([replica])

    async def echo(request):
        boundary = request.headers["Content-Type"].partition("boundary=")[2].encode()
        return web.json_response({"parts": (await request.read()).count(b"--" + boundary) - 1})

    replica.fault = echo
    form = aiohttp.FormData({"model": MODEL})
    form.add_field("file", b"RIFF\0\xff", filename="a.wav")
    assert (await router.post(form, "/v1/audio/transcriptions")).json == {"parts": 2}


async def test_refusals_come_in_the_shape_of_the_api_and_reach_no_replica(gateway):
    (replica,) = await gateway.replicas(1)
    router = await gateway.router([replica], tenants=TENANTS, limits={"body_bytes": 100_000})
    acme = key("acme")
    for body, path, headers, status, code in (
        (chat(1), CHAT, {}, 401, "invalid_api_key"),
        (chat(1), "/reset_prefix_cache", acme, 404, "unknown_route"),
        (chat(1), "/v1/models", acme, 405, "wrong_method"),
        (b"{", CHAT, acme, 400, "bad_body"),
        (b"", CHAT, acme, 400, "bad_body"),
        (b"plain", CHAT, acme | {"Content-Encoding": "gzip"}, 400, "bad_body"),
        (chat("x" * 200_000), CHAT, acme, 413, "body_too_large"),
        (gzip.compress(b" " * 10**7), CHAT, acme | {"Content-Encoding": "gzip"}, 413, "body_too_large"),
    ):  # fmt: skip
        reply = await router.post(body, path, headers)
        assert (reply.status, reply.json["error"]["code"]) == (status, code)
        assert reply.headers["Content-Type"] == "application/json"
    refused = await router.post(chat(1), "/v1/messages")
    assert refused.json["error"]["type"] == "authentication_error"
    assert refused.headers["WWW-Authenticate"] == "Bearer" and not requests_of(replica)
    await router.settled()


async def test_large_and_compressed_bodies_arrive_whole(gateway):
    (replica,) = await gateway.replicas(1)
    router = await gateway.router([replica])

    async def echo(request):
        return web.Response(body=await request.read(), content_type="application/json")

    replica.fault = echo
    body = json.dumps(chat(1, padding="é" * 200_000)).encode()
    for encoding, pack in ({"identity": bytes} | PACKERS).items():
        reply = await router.post(
            pack(body), f"{CHAT}?a=b", {"Content-Encoding": encoding.split()[0]}
        )
        assert reply.body == body, encoding
    assert replica.seen[-1][0] == f"{CHAT}?a=b"


async def test_a_prefix_that_the_gateway_takes_off_later_is_no_part_of_the_route(stack, own_envoy):
    replica, picker = await stack.replica(), {"port": 0, "path_prefixes": ["/a", "/a/my-model/"]}
    router = await stack.router([replica], picker=picker, tenants=TENANTS)
    router, _ = own_envoy(router, tls={}, stripped="/a/my-model")
    assert (await router.post(chat(1), f"/a/my-model{CHAT}", key("acme"))).status == 200
    assert replica.seen[-1][0] == CHAT and b"cache_salt" in replica.seen[-1][2]
    for path in (f"/a/my-model2{CHAT}", "/a/my-model/reset_prefix_cache"):
        assert (await router.post(chat(1), path, key("acme"))).json["error"][
            "code"
        ] == "unknown_route"


async def test_a_request_that_ends_in_trailers_is_served(stack, own_envoy):
    replica = await stack.replica()
    # With a retry policy, Envoy 1.40 sends such a body twice.
    router, _ = own_envoy(await stack.router([replica], picker={"port": 0}), tls={}, retries=False)
    body = json.dumps(chat(1)).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", router.url.rpartition(":")[2])
    head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n"
    writer.write(b"%b\r\n%x\r\n%b\r\n0\r\nChecksum: 1\r\n\r\n" % (head.encode(), len(body), body))
    assert b'"choices"' in await reader.read() and replica.seen[-1][2] == body
    writer.close()


async def test_the_gateways_subset_outweighs_the_cache(gateway):
    replicas = await gateway.replicas(3)
    router = await gateway.router(replicas)
    home = (await router.post(chat(1))).replica
    first, second = (replica for replica in replicas if replica.name != home)
    assert (await router.post(chat(1), headers=subset(first))).replica == first.name
    assert requests_of(first)[0][1]["x-gateway-destination-endpoint"] == first.name
    for listed in (subset(), {SUBSET_HEADER: '["192.0.2.1:8000", "nonsense"]'}):
        refused = await router.post(chat(1), headers=listed)
        assert (refused.status, refused.json["error"]["code"]) == (503, "no_replica")
    assert not requests_of(second)


async def test_a_prompt_is_remembered_on_the_fallback_that_served_it(gateway):
    replicas = await gateway.replicas(2)
    router = await gateway.router(replicas, health={"interval_s": 3600})
    home = (await router.post(chat(1))).replica
    dead, other = sorted(replicas, key=lambda replica: replica.name != home)
    await dead.stop()
    moved = await router.post(chat(1))
    assert other.seen[-1][1]["x-gateway-destination-endpoint"] == f"{dead.name},{other.name}"
    assert (moved.status, moved.replica, moved.predicted) == (200, other.name, 0)
    again = await router.post(chat(1), headers=subset(other))
    assert again.predicted == again.cached == 192
    await router.settled()


async def test_each_data_parallel_rank_is_named_in_a_header(gateway):
    (replica,) = await gateway.replicas(1, engines=2)
    router = await gateway.router([replica])
    await until(lambda: len(router.app.placer.replicas) == 2)
    for n in range(12):
        assert [(await router.post(chat(n))).cached for _ in range(2)] == [0, 192]
    assert {seen[1]["X-data-parallel-rank"] for seen in requests_of(replica)} == {"0", "1"}


async def test_a_stream_is_not_buffered_and_a_hang_up_frees_its_replica(gateway):
    (replica,) = await gateway.replicas(1)
    router = await gateway.router([replica])

    async def one_token(request):
        await (await open_stream(request)).write(TOKEN)
        await asyncio.Future()

    replica.fault = one_token
    async with router.http.post(router.url + CHAT, json=chat(1, stream=True)) as reply:
        assert await reply.content.readexactly(len(TOKEN)) == TOKEN
        assert router.load()[:2] == (1, 0)
    await router.settled()
    await until(lambda: not replica.open_requests)
    assert await router.metric("requests_total", status="499") == 1


async def test_the_queue_orders_sheds_and_forgets_clients_that_leave(gateway):
    (replica,) = await gateway.replicas(1)
    router = await gateway.router(
        [replica], queue={"backlog_s": 0, "max_requests": 2, "max_wait_s": 60}
    )
    go = asyncio.Event()

    async def when_told(request):
        await go.wait()
        await (stream := await open_stream(request)).write(TOKEN)
        return stream

    def send(seed):
        return asyncio.create_task(router.post(chat(*range(seed, seed + 15), stream=True)))

    replica.fault, queue = when_told, router.app.scheduler.queue
    running = send(0)
    await until(lambda: replica.seen)
    waiting, leaving = send(100), send(200)
    await until(lambda: len(queue) == 2)
    leaving.cancel()
    await until(lambda: len(queue) == 1)
    done, left = await asyncio.wait([waiting, send(300), send(400)], return_when="FIRST_COMPLETED")
    shed = done.pop().result()
    assert (shed.status, shed.headers["Retry-After"], len(replica.seen)) == (429, "1", 1)
    go.set()
    assert [reply.body for reply in await asyncio.gather(running, *left)] == [TOKEN] * 3
    await router.settled()


async def test_an_agents_turn_is_held_while_the_caches_are_full(gateway, long_pauses):
    router = await gateway.router(await gateway.replicas(1, cache_tokens=4096))
    *_, held = await crowd([router])
    router.app.scheduler.stop_holding(asyncio.get_running_loop().time())
    assert (await held).status == 200
    await router.settled()


async def test_a_replicas_errors_pass_unless_they_show_a_secret(gateway):
    (replica,) = await gateway.replicas(1)
    router = await gateway.router([replica], tenants=TENANTS)

    async def answered(status, text=None):
        async def fault(request):
            return web.json_response({"error": text or await request.text()}, status=status)

        replica.fault = fault
        return await router.post(chat(1), headers=key("acme"))

    plain, echo = await answered(400, "too long"), await answered(400)
    assert (plain.status, plain.json) == (400, {"error": "too long"})
    assert (echo.status, echo.json["error"]["code"]) == (400, "echo_withheld")
    assert (await answered(401, "Unauthorized")).json["error"]["code"] == "upstream_key"
    assert (await answered(503, "busy")).headers["Retry-After"] == "1"
    replica.fault = None
    unknown = await router.post(chat(1, model="nobody's"), headers=key("acme"))
    assert (unknown.status, unknown.json["error"]["code"]) == (404, "model_not_found")
    assert (await router.post(chat(1), headers=key("acme"))).predicted == 0
    await router.settled()


async def test_a_stream_that_shows_the_salt_is_cut(gateway):
    (replica,) = await gateway.replicas(1)
    router = await gateway.router([replica], tenants=TENANTS)

    async def echo(request):
        await (await open_stream(request)).write(b"data: %b\n\n" % await request.read())
        await asyncio.Future()

    replica.fault = echo
    reply = await router.post(chat(1, stream=True), headers=key("acme"))
    assert b"echo_withheld" in reply.body and b"cache_salt" not in reply.body
    await router.settled()
    await until(lambda: not replica.open_requests)


async def test_a_replica_that_keeps_failing_is_ejected(gateway):
    broken, _ = replicas = await gateway.replicas(2)
    router = await gateway.router(replicas, health={"eject_after_failures": 2})

    async def fail(request):
        return web.Response(status=500)

    broken.fault = fail
    statuses = [(await router.post(chat(n), headers=subset(broken))).status for n in range(2)]
    assert statuses == [500, 500] and router.state(broken) == "ejected"


async def test_a_reply_of_the_gateways_own_passes(gateway):
    router = await gateway.router(await gateway.replicas(1))
    reply = await router.post(chat(1), headers={"x-test-refuse": "1"})
    assert (reply.status, reply.body) == (403, b"not by us")


async def test_a_fault_in_the_router_lets_nothing_through(gateway, monkeypatch):
    (replica,) = await gateway.replicas(1)
    router = await gateway.router([replica])
    monkeypatch.setattr("router.picker.handler.upstream_changes", None)
    reply = await router.post(chat(1))
    assert (reply.status, reply.json["error"]["code"]) == (500, "router_fault")
    assert not replica.seen
    await router.settled()
    await until(lambda: router.app.metrics.errors.pop(("router_fault",), 0))


async def test_a_picker_and_a_proxy_share_what_they_know_through_redis(gateway, stack, redis):
    replicas = await gateway.replicas(3)
    picker = await gateway.router(replicas, redis=redis.url, tenants=TENANTS)
    proxy = await stack.router(replicas, redis=redis.url, tenants=TENANTS)
    first = await picker.post(chat(1), headers=key("acme"))
    placer = proxy.app.placer
    await until(lambda: placer.occupancy.tokens_held(placer.replicas[first.replica]))
    second = await proxy.post(chat(1), headers=key("acme"))
    assert (second.replica, second.predicted, second.cached) == (first.replica, 192, 192)


async def test_a_request_is_counted_before_the_end_of_its_reply_is_written(gateway, monkeypatch):
    """On a busy machine, the client can have that end before gRPC has confirmed the write."""
    write, counted = Call.write, []

    async def write_and_note(call, message):
        counted[-1] = sum(router.app.metrics.requests.values())
        await write(call, message)

    async def without_body(request):
        return web.Response(status=204)

    (replica,) = await gateway.replicas(1)
    router = await gateway.router([replica])
    monkeypatch.setattr(Call, "write", write_and_note)
    for status, fault, send in (
        (200, None, lambda: router.post(chat(1))),
        (200, None, lambda: router.post(chat(1, stream=True))),
        (200, None, lambda: router.get("/v1/models")),
        (400, None, lambda: router.post(b"{")),
        (204, without_body, lambda: router.post(chat(1))),
    ):
        replica.fault = fault
        counted.append(None)
        assert (await send()).status == status
    assert counted == [1, 2, 3, 4, 5]
