"""Requests for a model that is at zero replicas."""

import asyncio
import time

import pytest

from router.fleet.server import Endpoint
from router.lab.processes import free_ports, local_url
from tests.rig.sdks import Sdks
from tests.rig.stack import MODEL, TENANTS, chat, until

virtual_time = pytest.mark.virtual_time


async def test_they_wait_for_the_first_replica_and_its_canary_while_the_router_stays_ready(stack):
    (port,) = free_ports(1)
    config = {"queue": {"wait_for_replica_s": 60}, "models": {MODEL: {}}, "tenants": TENANTS}
    router = await stack.router([local_url(port)], **config)
    sdks = Sdks(stack, router.url)
    assert [model.id async for model in sdks.openai.models.list()] == [MODEL]
    calls = asyncio.gather(sdks.call("chat"), sdks.call("messages"))
    await until(lambda: router.waiting("no_replica") == 2)
    assert await router.metric("standby_requests", model=MODEL) == 2
    await stack.replica(port)
    while not calls.done():
        assert (await router.get("/health")).status == 200
        await asyncio.sleep(0.02)
    assert [reply.model for reply in await calls] == [MODEL, MODEL]
    await router.settled()


@virtual_time
async def test_a_model_that_left_long_ago_is_waited_for_and_a_misspelt_one_is_not(
    stack, monkeypatch
):
    monkeypatch.setattr("router.fleet.fleet._MISSED_FOR_S", 1)
    other, own = await stack.replica(model="other"), await stack.replica()
    router = await stack.router([other], queue={"wait_for_replica_s": 20}, health={"interval_s": 5})
    fleet = router.app.fleet
    fleet.set_endpoints("pods", [Endpoint(own.name, own.url)])
    await until(lambda: MODEL in fleet.known_models)
    fleet.set_endpoints("pods", [])
    await asyncio.sleep(2)
    began = time.monotonic()
    assert (await router.post(chat(1, model="misspelt"))).status == 404
    assert time.monotonic() < began + 1
    refused = await router.post(chat(1))
    assert refused.status == 503 and b"within 20 s" in refused.body
    assert time.monotonic() - began == pytest.approx(20, abs=2)

    waiting = asyncio.create_task(router.post(chat(1, stream=True)))
    await asyncio.sleep(16)
    fleet.set_endpoints("pods", [Endpoint(own.name, own.url)])
    served = (await waiting).body
    assert served.count(b": keep-alive") == 1 and served.endswith(b"[DONE]\n\n")


@virtual_time
async def test_a_request_that_finds_the_last_replica_just_gone_waits_too(stack):
    replica = await stack.replica()
    router = await stack.router(
        [replica], queue={"wait_for_replica_s": 20}, health={"interval_s": 5}
    )
    await replica.stop()
    assert router.state(replica) == "up"
    call = asyncio.create_task(router.post(chat(1)))
    await until(lambda: router.waiting("no_replica"))
    await stack.replica(replica.port)
    assert (await call).status == 200
    await router.settled()


@virtual_time
async def test_the_wait_is_bounded_and_ends_with_a_hang_up_or_a_shutdown(stack):
    router = await stack.router([], queue={"wait_for_replica_s": 100, "max_requests": 2})
    gone, staying = (asyncio.create_task(router.post(chat(1, model=name))) for name in "ab")
    await until(lambda: router.waiting("no_replica") == 2)
    assert await router.metric("standby_requests", model="unlisted") == 2
    assert (await router.post(chat(1))).json["error"]["code"] == "queue_full"
    gone.cancel()
    await until(lambda: router.waiting("no_replica") == 1)
    await router.app.drain()
    assert (await staying).json["error"]["code"] == "shutting_down"
    assert router.app.decider.buffers.bytes == 0
