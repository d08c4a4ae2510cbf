"""Replicas with a sliding window and a template that shows tools, on the newest and oldest vLLM."""

import asyncio
import json
import re
import secrets
import signal

import pytest

from router.api.usage import read_usage
from router.fleet.checks.probes import PROBES
from router.lab.workloads.words import text_of
from tests.rig import ROOT, clients, vllm
from tests.rig.stack import CHAT, TENANTS, chat, key, until
from tests.rig.vllm import MODEL

pytestmark = pytest.mark.vllm

CALL = {"name": "exec_command", "arguments": {"cmd": "echo ran"}}
GENERATE = "/inference/v1/generate"


def started(count, version):
    env, flags = vllm.LAYOUTS["gemma"]
    flags = [*flags, "--chat-template", ROOT / "tests/data/tools_template.jinja", "--enable-scale-out",
             "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]  # fmt: skip
    env = env | {"LAB_TOOL_CALL": f"<tool_call>{json.dumps(CALL)}</tool_call>", "LAB_TOKEN_MS": "0"}
    return vllm.servers(*[flags] * count, version=version, VLLM_SERVER_DEV_MODE="1", **env)


@pytest.fixture(scope="module")
def newest():
    with started(2, vllm.NEWEST) as servers:
        yield servers


@pytest.fixture(scope="module")
def oldest():
    with started(1, vllm.OLDEST) as servers:
        yield servers


@pytest.fixture(params=["newest", "oldest"])
def servers(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def route(stack):
    def start(servers, **config):
        config |= {"tenants": TENANTS, "health": {"interval_s": 0.5}}
        return stack.router([server.url for server in servers], **config)

    return start


async def test_the_codex_cli_completes_a_tool_loop_on_one_replica(newest, route, tmp_path):
    clients.install()
    router = await route(newest, aliases={"gpt-*": MODEL})
    task = {"task": "Call the tool", "model": "gpt-5.5", "key": "acme-key"}
    assert await clients.codex(router.url, 60, tmp_path / "codex", **task) == ["Done."]
    await router.settled()
    turns = list(router.app.reporter.recent)
    assert len(turns) == 4 and len({turn.replica for turn in turns}) == 1
    assert [turn.tokens for turn in turns] == pytest.approx(
        [t.reported_tokens for t in turns], rel=0.01
    )
    for turn in turns[1:]:
        assert (
            turn.cached == pytest.approx(turn.predicted, abs=128)
            and turn.cached > 0.9 * turn.tokens
        )


async def test_the_self_check_finds_the_replicas_template_and_rendering(servers, route):
    version = vllm.NEWEST if len(servers) > 1 else vllm.OLDEST
    told = (
        {} if len(servers) > 1 else {"chat_template": str(ROOT / "tests/data/tools_template.jinja")}
    )
    router = await route(servers, **told)
    spec = router.app.fleet.models[MODEL].tokenizer
    assert spec.finding.result == ("equal" if told else "adopted")
    assert version.startswith("{}.{}".format(*spec.vllm))


async def test_hits_are_predicted_only_at_checkpoints(servers, route):
    router = await route(servers, chat_template=str(ROOT / "tests/data/tools_template.jinja"))
    document = text_of(secrets.token_hex(), 4000)
    replies = [
        await router.post(chat(document, n, model=MODEL), CHAT, key("acme")) for n in range(3)
    ]
    assert [reply.predicted for reply in replies] == [reply.cached for reply in replies]
    assert [reply.cached > 3900 for reply in replies] == [False, False, True]


async def test_tenants_are_isolated_on_every_api(servers, route):
    router = await route(servers)
    for path in (CHAT, "/v1/completions", "/v1/messages", "/v1/responses", GENERATE):
        body = PROBES[path](text_of(secrets.token_hex(), 300)) | {"model": MODEL}
        replies = [await router.post(body, path, key(name)) for name in ("acme", "acme", "bolt")]
        assert [read_usage(reply.body).cached > 0 for reply in replies] == [False, True, False], (
            path
        )


async def test_a_pause_of_the_whole_fleet_cuts_nothing(stack, servers, route):
    router = await route(servers)
    body = chat("Count.", model=MODEL, stream=True, max_tokens=200)
    running = asyncio.create_task(router.post(body, CHAT, key("acme")))
    await until(lambda: any(attempt.is_answering for attempt in router.app.forwarder.attempts))
    for server in servers:
        await stack.http.post(f"{server.url}/pause?mode=keep", raise_for_status=True)
    await until(lambda: all(server.is_paused for server in router.app.fleet.servers.values()))
    late = asyncio.create_task(router.post(body, CHAT, key("acme")))
    for server in servers:
        await stack.http.post(f"{server.url}/resume", raise_for_status=True)
    assert b'"length"' in (await running).body and b'"length"' in (await late).body


async def test_what_the_oldest_vllm_aborts_as_it_stops_is_an_error_and_no_answer(oldest, route):
    router, (server,) = await route(oldest), oldest
    paths = CHAT, "/v1/messages", "/v1/responses"
    bodies = [PROBES[p]("Count.") | {"max_tokens": 9000, "max_output_tokens": 9000} for p in paths]
    replies = asyncio.gather(
        *(
            router.post(body | {"model": MODEL, "stream": True}, path, key("acme"))
            for path, body in zip(paths, bodies, strict=True)
        )
    )
    await until(lambda: sum(attempt.is_answering for attempt in router.app.forwarder.attempts) == 3)
    server.process.send_signal(signal.SIGTERM)
    for reply in await replies:
        # Whether vLLM aborts a stream, fails it or leaves it hanging is a race.
        last_event = re.findall(rb"data: (\{.*)", reply.body)[-1]
        assert json.loads(last_event).keys() & {"error"} or b"response.failed" in last_event
        assert not re.search(rb'"abort"|response\.completed|message_stop', reply.body)
