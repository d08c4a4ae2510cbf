import gzip
import json
import random
from dataclasses import replace

import pytest
import yaml

from router.config.base import ConfigError
from router.lab.bench.client import Result
from router.lab.bench.counters import EngineFigures
from router.lab.bench.run_file import Manifest, Run
from router.lab.bench.summary import summarise as summarise_results
from router.lab.engine.scheduler import EngineSpec
from router.lab.simulation.arrivals import arrivals_of
from router.lab.simulation.capacity import (
    Slo,
    capacity,
    carries,
    summarise,
    times_at,
)
from router.lab.simulation.fit import fit_engine
from router.lab.simulation.setup import POLICIES, Setup
from router.lab.simulation.world import Outcome, World
from router.lab.traces.reading import read_trace
from router.lab.workloads.agent_tasks import recorded_task
from router.lab.workloads.generators import WORKLOADS, Part, Planned, Size, plan

SMALL = Setup(replicas=4, engine=EngineSpec(cache_tokens=200_000, block_tokens=512))
ROWS = [
    {"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [1, 2, 3]},
    {"timestamp": 4000, "input_length": 1600, "output_length": 5, "hash_ids": [1, 2, 4, 5]},
]
LINES = [json.dumps(row) for row in ROWS]


def arrivals(workload="chat", scope="organisation", rate=6):
    return arrivals_of(
        plan(workload, Size(800_000, working_set=0.5), 700, rate, seed=1), 512, scope
    )


def reuse(requests, **changes):
    return summarise(World(replace(SMALL, **changes)).run(requests), Slo())["token_reuse"]


def test_times_follow_from_the_engines_constants():
    engine = EngineSpec(
        block_tokens=512, step_s=0.01, prefill_tokens_per_s=10_000, kv_read_s_per_token=0
    )
    request = Planned((Part("user", 1, 10_000),), 11)
    cold, warm = World(Setup(replicas=1, engine=engine)).run(
        arrivals_of([request, replace(request, at=9)], 512)
    )
    assert (cold.first_token_s, cold.total_s) == pytest.approx((1.02, 1.12))
    assert (warm.cached, warm.first_token_s) == (9728, pytest.approx(0.0372))


@pytest.mark.parametrize("workload", WORKLOADS)
def test_workloads_are_seeded_and_overflow_the_cache(workload):
    assert arrivals(workload) == arrivals(workload)
    distinct = len({block for arrival in arrivals(workload) for block in arrival.blocks})
    assert (distinct * 512 > 800_000) == (workload != "one-document")


def test_warm_beats_blind_policies_and_nears_the_pooled_cache():
    found = {policy: reuse(arrivals(), policy=policy) for policy in POLICIES}
    assert found["warm"] > found["round-robin"] + 0.25
    assert found["warm"] == pytest.approx(found["pooled"], abs=0.03)


def test_hints_make_four_routers_as_good_as_one():
    one, shared = reuse(arrivals()), reuse(arrivals(), routers=4)
    assert shared == pytest.approx(one, abs=0.02)
    assert reuse(arrivals(), routers=4, hint_delay_s=None) < one - 0.05


def test_a_narrower_salt_costs_reuse():
    found = [reuse(arrivals("tenants", scope)) for scope in ("organisation", "user", "request")]
    assert found[0] > found[1] > found[2] == 0


def test_slower_gpus_get_less_work_with_no_setting():
    outcomes = World(replace(SMALL, speeds=(1, 1, 1, 0.4))).run(arrivals("unique", rate=4))
    assert sum(fate.lease.replica.name.endswith("3") for fate in outcomes) < 0.15 * len(outcomes)


def test_the_search_for_capacity_stops_at_the_edge():
    requests = arrivals("unique")
    rate = capacity(SMALL, requests, Slo())
    assert carries(SMALL, requests, rate, Slo()) and not carries(
        SMALL, requests, 1.05 * rate, Slo()
    )


@pytest.mark.slow
def test_a_cold_start_leaves_no_backlog_for_the_judged_requests():
    requests = arrivals_of(plan("agents", Size(800_000), 1000, 6, seed=1), 512)
    rate = capacity(SMALL, requests, Slo())
    first_judged = World(SMALL).run(requests, times_at(requests, rate))[200:250]
    assert sum(map(Slo().is_met, first_judged)) >= 45


def test_a_fit_recovers_the_constants_of_a_run():
    true = EngineSpec(
        cache_tokens=50_000,
        block_tokens=64,
        step_s=0.012,
        prefill_tokens_per_s=5000,
        kv_read_s_per_token=0,
        overhead_s=0.03,
    )
    planned = plan("chat", Size(150_000, 1500, 16), 200, rate=3, seed=1)
    outcomes = World(Setup(replicas=3, policy="least-load", engine=true)).run(
        arrivals_of(planned, 64)
    )
    results = [
        Result(
            f.at,
            "",
            "",
            f.first_token_s,
            f.total_s,
            f.arrival.prompt.tokens,
            f.cached,
            f.arrival.output_tokens,
        )
        for f in outcomes
    ]
    manifest = Manifest(
        label="",
        started="",
        model="",
        case="",
        workload="",
        seed=1,
        warm_up_requests=0,
        requests=200,
        window_s=0,
        replicas=3,
    )
    fitted = fit_engine(
        Run(1, manifest, summarise_results(results), EngineFigures(), None, results)
    )
    assert (fitted.prefill_tokens_per_s, fitted.step_s, fitted.overhead_s) == pytest.approx(
        (5000, 0.012, 0.03), rel=0.1
    )


@pytest.mark.parametrize(
    "data",
    [
        ("\ufeff" + "\r\n\r\n".join(LINES)).encode(),
        "\n".join(reversed(LINES)).encode(),
        gzip.compress("\n".join(LINES).encode()),
    ],
    ids=["BOM, CRLF and blank lines", "unsorted", "gzip"],
)
def test_traces_as_people_save_them(tmp_path, data):
    (tmp_path / "t").write_bytes(data)
    first, second = read_trace(tmp_path / "t")
    assert (first.at, second.at, [part.tokens for part in second.parts]) == (
        0,
        4,
        [512, 512, 512, 64],
    )
    assert first.user == second.user


def test_a_trace_in_another_encoding_is_named_as_such(tmp_path):
    (tmp_path / "t").write_text("\n".join(LINES), encoding="utf-16")
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        read_trace(tmp_path / "t")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{nope", "not one JSON object"),
        ('{"timestamp": 1}', "missing required field `input_length`"),
        (LINES[0].replace("1100", "-1"), r"`\$.input_length`"),
        (LINES[0].replace("1100", "9000"), "3 hash_ids do not fit"),
    ],
)
def test_a_bad_line_is_reported_with_its_number(tmp_path, line, message):
    (tmp_path / "t").write_text(f"{LINES[0]}\n\n{line}\n")
    with pytest.raises(ConfigError, match=f"line 3: .*{message}"):
        read_trace(tmp_path / "t")


@pytest.mark.slow
def test_a_sweep_prints_its_best_as_a_config_that_loads(warmroute, tmp_path):
    options = ("--requests", 600, "--replicas", 2, "--capacity", "--seeds", 1, "--json")
    report = json.loads(
        warmroute(
            "simulate",
            *options,
            "--sweep",
            "policy=round-robin,warm,pooled",
            "--sweep",
            "miss_cost=12",
        ).stdout
    )
    assert len(report["sweep"]) == 3 and report["capacity"] > report["sweep"][0]["capacity"]
    assert yaml.safe_load(report["config"]) == {"policy": "warm", "routing": {"miss_cost": 12}}
    (tmp_path / "c.yaml").write_text(report["config"])
    options = ("--replicas", 2, "--requests", 200, "--replicas-needed")
    assert (
        "Replicas needed" in warmroute("simulate", "--config", tmp_path / "c.yaml", *options).stdout
    )


@pytest.mark.parametrize(
    ("values", "advised", "said"),
    [("4,8,16", {"routing": {"miss_cost": 8}}, "which you have now"), ("4,16", None, "no change")],
)
@pytest.mark.slow
def test_a_sweep_that_ties_advises_no_change(warmroute, values, advised, said):
    """No prompt is reused, so the price of a miss can make no difference."""
    run = ("--workload", "unique", "--requests", 150, "--replicas", 1, "--capacity", "--seeds", 1)
    sweep = ("--sweep", f"miss_cost={values}", "--json")
    report = json.loads(warmroute("simulate", *run, *sweep).stdout)
    assert yaml.safe_load(report["config"]) == advised
    assert said in " ".join(report["notes"])


@pytest.mark.parametrize(
    ("output_tokens", "decoding_s", "is_met"),
    [(1, 0.001, True), (2, 0.049, True), (2, 0.09, False), (11, 0.49, True), (11, 0.54, False)],
)
def test_the_slo_judges_the_gaps_between_tokens(output_tokens, decoding_s, is_met):
    arrival = arrivals()[0]._replace(output_tokens=output_tokens)
    outcome = Outcome(arrival, 0, first_token_s=1, total_s=1 + decoding_s)
    assert Slo(per_token_s=0.05).is_met(outcome) is is_met


def test_the_hold_keeps_the_throughput_of_agents_that_overflow_the_caches(warmroute):
    run = ("--replicas", 1, "--agents", 22, "--seconds", 600, "--routers", 2)
    report = warmroute("simulate", *run, "--sweep", "max_hold_s=0,120", "--json")
    off, on = json.loads(report.stdout)["sweep"]
    assert on["turns_per_s"] > 1.5 * off["turns_per_s"] and on["refused"] == 0
    assert off["longest_hold_s"] == 0 < on["longest_hold_s"] <= 120


def test_agents_replay_a_traces_conversations_afresh_and_share_only_what_its_users_shared(tmp_path):
    rows = [row | {"user": user} for user in "ab" for row in ROWS]
    for row in rows[2:]:
        row["hash_ids"] = [1, *(10 * key for key in row["hash_ids"][1:])]
    (tmp_path / "t").write_text("\n".join(map(json.dumps, rows)))
    task, rng = recorded_task(read_trace(tmp_path / "t")), random.Random(1)
    replays = [task(rng) for _ in range(6)]
    assert all(first.parts[:2] == second.parts[:2] for first, second in replays)
    assert [len({turns[0].parts[n] for turns in replays}) for n in (0, 1)] == [1, 6]
