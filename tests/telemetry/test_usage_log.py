import asyncio
import json
import os
import signal
import subprocess
import sys

import pytest

from router.config.base import ConfigError
from router.lab.processes import free_ports, local_url
from router.telemetry import usage_log
from router.telemetry.record import Record
from router.telemetry.usage_log import UsageLog
from tests.rig.sdks import APIS, Sdks
from tests.rig.stack import CHAT, TENANTS, chat, key, until


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(usage_log, "BATCH_GAP_S", 0.005)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "usage.jsonl"


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def write(log, numbers):
    for number in numbers:
        log.write(Record(str(number), 0))


def ids(*files):
    return [int(line["id"]) for file in files for line in lines(file)]


async def test_every_request_has_one_line_and_the_engines_counts(stack, file):
    replica = await stack.replica()
    tenants = [{"name": "acme", "api_keys": [{"key": "acme-key", "user": "ann"}]}, TENANTS[1]]
    router = await stack.router([replica], tenants=tenants, usage_log=str(file))
    sdks, counters = Sdks(stack, router.url), replica.ranks[0]._counters
    before = dict(counters)
    for api in APIS:
        reply = await sdks.call(api, "air " * 100, 7)
        chunks = [chunk async for chunk in await sdks.call(api, "air " * 100, 30, stream=True)]
        if api in ("chat", "completions"):
            assert all(chunk.choices and chunk.usage is None for chunk in chunks)
        if api == "responses":
            await sdks.openai.responses.retrieve(reply.id)
    asked = await sdks.call("chat", stream=True, stream_options={"include_usage": True})
    assert [chunk async for chunk in asked][-1].usage.completion_tokens == 1
    used = {name: counters[name] - before[name] for name in before}
    abandoned = await sdks.call("chat", tokens=5000, stream=True)
    for _ in range(10):
        await anext(abandoned)
    await abandoned.close()
    await router.settled()
    await router.post(chat(1, user="b\ud800b"), headers=key("bolt"))
    await router.post(chat(1), headers=key("nobody"))
    await router.stop()

    *served, hung_up, bolts, refused = lines(file)
    outcomes = [(s["tenant"], s["user"], s["status"], s["estimated"]) for s in served]
    assert outcomes == [("acme", "ann", 200, False)] * 10
    assert [sum(line[f"{kind}_tokens"] for line in served) for kind in ("prompt", "cached", "output")] == [
        used[f"{name}_total"] for name in ("prompt_tokens", "prefix_cache_hits", "generation_tokens")
    ]  # fmt: skip
    assert (hung_up["status"], hung_up["estimated"]) == (499, True)
    assert hung_up["prompt_tokens"] > 0 and 0 < hung_up["output_tokens"] < 5000
    assert (bolts["user"], bolts["model"], bolts["version"]) == ("b?b", "simulated", 1)
    assert (refused["status"], refused["tenant"], refused["prompt_tokens"]) == (401, "", 0)
    counted = router.app.metrics.output_tokens["simulated", "acme"]
    assert counted == used["generation_tokens_total"] + hung_up["output_tokens"]


def test_a_line_has_the_causes_of_its_misses_only_if_there_are_any(file):
    log = UsageLog(file)
    log.write(Record("0", 0, missed=(("evicted", 64), ("new", 9), ("moved", 0), ("evicted", 1))))
    write(log, [1])
    log.close()
    assert [line.get("missed") for line in lines(file)] == [{"evicted": 65, "new": 9}, None]


async def test_sighup_reloads_and_sigterm_loses_no_line(stack, tmp_path):
    replica = await stack.replica(root="/nowhere")
    (config := tmp_path / "c.yaml").write_text("shutdown: {deadline_s: 0}")
    ports = free_ports(2)
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "router", "serve", "--replica", replica.url, "--usage-log", "-"),
        *("--port", str(ports[0]), "--admin-port", str(ports[1]), "--config", config),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    stack.callback(lambda: process.returncode is None and process.kill())

    async def logs(text):
        while text not in (line := await process.stderr.readline()):
            assert line

    await logs(b"is up")
    config.write_text("shutdown: {deadline_s: 0}\naliases: {chat: simulated}")
    process.send_signal(signal.SIGHUP)
    await logs(b"changes to aliases")
    url = local_url(ports[0]) + CHAT
    async with stack.http.post(url, json=chat(1, stream=True, max_tokens=60_000)) as cut:
        await cut.content.readany()
        async with stack.http.post(url, json=chat(1, model="chat")) as whole:
            assert whole.status == 200
        process.send_signal(signal.SIGTERM)
        assert b"stream_cut" in await cut.read()
    written = [json.loads(line) for line in (await process.communicate())[0].splitlines()]
    assert process.returncode == 0 and written[0]["alias"] == "chat"
    assert [(line["status"], line["estimated"]) for line in written] == [(200, False), (502, True)]


@pytest.mark.parametrize("how", ["rename", "copytruncate"])
async def test_it_follows_rotation(file, how):
    log, old = UsageLog(file), file.with_suffix(".1")
    write(log, range(3))
    await until(lambda: file.stat().st_size and not log.waiting)
    if how == "rename":
        file.rename(old)
    else:
        old.write_bytes(file.read_bytes())
        os.truncate(file, 0)
    write(log, range(3, 6))
    log.close()
    assert (ids(old), ids(file)) == ([0, 1, 2], [3, 4, 5])


async def test_a_full_disk_is_loud_and_serving_goes_on(stack, caplog):
    router = await stack.router([await stack.replica()], usage_log="/dev/full")
    assert (await Sdks(stack, router.url).call("chat")).choices
    await until(lambda: "cannot write /dev/full: No space left on device" in caplog.text)
    assert await router.metric("usage_log_failing") == 1
    await router.stop()
    assert "1 lines are LOST at exit" in caplog.text and router.app.usage_log.lost == 1


@pytest.mark.parametrize("is_rotated", [False, True])
async def test_lines_wait_out_a_full_disk_and_none_is_torn_or_doubled(
    file, monkeypatch, is_rotated
):
    def write_what_fits(descriptor, data):
        if os.path.samestat(os.fstat(descriptor), full) and room[0] is not None:
            if not room[0]:
                raise OSError(28, "No space left on device")
            data, room[0] = data[: room[0]], max(0, room[0] - len(data))
        return really_write(descriptor, data)

    log, room, really_write = UsageLog(file), [300], os.write
    full = file.stat()
    monkeypatch.setattr(os, "write", write_what_fits)
    write(log, range(5))
    await until(lambda: "No space" in log.problem)
    assert log.waiting == 4
    if is_rotated:
        file.rename(file.with_suffix(".1"))
    else:
        room[0] = None
    await until(lambda: not log.problem)
    log.close()
    assert (ids(file), log.lost) == (list(range(is_rotated, 5)), 0)


async def test_routers_that_share_a_file_lose_nothing_to_a_disk_that_fills_within_a_line(
    file, monkeypatch
):
    def write_what_fits(descriptor, data):
        if descriptor == first._descriptor and (data := data[: room - file.stat().st_size]) == b"":
            raise OSError(28, "No space left on device")
        return really_write(descriptor, data)

    first, second, room, really_write = UsageLog(file), UsageLog(file), 300, os.write
    monkeypatch.setattr(os, "write", write_what_fits)
    write(first, range(3))
    await until(lambda: "No space" in first.problem)
    write(second, range(3, 6))
    second.close()
    room = 1 << 20
    first.close()
    assert sorted(ids(file)) == list(range(6))


def test_memory_for_waiting_lines_is_bounded_and_the_loss_is_counted(monkeypatch):
    monkeypatch.setattr(usage_log, "BATCH_GAP_S", 60)
    monkeypatch.setattr(usage_log, "MAX_WAITING_LINES", 3)
    log = UsageLog("/dev/null")
    write(log, range(5))
    assert (log.waiting, log.lost) == (3, 2)
    log.close()


async def test_a_pipe_that_nobody_reads_is_a_problem_and_holds_nothing_up(file, monkeypatch):
    monkeypatch.setattr(usage_log, "STALLED_AFTER_S", 0.05)
    os.mkfifo(file)
    with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        log = UsageLog(file)
        write(log, range(1000))
        await until(lambda: "takes no more data" in log.problem)
        os.set_blocking(reader.fileno(), True)
        read = asyncio.get_running_loop().run_in_executor(None, reader.read)
        log.close()
        assert len((await read).splitlines()) == 1000


def test_a_line_that_a_crash_tore_does_not_spoil_the_next(file):
    file.write_text('{"version":1,"ti')
    log = UsageLog(file)
    write(log, [7])
    log.close()
    assert json.loads(file.read_text().splitlines()[1])["id"] == "7"


def test_a_path_that_cannot_be_written_stops_start_up(tmp_path):
    with pytest.raises(ConfigError, match=r"usage_log: cannot write .*: No such file"):
        UsageLog(tmp_path / "missing" / "usage.jsonl")
