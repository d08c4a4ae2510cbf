"""The public trace formats, as their authors publish them, and agents that replay them."""

import json
import lzma
import random
from dataclasses import replace
from statistics import median, quantiles

import pytest

from router.config.base import ConfigError
from router.lab.bench.agents import play_agents, sdk_turns
from router.lab.engine.profiles import PROFILES
from router.lab.engine.scheduler import Engine, Request
from router.lab.traces.reading import read_trace
from router.lab.workloads.agent_tasks import ClosedLoop, paced_task, recorded_task
from router.lab.workloads.generators import Size
from tests.lab.test_sizing import has_note, simulate
from tests.rig.stack import MODEL

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 18:15:46.6805900,374,44
2023-11-16 18:15:50.9951690+00:00,396,109
"""
BURST_GPT = """Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type
5,ChatGPT,374,44,418,Conversation log
6,ChatGPT,0,0,0,Conversation log
9.314579,GPT-4,396,109,505,API log
"""


def call(t, blocks, first=1, think_s=0):
    ids = list(range(first, first + blocks))
    sizes = {"in": 64 * blocks + 9, "out": 3}
    return {"t": t, "type": "n", "model": "m", **sizes, "hash_ids": ids, "think_time": think_s}


def session(*requests, tool_tokens=640, scope="local"):
    head = {"id": "s", "block_size": 64, "hash_id_scope": scope, "tool_tokens": tool_tokens}
    return json.dumps(head | {"requests": requests}, indent=1)


def sub_agent(t, *requests):
    return {"t": t, "type": "subagent", "agent_id": "a", "duration_ms": None, "requests": requests}


def shared_tokens(first, second):
    return sum(a.tokens for a, b in zip(first.parts, second.parts, strict=False) if a == b)


@pytest.mark.parametrize("text", [AZURE, BURST_GPT], ids=["Azure", "BurstGPT"])
@pytest.mark.parametrize(
    "saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n") + ",,\r\n"]
)
def test_a_csv_gives_times_and_lengths_and_is_said_to_have_no_prefixes(tmp_path, text, saved):
    (tmp_path / "t").write_text(saved(text))
    rows = [(r.at, r.prompt_tokens, r.output_tokens) for r in read_trace(tmp_path / "t")]
    assert rows == [(0, 374, 44), (pytest.approx(4.314579, abs=1e-5), 396, 109)]
    assert has_note(simulate("--trace", tmp_path / "t"), "has no prefixes")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AZURE.replace("396", "many"), "line 3: .*prompt_tokens"),
        (AZURE.replace("2023-11-16 18:15:46", "noon"), "line 2: TIMESTAMP"),
        (BURST_GPT[:-22], "line 4: .*prompt_tokens"),
        ("a,b\n1,2\n", "not a trace.*ContextTokens"),
        (AZURE.splitlines()[0], "no records"),
    ],
)
def test_a_bad_csv_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "t").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_trace(tmp_path / "t")


def test_bailians_turns_follow_their_parents_and_share_their_blocks(tmp_path):
    def row(number, parent, ids):
        place = {"chat_id": number, "parent_chat_id": parent, "timestamp": 1.5 * number}
        return place | {"input_length": 16 * len(ids), "output_length": 9, "hash_ids": ids}

    rows = row(1, -1, [*range(20)]), row(2, -1, [*range(9), 99]), row(3, 1, [*range(40)])
    (tmp_path / "t").write_bytes(lzma.compress("\n".join(map(json.dumps, rows)).encode()))
    first, other, second = read_trace(tmp_path / "t")
    assert first.user == second.user != other.user and second.at == 3
    assert (shared_tokens(first, second), shared_tokens(first, other)) == (320, 128)
    assert not has_note(simulate("--trace", tmp_path / "t"), "has no prefixes")


@pytest.mark.parametrize(
    ("other", "shared"),
    [({}, 640), ({"tool_tokens": 700}, 0), ({"scope": "global"}, 6144)],
)
def test_sessions_share_only_their_tools_unless_their_ids_are_global(tmp_path, other, shared):
    scope = other.get("scope", "local")
    (tmp_path / "1.json").write_text(session(call(0, 100), call(9, 120), scope=scope))
    (tmp_path / "2.json").write_text(session(call(1, 99), **other))
    first, stranger, second = read_trace(tmp_path)
    assert (shared_tokens(first, second), shared_tokens(first, stranger)) == (6144, shared)


@pytest.fixture
def with_sub_agents(tmp_path):
    """Each round takes 1 s of pauses in the parent and 2 s in its two sub-agents, side by side."""
    helpers = [sub_agent(5, call(0, 9, n), call(3, 12, n, think_s=2)) for n in (100, 200)]
    (tmp_path / "t.json").write_text(session(call(0, 20), *helpers, call(20, 25, think_s=1)))
    return tmp_path / "t.json"


def test_sub_agents_run_together_while_their_parent_waits(with_sub_agents):
    answer = simulate("--trace", with_sub_agents, "--agents", 1, "--seconds", 300, "--think-s", 0)
    assert answer["task_s"]["p50"] == pytest.approx(3.3, abs=0.3)
    assert answer["requests"] == pytest.approx(6 * answer["tasks"], abs=6)


@pytest.mark.virtual_time
async def test_bench_runs_them_so_too(stack, with_sub_agents):
    loop = ClosedLoop(1, recorded_task(read_trace(with_sub_agents)), seconds=30, think_s=0)
    urls = [(await stack.replica()).url]
    results, figures = await play_agents(stack.http, urls, loop, sdk_turns(MODEL, "", None))
    assert figures.task_s["p50"] == pytest.approx(3.1, abs=0.2)
    assert len(results) == pytest.approx(6 * figures.tasks, abs=6)


def test_agents_pause_as_the_trace_says(tmp_path):
    row = {"timestamp": 0, "input_length": 512, "output_length": 1, "hash_ids": [1], "user": "a"}
    rows = (json.dumps(row | {"think_ms": ms}) for ms in (0, 30_000, 0, 20_000))
    (tmp_path / "t").write_text("\n".join(rows))
    answer = simulate("--trace", tmp_path / "t", "--agents", 1)
    assert answer["task_s"]["p50"] == pytest.approx(50, abs=0.2)
    assert has_note(simulate("--trace", tmp_path / "t"), "Only --agents")


def test_paced_agents_pause_as_recorded_ones_do():
    task, rng = paced_task(Size(0)), random.Random(1)
    pauses = [turn.think_s for _ in range(200) for turn in task(rng)]
    assert (median(pauses), quantiles(pauses, n=10)[-1]) == pytest.approx((8, 100), rel=0.1)


@pytest.mark.parametrize(
    ("gpu", "prefill_rates", "steps_ms"),
    [
        ("h100-8b", (41_000, 30_300, 16_500), (6.2, 12.8, 17.7, 23.8)),
        ("h100-32b", (17_200, 13_100, 7_700), (13.4, 22.2, 25.6, 30.7)),
        ("h100-70b", (14_200, 12_900, 8_900), (14.9, 22.8, 23.6, 26.0)),
    ],
)
def test_a_profile_gives_the_timings_that_it_was_fitted_to(gpu, prefill_rates, steps_ms):
    def step_ms(requests, tokens):
        engine = Engine(replace(PROFILES[gpu], cache_tokens=500_000))
        for _ in range(requests):
            engine.add(Request((), tokens, 1000))
        while (step := engine.begin_step()).repeats == 1:
            engine.end_step()
        return 1000 * step.seconds

    rates = [tokens / PROFILES[gpu].prefill_s(tokens, 0) for tokens in (8000, 32_000, 100_000)]
    batches = (1, 1000), (128, 1000), (32, 8000), (4, 100_000)
    assert rates == pytest.approx(prefill_rates, rel=0.05)
    assert [step_ms(*batch) for batch in batches] == pytest.approx(steps_ms, rel=0.05)


def test_engine_flags_override_the_named_profile():
    engine = simulate("--gpu", "h100-32b", "--step-ms", 9, "--requests", 5)["engine"]
    assert (engine["cache_tokens"], engine["step_s"]) == (308_000, 0.009)
    with pytest.raises(ConfigError, match="h100-8b, h100-32b"):
        simulate("--gpu", "a100")
