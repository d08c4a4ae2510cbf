"""Splits and pulls through vLLM's own connectors. The engines say " wrong" if their KV is."""

import asyncio
import re
import secrets
import signal

import anthropic
import openai
import pytest

from router.fleet.checks.probes import PROBES
from router.lab.tools.audit import RouteAudit, Source, by_salt
from router.lab.workloads.words import text_of
from tests.rig import vllm
from tests.rig.stack import CHAT, TENANTS, key, until
from tests.rig.vllm import MODEL

pytestmark = pytest.mark.vllm

ANSWER = " one two three"
PATHS = (CHAT, "/v1/completions", "/v1/messages", "/v1/responses")
# Long enough that a busy machine does not look like a frozen replica.
PATIENT = {"lease_s": 30, "split_above_tokens": 256}
HEALTH = {"interval_s": 1, "timeout_s": 30}


@pytest.fixture(scope="module")
def servers():
    """A prefiller and a decoder, which can also pull from each other."""
    tier = vllm.cpu_tier(65_536, pulls=True, layers=1)
    flags = [
        [*vllm.ONE_LAYER, *vllm.gpu_cache(4096), *vllm.combined(vllm.nixl(role), tier)]
        for role in ("prefill", "decode")
    ]
    with vllm.servers(*flags, LAB_STEP_MS="1", LAB_TOKEN_MS="0.05") as started:
        yield started


def fresh_text(words=500):
    return text_of(secrets.token_hex(8), words)


def body_for(path, text, **fields):
    body = {"model": MODEL, **PROBES[path](text), **fields}
    return body | {name: 3 for name in body if name.startswith("max_")}


async def pool_router(stack, servers, **config):
    roles = zip(servers, ("prefill", "decode"), strict=True)
    replicas = [{"url": server.url, "role": role} for server, role in roles]
    return await stack.router(replicas, kv_transfer=PATIENT, health=HEALTH, **config)


async def tokens_from(stack, server, source):
    async with stack.http.get(f"{server.url}/metrics") as reply:
        series = rf'^vllm:prompt_tokens\w*_by_source_total\{{.*"{source}".* (\S+)$'
        return float(re.search(series, await reply.text(), re.M)[1])


async def test_the_decoder_computes_no_prompt_on_any_api(stack, servers):
    router = await pool_router(stack, servers, tenants=TENANTS)
    sdk = openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="acme-key", max_retries=0)
    claude = anthropic.AsyncAnthropic(base_url=router.url, api_key="acme-key", max_retries=0)
    before = await tokens_from(stack, servers[1], "local_compute")

    def ask(create, path, **fields):
        return create(**body_for(path, fresh_text(), **fields))

    chat = await ask(sdk.chat.completions.create, CHAT, extra_body={"min_tokens": 2})
    assert chat.choices[0].message.content == ANSWER
    chunks = await ask(sdk.chat.completions.create, CHAT, stream=True)
    assert "".join([chunk.choices[0].delta.content async for chunk in chunks]) == ANSWER
    assert (await ask(sdk.completions.create, PATHS[1])).choices[0].text == ANSWER
    chunks = await ask(sdk.completions.create, PATHS[1], stream=True)
    assert "".join([chunk.choices[0].text async for chunk in chunks]) == ANSWER
    assert (await ask(claude.messages.create, PATHS[2])).content[0].text == ANSWER
    async with claude.messages.stream(**body_for(PATHS[2], fresh_text())) as stream:
        assert await stream.get_final_text() == ANSWER
    assert (await ask(sdk.responses.create, PATHS[3])).output_text == ANSWER
    events = await ask(sdk.responses.create, PATHS[3], stream=True)
    assert "".join([e.delta async for e in events if e.type.endswith("text.delta")]) == ANSWER

    assert router.app.metrics.transfers == {("split", "done"): 8}
    assert await tokens_from(stack, servers[1], "local_compute") == before


async def test_parameters_that_would_stop_an_engine_never_reach_it(stack, servers):
    router = await pool_router(stack, servers)
    fatal = {"do_remote_prefill": True}
    for fields in ({"kv_transfer_params": fatal}, {"vllm_xargs": {"kv_transfer_params": "x"}}):
        reply = await router.post(body_for(CHAT, fresh_text(40), **fields))
        assert reply.json["choices"][0]["message"]["content"] == ANSWER


async def test_a_conversation_is_pulled_off_a_drained_replica_for_its_tenant_alone(stack, servers):
    replicas = [{"url": server.url, "pull_address": server.pull_address} for server in servers]
    trusted = {"trust_routes": [route for route in PROBES if route != PATHS[1]]}
    settings = {"tenants": TENANTS, "canary": trusted, "health": HEALTH}
    router = await stack.router(replicas, kv_transfer={"pulls": True, **PATIENT}, **settings)
    body = body_for(CHAT, fresh_text(1500))
    first = await router.post(body, headers=key("acme"))
    router.app.fleet.servers[first.replica].note_drained(True)
    (other,) = (server for server in servers if not server.url.endswith(first.replica))
    before = await tokens_from(stack, other, "p2p")

    body["messages"] += [{"role": "assistant", "content": ANSWER}, {"role": "user", "content": "?"}]
    assert (await router.post(body, headers=key("bolt"))).cached == 0
    reply = await router.post(body, headers=key("acme"))
    assert reply.json["choices"][0]["message"]["content"] == ANSWER
    assert reply.cached > first.json["usage"]["prompt_tokens"] - 16
    # It may have had the template's opening already.
    assert await tokens_from(stack, other, "p2p") - before >= reply.cached - 32


@pytest.mark.parametrize("path", ["split", "pull", "tier"])
async def test_the_audit_follows_prompts_beyond_one_gpu(stack, servers, path):
    first, second = servers
    sources = {"split": Source(first.url), "pull": Source(first.url, first.pull_address)}
    target = by_salt(second.url, MODEL, None, sources.get(path))
    audit = RouteAudit(stack.http, target, PATHS[1], 12, 128, evict_tokens=4096 * (path == "tier"))
    origin = "host" if path == "tier" else "p2p"
    before = await tokens_from(stack, second, origin)
    assert (await audit.run()).verdict == "ISOLATED"
    assert await tokens_from(stack, second, origin) - before > 12 * 100


async def test_requests_whose_prefiller_dies_between_the_legs_are_served(stack, servers):
    """It is the last, since it kills the prefiller."""
    router = await pool_router(stack, servers)
    prefiller, decoder = servers
    cases = [(path, stream) for path in PATHS for stream in (False, True)]
    decoder.signal(signal.SIGSTOP)
    replies = asyncio.gather(
        *(router.post(body_for(p, fresh_text(300), stream=s), p) for p, s in cases)
    )
    try:
        prefills = router.app.placer.replicas[prefiller.url.partition("://")[2]]
        await until(lambda: router.load()[0] == len(cases) and not prefills.requests)
        prefiller.signal(signal.SIGKILL)
        prefiller.process.wait()
    finally:
        decoder.signal(signal.SIGCONT)
    for reply in await replies:
        assert reply.status == 200 and b" three" in reply.body
        assert not re.search(rb'wrong|"error": ?\{|remote_', reply.body)
    assert router.app.metrics.transfers == {("split", "receiver_failed"): len(cases)}
