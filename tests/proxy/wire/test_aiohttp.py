"""One test for each thing that router/proxy/wire relies on in aiohttp's internals."""

import asyncio
import contextlib

import pytest
from aiohttp import web

from router.proxy.wire.downstream import BAD_PAYLOAD, SENT, MuteConnections, is_backed_up, send_ok
from tests.rig.stack import until

GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\n"


@contextlib.asynccontextmanager
async def downstream(handler):
    server = web.Server(handler, handler_cancellation=True)
    runner = web.ServerRunner(server, shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    reader, writer = await asyncio.open_connection(*runner.addresses[0])
    async with asyncio.timeout(20):
        yield server, reader, writer
    writer.transport.abort()
    await runner.cleanup()


async def test_aiohttp_adds_nothing_to_a_reply_that_we_wrote_and_keeps_the_connection():
    async def handler(request):
        assert send_ok(request, b"A: b\r\n", b"{}")
        return SENT

    async with downstream(handler) as (_, reader, writer):
        for _ in range(2):
            writer.write(GET)
            assert await reader.readuntil(b"{}") == OK + b"A: b\r\nContent-Length: 2\r\n\r\n{}"


async def test_a_client_that_stops_reading_is_seen_to_be_backed_up():
    seen = []

    async def handler(request):
        seen.append(is_backed_up(request))
        request.transport.write(bytes(32 << 20))
        seen.extend([is_backed_up(request), send_ok(request, b"", b"")])
        return SENT

    async with downstream(handler) as (_, _, writer):
        writer.write(GET)
        assert await until(lambda: seen) == [False, True, False]


async def test_a_body_that_belies_its_encoding_raises_one_of_the_listed_errors():
    async def handler(request):
        with pytest.raises(BAD_PAYLOAD):
            await request.content.read()
        return web.Response(status=400)

    async with downstream(handler) as (_, reader, writer):
        writer.write(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Encoding: gzip\r\n")
        writer.write(b"Content-Length: 20\r\n\r\n" + b"not gzip, not at all")
        assert b" 400 " in await reader.readline()


async def test_a_mute_connection_is_closed_and_one_that_has_spoken_is_kept():
    mute = MuteConnections(0.1)

    async def handler(request):
        mute.heard_from(request)
        return web.Response()

    async with downstream(handler) as (server, reader, writer):
        writer.write(GET)
        await reader.readuntil(b"\r\n\r\n")
        silent, its_writer = await asyncio.open_connection(*writer.get_extra_info("peername"))
        sweeping = asyncio.create_task(mute.run(server))
        assert await silent.read() == b""
        writer.write(GET)
        assert (await reader.readline()) == OK
        sweeping.cancel()
        its_writer.close()
