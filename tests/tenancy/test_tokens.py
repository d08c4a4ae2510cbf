"""Sign-in. A real provider issues the tokens under --system; tokens that none would are made here."""

import asyncio
import base64
import contextlib
import hmac
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import anthropic
import jwt
import openai
import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from router.api.errors import ApiError
from router.config.base import ConfigError
from router.lab import processes
from router.tenancy import provider
from router.tenancy.tenants import Tenants
from router.tenancy.watcher import ConfigWatcher
from tests.rig import ROOT, TOOLS
from tests.rig.programs import program
from tests.rig.sdks import Sdks
from tests.rig.stack import TENANTS, chat, key, until

ISSUER = "https://id.example.com"
OIDC = {"issuer": ISSUER, "audience": "warmroute", "algorithms": "ES256,RS256"}
KEYS = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("old", "new")}


def published(name):
    return jwt.algorithms.ECAlgorithm.to_jwk(KEYS[name].public_key(), as_dict=True) | {"kid": name}


def token(signer="old", kid=None, **claims):
    usual = {
        "iss": ISSUER,
        "aud": "warmroute",
        "exp": time.time() + 600,
        "tenant": "acme",
        "sub": "ann",
    }
    claims = {name: value for name, value in (usual | claims).items() if value is not None}
    return jwt.encode(claims, KEYS[signer], "ES256", {"kid": kid or signer})


def signed_as(algorithm, secret=b""):
    head = base64.urlsafe_b64encode(json.dumps({"alg": algorithm, "kid": "old"}).encode())
    signed = head.rstrip(b"=") + b"." + token().split(".")[1].encode()
    mark = base64.urlsafe_b64encode(hmac.digest(secret, signed, "sha256")) if secret else b""
    return (signed + b"." + mark.rstrip(b"=")).decode()


@pytest.fixture
def tenants(config):
    def load(oidc=None, **settings):
        found = Tenants(
            ConfigWatcher(
                config(**{"tenants": TENANTS, **settings}, oidc=OIDC | (oidc or {}))
            ).snapshot
        )
        found.signing_keys.note_keys([{"kty": "oct", "k": "AA"}, 7, published("old")])
        return found

    return load


def bearer(text):
    return {"Authorization": f"Bearer {text}"}


@contextlib.contextmanager
def real_provider():
    folder, node = TOOLS / "oidc-provider", Path(program("node"))
    if not (folder / "node_modules/oidc-provider").exists():
        install = ["npm", "install", "--silent", "--prefix", folder, "oidc-provider@9.16.1"]
        subprocess.run(
            install, check=True, env=os.environ | {"PATH": f"{node.parent}:{os.environ['PATH']}"}
        )
    (port,) = processes.free_ports(1)
    with processes.child(
        [node, shutil.copy(ROOT / "tests/rig/provider.mjs", folder), port]
    ) as child:
        processes.wait_until_ok(f"{processes.local_url(port)}/jwks", child)
        yield processes.local_url(port)


@pytest.mark.system
async def test_a_real_providers_tokens_work_through_the_sdks_and_bad_ones_do_not(stack, tmp_path):
    async def issued(client, audience="warmroute"):
        form = {"grant_type": "client_credentials", "resource": f"urn:{audience}"}
        login = {"Authorization": "Basic " + base64.b64encode(f"{client}:test".encode()).decode()}
        async with stack.http.post(f"{issuer}/token", data=form, headers=login) as reply:
            return (await reply.json())["access_token"]

    with real_provider() as issuer:
        router = await stack.router(
            [await stack.replica()],
            oidc={"issuer": issuer, "audience": "warmroute", "tenant_claim": "client_id"},
            tenants=[{"name": "acme"}],
            tenant_defaults={"requests_per_minute": 1},
            usage_log=str(tmp_path / "usage.jsonl"),
        )
        acmes, newcomers, brief = [await issued(name) for name in ("acme", "newcomer", "brief")]
        elsewhere = await issued("acme", audience="another")
    listed, unlisted = Sdks(stack, router.url, acmes), Sdks(stack, router.url, newcomers)
    assert (
        await listed.call("chat") and await listed.call("messages") and await unlisted.call("chat")
    )
    with pytest.raises(openai.RateLimitError):
        await unlisted.call("chat")
    claims = jwt.decode(brief, options={"verify_signature": False})
    await until(lambda: time.time() > claims["exp"])
    unsigned = jwt.encode(claims | {"exp": claims["exp"] + 600}, None, "none")
    for bad, cause in ((brief, "expired"), (unsigned, "RS256"), (elsewhere, "another audience")):
        sdks = Sdks(stack, router.url, bad)
        for api, sdk in (("chat", openai), ("messages", anthropic)):
            with pytest.raises(sdk.AuthenticationError, match=cause):
                await sdks.call(api)
    await router.stop()
    lines = map(json.loads, (tmp_path / "usage.jsonl").read_text().splitlines())
    served = [(line["tenant"], line["user"]) for line in lines if line["status"] == 200]
    assert served == [("acme", "acme"), ("acme", "acme"), ("newcomer", "newcomer")]


BAD_TOKENS = {
    "has expired": lambda: token(exp=time.time() - 1),
    "no `exp` claim": lambda: token(exp=None),
    "not valid yet": lambda: token(nbf=time.time() + 3600),
    "another audience": lambda: token(aud=["other"]),
    "no `aud` claim": lambda: token(aud=None),
    "another issuer": lambda: token(iss=ISSUER[:-1]),
    "must be signed with ES256 or RS256": lambda: signed_as("none"),
    "must be signed": lambda: signed_as("HS256", b"\0"),
    "none of the provider's keys": lambda: token("new", kid="old"),
    "none of the provider's keys has": lambda: signed_as("RS256", b"\0"),
    "malformed": lambda: "eyJ.eyJ.",
    "it is malformed": lambda: token(exp=[1]),
    "`tenant` claim must name one tenant": lambda: token(tenant=["acme", "bolt"]),
    "must name one tenant": lambda: token(tenant="a\nb"),
    "`carl`, is not listed": lambda: token(tenant="carl"),
}


def test_a_bad_token_is_refused_with_its_cause(tenants):
    found = tenants()
    for cause, make in BAD_TOKENS.items():
        with pytest.raises(ApiError, match=cause) as refused:
            found.identify(bearer(make()), None)
        assert refused.value.status == 401


def test_a_token_and_a_key_of_one_tenant_share_its_cache(tenants):
    found = tenants()
    caller = found.identify({"X-Api-Key": token(aud=["other", "warmroute"])}, None)
    assert (caller.tenant, caller.user) == ("acme", "ann")
    assert caller.space == found.identify(key("acme"), None).space
    assert found.identify(key("nobody"), None) is None


def test_a_token_that_has_been_verified_still_expires(tenants, monkeypatch):
    found, headers, later = tenants(), bearer(token()), time.time() + 601
    assert found.identify(headers, None)
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(ApiError, match="expired"):
        found.identify(headers, None)


def test_a_key_with_no_algorithm_or_name_may_sign_with_any_that_is_pinned(tenants):
    found, signer = tenants({"algorithms": "ES256,PS256"}), rsa.generate_private_key(65537, 2048)
    found.signing_keys.note_keys([jwt.algorithms.RSAAlgorithm.to_jwk(signer.public_key(), True)])
    claims = jwt.decode(token(), options={"verify_signature": False})
    assert found.identify(bearer(jwt.encode(claims, signer, "PS256")), None)
    with pytest.raises(ApiError, match="must be signed"):
        found.identify(bearer(jwt.encode(claims, signer, "RS256")), None)


@pytest.mark.parametrize(
    ("name", "claims"),
    [
        ("org.id", {"org": {"id": ["bolt"]}}),
        ("https://a.example/org", {"https://a.example/org": "bolt"}),
        ("kubernetes.io.namespace", {"kubernetes.io": {"namespace": "bolt"}, "kubernetes": {}}),
        ("organization", {"organization": {"bolt": {"id": "42"}}}),
        ("groups", {"groups": ["Everyone", "bolt"], "sub": 7}),
    ],
)  # fmt: skip
def test_the_tenant_is_found_as_each_provider_names_it(tenants, name, claims):
    assert tenants({"tenant_claim": name}).identify(bearer(token(**claims)), None).tenant == "bolt"


def test_the_holder_of_a_token_cannot_choose_another_users_cache(tenants):
    found, as_bob = (
        tenants(tenants=[{"name": "acme", "scope": "user"}]),
        {"X-Warmroute-User": "bob"},
    )
    assert found.identify(bearer(token()) | as_bob, None).space.user == "ann"
    with pytest.raises(ApiError, match="names no user"):
        found.identify(bearer(token(sub=None)) | as_bob, None)


def test_unlisted_tenants_get_the_defaults_and_a_cache_each(tenants):
    found = tenants(tenant_defaults={"max_in_flight": 2}, ingress={"addresses": "192.0.2.1"})
    by_token = found.identify(bearer(token(tenant="carl")), None)
    by_header = found.identify({"X-Warmroute-Tenant": "dora"}, "192.0.2.1")
    assert by_token.max_in_flight == by_header.max_in_flight == 2
    assert by_token.space.salt != by_header.space.salt
    assert found.identify(key("acme"), None).max_in_flight is None
    assert found.identify({"X-Warmroute-Tenant": ""}, "192.0.2.1") is None
    assert found.identify({"X-Warmroute-Tenant": "dora"}, "192.0.2.2") is None


@pytest.mark.virtual_time
async def test_keys_follow_the_provider_and_outlast_it(stack, caplog):
    async def keys(request):
        assert "Authorization" not in request.headers
        fetches.append(time.monotonic())
        return web.json_response({"keys": serving}, status=500 if serving is None else 200)

    async def statuses(signer, count=1):
        calls = (router.post(chat("air"), headers=bearer(token(signer))) for _ in range(count))
        return {reply.status for reply in await asyncio.gather(*calls)}

    (app := web.Application()).router.add_get("/keys", keys)
    serving, fetches = None, []
    oidc = OIDC | {"jwks_url": f"{await stack.serve(app)}/keys"}
    replicas = [await stack.replica()]
    router = await stack.router(replicas, oidc=oidc, tenants=TENANTS, upstream_api_key="k")
    assert await router.metric("sign_in_failing") and "/keys answers 500" in caplog.text
    assert await statuses("old") == {503}
    serving = [published("old")]
    await asyncio.sleep(5)
    assert await statuses("old") == {200}

    serving = None
    assert (await statuses("old"), await statuses("new")) == ({200}, {503})
    serving = [published("new")]
    assert (await statuses("new", 10), await statuses("old")) == ({200}, {401})

    fetches.clear()
    assert await statuses("old", 200) == {401, 503} and len(fetches) <= 2

    serving = []
    await asyncio.sleep(provider.REFRESH_S + 2)
    assert await statuses("new") == {401} and "no token passes" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"oidc": OIDC}, "oidc: it names tenants, so list them"),
        ({"oidc": None, "tenants": []}, "oidc.issuer: it is required"),
        ({"oidc": OIDC | {"algorithms": "HS256"}, "tenants": []}, r"oidc.algorithms\[0\]: it must be"),
        ({"oidc": OIDC | {"issuer": "id.example.com"}, "tenants": []}, "oidc.issuer: write it as"),
        ({"tenant_defaults": {}}, "tenant_defaults: it is for tenants named by"),
    ],
)  # fmt: skip
def test_a_mistake_is_named(config, settings, message):
    with pytest.raises(ConfigError, match=message):
        ConfigWatcher(config(**settings))
