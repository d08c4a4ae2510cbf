import asyncio
import json
import random

import aiohttp
import pytest

from router.proxy.wire.splice import Splice, count_events
from tests.rig.stack import CHAT, TENANTS, TOKEN, chat, key, open_stream

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def framed(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@pytest.fixture
def spliced(monkeypatch):
    """The reads that took the shortcut."""
    reads, pass_on = [], Splice.pass_on

    def noting(self, data):
        if taken := pass_on(self, data):
            reads.append(data)
        return taken

    monkeypatch.setattr(Splice, "pass_on", noting)
    return reads


def trickles(*events, then_cut=False):
    async def trickle(request):
        response = await open_stream(request)
        for event in events:
            await response.write(event or b"data: %b\n\n" % await request.read())
            await asyncio.sleep(0.02)
        if then_cut:
            request.transport.abort()
        return response

    return trickle


def test_only_whole_chunks_that_end_events_are_counted():
    two = framed(TOKEN) * 2
    counts = {size: n for size in range(len(two) + 1) if (n := count_events(two[:size]))}
    assert counts == {len(two) // 2: 1, len(two): 2}
    for other in (two + framed(b""), framed(b"data: {"), b"0x" + two, b"ff\r\n" + TOKEN + b"\r\n"):
        assert count_events(other) == 0


async def test_a_stream_arrives_whole_wherever_its_reads_and_chunks_are_cut(stack, spliced):
    replica = await stack.replica()
    router = await stack.router([replica])
    events = [b'data: {"n": %d, "text": "%b"}\n\n' % (n, b"x" * 7 * n) for n in range(40)]

    async def scatter(request):
        rng = random.Random((await request.json())["seed"])

        def sometimes_cut(parts):
            for part in parts:
                at = rng.randrange(1, len(part))
                yield from (part[:at], part[at:]) if rng.random() < 0.3 else (part,)

        chunks = [framed(part) for part in sometimes_cut(events)]
        for data in sometimes_cut([HEAD, *chunks, framed(b"")]):
            request.transport.write(data)
            await asyncio.sleep(rng.choice((0, 0.002, 0.002)))
        request.transport.close()
        await asyncio.Future()

    replica.fault = scatter
    for seed in range(12):
        assert (await router.post(chat(1, stream=True, seed=seed))).body == b"".join(events)
    assert spliced


async def test_usage_is_read_from_spliced_events(stack, spliced):
    replica = await stack.replica()
    router = await stack.router([replica])
    usage = b'data: {"usage": {"prompt_tokens": 77, "completion_tokens": 3}}\n\n'
    replica.fault = trickles(TOKEN, TOKEN, TOKEN, usage, b"data: [DONE]\n\n")
    await router.post(chat(1, stream=True))
    assert spliced and await router.metric("prompt_tokens_total") == 77


async def test_a_cut_after_spliced_events_ends_with_an_error(stack, spliced):
    replica = await stack.replica()
    router = await stack.router([replica])
    replica.fault = trickles(*[TOKEN] * 4, then_cut=True)
    reply = await router.post(chat(1, stream=True))
    assert spliced and reply.body.startswith(TOKEN * 4 + b'data: {"error"')


async def test_an_echo_of_the_salt_is_not_spliced(stack, spliced):
    replica = await stack.replica()
    router = await stack.router([replica], tenants=TENANTS)
    replica.fault = trickles(*[TOKEN] * 4, None)
    reply = await router.post(chat("air", stream=True), headers=key("acme"))
    salt = json.loads(replica.seen[-1][2])["cache_salt"].encode()
    assert spliced and b"echoed the request" in reply.body and salt not in reply.body


async def test_an_http_1_0_client_gets_no_chunk_framing(stack):
    replica = await stack.replica()
    router = await stack.router([replica])
    replica.fault = trickles(*[TOKEN] * 4)
    async with (
        aiohttp.ClientSession(version=aiohttp.HttpVersion10) as http,
        http.post(router.url + CHAT, json=chat(1, stream=True)) as reply,
    ):
        assert await reply.content.readexactly(4 * len(TOKEN)) == TOKEN * 4
