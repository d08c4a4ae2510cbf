import json

import pytest

from loadtests.benchmarks.capacity import Cell, attainable, prepare


def slo_for(folder, prompt_tokens):
    blocks = prompt_tokens // 512
    rows = (
        {
            "timestamp": 1000 * n,
            "input_length": blocks * 512,
            "output_length": 2,
            "hash_ids": list(range(n * blocks, (n + 1) * blocks)),
        }
        for n in range(20)
    )
    trace = folder / "trace.jsonl"
    trace.write_text("\n".join(map(json.dumps, rows)))
    return attainable(*prepare(Cell(str(trace), 2, 460_800, 0, 0.7, None)))


@pytest.mark.parametrize(("prompt_tokens", "first_token_s"), [(8000, 2), (60_000, 4)])
def test_rules_are_compared_within_an_slo_that_idle_engines_meet(
    tmp_path, prompt_tokens, first_token_s
):
    assert slo_for(tmp_path, prompt_tokens).first_token_s == first_token_s


def test_prompts_too_long_for_any_slo_are_named_as_the_cause(tmp_path):
    with pytest.raises(SystemExit, match="idle engines"):
        slo_for(tmp_path, 300_000)
