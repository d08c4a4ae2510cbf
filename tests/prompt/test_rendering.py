"""What a template is given for each kind of request. test_against_vllm.py has vLLM confirm these."""

import json
from dataclasses import replace

import pytest

from router.api.routes import ROUTES
from router.config.settings import ModelSettings
from router.fleet.tokenizers.files import find_tokenizer
from router.prompt.body import Body
from router.prompt.encoder import Encoder, Encoders
from router.prompt.fingerprint import Fingerprinter, Model
from router.prompt.inputs import unlimited
from tests.prompt.client_requests import CHAT, REQUESTS, RULES, says
from tests.prompt.vocabularies import DEEPSEEK_TOKENS, with_added_tokens

ROLES = "{% for m in messages %}{{ m.role }} {% endfor %}"
PARTS = "{% for m in messages %}{% for p in m.content %}{% endfor %}{% endfor %}"


@pytest.fixture
def render(spec, encoder):
    def run(name, template, **templates):
        path, body = REQUESTS[name]
        chat = ROUTES[path].read(Body(json.dumps(body).encode()), unlimited)[0].content
        given = replace(
            spec, templates={"default": template, **templates}, variables={"eos_token": "."}
        )
        return Encoder(given, shared=encoder.resuming).render(chat)

    return run


@pytest.fixture
def given(render):
    return lambda name, what, more="": json.loads(render(name, f"{{{{ {what} | tojson }}}}{more}"))


@pytest.mark.parametrize(
    "needs",
    ["{{ ('' + eos_token)[:0] }}", "{{ strftime_now('') }}", "{% generation %}{% endgeneration %}"],
)
def test_system_messages_merge_for_a_template_that_bare_jinja_cannot_render(render, needs):
    merged = "system user assistant user "
    assert render("messages: inline system", ROLES) == "user assistant system user "
    assert render("messages: inline system", needs + ROLES) == merged
    assert render("messages: inline system", ROLES, tool_use=needs) == merged


@pytest.mark.parametrize(
    ("rule", "effort"),
    [
        ("{{ reasoning_effort }}", "none"),
        ("{{ raise_exception('no') if reasoning_effort == 'none' else reasoning_effort }}", "low"),
        ("{{ reasoning_effort if reasoning_effort in ('low', 'high') else 'medium' }}", "low"),
    ],
)
def test_disabled_thinking_is_low_effort_where_none_is_rejected_or_ignored(render, rule, effort):
    assert render("messages: thinking disabled", rule) == effort


def test_a_leading_developer_message_is_only_renamed(given):
    first = given("completions: developer", "messages[0]", PARTS)
    assert first["role"] == "system"
    assert [part["text"] for part in first["content"]] == [RULES, "Be brief."]
    assert given("completions: late developer", "messages[0].content") == f"{RULES}\n\nStop."


def test_null_and_auto_leave_a_template_option_unset(given):
    options = "[enable_thinking is defined, thinking is defined]"
    assert given("completions: unset options", options) == [False, False]
    assert given("completions: no thinking", options) == [True, False]


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("completions: tool call", ["arguments", "name"]),
        ("messages: agent", ["arguments", "name"]),
        ("responses: agent", ["name", "arguments"]),
    ],
)
def test_a_tool_calls_keys_come_in_vllms_order(given, name, order):
    (call,) = given(name, "(messages[-2].tool_calls or messages[-3].tool_calls)")
    assert (list(call), list(call["function"])) == (["id", "function", "type"], order)


def test_deferred_tools_are_marked_and_referred_to(given):
    tools = given("messages: deferred tools", "tools")
    assert [tool["function"].get("defer_loading") for tool in tools] == [None, True]
    reference = [
        {"type": "tool_reference", "name": "find_file"},
        {"type": "text", "text": "Found one."},
    ]
    assert given("messages: deferred tools", "messages[-1].content", PARTS) == reference
    assert given("messages: deferred tools", "messages[-1].content") == "find_file\nFound one."


def test_system_messages_add_and_remove_tools(given):
    (tool,) = given("messages: changed tools", "tools")
    assert tool["function"]["name"] == "find_file" and "defer_loading" not in tool["function"]


def test_namespaced_and_custom_tools_become_functions(given):
    tools, messages = given("responses: namespaces", "[tools, messages]")
    assert [tool["function"]["name"] for tool in tools] == ["read_file", "files__find_file"]
    assert messages[1]["tool_calls"][0]["function"]["name"] == "files__find_file"
    assert given("responses: custom tools", "tools[0].function.parameters.required") == ["input"]


@pytest.mark.parametrize(
    ("template", "kind"),
    [
        ("{% set all = messages[1:] %}{% for m in all %}{% for p in m.content %}", list),
        (
            "{% set ns = namespace(all=messages) %}{% for m in ns.all %}{% for p in m.content %}",
            list,
        ),
        ("{% for d in documents or [] %}{% for p in d.content %}", str),
    ],
)
def test_content_comes_as_parts_only_if_a_messages_content_is_looped_over(given, template, kind):
    content = given("completions: turns", "messages[0].content", template + "{% endfor %}" * 2)
    assert type(content) is kind


@pytest.mark.parametrize(
    ("architecture", "mark"),
    [
        ("GptOssForCausalLM", "<|start|>user<|message|>"),
        ("DeepseekV32ForCausalLM", DEEPSEEK_TOKENS[2]),
        ("DeepseekV4ForCausalLM", DEEPSEEK_TOKENS[2]),
        ("Unknown", DEEPSEEK_TOKENS[2]),  # by its special tokens
    ],
)
def test_a_model_with_no_template_is_tokenized_and_keeps_affinity(tmp_path, architecture, mark):
    with_added_tokens(tmp_path, DEEPSEEK_TOKENS)
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    model, encoders = Model("m", "m", find_tokenizer(str(tmp_path), ModelSettings())), Encoders()
    read, body = ROUTES[CHAT].read, REQUESTS["completions: tool call"][1]
    more = [*body["messages"], says("assistant", RULES), says("user", "Why?")]
    first, later = (
        Body(json.dumps({**body, "messages": m}).encode()) for m in (body["messages"], more)
    )
    (a, fallback), (b, _) = (
        Fingerprinter(encoders, 4096)(read, x, model, "") for x in (first, later)
    )
    assert fallback is None and not a.exact
    assert b.chain.startswith(a.chain[:-8]) and len(a.chain) > 40
    assert mark in encoders[model.tokenizer].render(read(first, unlimited)[0].content)
