"""/inference/v1/generate, and the other calls that RL trainers make."""

import asyncio
import json
import random

import pytest
from aiohttp import web

from router.decision.legs import open_for_legs
from router.lab.engine.replica import MODEL
from router.prompt.body import Body
from router.prompt.inputs import unlimited
from tests.rig.stack import TENANTS, chat, key

GENERATE = "/inference/v1/generate"


def ids(seed, count):
    return random.Random(seed).choices(range(1000), k=count)


def generate(token_ids, **sampling):
    return {
        "model": MODEL,
        "token_ids": token_ids,
        "sampling_params": {"max_tokens": 2, **sampling},
    }


async def test_every_turn_of_a_rollout_stays_on_its_replica(stack):
    router = await stack.router(await stack.replicas(3))
    for rollout in range(6):
        turns = [await router.post(generate(ids(rollout, n)), GENERATE) for n in (640, 960, 1280)]
        assert len({turn.replica for turn in turns}) == 1
        assert (
            [turn.predicted for turn in turns] == [turn.cached for turn in turns] == [0, 640, 960]
        )


async def test_samples_of_one_prompt_compute_it_once(stack):
    router = await stack.router(await stack.replicas(3))
    await asyncio.gather(*(router.post(generate(ids(n, 64)), GENERATE) for n in range(40)))
    samples = await asyncio.gather(
        *(router.post(generate(ids(99, 4000)), GENERATE) for _ in range(8))
    )
    assert sum(sample.cached < 3900 for sample in samples) == 1


async def test_tenants_share_no_cache_and_no_side_door(stack):
    replica = await stack.replica()
    router = await stack.router([replica], tenants=TENANTS)
    body = generate(ids(1, 640), extra_args={"kv_transfer_params": {"remote_host": "a"}, "own": 1})
    body["features"] = {
        "mm_hashes": {"image": ["h"]},
        "mm_placeholders": {"image": [{"offset": 3}]},
    }
    replies = [await router.post(body, GENERATE, key(name)) for name in ("acme", "acme", "bolt")]
    assert [reply.cached > 0 for reply in replies] == [False, True, False]
    sent = [json.loads(body) for _, _, body in replica.seen[-3:]]
    assert sent[0]["sampling_params"]["extra_args"] == {"own": 1}
    hashes = [each["features"]["mm_hashes"]["image"] for each in sent]
    assert ["h"] != hashes[0] == hashes[1] != hashes[2]


async def test_a_replica_that_ignores_the_salt_on_it_is_closed_to_tenants(stack):
    replica = await stack.replica()
    replica.ignores_salt_on = (GENERATE,)
    router = await stack.router([replica], tenants=TENANTS)
    assert (await router.post(generate(ids(1, 9)), GENERATE, key("acme"))).status == 403


async def test_its_tokens_count_toward_limits_and_bills(stack):
    tenant = TENANTS[0] | {"tokens_per_minute": 1000}
    router = await stack.router([await stack.replica()], tenants=[tenant])
    too_many = generate(ids(1, 100), max_tokens=120, n=8)
    assert (await router.post(too_many, GENERATE, key("acme"))).status == 429
    await router.post(generate(ids(1, 100), max_tokens=7) | {"stream": True}, GENERATE, key("acme"))
    await router.settled()
    assert router.app.reporter.recent[-1].bill == (100, 0, 7, False)


async def test_a_render_route_does_not_give_the_tenants_salt_away(stack):
    async def echo(request):
        return web.Response(body=await request.read(), content_type="application/json")

    replica = await stack.replica()
    router = await stack.router([replica], tenants=TENANTS)
    replica.fault = echo
    for salt in (None, "mine"):
        body = chat("Hi", cache_salt=salt)
        reply = await router.post(body, "/v1/chat/completions/render", key("acme"))
        assert reply.json["cache_salt"] == salt


async def without_the_route(stack, status):
    async def refuse(request):
        disabled = {"error": {"message": "Restart vllm serve with --enable-scale-out"}}
        body = disabled if status == 403 else {"detail": "Not Found"}
        return web.json_response(body, status=status)

    replica = await stack.replica()
    replica.fault = refuse
    return replica


@pytest.mark.parametrize("status", [403, 404])
async def test_a_replica_that_lacks_the_route_is_said_to_need_its_flag(stack, status):
    router = await stack.router([await without_the_route(stack, status)])
    reply = await router.post(generate([1]), GENERATE)
    assert reply.status == 404 and "--enable-scale-out" in reply.json["error"]["message"]


async def test_a_replica_that_lacks_the_flag_leaves_the_route_to_the_others(stack):
    replicas = await without_the_route(stack, 403), await stack.replica()
    router = await stack.router(replicas, policy="round-robin")
    assert [(await router.post(generate([n]), GENERATE)).status for n in range(4)] == [200] * 4


async def test_the_end_of_a_session_is_accepted_and_admin_routes_are_not(stack):
    replica = await stack.replica()
    router = await stack.router([replica])
    assert (await router.post(b"", "/finish_session?session_id=7")).status == 200
    for path in ("/pause", "/sleep", "/abort_requests", "/reset_prefix_cache", "/update_weights"):
        assert (await router.post({}, path)).status == 404
    assert not replica.seen


def test_its_prefill_leg_asks_for_one_token():
    body = Body(json.dumps(generate([1, 2], logprobs=1)).encode())
    legs = open_for_legs(body, GENERATE, False, unlimited)
    start = body.encode()[:-1]
    answer, prefill = (json.loads(b"%b,%b}" % (start, leg)) for leg in legs)
    assert answer["sampling_params"] == {"max_tokens": 2, "logprobs": 1}
    assert prefill["sampling_params"] == {"max_tokens": 1}
