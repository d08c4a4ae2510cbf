"""Media through a router: its price follows the replies, and its conversation keeps its replica."""

import pytest
from aiohttp import web

from tests.rig.stack import chat


def about_an_image(name, *later):
    body = chat("", "What is in this picture?", *later)
    first = body["messages"][1]
    image = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:9/{name}.png"}}
    first["content"] = [image, {"type": "text", "text": first["content"]}]
    return body


@pytest.mark.parametrize("cost", [300, 2500])
async def test_the_load_and_the_value_of_a_hit_follow_the_replies_usage(stack, cost):
    async def answer(request):
        return web.json_response({"usage": {"prompt_tokens": cost, "completion_tokens": 1}})

    replica = await stack.replica()
    router = await stack.router([replica])
    replica.fault = answer
    for name in range(5):
        await router.post(about_an_image(name))
    first, *_, last = (record.tokens for record in router.app.reporter.recent)
    assert first == pytest.approx(1000, rel=0.1) and last == pytest.approx(cost, rel=0.1)
    later = await router.post(about_an_image(4, "A cat.", "Why?"))
    assert later.predicted == pytest.approx(cost, rel=0.15)


async def test_a_conversation_about_an_image_stays_on_a_replica_that_is_a_little_busier(stack):
    router = await stack.router(await stack.replicas(3))
    for name in range(6):
        home = (await router.post(about_an_image(name))).replica
        replica = router.app.placer.replicas[home]
        replica.add(1, 200, 200, 0)
        later = await router.post(about_an_image(name, "A cat.", "Why?"))
        replica.add(-1, -200, -200, 0)
        assert later.replica == home and later.predicted > 900
