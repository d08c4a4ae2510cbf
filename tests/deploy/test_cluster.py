"""The chart and discovery, against a real API server."""

import asyncio
import json
import random

import aiohttp
import pytest
import yaml

from router.lab.bench import client
from tests.rig import ROOT
from tests.rig.kubelet import Kubelet
from tests.rig.kubernetes import API, POD_IPV6, POD_NETWORK, Cluster
from tests.rig.programs import program
from tests.rig.stack import CHAT, TENANTS, chat, key, until

pytestmark = pytest.mark.system

CHART = ROOT / "helm" / "warmroute"
REQUIRED = ("--set", "image.repository=example.com/warmroute", "--set", "vllm.service=vllm")
EVERYTHING = {
    "tenants": {"list": TENANTS},
    "autoscaling": {"enabled": True},
    "ingress": {
        "enabled": True,
        "host": "llm.example.com",
        "className": "nginx",
        "tlsSecret": "tls",
    },
    "networkPolicy": {
        "enabled": True,
        "vllmPodLabels": {"app": "vllm"},
        "adminFrom": [{"podSelector": {}}],
    },
    "tokenizer": {
        "volume": {"persistentVolumeClaim": {"claimName": "m"}},
        "huggingFaceTokenSecret": {"name": "hf"},
    },
    "vllm": {"apiKeySecret": {"name": "vllm"}},
    "monitoring": {"dashboard": {"enabled": True}},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    program("redis-server")
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.start()


def values(folder, content):
    (folder / "values.yaml").write_text(yaml.safe_dump(content))
    return (CHART, *REQUIRED, "-f", folder / "values.yaml")


def test_the_chart_installs_and_upgrades_with_no_warning_and_keeps_its_secrets(cluster, tmp_path):
    here = ("-n", cluster.namespace("everything"))
    release = ("warmroute", *values(tmp_path, EVERYTHING), *here)

    def secrets():
        found = json.loads(
            cluster.kubectl("get", "secret", "warmroute-salt", "warmroute-redis", "-ojson", *here)
        )
        return [item["data"] for item in found["items"]]

    assert "Point your SDKs at" in cluster.helm("install", *release)
    before = secrets()
    cluster.helm("upgrade", *release, "--set", "config.policy=least-load")
    assert secrets() == before
    assert "policy: least-load" in cluster.kubectl("get", "configmap", "warmroute", "-oyaml", *here)
    # Helm exits 0 whatever Pod Security says, so the API server judges the test pod and Job too.
    cluster.apply(
        cluster.helm("template", *release, "-s", "templates/tests/reachable.yaml"),
        "--dry-run=server",
        *here,
    )
    cluster.apply((ROOT / "loadtests" / "job.yaml").read_text(), "--dry-run=server", *here)

    def may(*action):
        account = "--as=system:serviceaccount:everything:warmroute"
        return cluster.run("kubectl", "auth", "can-i", *action, account).returncode == 0

    assert may("watch", "endpointslices", *here)
    assert not may("watch", "endpointslices", "-n", "default")
    assert not may("delete", "endpointslices", *here) and not may("get", "secrets", *here)


async def test_scaling_and_rolling_restarts_under_streaming_load_fail_no_request(
    cluster, tmp_path, tokenizer
):
    here = ("-n", cluster.namespace("pool"))
    cluster.apply((ROOT / "docs" / "examples" / "vllm-pool.yaml").read_text(), *here)
    release = values(tmp_path, {"tenants": {"list": TENANTS}, "shutdown": {"delaySeconds": 2}})
    cluster.helm("install", "warmroute", *release, *here)
    kubelet, routers, results = Kubelet(cluster, "pool", tokenizer), [], []

    async def kubectl(*arguments):
        return await asyncio.to_thread(cluster.kubectl, *arguments, *here)

    async def follow_routers():  # as kube-proxy does, and as late
        while True:
            routers[:] = await kubelet.ready_addresses("warmroute")
            await asyncio.sleep(0.5)

    async def stream(http, user):
        scheduled = client.ScheduledRequest(
            0, lambda: chat(0, user, max_tokens=150), headers=key("acme")
        )
        while True:
            results.extend(
                await client.play(http, [f"http://{random.choice(routers)}:8000"], [scheduled])
            )

    async def routers_see(http, count):
        pods = (await kubelet.api("pods?labelSelector=app%3Dvllm"))["items"]
        expected = {f"pool/{pod['metadata']['name']}" for pod in pods}
        for address in list(routers):
            async with http.get(f"http://{address}:9000/fleet") as reply:
                view = await reply.json()
            if {r["name"] for r in view["replicas"] if r["healthy"]} != expected or view[
                "redis"
            ] != "up":
                await asyncio.sleep(0.2)
                return False
        return len(expected) == count and len(routers) == 2

    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(connector=connector) as http, asyncio.TaskGroup() as group:
        tasks = [group.create_task(kubelet.run()), group.create_task(follow_routers())]
        await until(lambda: routers_see(http, 3), seconds=90)
        tasks += [group.create_task(stream(http, user)) for user in range(12)]
        for count in (6, 2):
            await kubectl("scale", "deployment/vllm", f"--replicas={count}")
            await until(lambda: routers_see(http, count), seconds=90)  # noqa: B023
        for deployment in ("deployment/vllm", "deployment/warmroute"):
            await kubectl("rollout", "restart", deployment)
            await kubectl("rollout", "status", deployment)
        await until(lambda: len(kubelet.exit_codes) == 8, seconds=60)
        await until(lambda: routers_see(http, 2), seconds=60)

        hook = yaml.safe_load(cluster.helm("get", "hooks", "warmroute", *here))["spec"][
            "containers"
        ][0]
        for expected, code in ((hook["args"][1], 0), ("200", 1)):
            test = await asyncio.create_subprocess_exec(
                *hook["command"], f"{routers[0]}:8000", expected
            )
            assert await test.wait() == code
        for task in tasks:
            task.cancel()
    assert len(results) > 100 and {result.error for result in results} == {""}
    assert set(kubelet.exit_codes.values()) == {0}


class Pool:
    """A Service whose EndpointSlices the test writes itself, and the chart's account to read them."""

    def __init__(self, cluster, folder, name):
        self.cluster, self.name = cluster, cluster.namespace(name)
        rbac = cluster.helm(
            "template", "warmroute", CHART, *REQUIRED, "-n", name, "-s", "templates/rbac.yaml"
        )
        cluster.apply(rbac)
        self.account = cluster.account_folder(folder / "account", name, "warmroute")

    def publish(self, pods, service="vllm", family="IPv4", **conditions):
        self.cluster.apply({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": family,
            "metadata": {"name": f"{service}-{family.lower()}", "namespace": self.name,
                         "labels": {"kubernetes.io/service-name": service}},
            "ports": [{"name": "metrics", "port": 1}, {"name": "http", "port": 8000}],
            "endpoints": [
                {"addresses": [address], "conditions": conditions,
                 "targetRef": {"kind": "Pod", "name": pod.partition(":")[0], "uid": pod}}
                for pod, address in pods.items()
            ],
        })  # fmt: skip

    async def router(self, stack, *services, **config):
        settings = {
            "services": list(services or ["vllm"]),
            "api_url": API,
            "service_account_dir": str(self.account),
        }
        return await stack.router([], kubernetes=settings, **config)


def pods_of(router):
    return {
        name.partition("/")[2]
        for name, server in router.app.fleet.servers.items()
        if server.state == "up"
    }


A, B = f"{POD_NETWORK}.11", f"{POD_NETWORK}.12"


async def test_a_pod_deleted_while_the_watch_is_down_leaves_the_fleet(cluster, stack, tmp_path):
    pool = Pool(cluster, tmp_path, "outage")
    for address in (A, B):
        await stack.replica(8000, host=address)
    pool.publish({"a": A, "b": B})
    router = await pool.router(stack)
    token = (pool.account / "token").read_text()
    (pool.account / "token").write_text("expired")
    cluster.stop_api()
    await until(lambda: not router.app.watches[0].is_connected)
    await asyncio.to_thread(cluster.start_api)
    pool.publish({"a": A})
    assert pods_of(router) == {"a", "b"} and (await router.post(chat(1))).status == 200
    assert await router.metric("discovery_up") == 0
    (pool.account / "token").write_text(token)
    await until(lambda: pods_of(router) == {"a"})

    # The restarted API server has no history, so a watch from an old version gets a real 410.
    watch, listed = router.app.watches[0].slices, []
    list_now = watch._list

    async def list_stale_once(http):
        listed.append(await list_now(http))
        return "1" if len(listed) == 1 else listed[-1]

    watch._list = list_stale_once
    second_run = asyncio.create_task(watch.run())
    await until(lambda: len(listed) == 2)
    second_run.cancel()
    assert watch.is_connected


async def test_a_pod_that_loses_its_address_leaves_and_a_new_pod_there_starts_cold(
    cluster, stack, tmp_path
):
    pool = Pool(cluster, tmp_path, "reuse")
    await stack.replica(8000, host=A)
    pool.publish({"vllm-0:first": A})
    router = await pool.router(stack)
    assert [(await router.post(chat(1))).predicted for _ in range(2)] == [0, 192]
    # The same name and address, as when a StatefulSet replaces a pod.
    pool.publish({"vllm-0:second": A})
    await until(
        lambda: (
            [s.endpoint.uid for s in router.app.fleet.servers.values() if s.state == "up"]
            == ["vllm-0:second"]
        )
    )
    assert (await router.post(chat(1))).predicted == 0
    pool.publish({})
    await until(lambda: not router.app.fleet.servers)
    assert (await router.post(chat(1))).status == 503


async def test_a_terminating_pod_finishes_its_stream_and_gets_nothing_new(cluster, stack, tmp_path):
    pool = Pool(cluster, tmp_path, "leaving")
    await stack.replica(8000, host=A, step_s=0.02)
    pool.publish({"a": A})
    router = await pool.router(stack)
    async with stack.http.post(
        router.url + CHAT, json=chat(1, stream=True, max_tokens=200)
    ) as stream:
        await asyncio.to_thread(pool.publish, {"a": A}, ready=False, serving=True, terminating=True)
        await until(lambda: not router.app.fleet.servers)
        assert (await router.post(chat(2))).status == 503
        assert (await stream.read()).endswith(b"[DONE]\n\n")


async def test_several_services_ipv6_and_dual_stack(cluster, stack, tmp_path):
    pool = Pool(cluster, tmp_path, "families")
    await stack.replica(8000, host=A)
    await stack.replica(8000, host=POD_IPV6, model="other")
    pool.publish({"a": A})
    pool.publish({"a": "2001:db8::99"}, family="IPv6")
    pool.publish({"six": POD_IPV6}, "more", "IPv6")
    router = await pool.router(stack, "vllm", "families/more")
    await until(lambda: pods_of(router) == {"a", "six"})
    assert (await router.post(chat(1, model="other"))).replica == "families/six"
