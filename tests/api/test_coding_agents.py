"""Requests in the shapes that Claude Code, Codex and opencode send."""

import json

import pytest

from router.api.errors import quoted_error
from router.decision.legs import open_for_legs
from router.lab.engine.replica import MODEL
from router.lab.workloads.words import text_of
from router.prompt.body import Body
from router.prompt.inputs import unlimited
from tests.rig.stack import TENANTS, chat, key

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


def user_id(device, session):
    ids = {"device_id": device * 64, "account_uuid": "", "session_id": f"{session:036}"}
    return json.dumps(ids | {"cc_entrypoint": "cli"})


def old_user_id(device, session):
    return f"user_{device * 64}_account__session_{session:036}"


@pytest.mark.parametrize("name", [user_id, old_user_id])
async def test_claude_codes_sessions_on_one_device_are_one_user(stack, name):
    replica = await stack.replica()
    router = await stack.router([replica], tenants=[TENANTS[0] | {"scope": "user"}])
    replica.seen.clear()
    for device, session in (("a", 1), ("a", 2), ("a", 3), ("b", 1)):
        body = chat("Hi", metadata={"user_id": name(device, session)})
        assert (await router.post(body, MESSAGES, key("acme"))).status == 200
    salts = [json.loads(body)["cache_salt"] for _, _, body in replica.seen]
    assert salts[0] == salts[1] == salts[2] != salts[3]


@pytest.mark.parametrize("header", ["X-Claude-Code-Session-Id", "session-id", "x-session-id"])
async def test_a_session_keeps_its_side_of_a_split_when_it_is_compacted(stack, header):
    replicas = [await stack.replica(model=name) for name in "ab"]
    router, sides = await stack.router(replicas, aliases={"coder": {"a": 50, "b": 50}}), []
    for session in range(12):
        bodies = (chat(f"{opening} {session}", model="coder") for opening in ("task", "summary"))
        sides.append(
            {(await router.post(b, headers={header: f"s{session}"})).replica for b in bodies}
        )
    assert max(map(len, sides)) == 1 < len(set.union(*sides))


@pytest.mark.parametrize(
    "item",
    [
        {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "files"}},
        {"type": "agent_message", "content": [{"type": "input_text", "text": "Go on."}]},
        {"type": "item_of_next_year", "state": {"a": 1}},
        {"type": "function_call", "name": "no id or arguments"},
    ],
    ids=lambda item: item["type"],
)
async def test_an_item_costs_neither_the_prefix_before_it_nor_the_replica(stack, item):
    router = await stack.router(await stack.replicas(4))
    history, replies = [{"role": "user", "content": text_of(1, 1000)}], []
    for turn in range(4):
        replies.append(await router.post({"model": MODEL, "input": history}, RESPONSES))
        history += [item] * (turn == 0) + [{"role": "user", "content": text_of(turn + 2, 300)}]
    records = list(router.app.reporter.recent)
    assert len({record.replica for record in records}) == 1
    assert [record.reason for record in records[1:]] == ["warm"] * 3
    assert all(record.predicted >= 960 for record in records[1:])


async def test_a_tenants_kv_hints_do_not_reach_the_engine(stack):
    replica = await stack.replica()
    router = await stack.router([replica], tenants=TENANTS)
    hints = {"kv_hints": {"cpu.release": "lease"}}
    await router.post(chat("Hi", **hints, vllm_xargs=hints), headers=key("acme"))
    assert b"kv_hints" not in replica.seen[-1][2]


@pytest.mark.parametrize(
    ("tool", "is_split"), [("web_search", True), ("tool_search", True), ("mcp", False)]
)
def test_only_tools_that_vllm_runs_prevent_a_split(tool, is_split):
    body = Body(json.dumps({"input": "Hi", "tools": [{"type": tool}]}).encode())
    assert bool(open_for_legs(body, RESPONSES, False, unlimited)) == is_split


def test_a_refusal_for_length_in_an_open_stream_has_the_code_that_makes_codex_compact():
    refusal = b'{"error": {"message": "This model\'s maximum context length is 8192 tokens."}}'
    last = json.loads(quoted_error(400, refusal).event("responses").splitlines()[-2][6:])
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"
