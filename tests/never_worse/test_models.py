"""The engine is the authority on what it serves."""

import asyncio
import itertools

import pytest
from aiohttp import web

from router.lab.processes import free_ports, local_url
from router.lab.workloads.words import text_of
from tests.rig.stack import CHAT, MODEL, TENANTS, chat, key, until


@pytest.mark.parametrize(
    ("path", "limit"),
    [
        ("/v1/chat/completions", "max_completion_tokens"),
        ("/v1/messages", "max_tokens"),
        ("/v1/responses", "max_output_tokens"),
    ],
)
@pytest.mark.virtual_time
async def test_a_request_goes_where_its_prompt_and_its_answer_both_fit(stack, path, limit):
    small, large = await stack.replica(context=256), await stack.replica(context=1024)
    router = await stack.router([small, large], policy="round-robin")

    async def served(tokens):
        body = {**chat(text_of(1, 20)), "input": text_of(1, 20), "max_tokens": None, limit: tokens}
        return {(r.status, r.replica) for r in [await router.post(body, path) for _ in range(2)]}

    assert await served(240) == {(200, large.name)} and not small.seen
    assert await served(200) == {(200, small.name), (200, large.name)}
    assert await served(2000) == {(400, large.name)}


async def test_a_request_that_proves_too_long_moves_to_a_longer_context(stack, tmp_path):
    (tmp_path / "t.jinja").write_text("too short")
    small, large = await stack.replica(context=128), await stack.replica(context=1024)
    router = await stack.router(
        [small, large], chat_template=str(tmp_path / "t.jinja"), policy="round-robin"
    )
    assert {(await router.post(chat(n))).status for n in range(4)} == {200} and small.seen


async def test_several_names_of_one_model_share_its_cache(stack):
    router = await stack.router(await stack.replicas(4, other_names=["b"]))
    first = await router.post(chat(1))
    for name in ("b", None):
        reply = await router.post(chat(1, model=name))
        assert (reply.replica, reply.predicted, reply.cached) == (first.replica, 192, 192)


async def test_a_name_goes_only_to_the_servers_that_have_it(stack):
    both, _ = replicas = [await stack.replica(other_names=["b"]), await stack.replica()]
    router = await stack.router(replicas, policy="round-robin")
    assert {(await router.post(chat(n, model="b"))).replica for n in range(4)} == {both.name}
    assert await router.metric("retries_total") == 0


async def test_the_model_list_does_not_depend_on_the_order_of_replicas(stack):
    replicas = [
        await stack.replica(context=2048, other_names=["b"]),
        await stack.replica(context=8192, adapters=["z", "y"]),
        await stack.replica(model="other"),
    ]
    listings = [
        (await (await stack.router(order)).get("/v1/models")).json["data"]
        for order in itertools.permutations(replicas)
    ]
    assert all(listing == listings[0] for listing in listings)
    assert [card["id"] for card in listings[0]] == [MODEL, "b", "y", "z", "other"]
    assert listings[0][0]["max_model_len"] == 8192


@pytest.mark.parametrize("tenants", [{}, {"tenants": TENANTS}], ids=["no tenants", "tenants"])
async def test_an_adapter_that_loads_on_first_use_is_served_and_then_spread(stack, tenants):
    loading = await stack.replicas(2, loadable=["late"])
    others = [await stack.replica(model="other"), await stack.replica()]
    router = await stack.router(others + loading, policy="round-robin", **tenants)
    assert (await router.post(chat(1, model="late"), headers=key("acme"))).status == 200
    await until(lambda: "late" in router.app.fleet.models)
    replies = [await router.post(chat(n, model="late"), headers=key("acme")) for n in range(6)]
    assert {(reply.status, reply.replica) for reply in replies} == {(200, r.name) for r in loading}


@pytest.mark.virtual_time
async def test_an_adapter_loaded_for_another_router_is_tried_once_on_each_replica(stack):
    small = await stack.replica(loadable=["late"], context=128)
    large, plain = await stack.replica(loadable=["late"]), await stack.replica()
    router = await stack.router([small, plain, large], policy="round-robin")
    await stack.http.post(small.url + CHAT, json=chat("air", model="late"))
    await until(lambda: "late" in router.app.fleet.models)
    assert {(await router.post(chat(n, model="late"))).replica for n in range(6)} == {large.name}
    assert len(plain.seen) == 1


async def test_a_burst_for_an_adapter_that_is_not_yet_loaded_is_served(stack):
    router = await stack.router(await stack.replicas(2, loadable=["late"]))
    replies = await asyncio.gather(*(router.post(chat(n, model="late")) for n in range(60)))
    assert {reply.status for reply in replies} == {200}


@pytest.mark.virtual_time
async def test_unknown_names_neither_flood_the_fleet_nor_grow_our_state(stack):
    replicas = await stack.replicas(2, loadable=["late"])
    router = await stack.router(replicas, tenants=TENANTS)
    await router.post(chat("air", model="first"), headers=key("acme"))
    series = (await router.admin("/metrics")).body.count(b"\n")
    for replica in replicas:
        replica.seen.clear()
    flood = (router.post(chat("air", model=f"typo{n}"), headers=key("acme")) for n in range(500))
    assert {reply.json["error"]["code"] for reply in await asyncio.gather(*flood)} == {
        "model_not_found"
    }
    assert sum(len(replica.seen) for replica in replicas) < 60
    page = (await router.admin("/metrics")).body
    assert b"typo" not in page and page.count(b"\n") < series + 5
    assert not router.app.placer.occupancy.tokens_held(next(iter(router.app.fleet.server_of)))
    assert (await router.post(chat(1, model="late"), headers=key("bolt"))).status == 200


async def test_an_adapter_that_one_replica_has_dropped_is_served_by_another(stack):
    dropped, _ = replicas = await stack.replicas(2, adapters=["lora"])
    router = await stack.router(replicas, policy="round-robin")
    dropped.adapters.clear()
    assert {(await router.post(chat(n, model="lora"))).status for n in range(4)} == {200}


async def test_an_adapter_whose_replica_is_down_is_tried_on_the_others(stack):
    listing, other = await stack.replica(adapters=["a", "b"]), await stack.replica(loadable=["a"])
    router = await stack.router([listing, other])
    await listing.stop()
    await until(lambda: router.state(listing) == "down")
    assert [(await router.post(chat(1, model=name))).status for name in "ba"] == [503, 200]


async def test_a_route_that_one_replica_lacks_is_served_by_another(stack):
    async def lacks(request):
        return web.Response(status=501)

    old, _ = replicas = await stack.replicas(2)
    router = await stack.router(replicas, policy="round-robin")
    old.fault = lacks
    assert {(await router.post(chat(n), "/v1/messages")).status for n in range(4)} == {200}


async def test_a_configured_model_with_no_replica_up_is_503_and_a_typo_404(stack):
    away = local_url(free_ports(1)[0])
    router = await stack.router([await stack.replica(), away], models={"big": {}})
    assert [(await router.post(chat(1, model=name))).status for name in ("big", "bgi")] == [
        503,
        404,
    ]


async def with_metrics(stack, edit, version=None, **options):
    replica = await stack.replica(**options)
    replica.version = version

    async def edited(request):
        return web.Response(text=edit((await replica._metrics(request)).text))

    replica.metrics_fault = edited
    return replica


async def test_under_hybrid_balancing_ranks_count_from_the_servers_first_engine(stack):
    def renumber(page):
        return page.replace('engine="0"', 'engine="2"').replace('engine="1"', 'engine="3"')

    server = await with_metrics(stack, renumber, engines=2)
    router = await stack.router([server], policy="round-robin")
    replies = [await router.post(chat(n)) for n in range(2)]
    assert [(reply.status, reply.replica[-2:]) for reply in replies] == [(200, "#2"), (200, "#3")]
    assert (await router.post(chat(1), headers={"X-data-parallel-rank": "1"})).replica[-1] == "3"


@pytest.mark.parametrize(("version", "tokens"), [("0.14.1", 32_768), ("0.21.0", 65_536)])
async def test_blocks_that_older_versions_sum_over_ranks_are_divided(stack, version, tokens):
    server = await with_metrics(
        stack, lambda p: p.replace("kv_cache_size", "x"), version, engines=2
    )
    router = await stack.router([server])
    assert [replica.cache_tokens for replica in router.app.fleet.server_of] == [tokens] * 2


async def test_only_whole_blocks_are_predicted_to_hit(stack):
    router = await stack.router([await stack.replica(block_tokens=1024)])
    for words, hit in ((900, 0), (2500, 2048)):
        await router.post(chat(text_of(words, words)))
        reply = await router.post(chat(text_of(words, words)))
        assert (reply.predicted, reply.cached, reply.reason == "warm") == (hit, hit, hit > 0)
