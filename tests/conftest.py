import gc
import logging
import os
import random
import resource
import subprocess
import sys

import pytest
import uvloop
from hypothesis import settings

from router.config.settings import ModelSettings
from router.fleet.tokenizers.files import find_tokenizer
from router.lab.workloads.words import write_tokenizer
from router.prompt.encoder import Encoder
from tests.rig.redis import RedisServer
from tests.rig.stack import Stack
from tests.rig.virtual_time import VirtualTimeLoop
from tests.rig.vllm import MODEL

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

OPT_IN = ("vllm", "system", "slow")


def pytest_addoption(parser):
    for name in OPT_IN:
        parser.addoption(f"--{name}", action="store_true", help=f"also run the tests marked {name}")
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


def pytest_configure():
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # the tests start Python hundreds of times
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(8192, hard)), hard))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A folder's tests share servers and installs, so one worker runs them all."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))
    # The slowest folders go first.
    items.sort(key=lambda item: item.path.parent.name not in ("real_vllm", "deploy"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk every imported module again


def pytest_runtest_setup(item):
    if item.get_closest_marker("virtual_time"):
        random.seed(0)  # the routers' probes have jitter
    for name in OPT_IN:
        if item.get_closest_marker(name) and not item.config.getoption(name):
            pytest.skip(f"runs under --{name}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("no_skips"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report


def pytest_asyncio_loop_factories(config, item):
    if item.get_closest_marker("virtual_time"):
        return {"virtual": VirtualTimeLoop}
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def spec(tokenizer):
    return find_tokenizer(str(tokenizer), ModelSettings())


@pytest.fixture(scope="session")
def real_spec():
    return find_tokenizer(MODEL, ModelSettings())


@pytest.fixture(scope="session")
def encoder(spec):
    return Encoder(spec)


@pytest.fixture(scope="session")
def real_encoder(real_spec):
    return Encoder(real_spec)


@pytest.fixture
async def stack(tmp_path, tokenizer, encoder, caplog):
    caplog.set_level(logging.INFO, "router")
    async with Stack(tmp_path, tokenizer, encoder) as stack:
        yield stack


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def warmroute():
    """Runs the command as a user would."""

    def run(*arguments, expect=0, **options):
        command = [sys.executable, "-m", "router", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
        assert result.returncode == expect, result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run


@pytest.fixture
def long_pauses(monkeypatch):
    """Routers keep blocks for long, so that no test of the hold races a clock."""
    monkeypatch.setattr("router.routing.pauses._LEAST_S", 1000)
    monkeypatch.setattr("router.routing.engine_stats.EngineStats.refill_s", 1e6)
    monkeypatch.setattr("router.routing.scheduler._LEARN_EVERY_S", 0)


@pytest.fixture
def no_room(monkeypatch):
    """Every request is held for as long as it may be."""
    monkeypatch.setattr("router.routing.scheduler.SHORT", 0)
    monkeypatch.setattr("router.routing.scheduler.Scheduler._with_room", lambda *_: ())
