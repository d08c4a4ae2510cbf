"""One test for each thing that router/proxy/wire relies on in aiohttp's internals."""

import asyncio
import contextlib

import pytest
from aiohttp import web

from router.proxy.wire.decoding import Decoder
from router.proxy.wire.downstream import SENT, is_backed_up, send_ok
from router.proxy.wire.listener import Listener, vouch_for
from tests.rig.packers import PACKERS
from tests.rig.stack import until

GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\n"


@contextlib.asynccontextmanager
async def downstream(handler, timeout_s=60):
    def vouched(request):
        vouch_for(request)
        return handler(request)

    listener = Listener(vouched, 1024, 1024, timeout_s)
    reader, writer = await asyncio.open_connection("127.0.0.1", await listener.open("127.0.0.1", 0))
    sweeping = asyncio.create_task(listener.run())
    async with asyncio.timeout(20):
        yield reader, writer
    writer.transport.abort()
    sweeping.cancel()
    await listener.close(0.01)


async def test_aiohttp_adds_nothing_to_a_reply_that_we_wrote_and_keeps_the_connection():
    async def handler(request):
        assert send_ok(request, b"A: b\r\n", b"{}")
        return SENT

    async with downstream(handler) as (reader, writer):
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

    async with downstream(handler) as (_, writer):
        writer.write(GET)
        assert await until(lambda: seen) == [False, True, False]


@pytest.mark.parametrize("encoding", PACKERS)
def test_a_bomb_is_decompressed_in_pieces_and_only_as_far_as_it_is_asked_for(encoding):
    sizes = list(map(len, Decoder(encoding.split()[0]).pieces(PACKERS[encoding](bytes(8 << 20)))))
    assert sum(sizes) == 8 << 20 and max(sizes) <= 1 << 20


async def test_a_mute_connection_is_closed_and_one_that_is_vouched_for_is_kept():
    async def handler(request):
        return web.Response()

    async with downstream(handler, timeout_s=0.1) as (reader, writer):
        writer.write(GET)
        await reader.readuntil(b"\r\n\r\n")
        silent, its_writer = await asyncio.open_connection(*writer.get_extra_info("peername"))
        assert await silent.read() == b""
        writer.write(GET)
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(OK)
        writer.write(GET[:-2])
        assert await reader.read() == b""
        its_writer.close()
