"""Alerts, the dashboard and the status page, with real Prometheus and Chromium from PATH."""

import asyncio
import json
import math
import re
import shutil
import subprocess

import aiohttp
import pytest
import yaml
from playwright.async_api import async_playwright, expect

from router.lab import processes
from tests.rig import ROOT
from tests.rig.stack import TENANTS, chat, key, until

pytestmark = pytest.mark.system

FILES = ROOT / "helm" / "warmroute" / "files"


def test_alerts_fire_when_they_should_and_not_before():
    command = ["promtool", "test", "rules", ROOT / "tests" / "deploy" / "alert_tests.yaml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


async def test_every_query_finds_data_in_a_real_prometheus(stack, redis, tmp_path):
    replicas = await stack.replicas(2)
    routers = [await stack.router(replicas, redis=redis.url, tenants=TENANTS) for _ in range(2)]
    targets = [router.admin_url.removeprefix("http://") for router in routers]
    job = {
        "job_name": "warmroute-admin",
        "scrape_interval": "1s",
        "static_configs": [{"targets": targets}],
    }
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    queries = {target["expr"] for panel in panels for target in panel["targets"]}
    queries = {
        q.replace("$job", "warmroute-admin").replace("$__rate_interval", "1m") for q in queries
    }
    queries.add(
        yaml.safe_load((ROOT / "docs" / "examples" / "keda.yaml").read_text())["spec"]["triggers"][
            0
        ]["metadata"]["query"]
    )
    queries |= set(re.findall(r"warmroute_\w+", (FILES / "alerts.yaml").read_text()))
    (port,) = processes.free_ports(1)

    async def all_answered():
        for n in range(20):
            body = chat(n % 5, stream=True, stream_options={"include_usage": True})
            await routers[n % 2].post(body, headers=key("acme"))
        for query in list(queries):
            try:
                async with stack.http.get(
                    f"http://127.0.0.1:{port}/api/v1/query", params={"query": query}
                ) as reply:
                    found = (await reply.json())["data"]["result"]
            except aiohttp.ClientError:
                break
            if found and all(math.isfinite(float(series["value"][1])) for series in found):
                queries.remove(query)
        await asyncio.sleep(0.3)
        return not queries

    options = (f"--config.file={tmp_path}/prometheus.yaml", f"--storage.tsdb.path={tmp_path}/data")
    with processes.child(["prometheus", *options, f"--web.listen-address=127.0.0.1:{port}"]):
        try:
            await until(all_answered, seconds=60)
        finally:
            assert not queries
    page = (await routers[0].admin("/metrics")).body
    assert subprocess.run(["promtool", "check", "metrics"], input=page).returncode == 0


async def test_the_status_page_shows_the_fleet_and_keeps_names_as_text(stack):
    name = '<img src=x onerror="document.title=1">'
    up, down = await stack.replicas(2, model=name)
    router = await stack.router([up, down])
    await down.stop()
    for _ in range(2):
        await router.post(chat(1, model=name))
    async with async_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags
        )
        page, fetched, errors = await browser.new_page(), [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        await page.goto(router.admin_url)
        await expect(page.locator("#summary")).to_contain_text("1 of 2 replicas up")
        await expect(page.locator("#replicas tbody tr").first).to_contain_text(name)
        await expect(page.locator("#replicas tbody tr").last).to_contain_text("down")
        await expect(page.locator("#recent tbody tr").first).to_contain_text("warm")
        assert await page.locator("img").count() == 0 and not errors
        assert all(url.startswith(router.admin_url) for url in fetched)
        await router.stop()
        await expect(page.locator("#summary")).to_contain_text("does not answer")
