"""One count of a request's tokens, for limits and bills, on every route."""

import base64
import json
import struct

import pytest
from aiohttp import web

from router.decision.limits import APART_TIMES
from router.fleet.checks.probes import CHECKED_ROUTES
from router.lab.workloads.words import text_of
from tests.rig.sdks import APIS, Sdks
from tests.rig.stack import CHAT, MODEL, TENANTS, chat, key, until

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 4000, 4000) + bytes(200_000)
IMAGE = {
    "type": "image_url",
    "image_url": {"url": f"data:image/png;base64,{base64.b64encode(PNG).decode()}"},
}
PARTS = [IMAGE, {"type": "text", "text": "air " * 20}]
WITH_AN_IMAGE = {
    CHAT: {"messages": [{"role": "user", "content": PARTS}]},
    "/v1/chat/completions/batch": {"messages": [[{"role": "user", "content": p}] for p in ("air", PARTS)]},
    "/v1/responses": {"input": [{"type": "of_a_later_vllm", "content": PARTS}]},
    "/v1/rerank": {"query": "air", "documents": [{"content": PARTS}]},
    "/v1/score": {"text_1": "air", "text_2": {"content": PARTS}},
    "/v2/embed": {"inputs": [{"content": PARTS}]},
}  # fmt: skip


def answers(body=None, **options):
    async def answer(request):
        return web.json_response(body, **options) if body is not None else web.Response(**options)

    return answer


@pytest.fixture
async def billed(stack, tmp_path):
    """Starts a router for one tenant with these limits. Its `lines` stops it, and gives its log."""

    async def start(**limits):
        replica, log = await stack.replica(), tmp_path / "usage.jsonl"
        router = await stack.router(
            [replica],
            tenants=[TENANTS[0] | {"allow": "pass_routes", **limits}],
            usage_log=str(log),
            canary={"trust_routes": list(CHECKED_ROUTES)},
            pass_routes=["POST /invocations"],
        )

        async def lines():
            await router.stop()
            return [json.loads(line) for line in log.read_text().splitlines()]

        router.lines = lines
        router.ask = lambda body, path=CHAT, **more: router.post(body, path, key("acme"), **more)
        return replica, router

    return start


def counts(line):
    return *(line[f"{kind}_tokens"] for kind in ("prompt", "cached", "output")), line["estimated"]


@pytest.mark.parametrize("path", WITH_AN_IMAGE)
async def test_an_image_is_neither_refused_nor_billed_by_a_guess_at_its_size(billed, path):
    replica, router = await billed(tokens_per_minute=500)
    replica.fault = answers({})
    assert (await router.ask(WITH_AN_IMAGE[path], path)).status == 200
    (line,) = await router.lines()
    assert 20 <= line["prompt_tokens"] < 100 and line["estimated"]


async def test_images_count_once_replies_have_shown_what_they_cost(billed):
    replica, router = await billed()
    replica.fault = answers({"usage": {"prompt_tokens": 1300, "completion_tokens": 1}})
    for _ in range(20):
        await router.ask(WITH_AN_IMAGE[CHAT])
    replica.fault = answers({})
    await router.ask(WITH_AN_IMAGE[CHAT])
    assert 1100 < (await router.lines())[-1]["prompt_tokens"] <= 1300


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ["air"] * 64, "max_tokens": 1000}),
        ("/v1/completions", {"prompt": "air", "max_tokens": "1000", "n": 64.0}),
        ("/v1/completions", {"prompt": "air", "max_tokens": 20_000, "max_completion_tokens": 1}),
        ("/v1/chat/completions/batch", chat("air", max_tokens=1000) | {"messages": [chat("air")["messages"]] * 64}),
        ("/v1/embeddings", {"input": ["air " * 200] * 64}),
        ("/v1/rerank", {"query": "air " * 200, "documents": ["air"] * 64}),
        ("/invocations", {"prompt": "air " * 11_000}),
    ],
)  # fmt: skip
async def test_every_prompt_and_answer_of_a_request_counts_toward_the_limit(billed, path, body):
    _, router = await billed(tokens_per_minute=10_000)
    refused = await router.ask(body, path)
    assert (refused.status, refused.headers["x-should-retry"]) == (429, "false")


async def test_what_runs_no_model_is_bounded_apart(billed):
    replica, router = await billed(requests_per_minute=2, tokens_per_minute=100, max_in_flight=1)
    replica.fault = answers({"input_tokens": 200})
    counting = [
        router.ask(chat(1), "/v1/messages/count_tokens") for _ in range(2 * APART_TIMES + 1)
    ]
    assert [(await call).status for call in counting] == [200] * 2 * APART_TIMES + [429]
    assert (await router.ask(chat("air"))).status == 200


@pytest.mark.parametrize(
    ("path", "reply", "expected"),
    [
        ("/v1/embeddings", answers(body=None, headers={"metadata": '{"usage": {"prompt_tokens": 77}}'}), 77),
        ("/v2/embed", answers({"meta": {"billed_units": {"input_tokens": 0, "image_tokens": 77}}}), 77),
        ("/v1/rerank", answers({"usage": {"total_tokens": 77}, "results": []}), 77),
        ("/v1/rerank", answers({"usage": {"prompt_tokens": 77}, "results": ["x" * (3 << 20)]}), 77),
        ("/invocations", answers({"usage": {"prompt_tokens": 77}}), 77),
        ("/invocations", answers({"token_ids": [1]}), 0),
    ],
)  # fmt: skip
async def test_usage_is_read_in_each_shape_that_vllm_gives_it(billed, path, reply, expected):
    replica, router = await billed()
    replica.fault = reply
    await router.ask({"input": "air", "texts": ["air"], "query": "air", "documents": "air"}, path)
    assert [line["prompt_tokens"] for line in await router.lines()] == [expected]


@pytest.mark.parametrize(
    "reply", [{"usage": {"type": "duration", "seconds": 13}}, {"duration": "12.4"}]
)
async def test_audio_is_billed_by_its_seconds_and_never_by_its_bytes(billed, reply):
    replica, router = await billed(tokens_per_minute=100)
    replica.fault = answers(reply)
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n%b\r\n--b--'
    assert (await router.ask(form % bytes(200_000), "/v1/audio/transcriptions")).status == 200
    (line,) = await router.lines()
    assert (line["audio_seconds"], line["prompt_tokens"]) == (13, 0)


@pytest.mark.parametrize("api", APIS)
async def test_a_stopped_stream_keeps_its_cache_discount(stack, billed, api):
    _, router = await billed()
    sdks, text = Sdks(stack, router.url), text_of(1, 4020)
    await sdks.call(api, text)
    stream = await sdks.call(api, text, 5000, stream=True)
    for _ in range(8):
        await anext(stream)
    await stream.close()
    await router.settled()
    cold, stopped = map(counts, await router.lines())
    assert stopped[0] == cold[0] and 0 <= (cold[0] - 1) // 16 * 16 - stopped[1] < 32
    assert 4 < stopped[2] < 20 and stopped[3]


async def test_hits_that_the_replica_does_not_report_are_predicted_answers_and_all(billed):
    replica, router = await billed()
    replica.reports_cached_tokens, counters = False, replica.ranks[0]._counters
    for user in range(10):
        turns = [text_of(0, 300), text_of(f"{user}", 100 + 7 * user)]
        for turn in range(4):
            reply = await router.ask(chat(*turns, max_tokens=150))
            turns += [reply.json["choices"][0]["message"]["content"], text_of(f"{user}.{turn}", 60)]
    lines = await router.lines()
    assert all(line["estimated"] for line in lines)
    hits = counters["prefix_cache_hits_total"]
    assert sum(line["cached_tokens"] for line in lines) == pytest.approx(hits, rel=0.03)


@pytest.mark.parametrize("fetches", [0, 3])
async def test_a_background_response_is_billed_once_whether_or_not_it_is_fetched(billed, fetches):
    async def in_background(request):
        if request.method == "POST":
            stored["id"] = (await request.json())["request_id"]
        assert request.method == "POST" or request.path.endswith(stored["id"])
        return web.json_response(stored)

    replica, router = await billed(tokens_per_minute=50_000, max_in_flight=1)
    replica.fault, stored = in_background, {"status": "queued", "usage": None}
    body = {"model": MODEL, "input": "air", "background": True, "max_output_tokens": 40_000}
    made = await router.ask(body, "/v1/responses")
    await until(lambda: len(replica.seen) > 2)
    assert (await router.ask(body, "/v1/responses")).status == 429
    details = {"input_tokens_details": {"cached_tokens": 0}}
    stored |= {
        "status": "completed",
        "usage": {"input_tokens": 9, "output_tokens": 32_000, **details},
    }
    for _ in range(fetches):
        assert (
            await router.ask(None, f"/v1/responses/{made.json['id']}", method="GET")
        ).status == 200
    await router.settled()
    assert "has used 32,009" in (await router.ask(body, "/v1/responses")).json["error"]["message"]
    lines = await router.lines()
    assert len(lines) == 3 + fetches
    assert [counts(line) for line in lines if line["prompt_tokens"]] == [(9, 0, 32_000, False)]


@pytest.mark.parametrize("ending", ["cancelled", "forgotten", "the router stops"])
async def test_a_background_response_that_never_reports_is_an_estimate(billed, ending):
    replica, router = await billed()
    replica.fault = answers({"status": "queued"})
    await router.ask({"input": "air", "background": True}, "/v1/responses")
    if ending != "the router stops":
        replica.fault = answers({"status": ending}, status=404 if ending == "forgotten" else 200)
        await until(lambda: not router.app.decider.limits.in_flight)
    (line,) = await router.lines()
    assert line["prompt_tokens"] > 0 and line["estimated"]
