"""What a caller with no key can cost, and how far a refused body is read."""

import asyncio
import contextlib
import json

import brotli
import pytest

from router.proxy.wire import listener
from router.proxy.wire.decoding import Decoder
from tests.rig.stack import CHAT, TENANTS, chat, key, until

BOMB = brotli.compress(bytes(64 << 20), quality=1)
FIELD = b"X-Long: %b\r\n" % (b"a" * 16_000)


@pytest.fixture
async def router(stack):
    return await stack.router(
        [await stack.replica()], tenants=TENANTS, limits={"body_bytes": 1 << 20}
    )


@pytest.fixture
def connect(stack, router):
    async def send(data, port=router.app.port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        stack.callback(lambda: writer.transport.abort())  # a writer that is let go of closes
        writer.write(data)
        return reader, writer

    return send


def head(length, more=b""):
    return b"POST %b HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n%b\r\n" % (
        CHAT.encode(),
        length,
        more,
    )


@pytest.mark.parametrize(("name", "status", "most"), [("nobody", 401, 0), ("acme", 413, 2 << 20)])
async def test_a_refusal_ends_the_decompression(router, monkeypatch, name, status, most):
    made, feed_data = [], Decoder.feed_data
    monkeypatch.setattr(Decoder, "feed_data", lambda *a: made.append(a[2]) or feed_data(*a))
    reply = await router.post(BOMB, headers=key(name) | {"Content-Encoding": "br"})
    await asyncio.sleep(0.05)
    assert reply.status == status and sum(made) <= most


@pytest.mark.parametrize("port", ["port", "admin_port"])
async def test_an_endless_body_is_answered_and_then_no_longer_read(router, connect, port):
    reader, writer = await connect(head(1 << 40), getattr(router.app, port))
    assert (await reader.readline()).split()[1] in (b"401", b"405")
    sent = 0
    with contextlib.suppress(ConnectionError):
        while sent < 100 << 20:
            writer.write(bytes(1 << 20))
            await writer.drain()
            sent += 1 << 20
    assert sent < 45 << 20  # with what the kernel's socket buffers hold


@pytest.mark.parametrize("ending", [b"", b"Content-Length: 9\r\n\r\n"], ids=["no end", "no body"])
async def test_large_headers_share_one_budget_and_others_are_served(router, connect, ending):
    start = b"POST %b HTTP/1.1\r\nHost: a\r\n" % CHAT.encode()
    for _ in range(40):
        _, writer = await connect(start + FIELD * 120 + ending)
        with contextlib.suppress(ConnectionError):
            await writer.drain()
    fit = listener.BUDGET_BYTES // (len(FIELD) * 120)
    await until(lambda: len(router.app._api.connections) <= fit, seconds=8)
    assert (await router.post(chat(1), headers=key("acme"))).status == 200


async def test_a_caller_with_a_key_may_send_as_many_headers_as_are_stated(connect):
    key_line = b"Authorization: Bearer acme-key\r\n"
    reader, _ = await connect(
        b"GET /v1/models HTTP/1.1\r\nHost: a\r\n%b%b\r\n" % (key_line, FIELD * 125)
    )
    assert b" 200 " in await reader.readline()


async def test_headers_whose_end_is_split_between_reads_are_served(connect):
    body = json.dumps(chat(1)).encode()
    request = b"\r\n\r\n" + head(len(body), b"Authorization: Bearer acme-key\r\n") + body
    end = len(request) - len(body)
    for at in (2, *range(end - 4, end + 2)):
        reader, writer = await connect(request[:at])
        await asyncio.sleep(0.01)
        writer.write(request[at:])
        assert b" 200 " in await reader.readline()


async def test_silent_connections_make_way_and_a_stream_under_way_does_not(
    router, connect, monkeypatch
):
    monkeypatch.setattr(listener, "BUDGET_BYTES", 10 * listener.CONNECTION_BYTES)
    stream = await router.http.post(
        router.url + CHAT, json=chat(1, stream=True, max_tokens=500), headers=key("acme")
    )
    silent = [await connect(b"") for _ in range(30)]
    await until(lambda: sum(not reader.at_eof() for reader, _ in silent) == 10)
    assert (await stream.read()).endswith(b"[DONE]\n\n")


async def test_a_stranger_gets_one_reply_however_many_requests_it_sends(connect):
    reader, _ = await connect(head(0) * 20)
    assert (await reader.read()).count(b"HTTP/1.1 401") == 1
