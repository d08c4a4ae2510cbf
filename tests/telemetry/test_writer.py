"""An output that is slow, full or gone costs lines, and never a request."""

import asyncio
import os
import re

import pytest

from router.lab import processes
from router.telemetry import writer
from router.telemetry.writer import DROPPED_LINES, BackgroundWriter
from tests.rig.stack import CHAT, chat, until

LINE = "x" * 99 + "\n"


@pytest.mark.parametrize("blocking", [True, False])
def test_each_line_arrives_whole_or_is_counted(blocking):
    reading, writing = os.pipe()
    os.set_blocking(writing, blocking)
    file = BackgroundWriter(writing, "pipe")
    for _ in range(30_000):
        file.write(LINE)
    file.close(wait_s=0)
    with open(reading) as pipe:
        lines = pipe.readlines()
    assert set(lines) == {LINE} and len(lines) == 30_000 - DROPPED_LINES.pop(("pipe",)) < 25_000


async def test_a_router_whose_log_nobody_reads_serves_on_and_obeys_sigterm(stack):
    async def dropped_after_more_lines():
        for _ in range(200):
            async with stack.http.get(f"{router.url}/none", headers={"X-Request-Id": "x" * 128}):
                pass
        async with stack.http.get(f"{router.admin_url}/metrics") as reply:
            return re.search(r'dropped_lines_total{output="log"} [1-9]', await reply.text())

    reading, writing = os.pipe()
    stack.enter_context(open(reading, "rb"))  # noqa: SIM115
    log = stack.enter_context(open(writing, "wb"))  # noqa: SIM115
    starting = processes.router([(await stack.replica()).url], "--log-level", "info", log=log)
    router = await asyncio.to_thread(stack.enter_context, starting)
    async with asyncio.timeout(90):
        await until(dropped_after_more_lines, seconds=90)
    async with stack.http.post(router.url + CHAT, json=chat(1)) as reply:
        assert reply.status == 200
    router.process.terminate()
    assert await asyncio.to_thread(router.process.wait, 30) == 0


async def test_a_trace_whose_disk_hangs_holds_up_no_request(stack, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_WAITING_BYTES", 500)
    os.mkfifo(trace := tmp_path / "trace")
    pipe = os.open(trace, os.O_RDWR | os.O_NONBLOCK)
    os.write(pipe, bytes(1 << 22))  # fills it
    router = await stack.router([await stack.replica()], record_trace=str(trace))
    stack.callback(os.close, pipe)
    before = await router.metric("dropped_lines_total", output="trace")
    assert {(await router.post(chat(n))).status for n in range(20)} == {200}
    assert await router.metric("dropped_lines_total", output="trace") > before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
async def test_a_full_disk_ends_the_trace_and_says_so(stack, caplog):
    router = await stack.router([await stack.replica()], record_trace="/dev/full")

    async def has_ended():
        assert (await router.post(chat(1))).status == 200
        return "no longer recorded: No space left on device" in caplog.text

    await until(has_ended)
