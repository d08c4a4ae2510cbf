"""Each folder has the data that a release stored and the names that its docs showed."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml
from aiohttp import web

from tests.release import surface
from tests.rig import ROOT
from tests.rig.programs import program
from tests.rig.stack import TENANTS, key

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/recorded.yaml"))
CHART = ROOT / "helm" / "warmroute"


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture
def recorded(folder):
    return yaml.safe_load((folder / "recorded.yaml").read_text())


def test_every_command_and_flag_is_still_there(recorded):
    today = surface.flags()
    for name, flags in recorded["flags"].items():
        assert not set(flags) - set(today[name]), name


def test_a_config_with_every_setting_reads_as_it_did(folder, recorded):
    today = surface.settings(folder)
    assert {name: today.get(name, "gone") for name in recorded["settings"]} == recorded["settings"]


def test_every_helm_value_is_still_accepted(recorded, tmp_path):
    today = surface.leaves(yaml.safe_load((CHART / "values.yaml").read_text()))
    assert not surface.leaves(recorded["helm"]).keys() - today.keys()
    (values := tmp_path / "values.yaml").write_text(yaml.safe_dump(recorded["helm"]))
    required = ("--set", "image.repository=example.com/warmroute,vllm.service=vllm")
    subprocess.run([program("helm"), "template", CHART, "-f", values, *required], check=True)


def test_a_recorded_trace_is_simulated(folder):
    result = surface.command("simulate", "--trace", folder / "trace.jsonl", "--json")
    assert result.exit_code == 0 and json.loads(result.stdout)["first_token_ms"]["p50"] > 0


def test_bench_results_are_compared(folder):
    files = sorted(folder.glob("bench-*.json"))
    result = surface.command("bench", "compare", *files)
    assert result.exit_code in (0, 1)  # accepted or rejected, and so neither refused nor unlike
    for file in files:
        assert json.loads(file.read_text())["manifest"]["label"] in result.stdout


async def test_every_route_is_still_served(stack, recorded):
    async def anything(request):
        return web.json_response({})

    replica = await stack.replica()
    replica.fault = anything
    router = await stack.router([replica])
    for route in recorded["routes"]["api"]:
        method, path = route.split()
        reply = await router.post({} if method == "POST" else None, path, method=method)
        assert reply.status == 200, route
    for path in recorded["routes"]["admin"]:
        assert (await router.admin(path)).status == 200, path


def test_a_usage_log_is_totalled(folder, recorded):
    result = surface.command("usage", folder / "usage.jsonl", "--by", "tenant", "--json")
    assert result.exit_code == 0 and json.loads(result.stdout) == recorded["usage"]


async def test_a_tenant_keeps_its_salt_and_its_response_id_reaches_the_holder(stack, recorded):
    fleet, response = await surface.replicas(stack), recorded["response"]
    router = await stack.router(fleet, tenants=TENANTS)
    path = f"{surface.RESPONSES}/{response['id']}"
    for name in ("acme", "bolt"):
        await router.get(path, key(name))
    asked = [replica.name for replica in fleet for seen in replica.seen if seen[0] == path]
    assert asked == [response["holder"]]
    assert await surface.salt(router, fleet) == recorded["salt"]


async def test_every_metric_is_still_there(stack, redis, recorded):
    router = await stack.router([await stack.replica()], tenants=TENANTS, redis=redis.url)
    today = await surface.metrics(router)
    assert {name: today.get(name) for name in recorded["metrics"]} == recorded["metrics"]
