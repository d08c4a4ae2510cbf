import asyncio
import json
from itertools import pairwise

import msgspec
import pytest
from aiohttp import web

from router.config.base import ConfigError
from router.lab.bench.client import Result
from router.lab.bench.compare import Comparison
from router.lab.bench.counters import Counters, EngineFigures
from router.lab.bench.figures import cautions
from router.lab.bench.reasons import reason_in
from router.lab.bench.report import plots, render_report
from router.lab.bench.run_file import Manifest, Run
from router.lab.bench.runner import Options, run_bench
from router.lab.bench.summary import summarise
from router.lab.statistics import margin_95, signed_rank_p, upper_bound_95
from tests.release.surface import command
from tests.rig.leaky import Engine
from tests.rig.stack import CHAT, chat

QUICK = {"requests": 40, "rate": 200, "prompt_tokens": 400, "output_tokens": 4, "working_set": 0.02}


@pytest.mark.parametrize(
    ("prompts", "tokens", "hits", "cached", "expected"),
    [(100, 2000, 60, 1500, (0.45, 0.6)), (40, 3000, 10, 2000, (0.167, 0.25))],
)
def test_known_values_of_reuse(prompts, tokens, hits, cached, expected):
    run = summarise(
        [Result(0, prompt_tokens=tokens, cached_tokens=cached * (n < hits)) for n in range(prompts)]
    )
    assert (run.token_reuse, run.request_reuse) == pytest.approx(expected, abs=5e-4)


def test_known_values_of_the_statistics():
    assert upper_bound_95(0, 30) == pytest.approx(1 - 0.05 ** (1 / 30))
    assert signed_rank_p([1] * 12) == 2**-12 and signed_rank_p([-1, 2, 3]) == 0.25
    assert margin_95([1, 2, 3]) == pytest.approx(2.484, abs=1e-3)
    assert margin_95([-1, 1] * 5) == pytest.approx(2.262 / 3, rel=0.005)


async def test_the_four_cases(stack):
    replicas = await stack.replicas(2)
    router = await stack.router(replicas)
    cases = ("cold", "warm", "unique", "mixed-tenant")
    cold, warm, unique, mixed = [
        await run_bench(Options(router.url, c, admin_url=router.admin_url, **QUICK)) for c in cases
    ]
    for run in (warm, unique, mixed):
        assert [(r.at, r.prompt_tokens, r.output_tokens) for r in run.results] == [
            (r.at, r.prompt_tokens, r.output_tokens) for r in cold.results
        ]
    assert (
        warm.summary.request_reuse
        > cold.summary.request_reuse
        > mixed.summary.request_reuse
        > unique.summary.request_reuse
        == 0
    )
    assert cold.priming is None and warm.priming.requests > 0 and warm.summary.requests == 40
    assert warm.engines.token_reuse == pytest.approx(warm.summary.token_reuse)
    assert len(mixed.summary.tenants) == 4 and sum(cold.engines.request_shares) == pytest.approx(1)
    assert (cold.manifest.policy, cold.manifest.fleet_cache_tokens) == ("warm", 2 * 65_536)
    prompt = json.loads(replicas[0].seen[-1][2])["messages"][0]["content"]
    assert prompt[:12].encode() not in msgspec.json.encode(mixed)


async def test_what_is_not_exposed_is_missing_and_failures_are_kept(stack):
    replica = await stack.replica(cache_tokens=512)
    replica.reports_cached_tokens = False
    router = await stack.router([replica])
    run = await run_bench(Options(router.url, workload="unique", fleet_cache_tokens=1000, **QUICK))
    assert run.summary.token_reuse is run.engines.prefill_ms is run.manifest.prefix_caching is None
    assert len(run.results) == 40 > run.summary.failures["http 400"] > 0


async def test_counter_deltas_survive_a_restart(stack):
    async def send(count):
        for n in range(count):
            async with stack.http.post(replica.url + CHAT, json=chat(n)) as reply:
                await reply.read()

    replica = await stack.replica()
    await send(5)
    counters = Counters(stack.http, [replica.url])
    async with counters.counting():
        await send(1)
        await counters.poll()
        await replica.stop()
        await stack.replica(replica.port)
        await send(3)
    figures = counters.figures()
    assert figures.restarts == 1 and figures.token_reuse == pytest.approx(192 / (4 * 208))


async def test_answers_are_checked(stack, tmp_path, warmroute):
    lines = [
        {"request": chat("air", max_tokens=3), "expected": text}
        for text in ("One  two", "on", "four", "three")
    ]
    (tmp_path / "own").write_text("\n".join(map(json.dumps, lines)))
    options = ("--own-requests", tmp_path / "own", "--rate", 50, "--out", tmp_path / "run")
    await asyncio.to_thread(warmroute, "bench", (await stack.replica()).url, *options)
    assert [r["correct"] for r in json.loads((tmp_path / "run").read_text())["results"]] == [
        True,
        False,
        False,
        True,
    ]


def run_of(label, first_token_s, correct=True, error="", failed=1, **manifest):
    results = [
        Result(n, "", error if n < failed else "", first_token_s, 1, 100, 0, 1, correct)
        for n in range(50)
    ]
    fields = {
        "started": "",
        "model": "m",
        "case": "cold",
        "workload": "chat",
        "seed": 1,
        "warm_up_requests": 0,
        "requests": 50,
        "window_s": 9,
    }
    return Run(
        1,
        Manifest(label=label, **fields | manifest),
        summarise(results),
        EngineFigures(),
        None,
        results,
    )


@pytest.mark.parametrize(
    ("times", "changes", "verdict", "reason"),
    [
        ((0.5, 0.51, 0.52), {}, "ACCEPTED", "-49.0%"),
        ((0.95, 0.96, 0.97), {}, "REJECTED", "-4.0%, and --min-gain asks for -10%"),
        ((0.3, 0.7, 1.1), {}, "REJECTED", "within the noise"),
        ((0.5, 0.51, 0.52), {"correct": False}, "REJECTED", "Correct answers"),
        ((0.5, 0.51, 0.52), {"error": "http 503"}, "REJECTED", "Failed"),
        (
            (0.5, 0.51, 0.52),
            {"template_digest": "x"},
            "INCOMPARABLE",
            "chat template's digest differs: unknown in old, x in new",
        ),
        ((0.5, 0.51, 0.52), {"seed": 2}, "INCOMPARABLE", "seeds differ: 1 in old, 2 in new"),
    ],
)
def test_the_acceptance_rule(times, changes, verdict, reason):
    runs = [run_of("old", t) for t in (0.99, 1, 1.01)] + [
        run_of("new", t, **changes) for t in times
    ]
    (judgement,) = Comparison(runs, 0.1).judgements
    assert judgement.verdict == verdict and reason in " ".join(judgement.reasons)


def test_the_report_is_one_file_in_which_labels_stay_text():
    page = render_report(Comparison([run_of("old", 1), run_of("<script>$x^$", 0.5)], 0.1))
    assert "data:image/svg+xml" in page and "&lt;script&gt;" in page and "<script" not in page


async def test_a_closed_loop_waits_for_its_answers_and_is_compared_by_its_turns(stack):
    replica = await stack.replica()
    sizes = {"prompt_tokens": 100, "output_tokens": 1, "warm_up": 0, "label": "fast"}
    run = await run_bench(Options(replica.url, agents=1, seconds=1.5, think_s=0.02, **sizes))
    assert replica.seen[0][1]["x-stainless-read-timeout"] == "300"
    assert all(a.at + a.total_s <= b.at for a, b in pairwise(run.results))
    assert run.agents.turns_per_s == pytest.approx(len(run.results))
    slow, run = (msgspec.json.decode(msgspec.json.encode(run), type=Run) for _ in range(2))
    slow.manifest.label, slow.summary.requests_per_s = "slow", run.summary.requests_per_s / 2
    (judgement,) = Comparison([slow, run], 0.1).judgements
    assert (judgement.verdict, judgement.reasons[0]) == (
        "ACCEPTED",
        "the rate of turns changes by +100.0%",
    )


def compare(folder, *runs, options=()):
    files = [folder / f"{n}.json" for n in range(len(runs))]
    for file, run in zip(files, runs, strict=True):
        file.write_bytes(msgspec.json.encode(run))
    return command("bench", "compare", *files, *options)


async def test_another_models_replicas_count_in_no_figure(stack, tokenizer):
    embedders = [
        await Engine(model="an-embedder", routes=("/v1/embeddings",)).start(stack) for _ in range(3)
    ]
    replicas = await stack.replicas(2)
    router = await stack.router(
        embedders + replicas, policy="round-robin", tokenizer=str(tokenizer)
    )
    assert (await router.get("/v1/models")).json["data"][0]["id"] == "an-embedder"
    urls = tuple(replica.url for replica in embedders + replicas)
    for found_by in ({"admin_url": router.admin_url}, {"replicas": urls}):
        run = await run_bench(Options(router.url, **found_by, **QUICK))
        assert (run.engines.request_shares, run.engines.balance) == ([0.5, 0.5], 1)
        manifest = run.manifest
        assert (manifest.model, manifest.replicas) == ("simulated", 2)
        assert manifest.fleet_cache_tokens == 2 * 65_536


async def test_the_tokenizer_is_found_behind_a_router_that_does_not_name_it(stack):
    replica = await stack.replica()

    async def like_smg(request):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "simulated"}]})
        raise web.HTTPTemporaryRedirect(replica.url + request.path)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", like_smg)
    run = await run_bench(Options(await stack.serve(app), replicas=(replica.url,), **QUICK))
    assert run.manifest.tokenizer_digest


async def test_an_admin_url_that_is_none_is_refused(stack):
    replica = await stack.replica()
    with pytest.raises(ConfigError, match="--admin-url"):
        await run_bench(Options(replica.url, admin_url=replica.url, **QUICK))


async def test_balance_counts_each_data_parallel_rank(stack):
    replica = await stack.replica(engines=2)
    counters = Counters(stack.http, [replica.url])
    async with counters.counting():
        await stack.http.post(replica.url + CHAT, json=chat(1))
    assert counters.figures().balance == 2


async def test_counters_that_end_before_the_run_does_are_missing(stack):
    async def refuse(request):
        return web.Response(status=500)

    replica = await stack.replica()
    counters = Counters(stack.http, [replica.url])
    async with counters.counting():
        await stack.http.post(replica.url + CHAT, json=chat(1))
        await counters.poll()
        replica.metrics_fault = refuse
    assert counters.figures() == EngineFigures()


def test_a_run_that_leaves_requests_unanswered_does_not_look_best(tmp_path):
    runs = run_of("old", 1), run_of("new", 0.1, error="TimeoutError", failed=6)
    assert runs[1].summary.first_token_ms == {"p50": 100, "p90": None, "p99": None}
    curves = plots(Comparison(list(runs), 0.1)).axes[0].lines
    assert [max(curve.get_ydata()) for curve in curves] == [100, 88]
    result = compare(tmp_path, *runs, options=("--html", tmp_path / "report"))
    assert result.exit_code == 1 and "First token p90, ms 1,000 never" in " ".join(
        result.stdout.split()
    )
    for shown in (result.stdout, (tmp_path / "report").read_text()):
        assert "6 of 50 requests failed (6 with TimeoutError)" in shown


@pytest.mark.parametrize("old_failed", [50, pytest.param(0, marks=pytest.mark.slow)])
def test_runs_in_which_every_request_failed_still_get_a_report(tmp_path, old_failed):
    old = run_of("old", None if old_failed else 1, error="http 404", failed=old_failed)
    new = run_of("new", None, error="http 503", failed=50)
    result = compare(tmp_path, old, new, options=("--html", tmp_path / "report"))
    page = (tmp_path / "report").read_text()
    assert result.exit_code == 1 and ">REJECTED<" in page and "50 with http 503" in page


async def test_a_bench_of_a_router_asks_it_for_no_metrics_and_tells_why_it_is_refused(stack):
    router = await stack.router([await stack.replica()])
    options = QUICK | {"requests": 2, "fleet_cache_tokens": 1000, "warm_up": 1}
    await run_bench(Options(router.url, **options))
    assert await router.metric("errors_total") == 0
    with pytest.raises(ConfigError, match=r"http 404\. The model `other` does not exist"):
        await run_bench(Options(router.url, model="other", **options))


def test_a_servers_reason_is_one_short_line_without_the_key():
    body = json.dumps({"error": {"message": "Bad key\n\x1bsk-1" + "x" * 999}}).encode()
    assert reason_in(body, ["sk-1", ""]) == "Bad key …" + "x" * 191 + "…"


def test_a_run_that_answers_beats_a_baseline_that_did_not():
    runs = [run_of("old", 0.1, error="http 503", failed=6), run_of("new", 1)]
    assert Comparison(runs, 0.1).judgements[0].verdict == "ACCEPTED"


def test_one_run_cannot_pass_for_two_repeats(tmp_path):
    old, new = run_of("old", 1), run_of("new", 0.5)
    with pytest.raises(ConfigError, match=r"1\.json is the same run as .*0\.json"):
        compare(tmp_path, old, old, new)
    with pytest.raises(ConfigError, match="is given twice"):
        command("bench", "compare", *(tmp_path / f"{n}.json" for n in (0, 2, 2)))


def test_a_gain_short_of_the_threshold_names_it(tmp_path):
    runs = run_of("old", 1), run_of("new", 0.79)
    printed = compare(tmp_path, *runs, options=("--min-gain", 0.3)).stdout
    assert "changes by -21.0%, and --min-gain asks for -30%" in printed
    with pytest.raises(ConfigError, match=r"write 30% as 0\.3"):
        compare(tmp_path, *runs, options=("--min-gain", 30))


def test_unlike_manifests_are_named_by_the_option_that_differs(tmp_path):
    old = run_of("old", 1, size={"prompt_tokens": 2000, "output_tokens": 32})
    new = run_of("new", 0.5, size={"prompt_tokens": 400, "output_tokens": 32})
    result = compare(tmp_path, old, new)
    assert result.exit_code == 3
    assert "INCOMPARABLE new: --prompt-tokens differs: 2,000 in old, 400 in new\n" in result.stdout


@pytest.mark.parametrize(("slower", "verdict"), [(1, "ACCEPTED"), (2, "INCOMPARABLE")])
def test_repeats_may_have_their_own_seeds_but_not_their_own_rates(slower, verdict):
    runs = [run_of("old", 1, seed=n, window_s=9 + n) for n in (1, 2)]
    runs += [run_of("new", 0.5, seed=n, window_s=slower * (9 + n)) for n in (1, 2)]
    assert Comparison(runs, 0.1).judgements[0].verdict == verdict


@pytest.mark.parametrize(
    ("times", "verdict"),
    [({3: 2.4, 1: 0.5, 2: 1.45}, "ACCEPTED"), ({3: 0.5, 1: 2.4, 2: 1.45}, "REJECTED")],
)
def test_a_gain_on_every_seed_is_not_lost_in_the_spread_between_seeds(times, verdict):
    runs = [run_of("old", seconds, seed=seed) for seed, seconds in {1: 1, 2: 2, 3: 3}.items()]
    runs += [run_of("new", seconds, seed=seed) for seed, seconds in times.items()]
    assert Comparison(runs, 0.1).judgements[0].verdict == verdict


def test_other_traffic_and_a_late_bench_are_pointed_out():
    run = run_of("old", 0.5)
    run.engines.requests = 50
    assert cautions(run) == []
    run.engines.requests = 80
    for result in run.results[:10]:
        result.sent_late_s = 0.3
    other, late = cautions(run)
    assert "served 80 requests and this run sent 50" in other and "300 ms or more late" in late


async def test_a_trace_of_several_models_is_replayed_for_one(stack, tmp_path):
    models = {"embedder": 500, "simulated": 100}
    rows = [
        {"timestamp": n, "model": m, "input_length": size, "output_length": 1, "hash_ids": [n]}
        for n, (m, size) in enumerate([*models.items()] * 2)
    ]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    run = await run_bench(Options((await stack.replica()).url, trace=tmp_path / "trace", warm_up=0))
    assert [result.prompt_tokens < 200 for result in run.results] == [True, True]
