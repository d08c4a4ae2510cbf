import json
import random
import secrets
from dataclasses import replace

import anthropic
import openai
import pytest

from router.api.routes import ROUTES
from router.api.usage import read_usage
from router.config.settings import ModelSettings
from router.fleet.tokenizers.files import find_tokenizer
from router.lab.workloads.words import text_of
from router.prompt.body import Body
from router.prompt.encoder import Encoder
from router.prompt.inputs import unlimited
from tests.rig import DATA, vllm
from tests.rig.stack import CHAT, FAST, TENANTS, Replica, chat, key
from tests.rig.vllm import MODEL

pytestmark = pytest.mark.vllm

ANSWER = " one two three"
SMALL_CACHE = ["--num-gpu-blocks-override", 257, "--max-model-len", 2048]


@pytest.fixture(scope="module")
def small():
    """One replica with a small cache, a key, and a template that shows tools."""
    flags = [*SMALL_CACHE, "--chat-template", DATA / "tools_template.jinja", "--enable-scale-out",
             "--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--api-key", "up-key"]  # fmt: skip
    with vllm.replicas(flags, LAB_STEP_MS="1", LAB_TOKEN_MS="0") as (url,):
        yield url


@pytest.fixture(scope="module")
def tools_encoder():
    return Encoder(
        find_tokenizer(MODEL, ModelSettings(chat_template=DATA / "tools_template.jinja"))
    )


@pytest.mark.parametrize("tenants", [None, TENANTS], ids=["open", "tenants"])
async def test_the_official_sdks_work_streaming_and_not(stack, fleet, tenants):
    router = await stack.router(fleet, **({"tenants": tenants} if tenants else {}))
    sdk = openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="acme-key", max_retries=0)
    claude = anthropic.AsyncAnthropic(base_url=router.url, api_key="acme-key", max_retries=0)
    turns = {"model": MODEL, "messages": chat(1)["messages"], "max_tokens": 3}
    plain = {"model": MODEL, "prompt": "air", "max_tokens": 3}
    asked = {"model": MODEL, "input": "air", "max_output_tokens": 3}
    assert [model.id async for model in sdk.models.list()] == [MODEL]

    assert (await sdk.chat.completions.create(**turns)).choices[0].message.content == ANSWER
    stream = await sdk.chat.completions.create(**turns, stream=True)
    assert "".join([chunk.choices[0].delta.content async for chunk in stream]) == ANSWER
    assert (await sdk.completions.create(**plain)).choices[0].text == ANSWER
    assert (
        "".join(
            [c.choices[0].text async for c in await sdk.completions.create(**plain, stream=True)]
        )
        == ANSWER
    )
    assert (await claude.messages.create(**turns)).content[0].text == ANSWER
    async with claude.messages.stream(**turns) as stream:
        assert await stream.get_final_text() == ANSWER
    assert (
        await claude.messages.count_tokens(model=MODEL, messages=turns["messages"])
    ).input_tokens > 200

    first = await sdk.responses.create(**asked)
    assert first.output_text == ANSWER and (await sdk.responses.retrieve(first.id)).id == first.id
    events = [
        e
        async for e in await sdk.responses.create(
            **asked, previous_response_id=first.id, stream=True
        )
    ]
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == ANSWER
    assert events[-1].response.usage.input_tokens > first.usage.input_tokens

    batch = {**turns, "messages": [turns["messages"]] * 2}
    assert len((await router.post(batch, f"{CHAT}/batch", key("acme"))).json["choices"]) == 2
    tokens = (await router.post({"prompt": "air"}, "/tokenize", key("acme"))).json["tokens"]
    assert (await router.post({"tokens": tokens}, "/detokenize", key("acme"))).json[
        "prompt"
    ] == "air"
    assert await router.metric("checked_requests_total", kind="all") >= 6
    assert await router.metric("checked_requests_total", kind="miscounted") == 0


@pytest.mark.parametrize("tenants", [None, TENANTS], ids=["open", "tenants"])
async def test_a_salt_in_each_sdks_extra_body_takes_effect(stack, fleet, tenants):
    router = await stack.router(fleet[:1], **({"tenants": tenants} if tenants else {}))
    sdk = openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="acme-key")
    claude = anthropic.AsyncAnthropic(base_url=router.url, api_key="acme-key")
    turns = {"model": MODEL, "messages": chat(1)["messages"], "max_tokens": 1}

    async def by_openai(salt):
        reply = await sdk.chat.completions.create(**turns, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    async def by_anthropic(salt):
        return (
            await claude.messages.create(**turns, extra_body={"cache_salt": salt})
        ).usage.cache_read_input_tokens

    for cached in (by_openai, by_anthropic):
        own, other = secrets.token_hex(8), secrets.token_hex(8)
        assert [await cached(salt) > 0 for salt in (own, own, other)] == [False, True, False]


async def test_pooling_routes_pass_the_canary_and_serve_tenants(stack):
    with vllm.replicas(["--runner", "pooling", "--convert", "embed"], worker="PoolWorker") as urls:
        router = await stack.router(urls, tenants=TENANTS)
        sdk = openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="acme-key")
        assert len((await sdk.embeddings.create(model=MODEL, input="air")).data[0].embedding) == 576
        assert (
            await router.post({"text_1": "a", "text_2": "b"}, "/score", key("acme"))
        ).status == 200
        assert (
            await router.post({"query": "a", "documents": ["b"]}, "/v2/rerank", key("acme"))
        ).status == 200
        assert (await router.post({"input": "air"}, "/pooling", key("acme"))).status == 200
        assert (await router.post({"texts": ["air"]}, "/v2/embed", key("acme"))).status == 200
        embedded = await (await stack.router(urls)).post({"texts": ["air"]}, "/v2/embed")
        assert read_usage(embedded.body).prompt == 1


async def test_the_simulated_replica_caches_exactly_as_vllm_does(stack, small, tools_encoder):
    spec = replace(FAST, cache_tokens=257 * 16)
    simulated = await Replica(spec, tools_encoder, MODEL, model=MODEL).start()
    stack.push_async_callback(simulated.stop)
    rng, counts = random.Random(1), {small: [], simulated.url: []}
    for _ in range(200):
        prompt = (
            text_of(rng.randrange(8), rng.randrange(10, 700)) + " " + text_of(rng.randrange(3), 40)
        )
        body = {
            "model": MODEL,
            "prompt": prompt,
            "max_tokens": rng.randrange(1, 20),
            "cache_salt": rng.choice("ab"),
        }
        for url, seen in counts.items():
            async with stack.http.post(
                f"{url}/v1/completions", json=body, headers=key("up")
            ) as reply:
                seen.append((await reply.json())["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert counts[simulated.url] == counts[small]
    assert 40 < counts[small].count(0) < 160  # more misses than first uses, so blocks were evicted


async def test_the_routers_own_key_opens_a_guarded_replica(stack, small):
    router = await stack.router([small], tenants=TENANTS, upstream_api_key="up-key")
    assert (
        await router.post(chat(1, model=MODEL), "/v1/messages", {"x-api-key": "acme-key"})
    ).status == 200


CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "not json"}}
TOOL_USE = {"type": "tool_use", "id": "c", "name": "f", "input": {"b": 1, "a": "é"}}
USER = {"role": "user", "content": "a"}
FURTHER_CASES = [
    (
        CHAT,
        {"messages": [USER, {"role": "assistant", "tool_calls": [CALL], "reasoning_content": "r"}]},
    ),
    (CHAT, {"messages": [{"role": "developer", "content": "d"}, USER], "reasoning_effort": "low"}),
    (
        CHAT,
        {
            "messages": [USER, {"role": "assistant", "content": "b "}],
            "continue_final_message": True,
            "add_generation_prompt": False,
        },
    ),
    (
        "/v1/messages",
        {"messages": [USER], "tools": [{"name": "f", "input_schema": {"properties": {}}}]},
    ),
    (
        "/v1/messages",
        {
            "messages": [
                USER,
                {"role": "assistant", "content": [{"type": "text", "text": "t"}, TOOL_USE]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c"}]},
            ]
        },
    ),
    (
        "/v1/responses",
        {
            "input": [
                USER,
                {
                    "type": "reasoning",
                    "id": "r",
                    "summary": [{"type": "summary_text", "text": "s"}],
                },
                {"role": "assistant", "content": "b"},
                {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            ]
        },
    ),
    (
        "/v1/responses",
        {
            "input": "a",
            "reasoning": {"effort": "none"},
            "tools": [{"type": "function", "name": "f", "strict": False, "parameters": {}}],
        },
    ),
]


@pytest.mark.parametrize(("path", "fields"), FURTHER_CASES, ids=range(len(FURTHER_CASES)))
async def test_token_ids_equal_those_that_vllm_renders(stack, small, tools_encoder, path, fields):
    body = {"model": MODEL, "max_tokens": 1, **fields}
    async with stack.http.post(f"{small}{path}/render", json=body, headers=key("up")) as reply:
        rendered = await reply.json()
    (source,) = ROUTES[path].read(Body(json.dumps(body).encode()), unlimited)
    decode = tools_encoder.tokenizer.decode
    assert decode(tools_encoder.token_ids(source), False) == decode(rendered["token_ids"], False)
