"""Real clients survive the longest hold that each is given. Every time is divided by SPEED."""

import asyncio

import pytest

from router.decision import patience, waiting
from router.lab import processes
from tests.rig import clients
from tests.rig.nginx import start_nginx
from tests.rig.stack import TENANTS, open_stream

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("no_room")]

SPEED = 20

# Holds in seconds, as docs/agents.md gives them.
PYTHON_STREAMS = NODE_STREAMS = [300] * 3
CODEX = [300]
DIRECT = [*PYTHON_STREAMS, *NODE_STREAMS, *CODEX, *[300] * 3, 150, 30]
PROXIED = [*PYTHON_STREAMS, *NODE_STREAMS, *CODEX, *[30] * 5]


@pytest.fixture(autouse=True)
def scaled_down(monkeypatch):
    clients.install()
    for module in (patience, waiting):
        for name in ("LONGEST_S", "PROXY_SILENCE_S", "KEEP_ALIVE_S", "_FETCH_SILENCE_S"):
            if hasattr(module, name):
                monkeypatch.setattr(module, name, getattr(module, name) / SPEED)


async def ask_all(stack, folder, nginx_settings):
    """Gives the record of each try."""
    replica = await stack.replica(cache_tokens=1_000_000)
    router, records = await stack.router([replica]), []
    router.app.reporter.finished, url = records.append, router.url
    if nginx_settings:
        (port,) = processes.free_ports(1)
        site = (
            f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {url}; "
            f"proxy_read_timeout {60_000 // SPEED}ms; {nginx_settings} }} }}"
        )
        await start_nginx(stack, folder, site)
        url = processes.local_url(port)
    answers = await asyncio.gather(
        clients.python_sdks(url, 600 / SPEED),
        clients.node_sdks(url, 600 / SPEED),
        clients.codex(url, 200 / SPEED, folder / "codex"),  # less than its own 300, to be sure
    )
    assert [text.split()[0] for each in answers for text in each] == ["one"] * len(DIRECT)
    return [record for record in records if record.hold_s]


@pytest.mark.parametrize(
    ("nginx_settings", "holds_s"),
    [("", DIRECT), ("proxy_set_header X-Forwarded-For $remote_addr;", PROXIED)],
    ids=["direct", "nginx"],
)
async def test_each_client_is_answered_at_its_first_try(stack, tmp_path, nginx_settings, holds_s):
    records = await ask_all(stack, tmp_path, nginx_settings)
    assert {record.status for record in records} == {200}
    held_s = sorted(record.hold_s for record in records)
    assert held_s == pytest.approx(sorted(seconds / SPEED for seconds in holds_s), abs=2)


async def test_behind_a_proxy_that_gives_no_sign_each_is_answered_at_its_second_try(
    stack, tmp_path
):
    unannounced = 'proxy_http_version 1.1; proxy_set_header Connection "";'
    statuses = [record.status for record in await ask_all(stack, tmp_path, unannounced)]
    assert statuses.count(200) == len(DIRECT) >= statuses.count(499) > 0


async def test_codex_shows_the_reason_for_a_cut_stream_and_for_a_limit(stack, tmp_path):
    async def cut(request):
        await (await open_stream(request)).write(b"event: response.output_text.delta\ndata: {}\n\n")
        request.transport.close()

    replica = await stack.replica(cache_tokens=1_000_000)
    router = await stack.router([replica], tenants=[TENANTS[0] | {"requests_per_minute": 1}])
    replica.fault = cut
    for number, reason in enumerate(("before its answer was complete", "1 requests a minute")):
        with pytest.raises(AssertionError, match=reason):
            await clients.codex(router.url, 60, tmp_path / f"codex{number}", key="acme-key")
