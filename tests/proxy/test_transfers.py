"""Splits and pulls, with faults at moments that real engines cannot be made to hit."""

import asyncio
import time

import pytest
from aiohttp import web

from router.decision.transfers import Transfers
from router.fleet.checks.transfer_canary import TransferCanary
from router.lab.engine.replica import MODEL
from router.lab.workloads.words import text_of
from router.proxy.connections import Connections
from tests.rig.connectors import Cluster
from tests.rig.stack import CHAT, TENANTS, chat, key, until

pytestmark = pytest.mark.virtual_time

PATHS = (CHAT, "/v1/completions", "/v1/messages", "/v1/responses")
TIER = {"offload_tokens": 200_000, "prefill_tokens_per_s": 20_000}


@pytest.fixture
def cluster(stack, tokenizer, encoder):
    cluster = Cluster(stack, tokenizer, encoder)
    yield cluster
    assert cluster.wrong_answers == 0


@pytest.fixture
async def pair(cluster):
    return await cluster.replica("prefill"), await cluster.replica("decode")


def long(seed, path=CHAT, words=600, **fields):
    text = text_of(seed, words)
    if path == "/v1/responses":
        return {"model": MODEL, "input": text, "max_output_tokens": 4, **fields}
    if path == "/v1/completions":
        return {"model": MODEL, "prompt": text, "max_tokens": 4, **fields}
    return chat(text, **{"max_tokens": 4, **fields})


def outcomes(router):
    return {f"{kind} {outcome}": n for (kind, outcome), n in router.app.metrics.transfers.items()}


async def timed(request):
    began = time.monotonic()
    reply = await request
    assert reply.status == 200
    return time.monotonic() - began


async def test_both_legs_carry_one_prompt_and_salt_on_every_api(cluster, pair):
    prefiller, decoder = pair
    router = await cluster.router(pair, {"tenants": TENANTS})
    for path in PATHS:
        for stream in (False, True):
            body = long(f"{path}{stream}", path, stream=stream, min_tokens=2)
            reply = await router.post(body, path, key("acme"))
            assert (reply.status, reply.replica) == (200, decoder.name)
            first, second = prefiller.bodies[-1], decoder.bodies[-1]
            assert first["cache_salt"] == second["cache_salt"]
            assert body.items() <= second.items()
            assert second["kv_transfer_params"]["remote_port"] == prefiller.port
            assert first.get("max_tokens", first.get("max_output_tokens")) == 1
            assert not first.keys() & {"stream", "stream_options", "min_tokens", "request_id"}
    assert outcomes(router) == {"split done": 8}
    assert router.app.reporter.recent[-1].source == prefiller.name
    await router.settled()


async def test_short_and_warm_prompts_go_straight_to_a_decoder(cluster, pair):
    prefiller, decoder = pair
    router = await cluster.router(pair)
    history = text_of(1, 600)
    for body in (chat(2), chat("Be brief.", history), chat("Be brief.", history, "Yes.", 3)):
        assert (await router.post(body)).replica == decoder.name
    assert len(prefiller.bodies) == 1
    assert list(map(bool, decoder.params)) == [False, True, False]


async def test_a_prompt_that_is_still_with_the_prefiller_is_not_taken_for_warm(cluster):
    pair = await cluster.replica("prefill", step_s=0.2), await cluster.replica("decode")
    router = await cluster.router(pair)
    await asyncio.gather(*(router.post(chat(text_of(1, 600), f"Question {n}")) for n in range(3)))
    assert outcomes(router) == {"split done": 3}


async def test_the_prefiller_is_chosen_by_its_cache_and_then_its_backlog(cluster):
    prefillers = [await cluster.replica("prefill", step_s=0.05) for _ in range(3)]
    router = await cluster.router([*prefillers, await cluster.replica("decode")])
    for n in range(3):
        await router.post(chat(text_of(1, 2000), text_of(f"part {n}", 400)))
    assert sorted(len(p.bodies) for p in prefillers) == [0, 0, 3]
    before = [len(p.bodies) for p in prefillers]
    await asyncio.gather(*(router.post(long(n, words=2000)) for n in range(10, 16)))
    assert [len(p.bodies) - had for p, had in zip(prefillers, before, strict=True)] == [2, 2, 2]


IMAGE = {"type": "image_url", "image_url": {"url": "https://example.invalid/cat.png"}}


async def test_what_two_legs_could_get_wrong_is_not_split(cluster, pair):
    router = await cluster.router(pair)
    text = text_of("media", 600)
    with_image = [{"role": "user", "content": [{"type": "text", "text": text}, IMAGE]}]
    cases = [
        (CHAT, {"n": 2}),
        (CHAT, {"use_beam_search": True}),
        (CHAT, {"truncate_prompt_tokens": -1}),
        (CHAT, {"prompt_logprobs": 0}),
        (CHAT, {"messages": with_image}),
        ("/v1/completions", {"prompt": [text_of("a", 600), text_of("b", 600)]}),
        ("/v1/completions", {"prompt": [[5] * 600, [6] * 600]}),
        ("/v1/responses", {"truncation": "auto"}),
        ("/v1/responses", {"background": True}),
        ("/v1/responses", {"tools": [{"type": "code_interpreter"}]}),
    ]
    for number, (path, fields) in enumerate(cases):
        await router.post(body := long(number, path) | fields, path)
        assert body.items() <= pair[1].bodies[-1].items()
    assert not pair[0].bodies
    assert not any(pair[1].params)


async def test_a_clients_parameters_are_removed_unless_they_are_allowed(cluster, pair):
    own = {"kv_transfer_params": {"note": 1}, "vllm_xargs": {"kv_transfer_params": "x", "a": 1}}
    decoder = pair[1]
    await (await cluster.router(pair)).post(chat(1, n=2, **own))
    assert (decoder.params, decoder.bodies[0]["vllm_xargs"]) == ([None], {"a": 1})

    await (await cluster.router(pair, allow_client_params=True)).post(long(2, **own))
    assert own.items() <= decoder.bodies[0].items()
    assert not pair[0].bodies

    plain = await cluster.replica()
    await (await cluster.router([plain])).post(chat(3, **own))
    assert own.items() <= plain.bodies[0].items()


@pytest.mark.parametrize("stream", [False, True])
async def test_no_parameters_reach_a_client(cluster, pair, stream):
    pair[1].keeps_blocks = True
    reply = await (await cluster.router(pair)).post(long(1, stream=stream))
    assert reply.body.count(b'"kv_transfer_params":null') == 1 + stream
    assert b"remote_" not in reply.body


@pytest.mark.parametrize("path", PATHS)
async def test_a_failed_decode_leg_is_served_unsplit_with_no_trace_of_it(cluster, pair, path):
    decoder = pair[1]
    decoder.fails_to_load = True
    router = await cluster.router(pair)
    for stream in (True, False):
        reply = await router.post(long(stream, path, stream=stream), path)
        assert reply.status == 200
        assert b"error" not in reply.body and b'"id":"id"' not in reply.body
    assert list(map(bool, decoder.params)) == [True, False] * 2
    assert outcomes(router) == {"split receiver_failed": 2}
    await router.settled()


async def test_a_pair_whose_transfers_fail_rests_and_is_tried_again(cluster, pair):
    prefiller, decoder = pair
    decoder.fails_to_load = True
    router = await cluster.router(pair, {"health": {"interval_s": 2}})
    for n in range(5):
        await router.post(long(n))
    assert len(prefiller.bodies) == 2
    fleet = router.app.fleet
    assert "splits fail" in fleet.sources.problem(fleet.servers[prefiller.name], time.monotonic())
    decoder.fails_to_load = False
    await asyncio.sleep(11)
    await router.post(long(9))
    assert outcomes(router)["split done"] == 1


@pytest.mark.parametrize("fault", ["dead", "500", "no connector", "incomplete"])
async def test_a_failed_prefill_leg_is_served_unsplit(cluster, pair, fault):
    prefiller, decoder = pair
    router = await cluster.router(pair, {"health": {"interval_s": 5}})

    async def answer(request):
        fatal = {"kv_transfer_params": {"do_remote_prefill": True}}
        return web.json_response(fatal, status=500 if fault == "500" else 200)

    if fault == "dead":
        await prefiller.stop()
    elif fault == "no connector":
        prefiller.has_connector = False
    else:
        prefiller.fault = answer
    assert [(await router.post(long(n))).status for n in range(4)] == [200] * 4
    assert decoder.params == [None] * 4
    assert outcomes(router) == {"split source_failed": 1 if fault == "dead" else 2}
    await router.settled()


async def test_a_bad_request_gets_the_decoders_error_and_blames_nobody(cluster, pair):
    router = await cluster.router(pair)
    for n in range(3):
        reply = await router.post(long(n, max_tokens=10**6))
        assert reply.status == 400 and b"remote_" not in reply.body
    await router.post(long(4))
    assert outcomes(router) == {"split refused": 3, "split done": 1}


async def test_parameters_that_a_frozen_prefiller_held_back_are_never_used(cluster, pair):
    prefiller, decoder = pair
    router = await cluster.router(pair)
    prefiller.after_prefill = prefiller.thawed.clear
    assert await timed(router.post(long(1))) < 2.6
    assert await timed(router.post(long(2))) < 0.5
    assert decoder.params == [None, None]

    prefiller.after_prefill = lambda: None
    prefiller.thawed.set()
    await asyncio.sleep(0.5)
    await router.post(long(3))
    assert outcomes(router) == {"split silent": 1, "split done": 1}


@pytest.mark.parametrize("during", ["the prefill", "connecting to the decoder"])
async def test_parameters_are_not_used_after_the_router_itself_has_stood_still(
    cluster, pair, monkeypatch, during
):
    async def slow_connect(self, server):
        await asyncio.sleep(10 if server.name == decoder.name and not decoder.bodies else 0)
        return await connect(self, server)

    (prefiller, decoder), connect = pair, Connections.open
    router = await cluster.router(pair)
    monkeypatch.setattr(Transfers, "_watch", lambda *_: None)  # it gets no turn in such a stall
    if during == "the prefill":
        prefiller.after_prefill = prefiller.thawed.clear
        asyncio.get_running_loop().call_later(4, prefiller.thawed.set)
    else:
        monkeypatch.setattr(Connections, "open", slow_connect)
    assert (await router.post(long(1))).status == 200
    assert len(prefiller.bodies) == 1 and decoder.params == [None]


async def test_a_slow_prefill_is_waited_for(cluster):
    pair = await cluster.replica("prefill", step_s=8), await cluster.replica("decode")
    router = await cluster.router(pair, {"health": {"interval_s": 5}})
    assert await timed(router.post(long(1))) > 8
    assert outcomes(router) == {"split done": 1}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("frozen", ["prefiller", "decoder"])
async def test_a_decode_leg_is_cut_before_its_lease_can_end(cluster, pair, frozen, stream):
    prefiller, decoder = pair
    router = await cluster.router(pair)
    victim, loop = prefiller if frozen == "prefiller" else decoder, asyncio.get_running_loop()

    def freeze():
        decoder.probe_s[CHAT] = 0.1
        loop.call_later(0.05, victim.thawed.clear)
        loop.call_later(4, cluster.leases.clear)
        loop.call_later(4.5, victim.thawed.set)

    if frozen == "decoder":
        prefiller.after_prefill = lambda: (freeze(), decoder.thawed.clear())
    else:
        prefiller.after_prefill = freeze
    reply = await router.post(long(1, stream=stream))
    (other,) = set(pair) - {victim}
    assert (reply.status, reply.replica, other.params[-1]) == (200, other.name, None)
    assert outcomes(router) == {"split silent": 1}
    await router.settled()


async def test_a_long_answer_outlives_its_prefiller(cluster):
    pair = await cluster.replica("prefill"), await cluster.replica("decode", step_s=1)
    router = await cluster.router(pair, {"health": {"interval_s": 1}})
    asyncio.get_running_loop().call_later(4, pair[0].thawed.clear)
    assert await timed(router.post(long(1, max_tokens=10))) > 9
    assert outcomes(router) == {"split done": 1}


async def test_a_transfer_that_hangs_between_live_servers_is_given_up(cluster, pair):
    pair[0].side_channel_is_silent = True
    router = await cluster.router(pair, {"health": {"interval_s": 1, "stalled_after_s": 6}})
    assert await timed(router.post(long(1))) < 8
    assert outcomes(router) == {"split receiver_failed": 1}


async def test_a_client_that_leaves_between_the_legs_holds_nothing(cluster):
    pair = await cluster.replica("prefill", step_s=1), await cluster.replica("decode")
    router = await cluster.router(pair)
    request = asyncio.create_task(router.post(long(1)))
    await until(lambda: pair[0].bodies)
    request.cancel()
    await router.settled()
    await router.post(long(1))
    assert list(map(bool, pair[1].params)) == [True]


async def test_prefillers_answer_while_no_decoder_is_up(cluster, pair):
    prefiller, decoder = pair
    router = await cluster.router(pair)
    await decoder.stop()
    reply = await router.post(chat(1))
    assert (reply.status, reply.replica) == (200, prefiller.name)
    assert (await router.post(long(2))).status == 200
    assert prefiller.params == [None, None]


async def test_replicas_that_render_chats_differently_are_not_paired(cluster, pair, caplog):
    pair[0].template = 2
    router = await cluster.router(pair)
    assert (await router.post(long(1))).status == 200
    assert not pair[0].bodies
    assert "give both the same template" in caplog.text


@pytest.mark.parametrize("tenants", [{"tenants": TENANTS}, {}], ids=["salted", "open"])
async def test_a_salted_prompt_is_not_split_until_the_canary_has_passed_its_source(
    cluster, pair, monkeypatch, tenants
):
    async def undecided(*_):
        return False

    monkeypatch.setattr(TransferCanary, "_judge", undecided)
    router = await cluster.router(pair, tenants)
    assert (await router.post(long(1), headers=key("acme"))).status == 200
    assert outcomes(router) == ({} if tenants else {"split done": 1})


async def test_the_canary_closes_a_split_path_that_leaks(cluster, pair, caplog):
    pair[0].transfers_ignore_salt = True
    router = await cluster.router(pair, {"tenants": TENANTS})
    assert (await router.post(long(1), headers=key("acme"))).status == 200
    assert pair[1].params == [None]
    assert "under another salt" in caplog.text


async def holder_and_other(cluster, config=None, **settings):
    """A router with pulls, and two replicas of which the first has served `long(1)` to acme."""
    replicas = [await cluster.replica(**TIER) for _ in range(2)]
    config = {"tenants": TENANTS, **(config or {})}
    router = await cluster.router(replicas, config, **{"pulls": True, **settings})
    first = await router.post(long(1), headers=key("acme"))
    return router, *sorted(replicas, key=lambda replica: replica.name != first.replica)


def drain(router, replica):
    router.app.fleet.servers[replica.name].note_drained(True)


def remove(router, replica):
    fleet = router.app.fleet
    others = [s.endpoint for s in fleet.servers.values() if s.name != replica.name]
    fleet.set_endpoints("replicas", others)


def shut_down(router, replica):
    replica.draining = True


@pytest.mark.parametrize("leave", [drain, remove, shut_down])
async def test_a_prefix_is_pulled_off_a_leaving_replica_for_its_tenant_alone(cluster, leave):
    router, holder, other = await holder_and_other(cluster)
    leave(router, holder)
    await asyncio.sleep(5)
    outsider = await router.post(long(1), headers=key("bolt"))
    assert (outsider.cached, other.params) == (0, [None])
    reply = await router.post(long(1), headers=key("acme"))
    assert reply.replica == other.name and reply.cached > 550 and reply.predicted > 500
    await router.post(long(1), headers=key("acme"))
    assert outcomes(router) == {"pull done": 1}
    await router.settled()


async def test_pulls_are_off_until_they_are_configured(cluster):
    router, holder, other = await holder_and_other(cluster, pulls=False)
    drain(router, holder)
    assert (await router.post(long(1), headers=key("acme"))).cached == 0
    assert other.params == [None]


async def test_a_replica_that_has_left_is_forgotten_when_it_stops(cluster):
    router, holder, other = await holder_and_other(cluster)
    remove(router, holder)
    await holder.stop()
    await until(lambda: not router.app.fleet.leaving, seconds=2)
    await router.post(long(1), headers=key("acme"))
    assert other.params == [None]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("fault", "most_s"), [("frozen", 2.6), ("side channel", 6)])
async def test_a_silent_holder_costs_a_few_seconds(cluster, fault, most_s, stream):
    router, holder, other = await holder_and_other(cluster, {"health": {"interval_s": 0.5}})
    drain(router, holder)
    if fault == "frozen":
        holder.thawed.clear()
    else:
        holder.side_channel_is_silent = True
    assert await timed(router.post(long(1, stream=stream), headers=key("acme"))) < most_s
    assert list(map(bool, other.params)) == [True, False]


@pytest.mark.parametrize(("fault", "cause"), [("leak", "another salt"), ("port", "pull_port")])
async def test_the_canary_keeps_pulls_from_a_holder_that_fails_it(cluster, caplog, fault, cause):
    holder, other = [await cluster.replica(**TIER) for _ in range(2)]
    if fault == "leak":
        holder.transfers_ignore_salt = True
    else:
        del cluster.holders[holder.port]
    router = await cluster.router([holder, other], {"tenants": TENANTS}, pulls=True)
    drain(router, other)
    await router.post(long(1), headers=key("acme"))
    router.app.fleet.servers[other.name].note_drained(False)
    drain(router, holder)
    assert (await router.post(long(1), headers=key("acme"))).replica == other.name
    assert not outcomes(router)
    assert cause in caplog.text
