import asyncio
import logging
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import yaml

from router.config.base import ConfigError
from router.tenancy import roster
from router.tenancy import watcher as reloading
from router.tenancy.directory import ANYONE
from router.tenancy.tenants import Tenants
from router.tenancy.watcher import ConfigWatcher
from tests.rig.stack import TENANTS, chat, key, until


@pytest.fixture
async def watch(monkeypatch, caplog):
    """Follows a source, and counts its readings. They are made in this process, to be quick."""

    def read(source):
        start.readings += 1
        return roster.read(source)

    async def follow(tenants):
        async for snapshot in tenants.watcher.snapshots():
            tenants.update(snapshot)

    def start(source):
        watcher = ConfigWatcher(source)
        tenants = Tenants(watcher.snapshot)
        tenants.watcher = watcher
        tasks.append(asyncio.create_task(follow(tenants)))
        return tenants

    start.readings, tasks = 0, []
    caplog.set_level(logging.INFO, "router")
    monkeypatch.setattr(reloading, "POLL_S", 0.002)
    monkeypatch.setattr(reloading, "read_in_child", read)
    yield start
    for task in tasks:
        assert task.cancel(), "it stopped watching"


async def test_the_first_tenants_of_a_running_router_shut_others_out(stack, monkeypatch):
    async def status(name):
        return (await router.post(chat(1), headers=key(name))).status

    async def is_served():
        return await status("acme") == 200

    monkeypatch.setattr(reloading, "POLL_S", 0.02)
    replica = await stack.replica()
    router = await stack.router([replica])
    assert await status("nobody") == 200 and len(replica.seen) == 1
    with router.config_file.open("a") as file:
        yaml.safe_dump({"tenants": TENANTS}, file)
    await until(lambda: router.app.tenants.are_configured, seconds=60)
    assert await status("nobody") == 401
    await until(is_served)
    assert b"cache_salt" in replica.seen[-1][2]


@pytest.mark.parametrize("text", ["tenants: [{name: a}]", '{"tenants_file": "a', "tenants :\n\t-"])
async def test_first_tenants_that_cannot_be_loaded_shut_everyone_out(watch, config, caplog, text):
    tenants = watch(config(port=1))
    assert tenants.identify({}, None) is ANYONE and tenants.watcher.snapshot.problem == ""
    config(text)
    await until(lambda: tenants.watcher.snapshot.problem)
    assert tenants.identify({}, None) is None
    assert f"every caller is refused: {tenants.watcher.snapshot.problem}" in caplog.text
    config("port: [")
    await until(lambda: "YAML" in tenants.watcher.snapshot.problem and watch.readings > 1)
    assert tenants.identify({}, None) is None
    config(port=1)
    await until(lambda: tenants.watcher.snapshot.problem == "")
    assert tenants.identify({}, None) is ANYONE


async def test_another_mistake_leaves_an_open_router_open(watch, config, caplog):
    tenants = watch(config(port=1))
    config("port: x  # no tenants: yet")
    await until(lambda: tenants.watcher.snapshot.problem)
    assert tenants.identify({}, None) is ANYONE and "the settings stay as they were" in caplog.text
    config(tenants=TENANTS)
    await until(lambda: tenants.watcher.snapshot.problem == "")
    assert tenants.are_configured and "reloaded 2 tenants" in caplog.text


async def test_losing_the_tenants_does_not_open_the_door(watch, config, caplog):
    source = config(tenants=TENANTS, ingress={"addresses": "192.0.2.1"})
    tenants = watch(source)
    config(port=1)
    await until(lambda: tenants.watcher.snapshot.problem)
    assert tenants.watcher.snapshot.problem.startswith(f"{source.config}: tenants: they are gone")
    assert tenants.are_configured and "the settings stay as they were" in caplog.text
    assert tenants.identify({}, None) is None
    assert tenants.identify({"X-Warmroute-Tenant": "acme"}, "192.0.2.1").tenant == "acme"


async def test_a_bad_file_is_read_once_and_again_when_what_it_lacks_appears(
    watch, config, tmp_path
):
    tenants = watch(config(tenants=TENANTS))
    config(tenants=[{"name": "new", "api_keys": {"file": str(tmp_path / "keys")}}])
    await until(lambda: "cannot be read" in tenants.watcher.snapshot.problem)
    readings = watch.readings
    await asyncio.sleep(0.05)
    assert watch.readings == readings and tenants.identify(key("acme"), None)
    (tmp_path / "keys").write_text("new-key")
    await until(lambda: tenants.identify(key("new"), None))
    assert not tenants.identify(key("acme"), None)


async def test_a_file_that_is_still_changing_is_not_read(watch, config, monkeypatch):
    watch(config(tenants=TENANTS))
    digests = []
    monkeypatch.setattr(reloading, "content_of", lambda path: digests.append(0) or len(digests))
    await until(lambda: len(digests) > 3)
    assert watch.readings == 0


WHOLE = "aliases: {a: b}\ndrain: [gpu1:8000]\ncors_origins: https://chat.example.com\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [("\n", "it is empty"), ("# rendered\n\n", "it is empty"), (WHOLE[:-3], "within line 3")],
)
async def test_a_file_that_is_empty_or_cut_within_a_line_changes_nothing(
    watch, config, text, cause
):
    tenants = watch(config(WHOLE))
    before = tenants.watcher.snapshot.settings
    config(text)
    tenants.watcher.ask_for_reload()
    await until(lambda: cause in tenants.watcher.snapshot.problem)
    assert tenants.watcher.snapshot.settings == before
    config(WHOLE.partition("\ncors")[0])
    await until(lambda: not tenants.watcher.snapshot.problem)
    assert (
        tenants.watcher.snapshot.settings.drain
        and not tenants.watcher.snapshot.settings.cors_origins
    )


async def test_half_of_a_key_opens_nothing(watch, config, tmp_path):
    (keys := tmp_path / "keys").write_text("acme-key-and-more\n")
    tenants = watch(config(tenants=[{"name": "acme", "api_keys": {"file": str(keys)}}]))
    keys.write_text("acme-key")
    await until(lambda: tenants.watcher.snapshot.problem)
    assert tenants.identify(key("acme"), None) is None


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of a writer")
async def test_a_writer_that_stalls_between_lines_is_waited_for_but_not_for_ever(
    watch, config, monkeypatch
):
    source = config(WHOLE)
    tenants = watch(source)
    with source.config.open("w") as file:
        print("aliases: {a: c}", file=file, flush=True)
        await asyncio.sleep(0.2)
        assert watch.readings == 0 and tenants.watcher.snapshot.settings.drain
        monkeypatch.setattr(reloading, "WRITER_PATIENCE_S", 0)
        await until(lambda: not tenants.watcher.snapshot.settings.drain)


async def test_a_reading_of_a_file_that_has_changed_since_is_dropped(config, monkeypatch):
    def read_in_mid_write(source):
        config("aliases: {a: b}\n")
        reading = roster.read(source)
        config(WHOLE)
        return reading

    watcher = ConfigWatcher(config(WHOLE))
    monkeypatch.setattr(reloading, "read_in_child", read_in_mid_write)
    snapshot = await watcher.reload()
    assert snapshot.settings.drain and not snapshot.problem


async def test_a_reader_that_could_not_run_is_tried_again(watch, config, monkeypatch, caplog):
    def starved(source):
        monkeypatch.setattr(reloading, "read_in_child", roster.read)
        raise BlockingIOError

    monkeypatch.setattr(reloading, "read_in_child", starved)
    monkeypatch.setattr(reloading, "RETRY_S", 0.1)
    tenants = watch(config(tenants=TENANTS))
    config(tenants=TENANTS[1:])
    await until(lambda: tenants.identify(key("acme"), None) is None)
    assert tenants.watcher.snapshot.problem == "" and "failed with BlockingIOError" in caplog.text


def test_a_child_process_gives_the_same_reading_or_fails_loudly(config, monkeypatch):
    source = config(tenants=TENANTS)
    assert roster.read_in_child(source) == roster.read(source)
    with pytest.raises(subprocess.CalledProcessError):
        roster.read_in_child(replace(source, config=None))
    monkeypatch.setattr(roster, "_CHILD_TIMEOUT_S", 0.001)
    with pytest.raises(subprocess.TimeoutExpired):
        roster.read_in_child(source)


def test_a_mistake_stops_start_up(config):
    with pytest.raises(ConfigError, match="nobody can call"):
        ConfigWatcher(config(tenants=[{"name": "a"}]))


def test_keys_from_a_pipe_are_read_once(config):
    reading, writing = os.pipe()
    os.write(writing, b"acme-key")
    os.close(writing)
    tenants = Tenants(
        ConfigWatcher(
            config(tenants=[{"name": "a", "api_keys": {"file": f"/dev/fd/{reading}"}}])
        ).snapshot
    )
    os.close(reading)
    assert tenants.identify(key("acme"), None)
