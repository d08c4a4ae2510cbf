import asyncio

import pytest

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
        assert (head.code, head.chunked, head.headers[b"x-a"]) == (200, False, b"b")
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
    asyncio.get_running_loop().call_soon(upstream[0].abort)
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


@pytest.mark.parametrize("extra", [b"nonsense", OK + b"Content-Length: 2\r\n\r\n[]"])
async def test_bytes_after_a_reply_are_not_part_of_it_and_end_the_connection(upstream, extra):
    _, body = await answer(upstream, OK + b"Content-Length: 2\r\n\r\n{}" + extra)
    assert await body.read() == b"{}" and not upstream[0].is_reusable


async def test_trailers_are_not_taken_for_headers_of_this_reply_or_the_next(upstream):
    for _ in range(2):
        head, body = await answer(upstream, CHUNKED + b"0\r\nX-Late: 1\r\n\r\n")
        assert await body.read() == b"" and list(head.headers) == [b"transfer-encoding"]


async def test_a_head_with_no_end_is_given_up(upstream):
    with pytest.raises(BROKEN, match="no end"):
        await answer(upstream, OK + b"X-A: " + b"a" * (2 << 20))
