import json

import pytest

from router.lab.tools.explain import explain, read_request
from tests.rig.stack import chat

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"a": 1, "b": 2}}}
    for name in "fg"
]


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (chat("Now: 2026-03-01 10:15:02.", 1), chat("Now: 2026-03-01 10:15:59.", 1), "a timestamp"),
        (chat("Session 9f8e7d6c.", 1), chat("Session 1a2b3c4d.", 1), "an id"),
        (chat(1, tools=TOOLS), chat(1, tools=TOOLS[::-1]), "same tools come in another order"),
        (
            chat(1, tools=TOOLS),
            json.loads(
                json.dumps(chat(1, tools=TOOLS)).replace('"a": 1, "b": 2', '"b": 2, "a": 1')
            ),
            "keys inside a tool's schema",
        ),
        (chat(1, cache_salt="a"), chat(1, cache_salt="b"), "different salts"),
        (chat(1), chat(1, model="other"), "different models"),
        (chat(1, 2), chat(1, 2, 3, 4), "continues the other"),
        (chat("air  art", 1), chat("air art", 1), "white space"),
    ],
    ids=range(8),
)
def test_explain_names_the_likely_cause(tmp_path, encoder, first, second, cause):
    for name, body in (("a", first), ("b", second)):
        (tmp_path / name).write_text(json.dumps(body))
    found = explain(
        read_request(tmp_path / "a", None), read_request(tmp_path / "b", None), encoder, 16
    )
    assert cause in found.causes[0]
    assert "different" not in cause or found.reusable_blocks == 0


def test_explain_counts_tokens_and_shows_where_they_part(warmroute, tmp_path, tokenizer):
    for name in ("river", "road"):
        (tmp_path / name).write_text(
            "\ufeff" + json.dumps({"prompt": "air " * 40 + name, "cache_salt": "hunter2"})
        )
    printed = warmroute(
        "explain", tmp_path / "river", tmp_path / "road", "--tokenizer", tokenizer
    ).stdout
    assert "first 40 tokens" in printed and "2 block(s)" in printed and "'iver'" in printed
    assert "hunter2" not in printed
