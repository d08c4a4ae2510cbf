"""The parsers of what replicas and Redis send. The fixtures were captured from vLLM 0.33.0."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.api.usage import read_usage
from router.fleet.metrics_page import has_restarted, parse_metrics
from tests import fuzz
from tests.rig import DATA

ENDINGS = json.loads((DATA / "vllm_reply_endings.json").read_text())


def page(name):
    return parse_metrics((DATA / f"metrics_{name}.txt").read_text())


def test_a_busy_replicas_page():
    busy = page("busy")
    engine = busy.engines[0]
    assert (engine.cache_tokens, engine.block_tokens, engine.caching, engine.asleep) == (
        2064,
        16,
        True,
        False,
    )
    assert [busy.total(f"num_requests_{state}") for state in ("running", "waiting")] == [2, 2]
    assert busy.started == "1798171063.01"


@pytest.mark.parametrize("name", ["rust_frontend", "two_api_servers"])
def test_with_no_start_time_a_falling_counter_is_a_restart(name):
    before, after = page(name), page(name)
    assert not before.started and list(before.engines) == [0] and not has_restarted(before, after)
    before.engines[0].values["prompt_tokens_total"] += 1
    assert has_restarted(before, after)


@pytest.mark.parametrize("name", ENDINGS)
def test_usage_is_read_from_every_api(name):
    assert read_usage(ENDINGS[name].encode()) == (
        (24, 16, 6) if name.startswith("completions") else (43, 32, 8)
    )


def test_generated_text_cannot_pose_as_usage():
    assert read_usage(json.dumps({"content": '"usage":{"prompt_tokens":5}'}).encode()) is None


@given(
    st.sampled_from(list(fuzz.TARGETS)),
    st.lists(st.tuples(st.integers(0, 9999), st.binary(max_size=6), st.integers(0, 6)), max_size=4),
)
def test_damaged_input_is_refused_or_read_and_never_raises(name, edits):
    check, data = fuzz.TARGETS[name]
    assert check(data)
    for at, inserted, removed in edits:
        at %= len(data)
        data = data[:at] + inserted + data[at + removed :] or b"x"
    check(data)
