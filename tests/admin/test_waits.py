"""Requests that have not ended, in the status page's verdict and in its search."""

import asyncio

import pytest

from tests.rig.stack import TENANTS, chat, key, until
from tests.rig.status import advice, found, named, saturated, send, status

pytestmark = pytest.mark.virtual_time

HEALTH = {"interval_s": 1}


async def test_a_saturated_fleet_is_not_healthy_though_no_request_has_ended(stack):
    router, _ = await saturated(stack, health=HEALTH)
    await asyncio.sleep(40)
    shown = await status(router)
    said = " ".join(advice(shown))
    assert f"simulated {shown['queued']} requests are queued, since every replica is" in said
    assert "The longest wait is 40 s" in said
    assert shown["lately"]["requests"] == 0 and shown["lately"]["first_token_p50_ms"] < 2000
    now = shown["now"]
    assert now["first_token_p50_ms"] == pytest.approx(40_000, rel=0.03)
    assert "first_token_p50_ms" in now["first_token_at_least"]
    assert shown["history"]["first_token_p50_ms"][-2] > 35_000
    assert sum(state["requests"] for state in shown["under_way"].values()) == 32


async def test_a_queued_request_is_found_with_why_and_for_how_long(stack):
    router, _ = await saturated(stack, health=HEALTH)
    await asyncio.sleep(12)
    (story,) = await found(router, "q=job-31")
    assert (story["state"], story["queue_ms"]) == ("queued", pytest.approx(12_000, abs=300))
    assert "saturated" in story["outcome"] and "waited 12 s" in story["outcome"]
    assert "refused in 588 s" in story["why"]
    assert story["timeline"][-1]["text"] == "Queued in the router"
    answer = (await router.admin("/requests?q=Queued")).json
    assert len(answer["requests"]) + answer["more_under_way"] == router.waiting("saturated") > 20
    assert {story["state"] for story in await found(router, "")} == {"queued"}


async def test_a_held_turn_is_found_and_its_steps_agree_once_it_is_overdue(stack, no_room):
    router = await stack.router(
        [await stack.replica()], tenants=TENANTS, queue={"max_hold_s": 8}, health=HEALTH
    )
    turn = send(stack, router, chat(1, stream=True), key("bolt") | named("turn"))
    await until(lambda: router.waiting("no_room"))
    assert advice(await status(router)) == []
    await asyncio.sleep(3)
    (story,) = await found(router, "q=held+bolt")
    assert story["id"] == "turn" and "waited 3 s" in story["outcome"]
    shown = await status(router)
    (said,) = advice(shown)
    assert "simulated 1 request is held" in said and "tenant bolt" in said
    assert [(t["name"], t["waiting"]) for t in shown["tenants"]] == [("bolt", 1), ("acme", 0)]
    assert (await turn).reason == "overdue"
    (story,) = await found(router, "q=turn")
    assert story["why"].startswith("No cache had room")
    assert not any("had room" in step["text"] for step in story["timeline"])
    assert (await status(router))["under_way"] == {}


async def test_a_request_for_a_model_at_zero_is_found_before_it_can_be_read(stack):
    await (gone := await stack.replica()).stop()
    router = await stack.router([gone], False, queue={"wait_for_replica_s": 60})
    send(stack, router, chat(1, model="private-name"), named("early"))
    await asyncio.sleep(5)
    (story,) = await found(router, "q=early")
    assert story["waits_for"] == "no_replica" and "waited 5 s" in story["outcome"]
    assert b"private" not in (await router.admin("/status")).body


@pytest.mark.parametrize(
    ("stream", "sign"), [(True, "without a first token"), (False, "vLLM's own queue holds 5")]
)
async def test_a_backlog_in_the_engine_is_a_warning_that_names_the_replica(stack, stream, sign):
    replica = await stack.replica(max_num_seqs=1, step_s=0.5)
    router = await stack.router([replica], health=HEALTH)
    for n in range(6):
        send(stack, router, chat(n, stream=stream, max_tokens=200))
    await asyncio.sleep(5)
    assert not any(replica.name in text for text in advice(await status(router)))
    await asyncio.sleep(10)
    shown = await status(router)
    (said,) = [text for text in advice(shown) if replica.name in text]
    assert sign in said and (shown["queued"], shown["engine_queued"]) == (0, 5)


async def test_an_engine_queue_that_moves_is_no_warning(stack):
    replica = await stack.replica(max_num_seqs=1, step_s=0.5)
    router = await stack.router([replica], health=HEALTH)

    async def user():
        for _ in range(10):
            await router.post(chat("a"))

    users = asyncio.gather(*(user() for _ in range(4)))
    await asyncio.sleep(16)
    shown = await status(router)
    assert shown["engine_queued"] and not any(replica.name in text for text in advice(shown))
    await users


async def test_a_long_answer_is_no_warning_and_its_first_token_counts_once_when_it_comes(stack):
    router = await stack.router([await stack.replica(step_s=1)], health=HEALTH)
    answers = [send(stack, router, chat(1, stream=s, max_tokens=30)) for s in (True, False)]
    await asyncio.sleep(5)
    assert (await status(router))["now"]["first_token_p50_ms"] < 2100
    await asyncio.sleep(20)
    assert advice(await status(router)) == [] and len(await found(router, "q=running")) == 2
    await asyncio.gather(*answers)
    assert (await status(router))["now"]["first_token_p50_ms"] is None


async def test_slow_first_tokens_are_a_warning_after_they_have_come(stack):
    replica = await stack.replica(prefill_tokens_per_s=16)
    router = await stack.router([replica], health=HEALTH)
    await router.post(chat(1, stream=True))
    said = " ".join(advice(await status(router)))
    assert f"took over 10 s, on replica {replica.name}" in said


async def test_clients_that_give_up_waiting_are_a_warning(stack):
    router = await stack.router([await stack.replica(step_s=8)], health=HEALTH)
    clients = [send(stack, router, chat(n, stream=True)) for n in range(4)]
    await asyncio.sleep(3)
    for client in clients:
        client.cancel()
    await until(lambda: not router.app.decider.limits.in_flight)
    assert any("simulated In the last minute, 4 clients" in t for t in advice(await status(router)))
    assert len(await found(router, "q=hung+up")) == 4


async def test_a_tenant_with_too_many_in_flight_is_named_with_that_limit(stack):
    replica = await stack.replica()
    tenants = [TENANTS[0] | {"max_in_flight": 1}]
    router = await stack.router([replica], tenants=tenants, health=HEALTH)
    send(stack, router, chat(1, max_tokens=999), key("acme"))
    await until(lambda: router.app.decider.limits.in_flight)
    assert (await router.post(chat(2), headers=key("acme"))).status == 429
    (said,) = advice(await status(router))
    assert "Tenant acme" in said and "its limit of 1 request in flight" in said
