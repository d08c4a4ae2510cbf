import json
from collections import Counter

import openai
import pytest

from router.api.aliases import Aliases
from router.api.errors import ApiError
from router.config.base import ConfigError
from router.config.loading import validate
from router.config.settings import Settings
from router.fleet.model_list import list_of
from tests.rig.decisions import Decisions
from tests.rig.sdks import APIS, Sdks
from tests.rig.stack import MODEL, TENANTS, chat, key

CANARY = {"chat": {MODEL: 90, "v2": 10}}


def aliases(**given):
    return Aliases.of(validate(Settings, {"aliases": given}, {(): "config"}).aliases)


def rig_with(given):
    rig = Decisions(aliases=given, queue={"max_requests": 0})
    rig.set_servers(a=1, b=1)
    rig.fleet.servers["b"].note_models(list_of({"id": "v2"}), hidden=False)
    return rig


async def side(rig, body, headers=None, **options):
    decision = await rig.decide(body | {"model": "chat"}, headers, **options)
    model = json.loads(b"".join(decision.body_parts()))["model"]
    decision.settle()
    assert decision.server.models.base == model
    return model


async def test_clients_use_their_own_names_and_a_tenant_only_those_it_may(stack):
    old, new = await stack.replica(), await stack.replica(model="v2")
    names = {"claude-*": MODEL, "gpt-5": "claude-*", "chat": {MODEL: 50, "v2": 50}}
    tenants = [TENANTS[0], {**TENANTS[1], "models": ["gpt-5"]}]
    router = await stack.router([old, new], aliases=names, tenants=tenants)
    sdks = Sdks(stack, router.url)
    for api in APIS:
        assert (await sdks.call(api, model="claude-opus-4[1m]")).model == MODEL
    assert {m.id async for m in sdks.openai.models.list()} == {MODEL, "v2", "gpt-5", "chat"}
    with pytest.raises(openai.NotFoundError):
        await sdks.call("chat", model="my-claude-3")

    seen = set()
    for number in range(8):
        first = await sdks.call("responses", f"air {number}", model="chat")
        second = await sdks.call("responses", "sea", model="chat", previous_response_id=first.id)
        assert second.model == first.model
        seen.add(first.model)
    assert seen == {MODEL, "v2"}
    for _ in range(2):
        await router.post(chat(1, model="chat", stream=True), headers=key("acme"))
    for cache in ("cold", "warm"):
        assert (
            await router.metric("alias_first_token_seconds_count", alias="chat", cache=cache) == 1
        )
    assert await router.metric("alias_requests_total", alias="claude-*", model=MODEL) == 4

    asked = ("gpt-5", "claude-3", "chat", MODEL)
    replies = [await router.post(chat(1, model=name), headers=key("bolt")) for name in asked]
    assert [reply.status for reply in replies] == [200, 404, 404, 404]
    assert [m["id"] for m in (await router.get("/v1/models", key("bolt"))).json["data"]] == [
        "gpt-5"
    ]


async def test_a_split_holds_behind_one_system_prompt_and_each_conversation_keeps_its_side():
    one, other, sides = rig_with(CANARY), rig_with({"chat": {"v2": 10, MODEL: 90}}), Counter()
    for number in range(400):
        opening = ("You are one system prompt.", f"Question {number}")
        sides[first := await side(one, chat(*opening))] += 1
        if first == "v2" or number < 40:
            assert await side(other, chat(*opening, "An answer", "And then?")) == first
    assert 25 <= sides["v2"] <= 55


async def test_what_claude_code_changes_between_turns_does_not_move_it():
    rig = rig_with({"chat": {MODEL: 50, "v2": 50}})
    for number in range(12):
        found = set()
        marked = {"type": "text", "text": f"Task {number}", "cache_control": {"type": "ephemeral"}}
        for turn, content in enumerate(([marked], f"Task {number}")):
            system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={turn}"}]
            body = {"system": system, "messages": [{"role": "user", "content": content}]}
            found.add(await side(rig, body, path="/v1/messages"))
        assert len(found) == 1


async def test_a_session_header_alone_decides():
    rig = rig_with({"chat": {MODEL: 50, "v2": 50}})
    assert len({await side(rig, chat(f"{n}"), {"X-Session-ID": "s"}) for n in range(12)}) == 1
    assert len({await side(rig, chat("Hi"), {"X-Session-ID": f"{n}"}) for n in range(12)}) == 2


async def test_a_side_with_no_replica_gives_way_but_not_to_one_at_zero_percent():
    rig, held_back = rig_with({"chat": {MODEL: 1, "v2": 99}}), rig_with({"chat": {MODEL: 0, "v2": 100}})  # fmt: skip
    for each in (rig, held_back):
        each.fleet.servers["b"].note_down("it is gone")
    assert await side(rig, chat("Hi")) == MODEL
    with pytest.raises(ApiError, match="no_replica"):
        await side(held_back, chat("Hi"))


def test_a_growing_canary_keeps_its_conversations():
    found = aliases(**CANARY)
    small, large = (
        {n for n in range(2000) if found.draw({"old": 100 - percent, "new": percent}, n) == "new"}
        for percent in (10, 30)
    )
    assert small < large and 170 < len(small) < 230 and 540 < len(large) < 660


def test_a_name_beats_a_model_which_beats_the_longest_pattern():
    found = aliases(
        **{"*": "a", "claude-*": "b", "claude-*-haiku": "c", "m": {"m": 90, "n": "10%"}}
    )
    assert found.find("m", is_served=True).sides == {"m": 90, "n": 10}
    assert found.find("claude-local", is_served=True) is found.find("b", is_served=False) is None
    asked = ("claude-3-haiku", "claude-3", "x")
    assert [next(iter(found.find(name, False).sides)) for name in asked] == ["c", "b", "a"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"a": "b", "b": {"c": 50, "a": 50}}, "aliases: a -> b -> a is a loop"),
        ({"a": "a"}, "a -> a is a loop"),
        ({"a": {"x": 90, "y": 20}}, "aliases.a: its percentages add up to 110"),
        ({"a": {"x": 110, "y": -10}}, "aliases.a.y: it must be greater than or equal to 0"),
        ({"a": ["x"]}, "aliases.a: give a model's name"),
        ({"a": "x-*"}, "a leads to x-\\*, but only an alias can be a pattern"),
    ],
)
def test_a_mistake_is_named(given, message):
    with pytest.raises(ConfigError, match=message):
        aliases(**given)
