import subprocess

import pytest
import yaml

from tests.rig import ROOT
from tests.rig.programs import program

CHART = ROOT / "helm" / "warmroute"
REQUIRED = ("image.repository=example.com/warmroute", "vllm.service=vllm")


def helm(*arguments, settings=()):
    options = [part for setting in (*REQUIRED, *settings) for part in ("--set", setting)]
    return subprocess.run(
        [program("helm"), *arguments, CHART, *options], capture_output=True, text=True
    )


def render(*settings):
    result = helm("template", "warmroute", settings=settings)
    assert result.returncode == 0, result.stderr
    return {(d["kind"], d["metadata"]["name"]): d for d in yaml.safe_load_all(result.stdout) if d}


def test_lint_passes():
    assert helm("lint", "--strict").returncode == 0


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("image.repository=", "build and push one"),
        ("vllm.service=", "name of the Service"),
        ("replicas=3", "'replicas' not allowed"),
        ("config.policy=fast", "least-load"),
        ("config.salt_secret=x", "would be stored in a ConfigMap"),
        ("networkPolicy.enabled=true", "labels of your vLLM pods"),
        ("redis.bundled=false,redis.externalUrl=redis://:pw@r", "Leave the password out"),
    ],
)
def test_a_mistake_in_the_values_is_named(setting, message):
    result = helm("template", "warmroute", settings=[setting])
    assert result.returncode and message in result.stderr


def test_the_admin_port_is_never_exposed():
    objects = render(
        "ingress.enabled=true,httpRoute.enabled=true,httpRoute.parentRefs[0].name=g,service.type=LoadBalancer"
    )
    assert [port["targetPort"] for port in objects["Service", "warmroute"]["spec"]["ports"]] == [
        "http"
    ]
    assert objects["Service", "warmroute-admin"]["spec"]["clusterIP"] == "None"
    assert all(
        "admin" not in str(objects[kind, "warmroute"]["spec"]) for kind in ("Ingress", "HTTPRoute")
    )


def test_with_existing_secrets_rendering_is_repeatable():
    own = "tenants.existingSecret=t,saltSecret.existingSecret=s,redis.existingSecret=r"
    assert render(own) == render(own)
    assert not any(kind == "Secret" for kind, _ in render(own))


def test_an_external_redis_replaces_the_bundled_one(warmroute, tmp_path):
    objects = render(
        "redis.bundled=false,redis.externalUrl=redis+sentinel://s/m,vllm.port=8000,config.routing.miss_cost=4"
    )
    assert ("Deployment", "warmroute-redis") not in objects
    (tmp_path / "config.yaml").write_text(objects["ConfigMap", "warmroute"]["data"]["config.yaml"])
    assert (
        '"miss_cost": 4.0' in warmroute("check-config", tmp_path / "config.yaml", "--show").stdout
    )


def test_the_service_monitor_and_alerts_meet_the_admin_service():
    objects = render(
        "monitoring.serviceMonitor.enabled=true,monitoring.serviceMonitor.labels.a=b,monitoring.alerts.enabled=true"
    )
    monitor = objects["ServiceMonitor", "warmroute"]
    wanted = monitor["spec"]["selector"]["matchLabels"].items()
    chosen = [
        name
        for (kind, name), o in objects.items()
        if kind == "Service" and wanted <= o["metadata"]["labels"].items()
    ]
    assert chosen == ["warmroute-admin"] and monitor["metadata"]["labels"]["a"] == "b"
    rules = objects["PrometheusRule", "warmroute"]["spec"]["groups"][0]["rules"]
    assert all(
        'job="warmroute-admin"' in rule["expr"] and ".+" not in rule["expr"] for rule in rules
    )
