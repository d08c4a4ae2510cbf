"""The hold in running routers."""

import asyncio
import time

import openai
import pytest

from router.decision import patience
from router.lab.engine.replica import MODEL
from router.lab.workloads.words import text_of
from tests.rig.stack import CHAT, until

pytestmark = pytest.mark.usefixtures("long_pauses")

AGENTS = 8  # of 1,000 tokens each, for a cache of 4,096


def request_for(path, agent, turn, words=1000):
    texts = [text_of(agent, words), *["one", "two"] * turn]
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    fields = {
        "/v1/completions": {"prompt": " ".join([texts[0], text_of(0, words // 25), *texts[1:]])},
        "/v1/responses": {"input": messages},
    }.get(path, {"messages": messages})
    return {"model": MODEL, "max_tokens": 1, "max_output_tokens": 1, **fields}


async def routers_for(stack, count=1, **config):
    replica = await stack.replica(cache_tokens=4096)
    return [await stack.router([replica], **config) for _ in range(count)]


async def crowd(routers, path=CHAT, headers=None):
    """Agents take turns at the routers until one is held. Gives that one's number, turn and task."""

    def held():
        return sum(router.waiting("no_room") for router in routers)

    for turn in range(6):
        for agent in range(AGENTS):
            router = routers[(turn + agent) % len(routers)]
            sent = asyncio.create_task(router.post(request_for(path, agent, turn), path, headers))
            await until(lambda sent=sent: sent.done() or held())
            if held():
                return agent, turn, sent
            assert sent.result().status == 200
        await asyncio.sleep(0.1)  # for a scrape
    return None


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/messages", "/v1/responses"])
async def test_agents_are_recognised_and_a_held_turn_is_served_before_the_router_exits(stack, path):
    (router,) = await routers_for(stack)
    *_, sent = await crowd([router], path)
    assert await router.metric("conversations_held") == 1
    assert await router.metric("conversations_running") >= 3
    assert await router.metric("cache_pressure") > 1
    await until(lambda: router.app.scaling.by_model()[MODEL][1] > 1.25)
    assert (await router.post(request_for(path, "short", 0, 20), path)).status == 200
    await router.app.drain()
    assert (await sent).status == 200 and await router.metric("hold_seconds_count") == 1


async def test_a_hold_ends_within_the_timeout_that_an_sdk_states(stack):
    (router,) = await routers_for(stack)
    agent, turn, sent = await crowd([router])
    sent.cancel()
    await until(lambda: not router.waiting("no_room"))
    async with openai.AsyncOpenAI(
        base_url=f"{router.url}/v1", api_key="-", timeout=3, max_retries=0
    ) as sdk:
        messages = request_for(CHAT, agent, turn)["messages"]
        reply = await sdk.chat.completions.with_raw_response.create(model=MODEL, messages=messages)
    assert reply.headers["X-Warmroute-Reason"] == "overdue"
    assert await router.metric("hold_seconds_sum") > 1
    await router.settled()


@pytest.mark.parametrize("config", [{"queue": {"max_hold_s": 0}}, {"policy": "least-load"}])
async def test_holding_can_be_turned_off(stack, config):
    assert await crowd(await routers_for(stack, **config)) is None


async def test_routers_follow_each_others_turns_and_forget_those_of_one_that_left(stack, redis):
    routers = await routers_for(stack, 2, redis=redis.url)
    await until(lambda: all(len(router.app.sharing.peers) for router in routers))
    *_, sent = await crowd(routers)
    _, other = sorted(routers, key=lambda router: -router.waiting("no_room"))
    await until(lambda: other.app.scheduler.waiting(MODEL) == 1)
    other.app.scheduler.observe(*other.app.fleet.server_of, None, 0, time.monotonic())
    with_the_held_turn = await other.metric("cache_pressure")
    other.app.sharing.peers.expire(float("inf"))
    other.app.scheduler.observe(*other.app.fleet.server_of, None, 0, time.monotonic())
    assert 0.5 < other.app.scheduler.highest_pressure < with_the_held_turn
    sent.cancel()


@pytest.mark.parametrize("text", ["NOT_GIVEN", "", "nan", "inf", "-1", "0"])
def test_a_timeout_that_is_no_limit_is_no_evidence(text):
    assert patience.client_timeout_s({"x-stainless-read-timeout": text}) is None
