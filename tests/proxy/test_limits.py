"""Overload, and input that is too big, too slow or too costly."""

import asyncio
import json

import pytest

from router.lab.workloads.words import text_of
from tests.rig.stack import CHAT, TENANTS, TOKEN, chat, key, open_stream, until

BIG = 3000  # tokens; one such request saturates a replica
# The canary shows the router how fast this replica prefills, which would deepen its backlog.
UNHURRIED = {"backlog_s": 0, "max_wait_s": 60}


class Gate:
    """A replica that gives a first token only when told to."""

    def __init__(self):
        self.tokens = asyncio.Semaphore(0)

    async def __call__(self, request):
        await self.tokens.acquire()
        response = await open_stream(request)
        await response.write(TOKEN)
        return response


async def saturated(stack, **config):
    replica = await stack.replica()
    router = await stack.router([replica], **config)
    replica.fault = Gate()
    replica.seen.clear()

    def send(seed, tenant="acme"):
        body = chat(text_of(seed, BIG), stream=True, user=str(seed))
        return asyncio.create_task(router.post(body, headers=key(tenant)))

    first = send("first")
    await until(lambda: replica.seen)
    stack.callback(first.cancel)
    return replica, router, send


async def test_below_saturation_nothing_is_queued(stack):
    router = await stack.router(await stack.replicas(2))
    for n in range(10):
        await router.post(chat(text_of(n, BIG), stream=True))
    assert await router.metric("queue_wait_seconds_count") == 0


async def test_a_quiet_tenant_passes_a_flood(stack):
    replica, router, send = await saturated(stack, tenants=TENANTS, queue=UNHURRIED)
    calls = [send(n) for n in range(10)]
    await until(lambda: len(router.app.scheduler.queue) == 10)
    calls.append(send("quiet", "bolt"))
    await until(lambda: len(router.app.scheduler.queue) == 11)
    for _ in range(12):
        replica.fault.tokens.release()
    assert {reply.status for reply in await asyncio.gather(*calls)} == {200}
    assert [json.loads(seen[2])["user"] for seen in replica.seen].index("quiet") <= 2
    await router.settled()


async def test_a_full_queue_is_429_and_a_long_wait_503(stack):
    _, _, send = await saturated(stack, queue={"max_requests": 2, "max_wait_s": 1})
    replies = await asyncio.gather(*map(send, range(3)))
    assert sorted(reply.status for reply in replies) == [429, 503, 503]
    assert all(reply.headers["Retry-After"] for reply in replies)


async def test_a_waiting_client_that_hangs_up_leaves_the_queue(stack):
    replica, router, send = await saturated(stack, queue={"max_wait_s": 60})
    call = send(1)
    await until(lambda: router.metric("queue_requests"))
    assert await router.metric("queued_work_seconds") == pytest.approx(2 * BIG / 20_000, rel=0.02)
    call.cancel()
    await until(lambda: not router.app.scheduler.queue)
    replica.fault.tokens.release()
    await router.settled()
    assert len(replica.seen) == 1


async def test_the_replica_is_chosen_at_release(stack):
    replicas = await stack.replicas(2)
    router = await stack.router(replicas, queue={"max_wait_s": 60})
    for replica in replicas:
        replica.fault = Gate()
    calls = [asyncio.create_task(router.post(chat(text_of(n, BIG), stream=True))) for n in range(3)]
    await until(lambda: len(router.app.scheduler.queue) == 1)
    replicas[1].fault.tokens.release()
    await until(lambda: len(replicas[1].seen) == 2)
    for call in calls:
        call.cancel()


async def test_a_tenants_limit_in_flight_is_its_own(stack):
    replica, _, send = await saturated(
        stack, tenants=[{**TENANTS[0], "max_in_flight": 1}, TENANTS[1]]
    )
    assert (await send(1)).json["error"]["code"] == "tenant_limit"
    replica.fault.tokens.release()
    replica.fault.tokens.release()
    assert (await send(2, "bolt")).status == 200


async def start_upload(router, length, data=b"", extra=""):
    reader, writer = await asyncio.open_connection("127.0.0.1", router.app.port)
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n{extra}\r\n"
    writer.write(head.encode() + data)
    return reader, writer


@pytest.mark.parametrize(
    ("config", "length", "extra", "status"),
    [
        ({"timeouts": {"upload_s": 0.2}}, 100, "", 408),
        ({}, 65 << 20, "", 413),
        ({"tenants": TENANTS}, 100, "Expect: 100-continue\r\n", 401),
        ({}, 100, "Expect: 100-continue\r\n", 100),
        ({}, 100, f"X-Long: {'a' * 20_000}\r\n", 400),
    ],
    ids=["slow upload", "declared too large", "no key", "go ahead", "long header"],
)
async def test_the_answer_does_not_wait_for_the_body(stack, config, length, extra, status):
    router = await stack.router([await stack.replica()], **config)
    reader, writer = await start_upload(router, length, extra=extra)
    async with asyncio.timeout(10):
        assert int((await reader.readline()).split()[1]) == status
    writer.close()


async def test_headers_that_never_end_do_not_hold_a_connection(stack):
    router = await stack.router([await stack.replica()], timeouts={"upload_s": 0.3})
    reader, writer = await asyncio.open_connection("127.0.0.1", router.app.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nHost:")
    async with asyncio.timeout(10):
        assert await reader.read() == b""
    writer.close()


async def test_the_total_of_buffered_bodies_is_bounded(stack):
    limits = {"body_bytes": 100_000, "buffered_bytes": 100_000}
    router = await stack.router([await stack.replica()], limits=limits)
    _, writer = await start_upload(router, 100_000, b" " * 99_900)
    await until(lambda: router.app.decider.buffers.bytes == 99_900)
    assert (await router.post(chat(1))).json["error"]["code"] == "buffers_full"
    writer.close()
    await router.settled()
    assert (await router.post(chat(1))).status == 200


async def test_deep_nesting_is_400_and_500_levels_pass(stack):
    router = await stack.router([await stack.replica()])
    for depth, status in ((500, 200), (50_000, 400), (500_000, 400)):
        body = json.dumps(chat(1))[:-1] + ',"x":' + "[" * depth + "]" * depth + "}"
        assert (await router.post(body.encode())).status == status


@pytest.mark.parametrize("gap_s", [0, 0.001], ids=["at once", "a chunk in each read"])
async def test_a_slow_reader_holds_the_replica_back_and_is_dropped_in_the_end(stack, gap_s):
    written = 0

    async def flood(request):
        nonlocal written
        response = await open_stream(request)
        while written < 200 << 20:
            await response.write(TOKEN * 500)
            written += len(TOKEN) * 500
            await asyncio.sleep(gap_s)
        return response

    replica = await stack.replica()
    router = await stack.router([replica], timeouts={"silence_s": 0.7})
    replica.fault = flood
    body = json.dumps(chat(1, stream=True)).encode()
    _, writer = await start_upload(router, len(body), body)
    await until(lambda: written)
    await router.settled()
    assert written < 40 << 20  # what the kernel's socket buffers hold
    assert router.state(replica) == "up"
    writer.close()
