"""Real vLLM's streams, cut at every place and ended in every way."""

import asyncio
import json

import pytest

from router.decision.metering import Metering
from tests.rig import ROOT
from tests.rig.decisions import Decisions
from tests.rig.stack import CHAT, TENANTS, chat, key, open_stream

STREAMS = {
    name: text.encode()
    for name, text in json.loads((ROOT / "tests/data/vllm_streams.json").read_text()).items()
}
PATHS = {"chat": CHAT, "completions": "/v1/completions", "messages": "/v1/messages",
         "responses": "/v1/responses"}  # fmt: skip
USAGE = {"chat": (43, 32, 8), "completions": (24, 16, 6), "messages": (43, 32, 8),
         "responses": (43, 32, 8)}  # fmt: skip


@pytest.fixture
async def meter(tmp_path):
    rig = Decisions(usage_log=tmp_path / "usage.jsonl")
    rig.set_servers(a=1)

    async def run(api, chunks, status=200, is_stream=True, **fields):
        """Gives what the client got, and the record."""
        body = chat(
            "air",
            **{"stream": is_stream, "prompt": "air", "input": "air", "max_tokens": 100, **fields},
        )
        decision = await rig.decide(body, path=PATHS[api])
        run.sent = json.loads(b"".join(decision.body_parts()))
        metering = Metering(decision, is_stream)
        passed = b"".join(map(metering.feed, chunks)) + metering.flush()
        decision.saw_first_token()
        metering.end(status)
        decision.settle()
        return passed, decision.request.record

    yield run
    rig.router.usage_log.close()


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def events(api):
    return [event + b"\n\n" for event in STREAMS[api].split(b"\n\n")[:-1]]


@pytest.mark.parametrize("api", PATHS)
async def test_the_counts_are_the_engines_wherever_the_stream_is_cut(meter, api):
    expected = b"".join(event for event in events(api) if b'"choices":[]' not in event)
    assert (expected != STREAMS[api]) == (api in ("chat", "completions"))
    for size in (1, 7, 100, 333, 1 << 20):
        passed, record = await meter(api, pieces(STREAMS[api], size))
        assert passed == expected
        assert (record.reported_tokens, record.cached, record.output) == USAGE[api]
        assert record.bill == (*USAGE[api], False) and record.status == 200


@pytest.mark.virtual_time
async def test_usage_that_arrives_in_a_read_of_its_own_is_withheld_too(stack):
    async def trickle(request):
        response = await open_stream(request)
        for event in events("chat"):
            await response.write(event)
            await asyncio.sleep(0.01)
        return response

    replica = await stack.replica()
    router = await stack.router([replica], tenants=TENANTS)
    replica.fault = trickle
    reply = await router.post(chat("air", stream=True), headers=key("acme"))
    *tokens, _, done = events("chat")
    assert reply.body == b"".join([*tokens, done])
    assert await router.metric("output_tokens_total") == 8


@pytest.mark.virtual_time
@pytest.mark.parametrize("words", [1, 3])
async def test_events_that_take_the_shortcut_are_counted_by_their_text(stack, words):
    async def trickle(request):
        response = await open_stream(request)
        for count in [1, *[words] * 60, 400, *[words] * 10]:
            await response.write(events("chat")[1].replace(b"The", b" a" * count))
            await asyncio.sleep(0.01)
        request.transport.abort()
        return response

    replica = await stack.replica()
    router = await stack.router([replica], tenants=TENANTS)
    replica.fault = trickle
    await router.post(chat("air", stream=True, max_tokens=2000), headers=key("acme"))
    assert await router.metric("output_tokens_total") == 401 + 70 * words


async def test_lines_may_end_in_crlf(meter):
    passed, record = await meter("chat", pieces(STREAMS["chat"].replace(b"\n", b"\r\n"), 50))
    assert b"usage" not in passed and passed.endswith(b"}\r\n\r\ndata: [DONE]\r\n\r\n")
    assert record.bill == (43, 32, 8, False)


@pytest.mark.parametrize(
    ("fields", "sent", "client_sees_usage"),
    [
        ({"stream_options": {"include_usage": True}}, {"include_usage": True}, True),
        ({"stream_options": {"include_usage": "false"}}, {"include_usage": True}, False),
        ({"stream_options": {"continuous_usage_stats": True}}, {"include_usage": True}, False),
        ({"stream": "yes", "stream_options": None}, {"include_usage": True}, False),
        ({"stream_options": [1]}, [1], True),  # vLLM says what is wrong with it
        ({"stream": False}, None, True),
    ],
)
async def test_no_spelling_keeps_a_stream_from_reporting(meter, fields, sent, client_sees_usage):
    passed, _ = await meter("chat", [STREAMS["chat"]], **fields)
    assert (meter.sent.get("stream_options"), b"usage" in passed) == (sent, client_sees_usage)


async def test_usage_that_the_replica_forces_on_every_client_is_left_alone(meter):
    beside = b'"usage":{"prompt_tokens":43,"completion_tokens":1},"choices":[{'
    forced = [event.replace(b'"choices":[{', beside) for event in events("chat")]
    passed, record = await meter("chat", forced)
    assert passed == b"".join(forced) and record.bill == (43, 32, 8, False)


async def test_generated_text_cannot_pose_as_usage_or_as_the_end(meter):
    text = json.dumps('\ndata: [DONE]\n\n"choices":[],"usage":{"prompt_tokens":1}').encode()
    stream = [event.replace(b'"The"', text) for event in events("chat")[:2]]
    passed, record = await meter("chat", stream, status=None)
    assert passed == b"".join(stream) and (record.status, record.reported_tokens) == (499, None)


@pytest.mark.parametrize(
    ("api", "opening"), [("chat", 1), ("completions", 0), ("messages", 2), ("responses", 4)]
)
async def test_an_abandoned_stream_is_an_estimate_from_its_events(meter, api, opening):
    _, record = await meter(api, events(api)[: opening + 5], status=None)
    prompt, _, output, is_estimate = record.bill
    assert (record.status, output, is_estimate) == (499, 5, True)
    assert prompt == (43 if api == "messages" else record.tokens) > 0


async def test_one_long_event_does_not_stand_for_the_others(meter):
    role, token, *_ = events("chat")
    call = b'"tool_calls":[{"function":{"arguments":"%b"}}]' % (b" word" * 400)
    stream = [role, *[token] * 600, token.replace(b'"content":"The"', call)]
    for most, expected in ((2000, 1000), (700, 700)):
        _, record = await meter("chat", stream, status=None, max_tokens=most)
        assert record.bill.output == expected


async def test_a_limit_that_vllm_ignores_does_not_cap_the_bill(meter):
    _, record = await meter("completions", events("completions")[:5], None, max_completion_tokens=1)
    assert record.bill.output == 5


async def test_an_echoed_prompt_is_no_output(meter):
    token = events("completions")[0]
    stream = [token.replace(b" the", b" a" * 50), token]
    _, record = await meter("completions", stream, status=None, echo=True)
    assert record.bill.output == 2


async def test_an_event_with_no_end_is_not_withheld_for_ever(tmp_path):
    rig = Decisions(usage_log=tmp_path / "usage.jsonl")
    rig.set_servers(a=1)
    metering = Metering(await rig.decide(chat("air", stream=True)), is_stream=True)
    assert metering.feed(b"data: ") == b""
    passed = sum(len(metering.feed(b"x" * 1000)) for _ in range(1000))
    assert passed > 980_000 and len(metering.ending) < 70_000
    rig.router.usage_log.close()


async def test_the_estimate_allows_for_several_tokens_in_an_event(meter):
    role, token, *_ = events("chat")
    _, record = await meter("chat", [role, *[token.replace(b"The", b" a b c d")] * 9], status=None)
    assert record.output == 36


@pytest.mark.parametrize("api", PATHS)
async def test_a_hang_up_after_the_last_event_is_a_completed_request(meter, api):
    _, record = await meter(api, events(api), status=None)
    assert (record.status, record.bill) == (200, (*USAGE[api], False))


async def test_a_stream_that_ends_in_an_error_does_not_pass_its_opening_counts_for_exact(meter):
    error = b'event: error\ndata: {"type":"error","error":{"type":"api_error"}}\n\n'
    _, record = await meter("messages", [b"".join(events("messages")[:5]), error])
    assert (record.status, record.bill.prompt, record.bill.is_estimate) == (500, 43, True)


@pytest.mark.parametrize("is_stream", [True, False])
async def test_a_long_field_after_the_usage_does_not_hide_it(meter, is_stream):
    last = events("responses")[-1].replace(b'"user":null', b'"user":"%b"' % (b"x" * 500_000))
    _, record = await meter("responses", pieces(last, 30_000), is_stream=is_stream)
    assert record.bill == (43, 32, 8, False)
