"""`warmroute_replicas_needed`, from running routers."""

import asyncio

import pytest

from router.lab.engine.replica import MODEL
from router.lab.workloads.words import text_of
from tests.rig.stack import CHAT, chat, until

pytestmark = pytest.mark.virtual_time

HEALTH = {"interval_s": 1}


def needed(router):
    return router.metric("replicas_needed", model=MODEL)


def send(stack, router, body):
    stack.callback(asyncio.create_task(router.post(body)).cancel)


@pytest.mark.parametrize("queue", [{}, {"max_wait_s": 600}], ids=["in engines", "in the router"])
async def test_long_answers_that_wait_for_slots_need_more_replicas(stack, queue):
    replica = await stack.replica(max_num_seqs=4, step_s=0.1)
    router = await stack.router([replica], health=HEALTH, queue=queue)
    for n in range(40):
        send(stack, router, chat(n, max_tokens=3000))
    await asyncio.sleep(15)
    assert 9 < await needed(router) < 12
    wait, problem = (await router.admin("/status")).json["problems"]
    assert wait["subject"] == "simulated" and wait["search"]
    assert MODEL in str(problem) and "needs 11 replicas, and has 1" in str(problem)


@pytest.mark.parametrize("replicas", [3, 8])
async def test_the_same_prefill_needs_the_same_whatever_the_pool(stack, replicas):
    fleet = await stack.replicas(replicas, prefill_tokens_per_s=3000)
    router = await stack.router(fleet, health=HEALTH)
    for n in range(90):
        send(stack, router, chat(text_of(n, 4200), stream=True))
        await asyncio.sleep(1)
    assert await needed(router) == pytest.approx(4200 / 3000 / 0.7, rel=0.15)
    await asyncio.sleep(70)
    assert await needed(router) == 0


async def test_a_request_for_a_model_at_zero_needs_one_and_its_wait_is_counted(stack):
    config = {"queue": {"wait_for_replica_s": 600}, "models": {MODEL: {}}}
    router = await stack.router([], health=HEALTH, **config)
    assert f'replicas_needed{{model="{MODEL}"}} 0'.encode() in (await router.admin("/metrics")).body
    sent = asyncio.create_task(router.post(chat(1)))
    await asyncio.sleep(15)
    assert await needed(router) == 1
    replica = await stack.replica()
    router.config_file.write_text(
        router.config_file.read_text().replace("replicas: []", f"replicas: ['{replica.url}']")
    )
    await router.reload()
    assert (await sent).status == 200
    await until(lambda: router.metric("queue_wait_seconds_count"))
    assert await router.metric("queue_wait_seconds_sum") >= 15


async def test_a_brief_request_keeps_one_replica_and_a_probe_does_not(stack):
    replica = await stack.replica()
    router = await stack.router([replica], health=HEALTH)
    await asyncio.sleep(3.5)
    await stack.http.post(replica.url + CHAT, json=chat(1), raise_for_status=True)
    await asyncio.sleep(3)
    assert await needed(router) == 0
    await router.post(chat(1))
    await asyncio.sleep(3)
    assert await needed(router) == 1


async def test_a_pool_that_is_all_down_keeps_its_size(stack):
    replicas = await stack.replicas(3)
    router = await stack.router(replicas, health=HEALTH)
    await asyncio.sleep(2)
    for replica in replicas:
        replica.health_status = 500
    await asyncio.sleep(90)
    assert await router.metric("replicas_serving") == 0 and await needed(router) == 3
