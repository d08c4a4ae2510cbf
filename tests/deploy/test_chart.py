import subprocess

import pytest
import yaml

from helm import config_schema
from router.config.loading import load_settings
from tests.rig import ROOT
from tests.rig.programs import program

CHART = ROOT / "helm" / "warmroute"
REQUIRED = ("image.repository=example.com/warmroute", "vllm.service=vllm")
PICKER = "picker.enabled=true,picker.podLabels.app=vllm"
ROUTE = "httpRoute.enabled=true,httpRoute.parentRefs[0].name=g"
FROM = "networkPolicy.gatewayFrom[0].podSelector.matchLabels.app=gateway"


def helm(*arguments, settings=()):
    options = [part for setting in (*REQUIRED, *settings) for part in ("--set", setting)]
    return subprocess.run(
        [program("helm"), *arguments, CHART, *options], capture_output=True, text=True
    )


def render(*settings, options=()):
    result = helm("template", "warmroute", *options, settings=settings)
    assert result.returncode == 0, result.stderr
    found = [document for document in yaml.safe_load_all(result.stdout) if document]
    return {(d["kind"], d["metadata"]["name"]): d for d in found}


def settings_of(objects, folder):
    (folder / "config.yaml").write_text(objects["ConfigMap", "warmroute"]["data"]["config.yaml"])
    return load_settings(folder / "config.yaml", {}, {"WARMROUTE_SALT_SECRET": "s" * 32})


def pods_in(objects):
    """Each pod's template."""
    found = [o for (kind, _), o in objects.items() if kind in ("Deployment", "Pod")]
    return [o["spec"].get("template", o) for o in found]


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
        ("config.queue.max_wait=3", "'max_wait' not allowed"),
        ("config.queue.max_wait_s=30s", "max_wait_s"),
        ("config.replicas[0].uri=a", "'uri' not allowed"),
        ("image.digest=latest", "digest"),
        ("picker.enabled=true", "picker.podLabels"),
        (f"{PICKER},picker.failureMode=FailOpen,tenants.existingSecret=t", "must be FailClose"),
        (f"{PICKER},vllm.namespace=models", "share a namespace"),
        (f"{PICKER},networkPolicy.enabled=true", "gatewayFrom"),
        (f"{PICKER},tenants.existingSecret=t", "only the gateway may ask it"),
        (f"{PICKER},config.tenants_file=t", "only the gateway may ask it"),
        (f"{PICKER},vllm.apiKeySecret.name=k", "only the gateway may ask it"),
        ("config.admin_token=x", "would be stored in a ConfigMap"),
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
    own += ",adminToken.existingSecret=a"
    assert render(own) == render(own)
    assert not any(kind == "Secret" for kind, _ in render(own))


@pytest.mark.parametrize(
    "closed", [f"{FROM},networkPolicy.enabled=true", "picker.tlsSecret=t,picker.verifyGateway=true"]
)
def test_either_way_of_closing_the_picker_will_do(closed):
    assert ("Service", "warmroute-picker") in render(PICKER, "tenants.existingSecret=t", closed)


def test_the_routers_get_a_generated_admin_token():
    objects = render()
    env = pods_in(objects)[0]["spec"]["containers"][0]["env"]
    (source,) = (
        v["valueFrom"]["secretKeyRef"] for v in env if v["name"] == "WARMROUTE_ADMIN_TOKEN"
    )
    token = objects["Secret", source["name"]]["data"][source["key"]]
    assert len(token) > 40 and token not in str(render())


def test_certificates_for_callers_and_for_replicas_are_mounted_where_the_config_says(tmp_path):
    objects = render(
        "tls.existingSecret=ours,vllm.tls.existingSecret=theirs",
        "vllm.tls.serverName=vllm.internal,vllm.tls.clientCertificate=true",
    )
    settings, pod = settings_of(objects, tmp_path), pods_in(objects)[0]["spec"]
    secrets = {v["name"]: v["secret"]["secretName"] for v in pod["volumes"] if "secret" in v}
    at = {m["mountPath"]: secrets.get(m["name"]) for m in pod["containers"][0]["volumeMounts"]}
    upstream = settings.upstream_tls
    files = settings.tls.cert_file, settings.tls.key_file, upstream.ca_file, upstream.key_file
    assert [at[str(file.parent)] for file in files] == ["ours", "ours", "theirs", "theirs"]
    assert (settings.kubernetes.scheme, upstream.server_name) == ("https", "vllm.internal")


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


def test_the_schema_knows_todays_settings():
    stale = "run `uv run python helm/config_schema.py`"
    assert config_schema.SCHEMA.read_text() == config_schema.current(), stale


def test_config_takes_settings_in_every_form_that_the_router_does(tmp_path):
    config = {
        "aliases": {"claude-*": "m", "chat": {"m": "90%", "m2": 10}},
        "usage_log": "-",
        "replicas": ["a:1", {"url": "b:1", "weight": "2", "role": "prefill"}],
        "dns": "c:1,d:1",
        "models": {"m": {"chat_template_kwargs": {"any": True}}},
        "queue": {"max_wait_s": None},
        "limits": {"body_bytes": 128 << 20},
        "kv_transfer": {"pulls": True},
        "canary": None,
    }
    (tmp_path / "values.yaml").write_text(yaml.safe_dump({"config": config}))
    settings = settings_of(render(options=["-f", tmp_path / "values.yaml"]), tmp_path)
    assert settings.aliases["chat"] == {"m": 90, "m2": 10} and len(settings.dns) == 2
    assert settings.limits.body_bytes == 128 << 20 and str(settings.usage_log) == "-"


@pytest.mark.parametrize(
    ("settings", "usage_log"),
    [
        ((), "None"),
        (("tenants.existingSecret=t",), "-"),
        (("tenants.existingSecret=t", "usageLog=null"), "-"),  # as under --reuse-values
        (("tenants.existingSecret=t", "usageLog.enabled=false"), "None"),
        (("tenants.existingSecret=t", "config.usage_log=/logs/usage"), "/logs/usage"),
    ],
)
def test_tenants_get_a_usage_log(settings, usage_log, tmp_path):
    assert str(settings_of(render(*settings), tmp_path).usage_log) == usage_log


def test_sign_in_alone_gets_a_salt_secret_and_can_rotate_it(tmp_path):
    oidc = {"issuer": "https://login.example.com", "audience": "llm"}
    values = {"config": {"oidc": oidc, "tenant_defaults": {}}, "saltSecret": {"previousKey": "old"}}
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    objects = render(options=["-f", tmp_path / "values.yaml"])
    assert settings_of(objects, tmp_path).has_tenants and ("Secret", "warmroute-salt") in objects
    env = pods_in(objects)[0]["spec"]["containers"][0]["env"]
    keys = {v["name"]: v["valueFrom"]["secretKeyRef"]["key"] for v in env if "SALT" in v["name"]}
    assert keys == {"WARMROUTE_SALT_SECRET": "salt-secret", "WARMROUTE_PREVIOUS_SALT_SECRET": "old"}


def test_only_settings_that_do_not_reload_replace_the_routers():
    reloaded = "config.aliases.a=m,config.cors_origins[0]=https://a.example,config.drain[0]=p"
    before = pods_in(render())[0]
    assert pods_in(render(reloaded))[0] == before != pods_in(render("config.policy=least-load"))[0]


def test_names_labels_accounts_and_security_can_be_set_as_reviewers_expect():
    digest = "sha256:" + "ab" * 32
    objects = render(
        f"image.digest={digest},fullnameOverride=llm,nameOverride=lb,commonLabels.team=ml",
        "podSecurityContext.runAsUser=null,podSecurityContext.runAsGroup=null",
        "securityContext.readOnlyRootFilesystem=false",
        "serviceAccount.name=given,serviceAccount.annotations.role=r",
        "service.type=LoadBalancer,service.loadBalancerSourceRanges[0]=192.0.2.0/24",
        f"{ROUTE},httpRoute.timeouts=null,monitoring.dashboard.enabled=true",
    )
    assert all(name.startswith("llm") or kind == "ServiceAccount" for kind, name in objects)
    for labelled in (*objects.values(), *pods_in(objects)):
        labels = labelled["metadata"]["labels"]
        assert (labels["team"], labels["app.kubernetes.io/name"]) == ("ml", "lb")
    for pod in pods_in(objects):
        assert pod["spec"]["securityContext"].keys() == {"runAsNonRoot", "seccompProfile"}
        assert pod["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"] is False
    deployment = objects["Deployment", "llm"]["spec"]
    pod = deployment["template"]["spec"]
    assert "team" not in deployment["selector"]["matchLabels"]
    assert pod["containers"][0]["image"] == f"example.com/warmroute@{digest}"
    assert pod["serviceAccountName"] == objects["RoleBinding", "llm"]["subjects"][0]["name"]
    assert objects["ServiceAccount", "given"]["metadata"]["annotations"] == {"role": "r"}
    assert objects["Service", "llm"]["spec"]["loadBalancerSourceRanges"] == ["192.0.2.0/24"]
    assert "timeouts" not in objects["HTTPRoute", "llm"]["spec"]["rules"][0]


def test_an_account_and_rights_of_the_users_own_replace_the_charts():
    objects = render("serviceAccount.create=false,serviceAccount.name=own,rbac.create=false")
    assert not {kind for kind, _ in objects} & {"ServiceAccount", "Role", "RoleBinding"}
    assert pods_in(objects)[0]["spec"]["serviceAccountName"] == "own"


def test_in_picker_mode_the_route_leads_to_the_pool_and_only_the_gateway_to_the_picker(tmp_path):
    objects = render(
        f"{PICKER},{ROUTE},{FROM},networkPolicy.enabled=true,service.type=LoadBalancer",
        "picker.tlsSecret=tls,picker.verifyGateway=true",
    )
    (backend,) = objects["HTTPRoute", "warmroute"]["spec"]["rules"][0]["backendRefs"]
    reference = objects[backend["kind"], backend["name"]]["spec"]["endpointPickerRef"]
    service = objects["Service", reference["name"]]["spec"]
    assert reference["failureMode"] == "FailClose" and "type" not in service
    assert service["ports"][0]["port"] == reference["port"]["number"]
    settings = settings_of(objects, tmp_path)
    assert settings.kubernetes.sources == [backend["name"]]
    mounts = pods_in(objects)[0]["spec"]["containers"][0]["volumeMounts"]
    assert str(settings.picker.client_ca_file.parent) in [mount["mountPath"] for mount in mounts]
    gateway = {"podSelector": {"matchLabels": {"app": "gateway"}}}
    rules = objects["NetworkPolicy", "warmroute"]["spec"]["ingress"]
    assert [r.get("from") for r in rules if {"port": "picker"} in r["ports"]] == [[gateway]]
    assert gateway in objects["NetworkPolicy", "warmroute-vllm"]["spec"]["ingress"][0]["from"]


def test_prefillers_in_another_namespace_are_guarded_there_and_reach_the_decoders(tmp_path):
    objects = render(
        "vllm.prefillServices[0]=big/prefill",
        "networkPolicy.enabled=true,networkPolicy.vllmPodLabels.app=vllm",
    )
    assert settings_of(objects, tmp_path).kubernetes.prefill_services == ["big/prefill"]
    policy = objects["NetworkPolicy", "default.warmroute-vllm"]
    routers, peers = policy["spec"]["ingress"][0]["from"]
    assert policy["metadata"]["namespace"] == "big"
    assert routers["namespaceSelector"]["matchLabels"] == {"kubernetes.io/metadata.name": "default"}
    assert peers["podSelector"] == policy["spec"]["podSelector"]
    assert peers["namespaceSelector"]["matchExpressions"][0]["values"] == ["default", "big"]


def test_the_scaling_example_finds_the_routers_of_any_release_with_the_default_values():
    text = (ROOT / "docs" / "examples" / "keda.yaml").read_text()
    monitor, scaler = yaml.safe_load_all(text)
    rendered = yaml.safe_load_all(helm("template", "any-name").stdout)
    pods = [d["spec"]["template"] for d in rendered if d and d["kind"] == "Deployment"]
    wanted = monitor["spec"]["selector"]["matchLabels"].items()
    (pod,) = (pod for pod in pods if wanted <= pod["metadata"]["labels"].items())
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    assert endpoint["port"] in [port["name"] for port in pod["spec"]["containers"][0]["ports"]]
    kept, namespace = endpoint["metricRelabelings"][0]["regex"], monitor["metadata"]["namespace"]
    trigger = scaler["spec"]["triggers"][0]["metadata"]
    assert f'{kept}{{namespace="{namespace}"}}' in trigger["query"]
    assert trigger["ignoreNullValues"] == "false"
