import asyncio
import json

import pytest

from router.lab.bench import client
from router.lab.bench.counters import Counters
from router.lab.bench.schedule import schedule_of
from router.lab.engine.scheduler import Engine, EngineSpec, Request
from router.lab.workloads.generators import Part, Planned, Size, plan
from tests.rig.vllm import MODEL, NEWEST

pytestmark = pytest.mark.vllm


async def test_two_routers_predict_reuse_within_3_points_under_eviction(stack, fleet, redis):
    routers = [
        await stack.router(fleet, redis=redis.url, health={"interval_s": 1}) for _ in range(2)
    ]
    planned = plan("documents", Size(3 * 46_592, 3000, 8, working_set=1.3), 200, rate=7, seed=1)
    async with client.session() as http:
        results = await client.play(
            http, [router.url for router in routers], schedule_of(planned, MODEL, "eviction")
        )
    assert not any(result.error for result in results)
    prompt, predicted, actual = [
        sum(
            await asyncio.gather(
                *(router.metric("checked_tokens_total", kind=kind) for router in routers)
            )
        )
        for kind in ("prompt", "predicted", "actual")
    ]
    without_eviction = 1 - len({request.parts[0] for request in planned}) / len(planned)
    assert 0.2 < actual / prompt < 0.85 * without_eviction - 0.05
    assert predicted / prompt == pytest.approx(actual / prompt, abs=0.03)


def test_bench_shows_caching_on_against_off(warmroute, fleet, cacheless, tmp_path):
    options = (
        "--case",
        "warm",
        "--requests",
        30,
        "--working-set",
        0.2,
        "--rate",
        2,
        "--output-tokens",
        4,
    )
    for label, url in (("off", cacheless), ("on", fleet[0])):
        warmroute("bench", url, *options, "--label", label, "--out", tmp_path / label)
    off, on = (json.loads((tmp_path / label).read_text()) for label in ("off", "on"))
    assert (off["manifest"]["prefix_caching"], on["manifest"]["prefix_caching"]) == (False, True)
    assert on["manifest"]["engine_version"] == NEWEST and on["manifest"]["template_digest"]
    assert off["summary"]["token_reuse"] == 0
    assert (
        on["summary"]["token_reuse"] == pytest.approx(on["engines"]["token_reuse"])
        and on["summary"]["token_reuse"] > 0.75
    )
    assert "ACCEPTED on" in warmroute("bench", "compare", tmp_path / "off", tmp_path / "on").stdout


async def test_the_simulated_engine_preempts_as_vllm_does(fleet):
    """Six prompts all but fill the cache, and their answers overflow it."""
    async with client.session() as http:
        counters = Counters(http, fleet[:1])
        await counters.poll()
        cache_tokens = counters.pages[fleet[0]].engines[0].cache_tokens
        parts = [Part("user", n, cache_tokens // 6 - 160) for n in range(6)]
        prompts = [Planned((part,), 300, at=n / 5) for n, part in enumerate(parts)]
        async with counters.counting():
            results = await client.play(http, fleet[:1], schedule_of(prompts, MODEL, "preemption"))
    engine = Engine(EngineSpec(cache_tokens=cache_tokens, batch_tokens=2048))
    requests = [
        Request(range(n << 20, (n << 20) + 500), result.prompt_tokens, 300)
        for n, result in enumerate(results)
    ]
    for request in requests:
        engine.add(request)
    while engine.has_work:
        engine.end_step(engine.begin_step().repeats)
    assert counters.figures().preemptions == engine.preemptions == requests[-1].preemptions > 0
    ended_at = [result.at + result.total_s for result in results]
    assert max(ended_at) == ended_at[-1] > ended_at[-2] + 0.5
