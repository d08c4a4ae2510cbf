"""One test for each thing that router/proxy/wire relies on in aiohttp's internals."""

import asyncio
import contextlib

import pytest
from aiohttp import web

from router.proxy.wire.downstream import BAD_PAYLOAD, SENT, MuteConnections, is_backed_up, send_ok
from router.proxy.wire.upstream import BROKEN, READ_BUFFER_BYTES, Connection
from tests.rig.stack import until

GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
EVENT = b"9\r\ndata: 1\n\n\r\n"


@pytest.fixture
async def upstream():
    """A connection, and the writer at its other end."""
    accepted = asyncio.Queue()
    server = await asyncio.start_server(lambda _, w: accepted.put_nowait(w), "127.0.0.1", 0)
    connection = Connection()
    address = server.sockets[0].getsockname()
    await asyncio.get_running_loop().create_connection(lambda: connection, *address)
    replica = await accepted.get()
    async with asyncio.timeout(20):
        yield connection, replica
    replica.transport.abort()
    server.close()


async def answer(upstream, reply):
    connection, replica = upstream
    replica.write(reply)
    return await connection.ask([GET], in_turns=False)


async def test_a_connection_reads_one_reply_after_another_and_skips_interim_ones(upstream):
    for interim in (b"", b"HTTP/1.1 100 Continue\r\n\r\n"):
        head, body = await answer(upstream, interim + OK + b"Content-Length: 2\r\nX-a: b\r\n\r\n{}")
        assert (head.code, head.chunked, head.headers["x-A"]) == (200, False, "b")
        assert head.raw_headers[1] == (b"X-a", b"b")
        assert await body.read() == b"{}" and upstream[0].is_reusable


@pytest.mark.parametrize("reply", [OK + b"Connection: close\r\nContent-Length: 0\r\n\r\n", CHUNKED])
async def test_a_closing_or_unfinished_connection_is_not_reusable(upstream, reply):
    await answer(upstream, reply)
    assert not upstream[0].is_reusable


async def test_a_body_with_no_framing_is_read_to_the_close_and_not_decompressed(upstream):
    _, body = await answer(upstream, OK + b"Content-Encoding: gzip\r\n\r\nas sent")
    upstream[1].close()
    assert await body.read() == b"as sent"


@pytest.mark.parametrize(
    "reply", [b"", b"nonsense\r\n\r\n", CHUNKED + b"5\r\nab", CHUNKED + b"zz\r\n"]
)
async def test_every_break_in_a_reply_raises_one_of_the_listed_errors(upstream, reply):
    asyncio.get_running_loop().call_later(0.02, upstream[1].close)
    with pytest.raises(BROKEN):
        await (await answer(upstream, reply))[1].read()


async def test_cutting_a_connection_wakes_its_reader(upstream):
    _, body = await answer(upstream, CHUNKED)
    asyncio.get_running_loop().call_soon(upstream[0].cut)
    with pytest.raises(BROKEN):
        await body.readany()


async def test_the_parser_carries_on_after_whole_chunks_that_it_never_saw(upstream):
    (connection, replica), taken = upstream, []
    _, body = await answer(upstream, CHUNKED + EVENT)
    assert await body.readany() == b"data: 1\n\n"
    connection.offer_reads_to(lambda data: not taken and not taken.append(data))
    replica.write(EVENT)
    await until(lambda: taken)
    replica.write(b"1\r\n!\r\n0\r\n\r\n")
    assert await body.read() == b"!" and connection.is_reusable


async def test_reading_pauses_while_nobody_takes_the_body_and_then_resumes(upstream):
    size = 400 * READ_BUFFER_BYTES
    _, body = await answer(upstream, OK + b"Content-Length: %d\r\n\r\n" % size + bytes(size))
    await until(lambda: not upstream[0].transport.is_reading())
    assert len(await body.read()) == size


async def test_a_large_request_is_sent_only_as_fast_as_it_is_read(upstream):
    connection, replica = upstream
    replica.transport.pause_reading()
    asking = asyncio.create_task(connection.ask([bytes(1 << 20)] * 64, in_turns=True))
    await until(lambda: connection.writing_paused)
    await asyncio.sleep(0.05)
    assert connection.transport.get_write_buffer_size() < 3 << 20
    replica.write(b"HTTP/1.1 413 No\r\nContent-Length: 0\r\n\r\n")
    assert (await asking)[0].code == 413 and not connection.is_reusable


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
