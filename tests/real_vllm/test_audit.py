import asyncio
import json
import re

import pytest
import yaml
from aiohttp import web

from router.fleet.checks.probes import CHECKED_ROUTES, GENERATION_PROBES
from router.lab import processes
from tests.rig import vllm
from tests.rig.stack import CHAT, SECRET, TENANTS, chat, key, until
from tests.rig.vllm import MODEL

pytestmark = pytest.mark.vllm

KEYS = ("--key-a", "acme-key", "--key-b", "bolt-key")
GENERATE = "/inference/v1/generate"  # which this fleet was started without
QUICK = ("--json", "--trials", 12, "--words", 96)


def verdicts(result):
    report = json.loads(result.stdout)
    offered = [route for route in report["routes"] if route["verdict"] != "NOT OFFERED"]
    return report["verdict"], {route["route"]: route["verdict"] for route in offered}


def with_tenants(replicas, folder):
    (folder / "config.yaml").write_text(yaml.safe_dump({"tenants": TENANTS}))
    return processes.router(
        replicas, "--config", folder / "config.yaml", env={"WARMROUTE_SALT_SECRET": SECRET}
    )


async def altered(stack, url, change_request, change_reply=lambda reply: reply):
    async def relay(request):
        body = await request.json() if request.can_read_body else None
        change_request(request.path, body)
        async with stack.http.request(request.method, url + request.path, json=body) as reply:
            content = change_reply(await reply.read())
            return web.Response(status=reply.status, body=content, content_type=reply.content_type)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", relay)
    return await stack.serve(app)


def test_a_plain_pass_through_leaks(warmroute, fleet):
    with processes.router(fleet, "--policy", "round-robin") as router:
        result = warmroute("audit", router.url, *KEYS, *QUICK, "--route", CHAT, expect=1)
    assert verdicts(result) == ("LEAK", {CHAT: "LEAK"})


def test_warmroute_with_tenants_is_isolated_on_every_route(warmroute, fleet, tmp_path):
    with with_tenants(fleet, tmp_path) as router:
        verdict, routes = verdicts(warmroute("audit", router.url, *KEYS, *QUICK, "--words", 300))
        result = warmroute("audit", fleet[0], "--by-salt", *QUICK, "--route", GENERATE, expect=3)
    assert json.loads(result.stdout)["routes"][0]["verdict"] == "NOT OFFERED"
    assert verdict == "ISOLATED" and list(routes.values()) == ["ISOLATED"] * 5


def test_with_caching_off_the_canary_passes_and_the_audit_is_inconclusive(
    warmroute, cacheless, tmp_path
):
    with with_tenants([cacheless], tmp_path) as router:
        result = warmroute("audit", router.url, *KEYS, *QUICK, "--route", CHAT, expect=3)
    assert json.loads(result.stdout)["routes"][0]["control_hits"] == "0/14"


async def test_a_replica_that_ignores_the_salt_on_one_route_is_caught_twice(
    warmroute, stack, fleet
):
    def like_an_older_vllm(path, body):
        if path == "/v1/messages":
            body.pop("cache_salt", None)

    older = await altered(stack, fleet[0], like_an_older_vllm)
    router = await stack.router([older], tenants=TENANTS, health={"interval_s": 1})
    statuses = [
        (await router.post(chat(1, model=MODEL), path, key("acme"))).status
        for path in (CHAT, "/v1/messages")
    ]
    assert statuses == [200, 403]
    routes = ("--route", CHAT, "--route", "/v1/messages")
    result = await asyncio.to_thread(
        warmroute, "audit", older, "--by-salt", *QUICK, *routes, expect=1
    )
    assert verdicts(result) == ("LEAK", {CHAT: "ISOLATED", "/v1/messages": "LEAK"})


async def test_where_replies_have_no_count_the_engines_counters_show_a_dropped_salt(stack, fleet):
    def check_and_drop(path, body):
        if path == "/v1/completions" and isinstance(body["cache_salt"], str):
            del body["cache_salt"]

    def without_counts(reply):
        return re.sub(rb'"(cached|cache_read_input)_tokens"', b'"other"', reply)

    url = await altered(stack, fleet[1], check_and_drop, without_counts)
    router = await stack.router([url], ready=False, tenants=TENANTS, health={"interval_s": 1})
    (server,) = router.app.fleet.servers.values()
    await until(lambda: len(server.verdicts) == len(CHECKED_ROUTES), seconds=120)
    found = {route: server.verdicts[route] for route in GENERATION_PROBES}
    assert found == {**dict.fromkeys(GENERATION_PROBES, "isolated"), "/v1/completions": "leaks"}


def test_timing_alone_sees_the_leak_with_real_inference(warmroute):
    with vllm.replicas(["--dtype", "float32"], worker="TorchWorker") as (url,):
        options = (*QUICK, "--trials", 18, "--timing-only", "--route", "/v1/completions")
        (finding,) = json.loads(warmroute("audit", url, *options, expect=1).stdout)["routes"]
    assert finding["evidence"] == "timing" and finding["timing_p"] < 0.001
