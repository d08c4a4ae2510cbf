import asyncio
import re

import pytest
from playwright.async_api import expect
from prometheus_client.parser import text_string_to_metric_families

from tests.rig.browser import browser_page
from tests.rig.stack import TENANTS, chat, key, until
from tests.rig.vllm import MODEL

pytestmark = [pytest.mark.vllm, pytest.mark.system]

COUNTERS = ("prefix_cache_queries_total", "prefix_cache_hits_total", "request_success_total",
            "request_prefill_time_seconds_sum", "request_prefill_kv_computed_tokens_sum")  # fmt: skip


async def counters(stack, url):
    """Read with Prometheus's parser, and not with the router's."""
    async with stack.http.get(f"{url}/metrics") as reply:
        families = text_string_to_metric_families(await reply.text())
    samples = [sample for family in families for sample in family.samples]
    return [sum(s.value for s in samples if s.name == f"vllm:{name}") for name in COUNTERS]


async def test_the_pages_figures_are_those_of_vllms_counters(stack, fleet, redis, monkeypatch):
    monkeypatch.setattr("router.fleet.checks.canary._RECHECK_S", 1e6)  # its probes count too
    config = {"redis": redis.url, "tenants": TENANTS, "health": {"interval_s": 0.5}}
    other, shown = [await stack.router(fleet, **config) for _ in range(2)]
    await until(lambda: all(s.canary_has_run for s in other.app.fleet.servers.values()), 120)
    servers = shown.app.fleet.servers.values()
    await until(lambda: all(server.canary_has_run for server in servers), seconds=120)

    async def catch_up():
        """Twice, since the first scrape may have begun too early."""
        for _ in range(2):
            pages = [server.page for server in servers]
            await until(
                lambda old=pages: all(s.page is not p for s, p in zip(servers, old, strict=True))
            )
            await shown.admin("/status")

    async with browser_page() as page:
        await catch_up()
        before = [await counters(stack, url) for url in fleet]

        async def converse(router, tenant, seed):
            usages = []
            for turn in range(4):
                texts = [1000 * seed + n for n in range(8 + 2 * turn)]
                reply = await router.post(
                    chat(*texts, model=MODEL, max_tokens=4), headers=key(tenant)
                )
                usages.append(reply.json["usage"]["prompt_tokens"])
            return sum(usages), reply

        *own, _ = await asyncio.gather(
            *(converse(shown, "acme", seed) for seed in range(1, 8)), converse(other, "bolt", 9)
        )
        after = [await counters(stack, url) for url in fleet]
        gains = [
            [b - a for a, b in zip(*pair, strict=True)] for pair in zip(before, after, strict=True)
        ]
        prompt, cached, served, prefill_s, computed = map(sum, zip(*gains, strict=True))
        assert served == 32 and 0.4 < cached / prompt < 0.8

        await catch_up()
        await page.goto(shown.admin_url)
        await page.locator("#saved button").click()
        await expect(page.locator("#savings td").nth(1)).to_have_text(f"{cached:,.0f}")
        speed = int((await page.locator("#savings td").nth(2).inner_text()).replace(",", ""))
        # The rig takes 0.2 ms a token, and prefills that share a step only seem slower.
        # On a busy machine too long a step is taken off, which can leave a third of the time.
        assert 0.8 * computed / prefill_s < speed <= 3 * 5000
        seconds = re.search(r"About ([\d.]+)\ss", await page.locator("#saved").inner_text())
        assert float(seconds[1]) == pytest.approx(cached / speed, rel=0.06)
        await expect(page.locator("#reuse .detail")).to_contain_text(f"{cached / prompt:.0%} over")
        for url, (_, _, requests, *_) in zip(fleet, gains, strict=True):
            row = page.locator("#replicas tr", has_text=url.removeprefix("http://"))
            share = row.locator('[data-title="Share of requests"]')
            await expect(share).to_have_text(re.compile(r"[\d.]+%"))
            assert float((await share.inner_text()).strip("%\n")) == pytest.approx(
                100 * requests / 32, abs=0.51
            )
            await expect(row).to_contain_text("GPU, 46.6K")

        await expect(page.locator("#summary")).to_contain_text("Redis, with 1 other router")
        await expect(page.locator("#rate .detail")).to_contain_text("28 in")
        used = page.locator("#tenants tr", has_text="acme").locator('[data-title="Prompt tokens"]')
        thousands = float((await used.inner_text()).removesuffix("K"))
        assert 1000 * thousands == pytest.approx(sum(tokens for tokens, _ in own), rel=0.01)
        last = own[0][1]
        await page.goto(f"{shown.admin_url}/#request={last.headers['X-Request-Id']}")
        await expect(page.locator(".story")).to_have_count(1)
        await expect(page.locator(".story")).to_contain_text(f"Cached{last.cached:,} tokens")
