"""Why prompts miss the cache, as operators and callers are told."""

import json
from collections import Counter
from dataclasses import replace

import anthropic
import openai
import pytest

from loadtests.benchmarks.miss_causes import request
from router.lab.engine.replica import MODEL
from router.lab.workloads.words import text_of
from router.prompt.encoder import Encoder
from router.telemetry import miss_causes
from tests.rig import ROOT
from tests.rig.stack import TENANTS, chat, key, until


def causes(router):
    found = Counter()
    for (_, cause), tokens in router.app.metrics.missed_tokens.items():
        found[cause] += tokens
    return found


@pytest.fixture
async def tooled(stack, tmp_path, spec):
    """Starts routers and replicas whose template shows tools."""
    template = ROOT / "tests/data/tools_template.jinja"
    encoder = Encoder(replace(spec, templates={"default": template.read_text()}))

    async def start(replicas=1, routers=1, cache_tokens=65_536, **config):
        fleet = await stack.replicas(replicas, adapters=["tuned"], cache_tokens=cache_tokens)
        for replica in fleet:
            replica.encoder = encoder
        config |= {"tenants": TENANTS, "chat_template": str(template)}
        return fleet, [await stack.router(fleet, **config) for _ in range(routers)]

    return start


async def send(router, team, api, conversation, turn, tenant="acme"):
    body = request(team, api, conversation, turn)
    body["model"] = "tuned" if body["model"] == "tuned" else MODEL
    reply = await router.post(body, f"/v1/{api}", key(tenant))
    await router.settled()
    return reply


@pytest.mark.parametrize("api", ["chat/completions", "messages", "responses"])
@pytest.mark.parametrize(
    ("team", "cause"),
    [
        ("careful", None),
        ("timestamp", "system_changed"),
        ("shuffled-tools", "tools_changed"),
        ("trimmed-history", "messages_changed"),
        ("two-models", "model_changed"),
    ],
)
async def test_each_mistake_is_named_and_the_causes_add_up(tooled, api, team, cause):
    _, (router,) = await tooled()
    for conversation in range(2):
        for turn in range(4):
            await send(router, team, api, conversation, turn)
    found, bills = causes(router), [record.bill for record in router.app.reporter.recent]
    assert found.total() == sum(bill.prompt - bill.cached for bill in bills)
    assert found.keys() - {"new"} == ({cause} if cause else set())
    assert found["new"] < 1.35 * sum(bills[n].prompt for n in (3, 7)) - bills[0].prompt + 400


@pytest.mark.parametrize(
    ("team", "cause"), [("timestamp", "system_changed"), ("trimmed-history", "messages_changed")]
)
async def test_a_change_is_found_in_a_plain_prompt(tooled, team, cause):
    _, (router,) = await tooled()
    for turn in range(5):
        await send(router, team, "completions", 1, turn)
    assert causes(router).keys() == {"new", cause}


async def test_a_timestamp_is_found_in_single_questions_and_shown_on_the_status_page(tooled):
    _, (router,) = await tooled()
    for conversation in range(16):
        await send(router, "timestamp", "chat/completions", conversation, 0)
    status = (await router.admin("/status")).json
    (row,), (problem,) = status["misses"], [p for p in status["problems"] if "token" in p["text"]]
    assert (row["tenant"], row["cause"]) == ("acme", "system_changed") and row["share"] > 0.6
    assert problem["subject"] == "Tenant acme" and f"{row['changed_at']:,}" in problem["text"]
    assert row["changed_at"] == pytest.approx(router.app.reporter.recent[-1].cached, abs=64)


async def test_a_change_in_the_middle_of_a_long_system_prompt_is_the_system_prompts(stack):
    router = await stack.router([await stack.replica()])
    for hour in range(3):
        await router.post(chat(f"{text_of(1, 1000)} at {hour} {text_of(2, 2000)}", 5 + hour))
    await router.settled()
    assert causes(router).keys() == {"new", "system_changed"}


async def test_what_another_tenant_has_sent_explains_nothing(tooled):
    _, (router,) = await tooled()
    await send(router, "timestamp", "messages", 1, 0, "bolt")
    await send(router, "timestamp", "messages", 1, 1)
    assert causes(router).keys() == {"new"}


async def test_a_change_is_found_across_routers(tooled, redis):
    _, (one, other) = await tooled(routers=2, redis=redis.url)
    await send(one, "timestamp", "messages", 1, 0)
    await until(lambda: other.metric("hints_total", kind="received"))
    await send(other, "timestamp", "messages", 1, 1)
    assert causes(other)["system_changed"] > 1200


@pytest.mark.parametrize("cause", ["evicted", "moved", "replica_restarted"])
async def test_a_loss_on_the_servers_side_is_not_blamed_on_the_prompt(stack, cause):
    replicas = await stack.replicas(1 + (cause == "moved"), cache_tokens=2048)
    router = await stack.router(replicas, policy="round-robin")
    await router.post(chat(1, 2))
    if cause == "evicted":
        await router.post(chat(text_of(9, 2000)))
    elif cause == "replica_restarted":
        await replicas[0].stop()
        await stack.replica(port=replicas[0].port, cache_tokens=2048)
        await until(
            lambda: next(iter(router.app.fleet.server_of)).restarts and not router.app.why_unready()
        )
    await router.post(chat(1, 2, 3, 4))
    await router.settled()
    assert causes(router).keys() == {"new", cause} and 350 < causes(router)[cause] <= 384


@pytest.mark.parametrize("streams", [False, True])
async def test_anthropics_sdk_reads_the_diagnostics(stack, streams):
    router = await stack.router([await stack.replica()], tenants=TENANTS)

    async def ask(system, previous, tenant="acme"):
        sdk = anthropic.AsyncAnthropic(base_url=router.url, api_key=f"{tenant}-key").messages
        fields = chat(7) | {
            "system": system + text_of(1, 600),
            "diagnostics": {"previous_message_id": previous},
        }
        if not streams:
            return await sdk.create(**fields)
        async with sdk.stream(**fields) as stream:
            return await stream.get_final_message()

    first = await ask("Monday. ", None)
    assert first.diagnostics is None and (await ask("Monday. ", first.id)).diagnostics is None
    reason = (await ask("Tuesday. ", first.id)).diagnostics.cache_miss_reason
    assert reason.type == "system_changed" and 700 < reason.cache_missed_input_tokens < 830
    stranger = await ask("Monday. ", first.id, "bolt")
    assert stranger.diagnostics.cache_miss_reason.type == "previous_message_not_found"


@pytest.mark.parametrize("streams", [False, True])
async def test_openais_sdk_reads_the_diagnostics_at_any_router(stack, redis, streams):
    replicas = [await stack.replica()]
    routers = [await stack.router(replicas, tenants=TENANTS, redis=redis.url) for _ in range(2)]

    async def ask(router, system, previous=None, tenant="acme"):
        sdk = openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key=f"{tenant}-key")
        fields = {"model": MODEL, "input": "Hi", "instructions": system + text_of(1, 600)}
        options = {"comparison_response_id": previous}
        reply = await sdk.responses.create(**fields, stream=streams, prompt_cache_options=options)
        return [event async for event in reply][-1].response if streams else reply

    first = await ask(routers[0], "Monday. ")
    await until(lambda: routers[1].app.decider.diagnoser.history.named.new)
    assert first.prompt_cache_diagnostics is None
    asked = ("Monday. ", "acme"), ("Tuesday. ", "acme"), ("Monday. ", "bolt")
    same, changed, stranger = [
        (await ask(routers[1], system, first.id, tenant)).prompt_cache_diagnostics
        for system, tenant in asked
    ]
    assert (same.type, stranger.type) == ("cache_hit", "comparison_response_not_found")
    assert (changed.type, changed.reason, changed.cache_missed_tokens) == (
        "cache_miss",
        "input_changed",
        576,
    )


async def test_a_caller_that_does_not_ask_gets_no_diagnostics(stack):
    router = await stack.router([await stack.replica()])
    assert "diagnostics" not in json.loads((await router.post(chat(1), "/v1/messages")).body)


async def test_old_prompts_are_forgotten_so_that_memory_is_bounded(stack, monkeypatch):
    for bound in ("_KEPT_TURNS", "_KEPT_PIECES", "_KEPT_RUN_BYTES"):
        monkeypatch.setattr(miss_causes, bound, 2)
    router = await stack.router([await stack.replica(cache_tokens=2048)])
    for seed in (*range(8), 0):
        await router.post(chat(text_of(seed, 1000)))
    await router.settled()
    assert causes(router).keys() == {"new"}  # and not "evicted"
