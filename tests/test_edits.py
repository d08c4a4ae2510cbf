"""Changes to the config of a running router."""

import asyncio
from dataclasses import replace

import openai
import pytest
import yaml

from router.tenancy import roster, watcher
from tests.rig.sdks import Sdks
from tests.rig.stack import MODEL, SECRET, TENANTS, chat, key, until


@pytest.fixture(autouse=True)
def read_in_this_process(monkeypatch):
    monkeypatch.setattr(watcher, "read_in_child", roster.read)


async def edit(router, **changes):
    config = yaml.safe_load(router.config_file.read_text()) | changes
    router.config_file.write_text(yaml.safe_dump(config))
    await router.reload()


async def test_replicas_are_swapped_under_load_with_no_request_lost(stack):
    async def call_on():
        while new.name not in replicas or old.name in router.app.fleet.servers:
            reply = await router.post(chat("air"), headers=key("acme"))
            assert reply.status == 200
            replicas.add(reply.replica)

    old, new, replicas = await stack.replica(), await stack.replica(), set()
    router = await stack.router([old], tenants=TENANTS)
    stream = await Sdks(stack, router.url).call("chat", tokens=300, stream=True)
    await asyncio.wait_for(asyncio.gather(call_on(), edit(router, replicas=[new.url])), 60)
    assert [chunk async for chunk in stream][-1].choices[0].finish_reason == "length"

    assert (await router.post(chat(1), headers=key("acme"))).predicted == 0
    await edit(router, replicas=[{"url": new.url, "weight": 2}])
    await until(lambda: router.app.placer.replicas[new.name].weight == 2)
    assert (await router.post(chat(1), headers=key("acme"))).predicted > 0


async def test_a_drained_replica_finishes_its_work_keeps_its_responses_and_comes_back_warm(
    stack, caplog
):
    fleet = await stack.replicas(2)
    router = await stack.router(fleet)
    sdks, body = Sdks(stack, router.url), {"input": chat(1)["messages"], "max_output_tokens": 1}
    first = await router.post(body, "/v1/responses")
    (home,) = [replica for replica in fleet if replica.name == first.replica]
    stream = await sdks.openai.responses.create(**body | {"max_output_tokens": 200}, stream=True)
    await edit(router, drain=[home.url, "nobody"])
    assert router.state(home) == "drained" and "no replica is named nobody" in caplog.text
    assert home.name not in [(await router.post(chat(n))).replica for n in range(2, 10)]
    assert [event async for event in stream][-1].type == "response.completed"
    assert (await sdks.openai.responses.retrieve(first.json["id"])).status == "completed"

    await edit(router, drain=[replica.name for replica in fleet])
    with pytest.raises(openai.InternalServerError, match="they are drained"):
        await sdks.call("chat")
    assert (await router.get("/health")).status == 503
    await edit(router, drain=[])
    back = await router.post(chat(1))
    assert back.replica == home.name and back.cached > 0


async def test_aliases_limits_and_the_secret_change_and_what_cannot_is_named(stack, caplog):
    router = await stack.router([await stack.replica()], tenants=TENANTS)
    sdks, files = Sdks(stack, router.url), router.app.watcher
    stored = await sdks.call("responses")
    limited = [TENANTS[0], TENANTS[1] | {"requests_per_minute": 1}]
    await edit(router, aliases={"chat": MODEL}, tenants=limited, limits={"body_bytes": 5000})
    assert (await sdks.call("chat", model="chat")).model == MODEL
    assert [(await router.post(chat(1), headers=key("bolt"))).status for _ in "12"] == [200, 429]
    assert (await router.post(chat("a" * 5000), headers=key("acme"))).status == 413
    assert await router.metric("config_stale") == 0

    for changes, named in (
        ({"aliases": {"chat": "a", "a": "chat"}}, "a -> chat -> a is a loop"),
        (
            {"aliases": {"chat": MODEL}, "port": 1, "queue": {"backlog_s": 1}},
            "port, queue.backlog_s: only a restart",
        ),
        ({"replicas": []}, "replicas: none would be left"),
        (
            {"salt_secret": "x" * 32},
            "salt_secret: the file does not count, since it is also set by WARMROUTE_SALT",
        ),
    ):
        await edit(router, **changes)
        assert named in router.app.edits.problem and named in caplog.text
        assert await router.metric("config_stale") == 1 and await sdks.call("chat", model="chat")

    files._source = replace(files._source, env={})  # so that the file's secret counts
    await edit(router, previous_salt_secret=SECRET)
    following = await sdks.call("responses", previous_response_id=stored.id)
    await edit(router, previous_salt_secret=None)
    assert await sdks.openai.responses.retrieve(following.id)
    with pytest.raises(openai.NotFoundError):
        await sdks.openai.responses.retrieve(stored.id)
    assert SECRET not in caplog.text and "x" * 32 not in caplog.text


async def test_a_signal_reloads_without_waiting_for_the_next_poll(stack, monkeypatch):
    monkeypatch.setattr(watcher, "POLL_S", 3600)
    router = await stack.router([], ready=False)
    router.config_file.write_text(router.config_file.read_text() + "aliases: {a: b}")
    router.app.watcher.ask_for_reload()
    await until(lambda: router.app.tenants.aliases)
