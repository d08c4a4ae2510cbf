"""Stand-ins for the Gateway API's and InferencePool's definitions, and Traefik as their controller.

The definitions accept anything. They keep only the defaults that a controller relies on.
"""

import contextlib

from router.lab import processes
from tests.rig.kubernetes import API
from tests.rig.programs import program

GATEWAY_API = "gateway.networking.k8s.io"
PORT = 18080


def _object(**fields):
    """A field that is no schema is a default."""
    schemas = {
        name: value if isinstance(value, dict) else {"type": _TYPES[type(value)], "default": value}
        for name, value in fields.items()
    }
    return {"type": "object", "x-kubernetes-preserve-unknown-fields": True, "properties": schemas}


def _list(**fields):
    return {"type": "array", "items": _object(**fields)}


_TYPES = {str: "string", int: "integer"}
_EVERY_PATH = {**_list(), "default": [{"path": {"type": "PathPrefix", "value": "/"}}]}
_ROUTE = _object(
    parentRefs=_list(group=GATEWAY_API, kind="Gateway"),
    rules=_list(matches=_EVERY_PATH, backendRefs=_list(group="", kind="Service", weight=1)),
)
_SPECS = {
    f"gatewayclasses.{GATEWAY_API}": ("GatewayClass", _object()),
    f"gateways.{GATEWAY_API}": ("Gateway", _object()),
    f"httproutes.{GATEWAY_API}": ("HTTPRoute", _ROUTE),
    f"grpcroutes.{GATEWAY_API}": ("GRPCRoute", _object()),
    f"tlsroutes.{GATEWAY_API}": ("TLSRoute", _object()),
    f"referencegrants.{GATEWAY_API}": ("ReferenceGrant", _object()),
    f"backendtlspolicies.{GATEWAY_API}": ("BackendTLSPolicy", _object()),
    "inferencepools.inference.networking.k8s.io": ("InferencePool", _object()),
}


def _definition(name, kind, spec):
    plural, _, group = name.partition(".")
    shape = {"schema": {"openAPIV3Schema": _object(spec=spec)}, "subresources": {"status": {}}}
    versions = [
        {"name": version, "served": True, "storage": version == "v1", **shape}
        for version in (("v1", "v1beta1") if kind == "ReferenceGrant" else ("v1",))
    ]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": name, "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": group,
            "names": {"kind": kind, "plural": plural},
            "scope": "Cluster" if kind == "GatewayClass" else "Namespaced",
            "versions": versions,
        },
    }


def install_definitions(cluster):
    items = [_definition(name, *spec) for name, spec in _SPECS.items()]
    cluster.apply({"apiVersion": "v1", "kind": "List", "items": items})
    cluster.kubectl("wait", "crd", "--all", "--for", "condition=established")


@contextlib.contextmanager
def traefik(cluster, namespace):
    """Serves the namespace's Ingresses, and the routes of its Gateway `web`. Yields its URL."""
    web = {"apiVersion": f"{GATEWAY_API}/v1", "metadata": {"name": "web", "namespace": namespace}}
    routes = {"namespaces": {"from": "Same"}}
    listener = {"name": "web", "port": PORT, "protocol": "HTTP", "allowedRoutes": routes}
    for kind, spec in (
        ("GatewayClass", {"controllerName": "traefik.io/gateway-controller"}),
        ("Gateway", {"gatewayClassName": "web", "listeners": [listener]}),
    ):
        cluster.apply({**web, "kind": kind, "spec": spec})
    access = {"endpoint": API, "token": cluster.token, "certauthfilepath": cluster.authority}
    options = [
        *("--global.checknewversion=false", "--global.sendanonymoususage=false"),
        f"--entrypoints.web.address=127.0.0.1:{PORT}",
        "--providers.providersthrottleduration=0",
        *(
            f"--providers.kubernetes{provider}.{name}={value}"
            for provider in ("ingress", "gateway")
            for name, value in {**access, "namespaces": namespace}.items()
        ),
    ]
    with processes.child([program("traefik"), *options]):
        yield processes.local_url(PORT)
