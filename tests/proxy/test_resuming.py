"""Streams that are cut, on replicas that answer as a greedy model would: by what is in the prompt."""

import asyncio
import json

import anthropic
import openai
import pytest
from aiohttp import web

from router.api.routes import ROUTES
from router.lab.engine.replica import MODEL
from router.lab.engine.replies import REPLIES
from router.lab.workloads.words import text_of
from router.prompt.body import Body
from router.prompt.inputs import NEWEST, Input, unlimited
from tests.rig.stack import CHAT, TENANTS, chat, key, open_stream

WORDS = [f" {word}" for word in text_of("answer", 400).split()]
ABORT = b'data: {"id":"x","choices":[{"index":0,"delta":{},"finish_reason":"abort"}]}\n\ndata: [DONE]\n\n'
ERROR = b'data: {"error":{"message":"Its engine died.","code":500}}\n\ndata: [DONE]\n\n'


class Greedy:
    """One behaviour for a whole fleet. Each of `cuts` ends one stream: after so many words, so."""

    def __init__(self, encoder):
        self.encoder, self.cuts, self.streams, self.shift = encoder, [], [], ""

    def ids(self, path, body):
        if isinstance(prompt := body.get("prompt"), str):
            return self.encoder.token_ids(Input(prompt))
        read = ROUTES[path if path in ROUTES and ROUTES[path].read else CHAT].read
        return self.encoder.token_ids(read(Body(json.dumps(body).encode()), unlimited, NEWEST)[0])

    async def answer(self, replica, http):
        body = await http.json()
        if http.path == "/detokenize":
            return web.json_response(
                {"prompt": self.encoder.tokenizer.decode(body["tokens"], False)}
            )
        if http.path == "/tokenize":
            if self.shift and body.get("continue_final_message"):
                body["messages"][-1]["content"] = self.shift + body["messages"][-1]["content"]
            return web.json_response({"tokens": self.ids(http.path, body)})
        self.streams.append(body)
        ids, own = self.ids(http.path, body), self.encoder.token_ids(Input("".join(WORDS)))
        done = max(n for n in range(len(own)) if ids[len(ids) - n :] == own[:n])
        words = WORDS[done : done + (body.get("max_tokens") or body["max_output_tokens"])]
        usage = body.get("stream_options", {}).get("include_usage")
        reply = REPLIES[http.path](
            body.get("request_id", f"id{len(self.streams)}"), MODEL, len(ids), usage
        )
        after, ending = self.cuts.pop(0) if self.cuts else (None, None)
        stream = await open_stream(http)
        await stream.write(reply.before_prefill() + reply.before_first_token() * (after != 0))
        for word in words[:after]:
            await asyncio.sleep(self.gap_s)
            await stream.write(reply.token(word))
        if ending is None:
            await stream.write(reply.ending("".join(words), 0, len(words)))
        elif ending in (ABORT, ERROR):
            self.aborter, replica.health_status = replica, self.health_after_abort
            replica.draining = self.is_stopping
            await stream.write(ending)
        else:
            await stream.write(ending)
            http.transport.close()
        return stream

    health_after_abort, gap_s, is_stopping = 503, 0, False


@pytest.fixture
def start(stack, encoder):
    async def start(*cuts, count=3, **config):
        model, replicas = Greedy(encoder), await stack.replicas(count)
        router = await stack.router(replicas, **config)
        model.cuts = list(cuts)
        for replica in replicas:
            replica.fault = lambda http, replica=replica: model.answer(replica, http)
        return model, router

    return start


def text_in(reply):
    events = [json.loads(line[6:]) for line in reply.body.splitlines() if line[:7] == b"data: {"]
    return "".join(c["delta"].get("content", "") for e in events for c in e.get("choices", ()))


@pytest.mark.parametrize(
    "ending", [b"", b'data: {"half', ERROR, ABORT], ids=["dies", "in an event", "fails", "stops"]
)
async def test_a_chat_that_is_cut_twice_is_one_stream_and_one_bill(start, ending):
    model, router = await start((150, ending), (7, ending), tenants=TENANTS)
    sdk = openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="acme-key")
    fields = chat("Go.", max_tokens=200, stream=True, stream_options={"include_usage": True})
    *chunks, last = [chunk async for chunk in await sdk.chat.completions.create(**fields)]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "".join(WORDS[:200])
    assert {chunk.id for chunk in chunks} == {"id1"} and chunks[-1].choices[
        0
    ].finish_reason == "length"
    assert len({body["cache_salt"] for body in model.streams}) == 1
    await router.settled()
    record = router.app.reporter.recent[-1]
    assert (
        record.bill[::2]
        == (last.usage.prompt_tokens, 200)
        == (record.tokens, last.usage.completion_tokens)
    )
    assert record.resumes == 2 and await router.metric("cut_streams_total", outcome="resumed") == 1
    (story,) = (await router.admin(f"/requests?q={record.request_id}")).json["requests"]
    assert story["timeline"][-1]["text"] == f"Resumed on {record.replica}"


async def test_the_other_apis_resume_in_their_own_events(start):
    model, router = await start()
    sdk = openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="k")
    claude = anthropic.AsyncAnthropic(base_url=router.url, api_key="k")
    expected, model.cuts = "".join(WORDS[:20]), [(5, b""), (None, None)] * 3
    chunks = await sdk.completions.create(model=MODEL, prompt="Go", max_tokens=20, stream=True)
    assert "".join([chunk.choices[0].text async for chunk in chunks]) == expected
    async with claude.messages.stream(**chat("Go.", max_tokens=20)) as stream:
        message = await stream.get_final_message()
    assert (message.content[0].text, message.stop_reason) == (expected, "max_tokens")
    events = await sdk.responses.create(model=MODEL, input="Go.", max_output_tokens=20, stream=True)
    response = [event async for event in events][-1].response
    assert (response.output_text, response.usage.output_tokens) == (expected, 20)
    assert await router.metric("cut_streams_total", outcome="resumed") == 3


async def test_any_request_is_made_again_while_the_client_has_no_part_of_its_answer(start):
    _, router = await start((0, b""))
    body = {"model": MODEL, "input": "Go.", "max_output_tokens": 3, "stream": True}
    reply = await router.post(body | {"text": {"format": {"type": "json_object"}}}, "/v1/responses")
    assert (
        reply.body.count(b"event: response.created")
        == reply.body.count(b"event: response.completed")
        == 1
    )


async def test_a_stop_string_that_lies_across_the_cut_ends_the_answer(start):
    _, router = await start((5, b""))
    reply = await router.post(chat("Go.", max_tokens=30, stream=True, stop="".join(WORDS[4:6])))
    assert text_in(reply) == "".join(WORDS[:5]) and b'"finish_reason":"stop"' in reply.body


@pytest.mark.parametrize(
    "fields",
    [{"n": 2}, {"presence_penalty": 0.5}, {"response_format": {"type": "json_object"}},
     {"logprobs": True}, {"tool_choice": "required"}, {"field_of_next_year": 1}],
    ids=lambda fields: next(iter(fields)),
)  # fmt: skip
async def test_what_could_go_on_wrongly_ends_in_an_error(start, fields):
    model, router = await start((5, ABORT))
    reply = await router.post(chat("Go.", max_tokens=30, stream=True, **fields))
    assert b"stream_cut" in reply.body and b"abort" not in reply.body and len(model.streams) == 1


async def test_so_does_a_template_that_would_change_the_answer(start):
    model, router = await start((5, b""))
    model.shift = "one "
    assert b"stream_cut" in (await router.post(chat("Go.", max_tokens=30, stream=True))).body


async def test_an_abort_by_a_replica_that_stays_healthy_is_passed_on(start):
    model, router = await start((5, ABORT))
    model.health_after_abort = 200
    assert (await router.post(chat("Go.", max_tokens=30, stream=True))).body.endswith(ABORT)


async def test_an_abort_by_a_replica_that_is_slow_to_stop_is_not_passed_on(start):
    model, router = await start((5, ABORT))
    model.health_after_abort, model.is_stopping = 200, True
    reply = asyncio.create_task(router.post(chat("Go.", max_tokens=30, stream=True)))
    await asyncio.sleep(1.5)
    model.aborter.health_status = 503
    assert text_in(await reply) == "".join(WORDS[:30])


@pytest.mark.parametrize(
    ("retries", "streams"), [({}, 3), ({"budget_reserve": 0}, 1), ({"resume_streams": False}, 1)]
)
async def test_a_request_that_kills_engines_does_not_go_round_the_fleet(start, retries, streams):
    model, router = await start(*[(2, b"")] * 9, count=5, retries=retries)
    reply = await router.post(chat("Go.", max_tokens=30, stream=True), headers=key("any"))
    assert b"stream_cut" in reply.body and len(model.streams) == streams


async def test_a_lack_of_buffers_costs_a_stream_only_its_resume(start):
    model, router = await start((390, b""), limits={"buffered_bytes": 400, "body_bytes": 400})
    model.gap_s = 0.002
    reply = await router.post(chat("Go.", max_tokens=399, stream=True))
    assert text_in(reply) == "".join(WORDS[:390]) and b"stream_cut" in reply.body
    assert router.app.reporter.recent[-1].not_resumed == "a lack of buffers"
    await router.settled()


async def test_a_whole_reply_that_a_stopping_replica_aborted_is_asked_for_again(stack):
    async def stop(request):
        stopping.health_status = 503
        return web.json_response({"choices": [{"finish_reason": "abort"}]})

    stopping, other = await stack.replicas(2)
    router = await stack.router([stopping, other], policy="round-robin")
    stopping.fault = stop
    assert {(await router.post(chat(n))).replica for n in range(2)} == {other.name}
    assert len(stopping.seen) == 1


async def test_an_answer_that_is_long_enough_to_be_packed_resumes(start):
    model, router = await start((300, b""))
    model.gap_s = 0.002
    assert text_in(await router.post(chat("Go.", max_tokens=305, stream=True))) == "".join(
        WORDS[:305]
    )


async def test_no_text_is_lost_when_a_stream_is_cut_after_empty_chunks(start):
    empty = REPLIES[CHAT]("id1", MODEL, 1, False).token("")
    _, router = await start((0, 3 * empty))
    assert text_in(await router.post(chat("Go.", max_tokens=5, stream=True))) == "".join(WORDS[:5])
