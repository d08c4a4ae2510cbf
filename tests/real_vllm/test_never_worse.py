"""Fleets that differ from a benchmark's, with the flags that make them so."""

import asyncio
import json
import secrets
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from router.fleet.metrics_page import parse_metrics
from router.lab.workloads.words import text_of
from tests.rig import clients, vllm
from tests.rig.stack import CHAT, chat, until
from tests.rig.vllm import MODEL

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Contexts of 2,048 and 8,192, two names, adapters, keep-alives; and one with large blocks."""
    vllm.install()
    root = str(Path(hf_hub_download(MODEL, "config.json")).parent)  # what an offline vLLM calls it
    adapters = tmp_path_factory.mktemp("adapters")
    for name in ("lora-a", "lora-b", "late"):
        (adapters / name).mkdir()
        config = {"peft_type": "LORA", "base_model_name_or_path": root, "r": 8, "lora_alpha": 8}
        (adapters / name / "adapter_config.json").write_text(json.dumps(config))
    listed = [f"{name}={adapters / name}" for name in ("lora-a", "lora-b")]
    flags = ["--served-model-name", MODEL, "second-name", "--sse-keep-alive-interval", 1,
             "--enable-scale-out", "--enable-lora", "--max-loras", 1, "--lora-modules", *listed]  # fmt: skip
    with vllm.replicas(
        [*flags, "--max-model-len", 2048],
        [*flags, "--max-model-len", 8192],
        ["--block-size", 1024, "--max-model-len", 8192, "--max-num-queued-reqs", 2],
        VLLM_SERVER_DEV_MODE="1",
        VLLM_ALLOW_RUNTIME_LORA_UPDATING="1",
        VLLM_PLUGINS="lora_filesystem_resolver,lab",
        VLLM_LORA_RESOLVER_CACHE_DIR=str(adapters),
        LAB_TOKEN_MS="0.05",
    ) as urls:
        yield urls


@pytest.fixture
def route(stack):
    async def start(urls, **config):
        health = {"interval_s": 0.3, **config.pop("health", {})}
        return await stack.router(urls, tokenizer=MODEL, health=health, **config)

    return start


def fresh(words, model=MODEL, **fields):
    return chat(text_of(secrets.token_hex(8), words), model=model, ignore_eos=True, **fields)


def is_whole(reply):
    return reply.status == 200 and b'"length"' in reply.body


async def test_a_deferred_adapter_request_holds_nobody_else_back(stack, servers, route):
    router = await route(servers[1:2])
    (replica,) = router.app.fleet.server_of
    running = fresh(9, "lora-a", stream=True, max_tokens=8000)
    async with stack.http.post(router.url + CHAT, json=running):
        deferred = asyncio.create_task(router.post(fresh(3000, "lora-b", stream=True)))
        await until(lambda: replica.deferred_backlog)
        assert is_whole(await router.post(fresh(2))) and not deferred.done()
        assert await router.metric("queue_wait_seconds_count") == 0
    assert is_whole(await deferred)


async def test_an_engine_reports_the_work_that_the_scaling_signal_counts(stack, servers, route):
    router = await route(servers[1:2])

    async def report():
        async with stack.http.get(f"{servers[1]}/metrics") as reply:
            return parse_metrics(await reply.text()).engines[0].report(has_adapters=False)

    before = await report()
    assert is_whole(await router.post(fresh(9, max_tokens=50)))
    after = await report()
    assert after.prefills == before.prefills + 1 and after.prefill_tokens > before.prefill_tokens
    assert after.generated_tokens == before.generated_tokens + 50


async def test_streams_move_off_an_engine_that_has_paused_alone(stack, servers, route):
    health = {"stalled_after_s": 3, "interval_s": 2}
    router = await route(servers[:2], policy="round-robin", health=health)
    await stack.http.post(f"{servers[0]}/pause?mode=keep", raise_for_status=True)
    try:
        async with asyncio.timeout(60):
            replies = await asyncio.gather(*(router.post(fresh(9, stream=True)) for _ in range(4)))
    finally:
        await stack.http.post(f"{servers[0]}/resume")
    assert all(map(is_whole, replies))
    assert not any(server.ejected for server in router.app.fleet.servers.values())


async def test_ten_training_steps_through_skyrls_client_fail_no_request(servers, route):
    router = await route(servers[:2], health={"interval_s": 1})
    steps = await clients.skyrl(router.url, servers[:2], MODEL)
    assert [len(reasons) for reasons in steps] == [24] * 10
    for step, reasons in enumerate(steps):
        # /sleep aborts what is running, and the trainer is told so.
        assert set(reasons) <= ({"length", "abort"} if step in (1, 4) else {"length"})
    assert "abort" in steps[1] + steps[4]
    assert await router.metric("requests_total") == await router.metric(
        "requests_total", status="200"
    )
    assert await router.metric("retries_total") == 0


async def test_an_abort_that_an_operator_asks_for_is_passed_on(stack, servers, route):
    router = await route(servers[:2])
    reply = asyncio.create_task(router.post(fresh(9, stream=True, max_tokens=2000)))
    await until(lambda: any(attempt.is_answering for attempt in router.app.forwarder.attempts))
    for url in servers[:2]:
        await stack.http.post(f"{url}/abort_requests", json={}, raise_for_status=True)
    assert b'"finish_reason":"abort"' in (await reply).body and b"error" not in (await reply).body


def test_the_audits_probe_grows_to_span_large_blocks(warmroute, servers):
    options = "--by-salt", "--json", "--trials", 12, "--route", CHAT
    (finding,) = json.loads(warmroute("audit", servers[2], *options).stdout)["routes"]
    assert finding["verdict"] == "ISOLATED" and finding["words"] > 1024


async def test_a_long_answer_goes_to_the_context_that_it_fits(stack, servers, route):
    router = await route(servers[:2], policy="round-robin")
    body = fresh(20, max_tokens=3000, stop=["two"])
    async with stack.http.post(servers[0] + CHAT, json=body) as direct:
        assert direct.status == 400
    assert {(await router.post(body)).status for _ in range(4)} == {200}
    assert await router.metric("retries_total") == 0


async def test_a_prompt_that_we_undercount_moves_to_the_longer_context(servers, route, tmp_path):
    (tmp_path / "t.jinja").write_text("short")
    router = await route(servers[:2], policy="round-robin", chat_template=str(tmp_path / "t.jinja"))
    assert {(await router.post(fresh(2100))).status for _ in range(2)} == {200}


async def test_two_names_are_one_model_with_one_cache(servers, route):
    router, body = await route(servers[:2]), fresh(600)
    first = await router.post(body)
    for name in ("second-name", None):
        reply = await router.post({**body, "model": name})
        assert (reply.status, reply.replica, reply.reason) == (200, first.replica, "warm")
        assert reply.cached >= reply.predicted > 550


async def test_an_adapter_that_the_resolver_loads_is_served(servers, route):
    router = await route(servers[:2])
    assert "late" not in router.app.fleet.models
    assert is_whole(await router.post(fresh(9, "late")))
    assert (await router.post(fresh(9, "never"))).json["error"]["code"] == "model_not_found"
    await until(lambda: "late" in router.app.fleet.models)


async def test_large_blocks_hit_only_whole(servers, route):
    router = await route(servers[2:])
    for words, hit in ((870, 0), (2500, 2048)):
        await router.post(body := fresh(words))
        reply = await router.post(body)
        assert reply.predicted == reply.cached == hit


async def test_a_full_engines_503_is_tried_elsewhere_and_is_no_failure(servers, route):
    router = await route(servers[1:], policy="round-robin", retries={"attempts": 1})
    replies = await asyncio.gather(*(router.post(fresh(9, max_tokens=60)) for _ in range(30)))
    assert all(map(is_whole, replies)) and await router.metric("retries_total", cause="busy") > 5
    assert {server.state for server in router.app.fleet.servers.values()} == {"up"}
