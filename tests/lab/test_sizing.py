"""The answers of `warmroute simulate` that people buy GPUs by."""

import json
import math

import pytest

from router.config.base import ConfigError
from router.lab.engine.scheduler import EngineSpec
from router.lab.simulation.arrivals import arrivals_of
from router.lab.simulation.setup import Setup
from router.lab.simulation.world import World
from router.lab.traces.reshaping import lengthened
from router.lab.workloads.generators import Part, Planned
from router.lab.workloads.words import text_of
from tests.release.surface import command
from tests.rig.stack import chat


def simulate(*options):
    result = command("simulate", "--json", "--prefill-rate", 25_000, *options)
    if result.exception:
        raise result.exception
    return json.loads(result.stdout)


def has_note(answer, words):
    return any(words in note for note in answer["notes"])


@pytest.fixture
def burst(tmp_path):
    """Sixty unique prompts of 4,096 tokens. A replica computes about six of them a second."""
    rows = (
        {"timestamp": n, "input_length": 4096, "output_length": 2, "hash_ids": [n] * 8}
        for n in range(60)
    )
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    return "--trace", tmp_path / "trace", "--seeds", 1


def test_a_short_trace_is_never_sized_under_what_prefill_alone_needs(burst):
    answer = simulate(*burst, "--rate", 30, "--replicas-needed")
    floor = math.ceil(30 * 4096 / 25_000)
    assert floor <= answer["replicas_needed"] <= floor + 2
    assert answer["token_reuse"] == 0 and has_note(answer, "repeated in new words")


def test_nor_is_its_capacity_over_what_prefill_allows(burst):
    answer = simulate(*burst, "--rate", 10, "--replicas", 2, "--capacity")
    assert 0.8 < answer["capacity"] / (2 * 25_000 / 4096) < 1


def test_a_backlog_that_grows_is_not_carried_though_the_run_ends_within_the_slo():
    """Decoding is the limit here, so the floor does not bind."""
    options = ("--workload", "unique", "--prompt-tokens", 64, "--output-tokens", 20, "--seeds", 1)
    engine = ("--max-num-seqs", 1, "--step-ms", 10, "--requests", 200, "--slo-first-token-s", 30)
    assert simulate(*options, *engine, "--replicas", 1, "--capacity")["capacity"] < 1.2 * 5


def test_a_rate_too_high_to_judge_is_refused_with_the_floor(burst):
    with pytest.raises(ConfigError, match="Prefill alone needs 353 replicas"):
        simulate(*burst, "--rate", 2000, "--replicas-needed")


def test_a_trace_is_repeated_only_for_a_search(burst):
    assert simulate(*burst, "--rate", 5, "--requests", 1000)["requests"] == 60


def test_a_burst_that_meets_the_slo_says_that_the_fleet_could_not_keep_it_up(burst):
    answer = simulate(*burst, "--rate", 100, "--replicas", 8, "--slo-token-ms", 1000)
    assert answer["slo_met"] == 1 and has_note(answer, "Prefill alone needs 18 replicas")


def test_a_repeated_trace_keeps_its_common_opening_and_its_own_reuse_and_gains_none():
    opening = Part("user", 0, 512)
    trace = [Planned((opening, Part("user", 1 + n // 2, 512)), 1, at=n) for n in range(40)]
    arrivals = arrivals_of(lengthened(trace, 120), 512)
    assert [len({arrival.blocks[n] for arrival in arrivals}) for n in (0, 1)] == [1, 60]
    assert arrivals[-1].at == pytest.approx(119, abs=0.1)


def test_the_figures_agree_with_the_replicas_needed_and_that_holds_on_every_seed():
    options = ("--rate", 7, "--requests", 400, "--replicas", 2, "--cache-tokens", 100_000)
    answer = simulate(*options, "--replicas-needed", "--seeds", 3)
    each = [simulate(*options, "--replicas-needed", "--seeds", 1, "--seed", n) for n in (1, 2, 3)]
    counts = [one["replicas_needed"] for one in each]
    assert answer["replicas_needed_range"] == [min(counts), max(counts)] != [max(counts)] * 2
    for one in (answer, *each):
        assert (one["slo_met"] >= 0.9 and one["keeps_up"]) == (one["replicas_needed"] <= 2)


def test_with_no_fleet_given_the_figures_are_those_of_the_fleet_that_is_needed(burst):
    answer = simulate(*burst, "--rate", 8, "--replicas-needed")
    assert answer["replicas"] == answer["replicas_needed"] == 2 and answer["slo_met"] >= 0.9


def test_it_says_which_speeds_are_assumed():
    answer = simulate("--requests", 5, "--prefill-rate", 9000, "--offload-tokens", 10**6)
    assert {"step_s", "load_tokens_per_s"} <= set(answer["assumed"])
    assert "prefill_tokens_per_s" not in answer["assumed"]
    assert "not measured: 6.2 ms a step" in " ".join(
        command("simulate", "--requests", 5, "--prefill-rate", 9000).stdout.split()
    )


def test_a_cpu_tier_brings_back_the_reuse_of_prefixes_that_overflow_the_gpus():
    options = ("--replicas", 2, "--cache-tokens", 100_000, "--working-set", 2, "--requests", 300)
    gpu_only, tiered = simulate(*options, "--sweep", "offload_tokens=0,400000")["sweep"]
    assert gpu_only["token_reuse"] < 0.3 and tiered["token_reuse"] > 0.6
    assert tiered["predicted_token_reuse"] == pytest.approx(tiered["token_reuse"], abs=0.02)
    assert tiered["offloaded_token_reuse"] > 0.3


def test_a_split_request_takes_a_prefill_a_transfer_and_a_step_and_a_warm_one_is_not_split():
    engine = EngineSpec(
        block_tokens=512, step_s=0.01, prefill_tokens_per_s=10_000, kv_read_s_per_token=0,
        transfer_tokens_per_s=50_000,
    )  # fmt: skip
    planned = [Planned((Part("user", 1, 10_000),), 11, at=at) for at in (0, 9)]
    world = World(Setup(replicas=2, prefillers=1, engine=engine))
    cold, warm = world.run(arrivals_of(planned, 512))
    assert (cold.cached, cold.first_token_s) == (0, pytest.approx(1.02 + 0.2 + 0.0101))
    assert (warm.prefill, warm.cached) == (None, 9728)
    assert {replica.own for replica in world.routers[0].replicas} == {(0, 0, 0)}


LONG_PROMPTS = ("--workload", "unique", "--prompt-tokens", 16_000, "--output-tokens", 100,
                "--requests", 100, "--seeds", 1, "--split", "--slo-first-token-s", 5)  # fmt: skip


@pytest.mark.parametrize(("token_ms", "wins"), [(10, True), (500, False)])
def test_splitting_wins_only_where_prefill_must_not_stall_answers(token_ms, wins):
    answer = simulate(*LONG_PROMPTS, "--replicas", 3, "--slo-token-ms", token_ms)
    split = answer["split"]
    assert split["beats_unsplit"] is wins and (split["capacity"] > answer["capacity"]) is wins
    assert split["prefill_replicas"] + split["decode_replicas"] == 3


def test_it_finds_how_many_of_each_role_are_needed():
    options = (*LONG_PROMPTS, "--rate", 3, "--slo-token-ms", 10)
    split = simulate(*options, "--replicas-needed")["split"]
    prefillers, decoders = split["prefill_needed"], split["decode_needed"]
    assert prefillers > 3 * 16_000 / 25_000 and split["slo_met"] >= 0.9
    plain = [option for option in options if option != "--split"]
    fewer = simulate(
        *plain, "--replicas", prefillers + decoders - 1, "--prefillers", prefillers - 1
    )
    assert fewer["slo_met"] < 0.9 or not fewer["keeps_up"]


async def test_a_recording_of_two_models_with_short_prompts_is_simulated_by_model(stack, tmp_path):
    fleet = [await stack.replica(model=name, adapters=[f"{name}-lora"]) for name in ("a", "b")]
    router = await stack.router(fleet, record_trace=str(tmp_path / "trace"))
    measured = {}
    for model, shared_words, own_words in (("a", 100, 250), ("b-lora", 30, 60)):
        opening = text_of(0, shared_words)
        bodies = [chat(opening, text_of(n, own_words), model=model) for n in range(1, 11)]
        usages = [(await router.post(body)).json["usage"] for body in bodies]
        cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
        measured[model[0]] = cached / sum(usage["prompt_tokens"] for usage in usages)
    await router.stop()
    options = ("--trace", tmp_path / "trace", "--replicas", 1)
    answers = simulate(*options)["models"]
    assert min(measured.values()) > 0.15
    assert {a["model"]: a["token_reuse"] for a in answers} == pytest.approx(measured, abs=0.01)
    assert simulate(*options, "--model", "b")["requests"] == 10
    with pytest.raises(ConfigError, match="its models: a, b"):
        simulate(*options, "--model", "c")
