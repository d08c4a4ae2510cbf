"""Alerts and the dashboard, with real Prometheus from PATH."""

import asyncio
import json
import math
import random
import re
import subprocess

import aiohttp
import pytest
import yaml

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
    replicas = await stack.replicas(2, offload_tokens=100_000)
    config = {
        "redis": redis.url,
        "tenants": [TENANTS[0], TENANTS[1] | {"requests_per_minute": 1}],
        "aliases": {"chat": "simulated"},
        "usage_log": str(tmp_path / "usage.jsonl"),
    }
    routers = [await stack.router(replicas, **config) for _ in range(2)]
    targets = [router.admin_url.removeprefix("http://") for router in routers]
    job = {
        "job_name": "warmroute-admin",
        "scrape_interval": "1s",
        "static_configs": [
            {"targets": [target], "labels": {"namespace": "default", "pod": target}}
            for target in targets
        ],
    }
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    queries = {target["expr"] for panel in panels for target in panel.get("targets", ())}
    variables = {"$job": "warmroute-admin", "$__rate_interval": "1m", "$__interval_ms": "1000"}
    queries = {re.sub(r"\$\w+", lambda name: variables[name[0]], query) for query in queries}
    _, scaler = yaml.safe_load_all((ROOT / "docs" / "examples" / "keda.yaml").read_text())
    queries.add(scaler["spec"]["triggers"][0]["metadata"]["query"])
    # Some series exist only in trouble, so the alerts' metrics are looked up by their declarations.
    page = (await routers[0].admin("/metrics")).body.decode()
    alerts = (FILES / "alerts.yaml").read_text()
    used = {re.sub("_(bucket|sum|count)$", "", n) for n in re.findall(r"warmroute_\w+", alerts)}
    assert used <= set(re.findall(r"# TYPE (\S+)", page))
    (port,) = processes.free_ports(1)

    async def all_answered():
        for n in range(20):
            body = chat(n % 5 or random.random(), "Hello", model="chat", stream=True)
            await routers[n % 2].post(body, headers=key("acme" if n else "bolt"))
        # None of these happens here, and their panels need a series.
        routers[0].app.metrics.missed_tokens["acme", "evicted"] += 1
        routers[0].app.metrics.retries["busy",] += 1
        routers[0].app.metrics.transfers["split", "done"] += 1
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
