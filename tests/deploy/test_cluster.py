"""The chart and discovery, against a real API server."""

import asyncio
import base64
import json
import random
from pathlib import Path

import aiohttp
import pytest
import yaml

from router.lab.bench import client
from tests.rig import ROOT, envoy, gateway_api
from tests.rig.kubelet import Kubelet
from tests.rig.kubernetes import API, POD_IPV6, POD_NETWORK, Cluster
from tests.rig.programs import program
from tests.rig.stack import CHAT, TENANTS, chat, key, until

pytestmark = pytest.mark.system

CHART = ROOT / "helm" / "warmroute"
RELEASED = Path(__file__).with_name("released") / "warmroute-0.1.0.tgz"
EXAMPLES = ROOT / "docs" / "examples"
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
    for fetch in (lambda: program("redis-server"), lambda: program("traefik"), envoy.program):
        fetch()  # while the network can still be reached
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        gateway_api.install_definitions(cluster.start())
        yield cluster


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


def test_an_upgrade_from_the_released_chart_keeps_its_secrets_and_objects(cluster, tmp_path):
    here = ("-n", cluster.namespace("upgrade"))
    route = {"httpRoute": {"enabled": True, "parentRefs": [{"name": "web"}]}}
    cluster.helm("install", "warmroute", RELEASED, *values(tmp_path, EVERYTHING | route)[1:], *here)

    def state():
        kinds = "deployment,service,networkpolicy,role,rolebinding,httproute,secret"
        ours = "app.kubernetes.io/instance=warmroute"
        found = json.loads(cluster.kubectl("get", kinds, "-l", ours, "-ojson", *here))["items"]
        return {
            (item["kind"], item["metadata"]["name"]): (item["metadata"]["uid"], item.get("data"))
            for item in found
        }

    before = state()
    # It would keep the old chart's defaults too, which have no security contexts.
    assert cluster.run("helm", "upgrade", "warmroute", CHART, "--reuse-values", *here).returncode
    cluster.helm("upgrade", "warmroute", CHART, "--reset-then-reuse-values", *here)
    assert {("Secret", "warmroute-salt"), ("Deployment", "warmroute")} < before.keys()
    assert (after := state()).items() > before.items() and ("Secret", "warmroute-admin") in after
    cluster.helm("upgrade", "warmroute", CHART, "--reuse-values", *here)
    assert state() == after


async def is_streamed(http, url, host):
    """Whether the route is there, and gives a tenant the first token long before the last."""
    body = chat(1, stream=True, max_tokens=10_000)
    try:
        async with http.post(url + CHAT, json=body, headers={"Host": host, **key("acme")}) as reply:
            return reply.status == 200 and b"[DONE]" not in await reply.content.readany()
    except aiohttp.ClientConnectionError:
        return False


async def test_the_chart_carries_streams_by_ingress_by_route_and_as_a_picker(
    cluster, tmp_path, tokenizer
):
    here = ("-n", cluster.namespace("edge"))
    pool = (EXAMPLES / "vllm-pool.yaml").read_text().replace("replicas: 3", "replicas: 1")
    cluster.apply(pool, *here)
    release = values(tmp_path, {
        "replicaCount": 1, "redis": {"bundled": False}, "tenants": {"list": TENANTS},
        "shutdown": {"delaySeconds": 0},
        "ingress": {"enabled": True, "host": "ingress.test"},
        "httpRoute": {"enabled": True, "parentRefs": [{"name": "web"}], "hostnames": ["route.test"]},
    })  # fmt: skip
    cluster.helm("install", "warmroute", *release, *here)
    kubelet = Kubelet(cluster, "edge", tokenizer)

    async def carries_streams(url, host):
        await until(lambda: is_streamed(http, url, host), seconds=90)
        body, headers = chat(1, stream=True, max_tokens=20), {"Host": host}
        async with http.post(url + CHAT, json=body, headers=headers) as reply:
            assert reply.status == 401
        async with http.post(url + CHAT, json=body, headers=headers | key("acme")) as reply:
            assert (await reply.read()).endswith(b"[DONE]\n\n")

    async with aiohttp.ClientSession() as http, asyncio.TaskGroup() as group:
        running = group.create_task(kubelet.run())
        with gateway_api.traefik(cluster, "edge") as url:
            await until(lambda: kubelet.ready_addresses("warmroute"), seconds=90)
            for host in ("ingress.test", "route.test"):
                await carries_streams(url, host)

        # Traefik does not serve InferencePools, so Envoy is set up by hand from what the chart made.
        closed = (
            "networkPolicy.enabled=true,networkPolicy.gatewayFrom[0].podSelector.matchLabels.a=b"
        )
        picking = ("--set", "picker.enabled=true,picker.podLabels.app=vllm", "--set", closed)
        await asyncio.to_thread(cluster.helm, "upgrade", "warmroute", *release, *picking, *here)
        await until(lambda: kubelet.exit_codes, seconds=90)
        (picker,) = await until(lambda: kubelet.ready_addresses("warmroute-picker"))
        (replica,) = await kubelet.ready_addresses("vllm")
        with envoy.gateway(f"{picker}:9002", [f"{replica}:8000"], tls={}) as gateway:
            await carries_streams(gateway.url, "any")
        running.cancel()


async def test_scaling_and_rolling_restarts_under_streaming_load_fail_no_request(
    cluster, tmp_path, tokenizer
):
    here = ("-n", cluster.namespace("pool"))
    cluster.apply((EXAMPLES / "vllm-pool.yaml").read_text(), *here)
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
        token = base64.b64decode(
            (await kubelet.api("secrets/warmroute-admin"))["data"]["admin-token"]
        )
        for address in list(routers):
            login = client.bearer(token.decode())
            async with http.get(f"http://{address}:9000/fleet", headers=login) as reply:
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

    def __init__(self, cluster, folder, name, *options):
        self.cluster, self.name, self._options = cluster, cluster.namespace(name), options
        self.apply("rbac")
        self.account = cluster.account_folder(folder / "account", name, "warmroute")

    def apply(self, template, *options):
        chart = ("warmroute", CHART, *REQUIRED, "-n", self.name, *self._options, *options)
        self.cluster.apply(
            self.cluster.helm("template", *chart, "-s", f"templates/{template}.yaml")
        )

    def start_pod(self, name, address, ready=True, role=None):
        """It is the prefill example's, and the API server holds it to Pod Security."""
        example = next(yaml.safe_load_all((EXAMPLES / "prefill-decode.yaml").read_text()))
        labels = {"app": "vllm", "pod": name} | ({"llm-d.ai/role": role} if role else {})
        self.cluster.apply({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": name, "namespace": self.name, "labels": labels},
            "spec": example["spec"]["template"]["spec"],
        })  # fmt: skip
        status = {"podIP": address, "conditions": [{"type": "Ready", "status": str(ready)}]}
        patch = ("--subresource=status", "--type=merge", "-p", json.dumps({"status": status}))
        self.cluster.kubectl("patch", "pod", name, "-n", self.name, *patch)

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

    async def router(self, stack, *services, discovery=None, **config):
        settings = {
            **(discovery or {"services": list(services or ["vllm"])}),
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


A, B, C = (f"{POD_NETWORK}.{n}" for n in (11, 12, 13))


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


def roles_of(router):
    return {name: server.endpoint.role for name, server in router.app.fleet.servers.items()}


async def test_roles_come_from_prefill_services_in_any_namespace_and_from_pods_labels(
    cluster, stack, tmp_path
):
    far = Pool(cluster, tmp_path / "far", "far")
    options = "vllm.podRoles=true,vllm.prefillServices[0]=far/prefill"
    near = Pool(cluster, tmp_path, "near", "--set", options)
    cluster.apply((EXAMPLES / "prefill-decode.yaml").read_text(), "-n", "near", "--dry-run=server")
    for address in (A, B, C):
        await stack.replica(8000, host=address)
    near.start_pod("a", A, role="prefill")
    near.publish({"a": A, "b": B})
    far.publish({"c": C}, "prefill")
    discovery = {"services": ["vllm"], "prefill_services": ["far/prefill"], "pod_roles": True}
    router = await near.router(stack, discovery=discovery)
    expected = {"near/a": "prefill", "near/b": "both", "far/c": "prefill"}
    await until(lambda: roles_of(router) == expected)
    cluster.kubectl("label", "pod", "a", "-n", "near", "llm-d.ai/role=decode", "--overwrite")
    await until(lambda: roles_of(router)["near/a"] == "decode")


async def test_the_picker_follows_its_pool_and_refuses_tenants_while_it_fails_open(
    cluster, stack, tmp_path, monkeypatch
):
    monkeypatch.setattr("router.fleet.discovery.kubernetes_api._PAGE", 1)
    options = "picker.enabled=true,picker.podLabels.app=vllm"
    pool = Pool(cluster, tmp_path, "picked", "--set", options)
    for port, address in ((8000, A), (8001, A), (8000, B)):
        await stack.replica(port, host=address)
    pool.start_pod("a", A)
    pool.start_pod("b", B, role="prefill")
    pool.start_pod("unready", C, ready=False)
    discovery = {"inference_pool": "warmroute"}
    config = {"tenants": TENANTS, "picker": {"port": 0}, "ready": False}
    router = await pool.router(stack, discovery=discovery, **config)
    await until(lambda: "does not exist" in router.app.watches[0].problem)
    pool.apply("picker")
    await until(lambda: roles_of(router) == {"picked/a": "both", "picked/b": "prefill"})

    narrower = ("--set", "picker.podLabels.pod=a,picker.targetPorts={8000,8001}")
    pool.apply("picker", *narrower)
    await until(lambda: pods_of(router) == {"a:8000", "a:8001"})
    addresses = [f"{A}:8000", f"{A}:8001"]
    with envoy.gateway(f"127.0.0.1:{router.app.picker.port}", addresses, tls={}) as gateway:
        router.url = gateway.url

        async def answers(status, code=None):
            reply = await router.post(chat(1), headers=key("acme"))
            return (reply.status, reply.json.get("error", {}).get("code")) == (status, code)

        await until(lambda: answers(200))
        pool.apply("picker", *narrower, "--set", "picker.failureMode=FailOpen")
        await until(lambda: answers(503, "fail_open"))
        assert not router.app.why_unready(), "with no ready picker, the gateway would fail open"
    cluster.kubectl("delete", "pod", "a", "-n", "picked")
    await until(lambda: not router.app.fleet.servers)
