import asyncio
import json

import pytest

from router.lab.bench import client
from router.lab.bench.schedule import schedule_of
from router.lab.workloads.generators import Size, plan
from tests.rig.vllm import MODEL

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
    assert on["manifest"]["engine_version"] == "0.33.0" and on["manifest"]["template_digest"]
    assert off["summary"]["token_reuse"] == 0
    assert (
        on["summary"]["token_reuse"] == pytest.approx(on["engines"]["token_reuse"])
        and on["summary"]["token_reuse"] > 0.75
    )
    assert "ACCEPTED on" in warmroute("bench", "compare", tmp_path / "off", tmp_path / "on").stdout
