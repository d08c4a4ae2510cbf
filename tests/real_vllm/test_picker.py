"""Real Envoy in front of real vLLM, with the picker between them."""

import asyncio
import json
import re
import secrets

import pytest

from tests.rig import envoy
from tests.rig.stack import CHAT, TENANTS, chat, key, until
from tests.rig.vllm import MODEL

pytestmark = pytest.mark.vllm


@pytest.fixture
async def picking(stack, fleet, tmp_path):
    """A router with tenants whose `url` is Envoy's, and Envoy's process."""
    log = str(tmp_path / "usage.jsonl")
    router = await stack.router(fleet, tenants=TENANTS, picker={"port": 0}, usage_log=log)
    with envoy.gateway(f"127.0.0.1:{router.app.picker.port}", fleet, tls={}) as gateway:
        router.url = gateway.url
        yield router, gateway.process


async def test_the_audit_finds_tenants_isolated(picking, warmroute):
    options = f"--key-a acme-key --key-b bolt-key --json --trials 12 --words 300 --route {CHAT}"
    result = await asyncio.to_thread(warmroute, "audit", picking[0].url, *options.split())
    assert json.loads(result.stdout)["verdict"] == "ISOLATED"


async def test_every_apis_stream_is_whole_and_billed_as_the_engine_counts(picking, tmp_path):
    router, _ = picking
    turns = chat(1, model=MODEL, stream=True, max_tokens=9)
    for path, body, ending in (
        (CHAT, turns, b"[DONE]"),
        ("/v1/messages", turns, b"message_stop"),
        ("/v1/completions", {"prompt": "air", "stream": True, "max_tokens": 9}, b"[DONE]"),
        ("/v1/responses", {"input": "air", "stream": True, "max_output_tokens": 9}, b'"usage":{'),
    ):
        assert ending in (await router.post(body, path, key("acme"))).body
    assert await router.metric("checked_requests_total", kind="all") == 4
    assert await router.metric("checked_requests_total", kind="miscounted") == 0
    await router.stop()
    lines = (tmp_path / "usage.jsonl").read_text().splitlines()
    assert [json.loads(line)["output_tokens"] for line in lines] == [9] * 4


async def test_load_returns_to_zero_after_hang_ups_and_a_killed_envoy(picking, stack, fleet):
    router, process = picking

    async def engines_run():
        total = 0
        for url in fleet:
            async with stack.http.get(f"{url}/metrics") as reply:
                page = await reply.text()
            total += sum(map(float, re.findall(r"^vllm:num_requests_running\S* (\S+)", page, re.M)))
        return total

    async def start(count):
        """Half of them stream, and the others have not begun to answer."""
        long = {"model": MODEL, "max_tokens": 7000, "ignore_eos": True}
        bodies = [chat(secrets.token_hex(8), **long, stream=n % 2 == 0) for n in range(count)]
        calls = [asyncio.create_task(router.post(body, headers=key("acme"))) for body in bodies]
        await until(lambda: _equals(engines_run(), count), seconds=60)
        assert router.load()[0] == count
        return calls

    for call in await start(6):
        call.cancel()
    await router.settled()
    await until(lambda: _equals(engines_run(), 0))
    calls = await start(6)
    process.kill()
    await asyncio.gather(*calls, return_exceptions=True)
    await router.settled()
    await until(lambda: _equals(engines_run(), 0))


async def _equals(awaited, value):
    return await awaited == value
