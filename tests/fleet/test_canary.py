"""The canary against KV stores and older versions. tests/tenancy has its plainer cases."""

from collections import Counter

import pytest

from router.fleet.checks import salt_check
from router.fleet.checks.salt_versions import SCORING_ROUTES
from tests.rig.leaky import Engine
from tests.rig.stack import CHAT, TENANTS, chat, key, until

EMBED, RESPONSES = "/v1/embeddings", "/v1/responses"
POOLING = {"routes": (EMBED, *SCORING_ROUTES), "counts_on": ()}
BEAM = chat(1, use_beam_search="yes")
BUSY = Counter(prefix_cache_queries=5000, prefix_cache_hits=4000)
BUSY_STORE = BUSY + Counter(external_prefix_cache_queries=1000, external_prefix_cache_hits=900)


@pytest.fixture
def checked(stack, monkeypatch, tokenizer):
    """Starts a router in front of some engines, and waits for the canary's first round."""

    async def start(*engines, **config):
        engines = [await engine.start(stack) for engine in engines]
        config = {"tenants": TENANTS, "tokenizer": str(tokenizer), **config}
        router = await stack.router(engines, ready=False, **config)
        await until(lambda: all(s.canary_has_run for s in router.app.fleet.servers.values()))
        return router

    monkeypatch.setattr(salt_check, "STORE_WRITE_S", 0)
    return start


async def status(router, path=CHAT, body=None):
    body = body or {**chat(1), "input": "a", "query": "a", "documents": ["a"]}
    return (await router.post(body, path, key("acme"))).status


@pytest.mark.parametrize(("store", "expected"), [("unsalted", 403), ("salted", 200)])
@pytest.mark.parametrize(
    "engine",
    [
        {},
        {"counts_on": ()},
        {"caching": False},
        {"context": 400},
        {"counts_on": (RESPONSES,), "has_metrics": False},
    ],
    ids=["replies", "counters", "caching off", "short context", "another route's replies"],
)
async def test_a_store_that_ignores_the_salt_closes_the_route(checked, engine, store, expected):
    router = await checked(Engine(store=store, routes=(CHAT, RESPONSES), **engine))
    assert await status(router) == expected


async def test_a_store_is_given_time_to_save(checked, monkeypatch):
    monkeypatch.setattr(salt_check, "STORE_WRITE_S", 0.3)
    assert await status(await checked(Engine(store="unsalted", store_delay_s=0.2))) == 403


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ({"others_hits": BUSY}, 200),
        ({"others_hits": BUSY, "store": "unsalted"}, 503),
        ({"others_hits": BUSY_STORE, "store": "salted"}, 503),
        ({"others_hits": BUSY_STORE, "store": "salted", "counts_on": (RESPONSES,)}, 200),
    ],
)
async def test_other_callers_hits_are_neither_a_leak_nor_a_pass(checked, engine, expected):
    assert await status(await checked(Engine(**{"counts_on": (), **engine}))) == expected


@pytest.mark.parametrize(
    ("version", "beam", "tools"),
    [("0.16.0", 403, 403), ("0.17.0", 200, 403), ("0.30.0", 200, 200), ("0.1.dev7", 200, 200)],
)
async def test_only_the_requests_that_a_version_would_unsalt_are_refused(
    checked, version, beam, tools
):
    router = await checked(Engine(version))
    assert await status(router, CHAT, BEAM) == beam
    assert await status(router, "/v1/completions", {**BEAM, "prompt": "a"}) == beam
    for kind, expected in (("mcp", tools), ("code_interpreter", tools), ("function", 200)):
        assert (
            await status(router, RESPONSES, {"input": "a", "tools": [{"type": kind}]}) == expected
        )
    assert await status(router, CHAT, chat(1, use_beam_search=False)) == 200


async def test_such_a_request_goes_to_a_newer_replica_or_where_the_route_is_trusted(checked):
    old, new = Engine("0.14.1"), Engine()
    router = await checked(old, new, policy="round-robin")
    replies = [await router.post(BEAM, headers=key("acme")) for _ in range(4)]
    assert {reply.replica for reply in replies} == {new.name}
    refused = await (await checked(Engine("0.14.1"))).post(BEAM, headers=key("acme"))
    assert "before 0.17 does not isolate beam search" in refused.json["error"]["message"]
    trusting = await checked(Engine("0.14.1"), canary={"trust_routes": [CHAT]})
    assert await status(trusting, CHAT, BEAM) == 200


async def test_without_tenants_no_version_is_refused(stack, tokenizer):
    router = await stack.router([await Engine("0.14.1").start(stack)], tokenizer=str(tokenizer))
    assert (await router.post(BEAM)).status == 200


@pytest.mark.parametrize(
    ("engine", "embeddings", "scoring"),
    [
        ({"version": "0.11.0", "knows_salt": False, "caching": False}, 200, 200),
        ({"version": "0.14.0", "knows_salt": False}, 403, 403),
        (
            {"version": "0.14.0", "knows_salt": False, "caching": False, "store": "unsalted"},
            403,
            403,
        ),
        ({"version": "0.17.0"}, 200, 403),
        ({"version": "0.20.0", "cuts_long_input": True, "caching": False}, 200, 403),
        ({"version": "0.29.0"}, 200, 403),
        ({"version": "0.31.0", "cuts_long_input": True}, 403, 200),
        ({"version": "0.32.0", "cuts_long_input": True}, 200, 200),
    ],
)
async def test_pooling_routes_are_closed_where_a_cache_could_be_shared(
    checked, engine, embeddings, scoring
):
    router = await checked(Engine(**POOLING, **engine))
    assert await status(router, EMBED) == embeddings
    assert {await status(router, route) for route in SCORING_ROUTES} == {scoring}
