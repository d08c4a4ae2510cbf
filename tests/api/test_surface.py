"""Probes, CORS, the operator's routes, and the routes that vLLM cannot salt."""

import email
import json

import aiohttp
import openai
import pytest
from aiohttp import web

from router.api.forms import Form
from router.api.surface import own_version
from router.config.base import ConfigError
from router.config.loading import validate
from router.config.settings import Settings
from router.prompt.body import BadBody
from router.prompt.inputs import unlimited
from tests.rig.sdks import Sdks
from tests.rig.stack import CHAT, MODEL, TENANTS, TOKEN, chat, key, open_stream, until

APP = {"Origin": "https://app.example.com"}
AUDIO = bytes(range(256)) * 2000 + b"\r\n--\r\n\r\n"  # large enough for a helper process


async def test_probes_need_no_key_follow_readiness_and_are_not_logged(stack):
    replica = await stack.replica()
    router = await stack.router([replica], tenants=TENANTS, admin_host="127.0.0.2")
    router.app.fleet.servers[replica.name].version = (0, 33, 0)
    for method, path in (
        ("GET", "/health"),
        ("HEAD", "/health"),
        ("GET", "/ping"),
        ("POST", "/ping"),
    ):
        assert (await router.post(None, path, method=method)).status == 200
    assert (await router.get("/version")).json == {"version": "0.33.0", "warmroute": own_version()}
    assert not router.app.metrics.requests
    head = await router.post(None, "/v1/models", key("acme"), "HEAD")
    assert (head.status, head.body) == (200, b"")
    assert (await router.post(None, "/v1/models", method="HEAD")).status == 401
    assert (
        await router.post(None, CHAT, APP | {"Access-Control-Request-Method": "POST"}, "OPTIONS")
    ).status == 405
    async with stack.http.get(f"http://127.0.0.2:{router.app.admin_port}/readyz") as reply:
        assert reply.status == 200
    with pytest.raises(aiohttp.ClientConnectionError):
        await router.admin("/readyz")
    await replica.stop()
    await until(router.app.why_unready)
    assert (await router.get("/health")).status == 503


async def test_only_listed_origins_and_routes_are_open(stack):
    async def anything(request):
        return web.json_response({}, headers={"access-control-allow-origin": "*"})

    replica = await stack.replica()
    tenants = [TENANTS[0], TENANTS[1] | {"allow": "pass_routes"}]
    routes = ["POST /invocations", "GET /load"]
    config = {"cors_origins": "https://APP.example.com:443/", "pass_routes": routes}
    router = await stack.router([replica], tenants=tenants, **config)
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    allowed = await router.post(None, CHAT, APP | asking, "OPTIONS")
    assert (allowed.status, allowed.headers["Access-Control-Allow-Headers"]) == (
        204,
        "authorization",
    )
    stream = await router.post(chat(1, stream=True), headers=APP | key("acme"))
    replica.fault = anything
    whole, refused = [await router.post(chat(1), headers=APP | key(name)) for name in ("acme", "x")]
    for reply in (
        allowed,
        stream,
        whole,
        refused,
        await router.get("/v1/models", APP | key("acme")),
    ):
        assert reply.headers.getall("Access-Control-Allow-Origin") == [APP["Origin"]]
    other = {"Origin": "https://app.example.com.example.org"}
    for reply in (
        await router.post(None, CHAT, other | asking, "OPTIONS"),
        await router.post(chat(1), headers=other | key("acme")),
    ):
        assert "Access-Control-Allow-Origin" not in reply.headers

    for name, status in (("nobody", 401), ("acme", 403), ("bolt", 200)):
        assert (await router.get("/load", key(name))).status == status
        assert (await router.post({"cache_salt": "a"}, "/invocations", key(name))).status == status
    assert len(json.loads(replica.seen[-1][2])["cache_salt"]) == 64
    assert (await router.post(b"not JSON", "/invocations", key("bolt"))).status == 400
    assert (await router.get("/invocations", key("bolt"))).status == 404

    open_router = await stack.router([replica], **config)
    assert (
        await open_router.post(b"a,b", "/invocations", {"Content-Type": "text/csv"})
    ).status == 200
    assert (replica.seen[-1][1]["Content-Type"], replica.seen[-1][2]) == ("text/csv", b"a,b")


async def test_unsalted_routes_are_open_to_tenants_only_without_a_prefix_cache(stack, tmp_path):
    async def listen(request):
        if request.path == "/v2/embed":
            return web.json_response({"meta": {"billed_units": {"input_tokens": 9}}})
        if "/audio/" not in request.path:
            return web.Response(status=404)
        if request.content_type != "multipart/form-data":
            return web.Response(status=400)
        heard.append(fields_of(request.headers["Content-Type"], await request.read()))
        if "stream" not in heard[-1]:
            return web.json_response({"text": "hi", "usage": {"type": "duration", "seconds": 16}})
        response = await open_stream(request)
        usage = b'data: {"choices":[],"usage":{"prompt_tokens":4,"completion_tokens":1}}\n\n'
        await response.write(TOKEN + usage * (heard[-1]["stream_include_usage"] == b"true"))
        return response

    heard, log = [], tmp_path / "usage.jsonl"
    fleet = [await stack.replica(caching=False), await stack.replica(model="caching")]
    for replica in fleet:
        replica.fault = listen
    config = {"tenants": TENANTS, "aliases": {"whisper-1": MODEL}, "usage_log": str(log)}
    router = await stack.router(fleet, **config)
    audio, side_door = Sdks(stack, router.url).openai.audio, {"vllm_xargs": '{"priority":1,"a":2}'}
    await audio.transcriptions.create(
        model="whisper-1", file=("a.wav", AUDIO), extra_body=side_door
    )
    assert (heard[0]["model"], heard[0]["vllm_xargs"]) == (MODEL.encode(), b'{"a": 2}')
    assert heard[0]["file"] == AUDIO
    assert (await audio.translations.create(model=MODEL, file=("a.wav", b"a"))).text == "hi"
    stream = await audio.transcriptions.create(model=MODEL, file=("a.wav", b"a"), stream=True)
    assert len([event async for event in stream]) == 1
    assert (await router.post({"model": MODEL}, "/v2/embed", key("acme"))).status == 200
    assert (await router.post({"model": "caching"}, "/v2/embed", key("acme"))).status == 403
    with pytest.raises(openai.PermissionDeniedError, match="closed to tenants"):
        await audio.transcriptions.create(model="caching", file=("a.wav", b"a"))
    assert await router.metric("route_closed") == 0  # nothing is wrong, so no alert
    await router.stop()
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert (lines[0]["audio_seconds"], lines[2]["prompt_tokens"], lines[3]["prompt_tokens"]) == (
        16,
        4,
        9,
    )


def fields_of(content_type, body):
    message = email.message_from_bytes(f"Content-Type: {content_type}\r\n\r\n".encode() + body)
    parts = [
        (part.get_param("name", header="Content-Disposition"), part.get_payload(decode=True))
        for part in message.get_payload()
    ]
    assert len(dict(parts)) == len(parts)
    return dict(parts)


def test_the_replica_finds_only_the_model_that_the_router_found():
    parts = [
        (b'Content-Disposition: form-data; name="model"', b"first"),
        (b"content-disposition: form-data; name*=utf-8''mod%65l", b"last"),
        (b'Content-Disposition: form-data; name="x\\"; name=\\"model"', b"hidden"),
        (b'Content-Disposition: form-data; name=file; filename="a\\"; name=\\"model"', b""),
    ]
    raw = b"preamble" + b"".join(b"\r\n--b\r\n%b\r\n\r\n%b" % part for part in parts) + b"\r\n--b--"
    form = Form(raw, unlimited)
    fields = fields_of(form.content_type, form.encode())
    assert (form.get("model"), fields["model"], fields["file"]) == ("last", b"last", b"")
    assert form.encode().count(b'name="model"') == 1
    for size in range(len(raw)):
        with pytest.raises(BadBody, match="multipart"):
            Form(raw[:size], unlimited)


@pytest.mark.parametrize(
    "settings",
    [{"pass_routes": text} for text in ("/load", "POST /a/../sleep", "POST /v1/*", "PUT /a")]
    + [
        {"cors_origins": text}
        for text in ("a.example", "https://a.example/app", "https://*.example")
    ],
)
def test_a_mistake_is_named(settings):
    with pytest.raises(ConfigError, match=r"\[0\]: write it as"):
        validate(Settings, settings, {(): "config"})
