import asyncio
import hashlib
import json
import logging

import pytest
import yaml
from aiohttp import web

from router.api.routes import ROUTES
from router.fleet.checks.probes import CHECKED_ROUTES, UNSALTED_ROUTES
from router.tenancy import watcher
from tests.rig.stack import SECRET, TENANTS, chat, key, until

RESPONSES = "/v1/responses"


@pytest.fixture
async def replica(stack):
    return await stack.replica()


def last_salt(replica):
    return json.loads(replica.seen[-1][2])["cache_salt"]


async def test_tenants_hit_their_own_cache_and_never_each_others(stack, replica):
    router = await stack.router([replica], tenants=TENANTS)
    replies = [await router.post(chat(1), headers=key(name)) for name in ("acme", "bolt", "acme")]
    assert [reply.cached for reply in replies] == [0, 0, 192]
    assert (
        await router.metric("prompt_tokens_total", tenant="acme")
        == 2 * replies[0].json["usage"]["prompt_tokens"]
    )
    assert await router.metric("tenant_requests_total", tenant="bolt", status="200") == 1


async def test_exactly_one_salt_arrives_on_every_route_whatever_is_sent(stack, replica):
    async def strict(request):
        return web.json_response(
            {"param": "cache_salt"}, status=400 if b"[1]" in await request.read() else 200
        )

    replica.fault = strict
    router = await stack.router([replica], tenants=TENANTS)
    await router.post({}, headers=key("bolt"))
    bolts = last_salt(replica)
    for path in (
        path
        for path, route in ROUTES.items()
        if route.method == "POST" and path not in UNSALTED_ROUTES and not route.echoes_salt
    ):
        for fields in (
            f'"cache_salt":"{bolts}"',
            '"cache_salt":null',
            f'"cache_salt":"a","cache_salt":"{bolts}"',
            f'"cache\\u005fsalt":"{bolts}"',
        ):
            assert (await router.post(f"{{{fields}}}".encode(), path, key("acme"))).status == 200
            pairs = json.loads(replica.seen[-1][2], object_pairs_hook=list)
            (salt,) = [value for name, value in pairs if name == "cache_salt"]
            assert len(salt) == 64 and salt != bolts


async def test_every_kind_of_key_names_its_tenant_and_none_goes_upstream(stack, replica, tmp_path):
    (tmp_path / "keys").write_text("\ufeffone\r\n\r\n# old\r\ntwo\r\n")
    keys = ["inline", {"file": str(tmp_path / "keys")}, {"sha256": hashlib.sha256(b"hashed").hexdigest()},
            {"env": "WARMROUTE_SALT_SECRET"}]  # fmt: skip
    router = await stack.router(
        [replica], tenants=[{"name": "a", "api_keys": keys}], upstream_api_key="up"
    )
    salts = set()
    for text in ("inline", "one", "two", "hashed", SECRET):
        for headers in ({"Authorization": f"bearer {text}"}, {"x-api-key": text}):
            sent = {**headers, "Cookie": text, "X-Vllm-Priority": "-1", "X-data-parallel-rank": "3"}
            assert (await router.post(chat(1), headers=sent)).status == 200
            arrived = replica.seen[-1][1]
            assert arrived["Authorization"] == "Bearer up"
            assert not any(
                name in arrived
                for name in ("x-api-key", "Cookie", "X-Vllm-Priority", "X-data-parallel-rank")
            )
            salts.add(last_salt(replica))
    assert len(salts) == 1
    for wrong in ({}, {"x-api-key": ""}, {"x-api-key": "# old"}, {"Authorization": "Basic inline"}):
        assert (await router.post(chat(1), headers=wrong)).status == 401
        assert (await router.get("/v1/models", wrong)).status == 401


@pytest.mark.parametrize(("addresses", "status"), [("127.0.0.0/8", 200), ("192.0.2.1", 401)])
async def test_an_ingress_header_counts_only_from_its_addresses(stack, replica, addresses, status):
    router = await stack.router([replica], tenants=TENANTS, ingress={"addresses": addresses})
    headers = {"X-Warmroute-Tenant": "acme", "X-Forwarded-For": "192.0.2.1"}
    assert (await router.post(chat(1), headers=headers)).status == status
    assert (await router.post(chat(1), headers={"X-Warmroute-Tenant": "nobody"})).status == 401


async def test_a_tenant_sees_and_uses_only_its_models(stack):
    replica = await stack.replica(adapters=["private"])
    router = await stack.router([replica], tenants=[{**TENANTS[0], "models": ["simulated"]}])
    assert [card["id"] for card in (await router.get("/v1/models", key("acme"))).json["data"]] == [
        "simulated"
    ]
    refused = await router.post(chat(1, model="private"), headers=key("acme"))
    assert refused.status == 404 and refused.json["error"]["message"].endswith(
        "Served here: simulated."
    )


async def test_scopes(stack, replica):
    scopes = {"users": {"scope": "user"}, "once": {"scope": "request"},
              "g1": {"scope": "group", "group": "g"}, "g2": {"scope": "group", "group": "g"}}  # fmt: skip
    tenants = [
        {"name": name, "api_keys": [f"{name}-key"], **scope} for name, scope in scopes.items()
    ]
    router = await stack.router([replica], tenants=tenants)

    async def hits(name, user=""):
        return (
            await router.post(chat(1), headers={**key(name), "X-Warmroute-User": user})
        ).cached > 0

    assert [await hits("once"), await hits("once")] == [False, False]
    assert not router.app.placer.occupancy._nodes
    assert await router.metric("replica_cache_held_tokens") > 400
    assert [await hits("users", user) for user in ("ann", "bob", "ann")] == [False, False, True]
    assert [await hits("g1"), await hits("g2")] == [False, True]


async def test_without_tenants_start_up_says_so(stack, replica, caplog):
    await stack.router([replica])
    assert "callers are NOT isolated" in caplog.text


async def test_keys_reload_under_load_and_a_bad_file_changes_nothing(
    stack, replica, caplog, monkeypatch
):
    monkeypatch.setattr(watcher, "POLL_S", 0.02)
    router = await stack.router([replica], tenants=TENANTS)
    config = yaml.safe_load(router.config_file.read_text())
    seen = set()

    async def steady():
        while True:
            seen.add((await router.post(chat(2), headers=key("bolt"))).status)

    async def status(name):
        return (await router.post(chat(1), headers=key(name))).status

    load = asyncio.create_task(steady())
    await status("acme")
    config["tenants"][0]["api_keys"] = ["new-key"]
    router.config_file.write_text(yaml.safe_dump(config))
    await until(lambda: "reloaded 2 tenants" in caplog.text)
    assert await status("acme") == 401
    assert (await router.post(chat(1), headers=key("new"))).cached > 0

    for text, cause in (
        ("tenants: [{name: a, api_keys: [top-secret", "line 1"),
        ("port: 1", "they are gone"),
    ):
        router.config_file.write_text(text)
        await until(lambda: cause in caplog.text)  # noqa: B023
        assert (await status("new"), await status("nobody")) == (200, 401)
        assert await router.metric("tenants_stale") == 1
    load.cancel()
    assert seen == {200} and "top-secret" not in caplog.text


async def test_a_response_chain_reaches_its_holder_from_any_router_and_only_for_its_owner(stack):
    replicas = await stack.replicas(4)
    routers = [
        await stack.router(replicas, tenants=TENANTS, policy="round-robin") for _ in range(2)
    ]
    previous, holders = None, set()
    for turn in range(3):
        body = {"input": "air", "previous_response_id": previous, "request_id": "resp_chosen"}
        reply = await routers[turn % 2].post(body, RESPONSES, key("acme"))
        previous = reply.json["id"]
        holders.add(reply.replica)
    assert len(holders) == 1 and previous != "resp_chosen" and reply.reason == "pinned"
    assert (await routers[1].get(f"{RESPONSES}/{previous}", key("acme"))).json["id"] == previous

    before = sum(len(replica.seen) for replica in replicas)
    forged = previous[:-1] + ("0" if previous[-1] != "0" else "1")
    for name, stolen in (("bolt", previous), ("acme", forged), ("acme", "resp_chosen")):
        body = {"input": "air", "previous_response_id": stolen}
        assert (await routers[0].post(body, RESPONSES, key(name))).status == 404
        assert (await routers[0].get(f"{RESPONSES}/{stolen}", key(name))).status == 404
        assert (
            await routers[0].post(None, f"{RESPONSES}/{stolen}/cancel", key(name))
        ).status == 404
    assert sum(len(replica.seen) for replica in replicas) == before


@pytest.mark.parametrize("own_id", [{}, {"request_id": "resp_mine"}])
async def test_ids_find_their_replica_without_tenants(stack, own_id):
    replicas = await stack.replicas(4)
    first, second = [await stack.router(replicas) for _ in range(2)]
    created = await first.post({"input": "air", **own_id}, RESPONSES)
    for _ in range(4):
        found = await second.get(f"{RESPONSES}/{created.json['id']}")
        assert (found.status, found.replica) == (200, created.replica)
    assert (await second.get(f"{RESPONSES}/resp_none")).status == 404


@pytest.mark.parametrize("reports_cached_tokens", [True, False])
async def test_the_canary_closes_only_the_route_that_ignores_the_salt(
    stack, reports_cached_tokens, caplog
):
    old, new = await stack.replicas(2)
    old.ignores_salt_on, old.reports_cached_tokens = ["/v1/messages"], reports_cached_tokens
    alone = await stack.router([old], tenants=TENANTS)
    refused = await alone.post(chat(1), "/v1/messages", key("acme"))
    assert refused.status == 403 and "do not honour cache_salt" in refused.json["error"]["message"]
    assert (await alone.post(chat(1), headers=key("acme"))).status == 200
    assert (await alone.post({"input": "a"}, "/v1/embeddings", key("acme"))).status == 404
    assert await alone.metric("route_closed") == 1 and "canary.trust_routes" in caplog.text

    both = await stack.router([old, new], tenants=TENANTS, policy="round-robin")
    assert {(await both.post(chat(n), "/v1/messages", key("acme"))).replica for n in range(4)} == {
        new.name
    }
    trusting = await stack.router([old], tenants=TENANTS, canary={"trust_routes": ["/v1/messages"]})
    assert (await trusting.post(chat(1), "/v1/messages", key("acme"))).status == 200


async def test_the_canary_sees_a_salt_that_is_checked_and_then_dropped(stack, replica):
    check = replica.salt_of
    replica.salt_of = lambda path, body: check(path, body)[:0]
    router = await stack.router([replica], ready=False, tenants=TENANTS)
    server = router.app.fleet.servers[replica.name]
    await until(lambda: server.canary_has_run)
    assert server.verdicts["/v1/completions"] == "leaks" and router.app.why_unready()


async def test_the_canary_passes_with_caching_off_and_retries_a_busy_replica(stack):
    replica = await stack.replica(caching=False)

    async def busy(request):
        return web.Response(status=503)

    replica.fault = busy
    router = await stack.router([replica], ready=False, tenants=TENANTS)
    await until(lambda: router.app.fleet.servers[replica.name].canary_has_run)
    assert (await router.admin("/readyz")).status == 503
    assert (await router.post(chat(1), headers=key("acme"))).json["error"][
        "code"
    ] == "canary_pending"
    replica.fault = None
    await until(lambda: len(router.app.fleet.servers[replica.name].verdicts) == len(CHECKED_ROUTES))
    assert (await router.post(chat(1), headers=key("acme"))).status == 200


async def test_a_restarted_replica_is_checked_again(stack, replica):
    router = await stack.router([replica], tenants=TENANTS)
    await replica.stop()
    await until(lambda: router.state(replica) == "down")
    (await stack.replica(replica.port)).ignores_salt_on = ["/v1/messages"]
    await until(lambda: router.metric("route_closed", route="/v1/messages"))


def test_every_route_that_runs_the_model_has_a_canary():
    assert set(CHECKED_ROUTES) == {path for path, route in ROUTES.items() if route.read}


async def test_no_salt_key_or_prompt_shows_anywhere(stack, replica, redis, caplog, tmp_path):
    caplog.set_level(logging.DEBUG, "router")
    router = await stack.router(
        [replica], tenants=TENANTS, redis=redis.url, upstream_api_key="upstream-key",
        record_trace=str(tmp_path / "trace"),
    )  # fmt: skip
    body = chat("marmalade " * 100, cache_salt="clients-own")
    await router.post(body, headers=key("acme"))
    salt = last_salt(replica)
    shown = []
    for status, echo in (
        (400, lambda raw, headers: raw),
        (500, lambda raw, headers: raw[:-40] + b"..."),
        (502, lambda raw, headers: headers["Authorization"].encode()),
        (200, lambda raw, headers: b'data: {"error": %b}\n\n' % raw),
    ):

        async def echoing(request, status=status, echo=echo):
            kind = "text/event-stream" if status == 200 else "application/json"
            return web.Response(
                status=status, body=echo(await request.read(), request.headers), content_type=kind
            )

        replica.fault = echoing
        reply = await router.post(body, headers=key("acme"))
        assert reply.status == status and b"echoed the request" in reply.body
        shown.append(reply.body)
    await router.post(b'{"marmalade": nope}', "/v1/completions?key=acme-key", key("acme"))
    await router.post(body, "/marmalade", key("acme"))
    await router.post(chat(1, model="marmalade"), headers=key("acme"))
    await until(lambda: redis.client.keys("*:cache:*"))
    shown += [(await router.admin(path)).body for path in ("/metrics", "/fleet")]
    shown += [repr(record.__dict__).encode() for record in caplog.records]
    for name in redis.client.keys():
        is_log = redis.client.type(name) == b"stream"
        shown += [
            name,
            repr(redis.client.xrange(name) if is_log else redis.client.get(name)).encode(),
        ]
    await router.stop()
    everything = b" ".join([*shown, (tmp_path / "trace").read_bytes()])
    assert b"acme" in everything
    for secret in (salt[:12], "clients-own", "acme-key", "upstream-key", "marmalade", SECRET):
        assert secret.encode() not in everything
