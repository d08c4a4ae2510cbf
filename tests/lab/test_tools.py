"""The demo, `explain`, `audit` and the Locust users."""

import asyncio
import csv
import json
import shlex
import subprocess
import sys

import pytest

from router.lab import processes
from router.lab.audit import Finding, Party, RouteAudit, Target, overall
from router.lab.engine import EngineSpec
from router.lab.explain import explain, read_request
from tests.rig import ROOT
from tests.rig.stack import CHAT, TENANTS, chat

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"a": 1, "b": 2}}}
    for name in "fg"
]


def test_the_demo_shows_both_policies_and_keep_prints_a_curl_line_that_works():
    command = [sys.executable, "-m", "router", "demo", "--seconds", "6", "--keep"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            lines = []
            while not (line := demo.stdout.readline()).startswith("curl"):
                assert line, lines
                lines.append(line)
            answer = subprocess.run(shlex.split(line), capture_output=True, text=True).stdout
        finally:
            demo.terminate()
    (reuse,) = [line.replace("%", "").split()[2:] for line in lines if "Token reuse" in line]
    assert float(reuse[1]) > float(reuse[0]) + 10
    assert "X-Warmroute-Reason" in answer and " one two" in answer and demo.returncode == 0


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


async def audit(stack, url, **options):
    target = Target(url, "simulated", Party("acme-key"), Party("acme-key"), Party("bolt-key"))
    return await RouteAudit(stack.http, target, CHAT, trials=18, **options).run()


async def test_audit_repeats_itself_until_a_balancer_cannot_hide_the_leak(stack):
    router = await stack.router(await stack.replicas(5), policy="round-robin")
    finding = await audit(stack, router.url)
    assert (finding.verdict, finding.evidence) == ("LEAK", "counter") and finding.leaks > 12


async def test_audit_times_replies_where_there_is_no_counter(stack):
    replica = await stack.replica(prefill_tokens_per_s=5000)
    replica.reports_cached_tokens = False
    finding = await audit(stack, replica.url)
    assert (finding.verdict, finding.evidence) == ("LEAK", "timing")


async def test_audit_bounds_the_leak_rate_and_checks_replicas_directly(stack, warmroute):
    good, old = await stack.replicas(2)
    old.ignores_salt_on = [CHAT]
    router = await stack.router([good], tenants=TENANTS)
    options = ("audit", router.url, "--key-a", "acme-key", "--key-b", "bolt-key", "--route", CHAT)
    printed = (await asyncio.to_thread(warmroute, *options)).stdout
    assert "Verdict: ISOLATED" in printed and "9.5%" in printed and "acme-key" not in printed
    assert (
        "Verdict: LEAK"
        in (await asyncio.to_thread(warmroute, *options, "--replica", old.url, expect=1)).stdout
    )


def test_an_audit_that_tested_nothing_is_no_pass():
    assert overall([Finding("url", CHAT, "CLOSED", "")]) == "INCONCLUSIVE"


@pytest.fixture(scope="module")
def locust(tokenizer, tmp_path_factory):
    venv = tmp_path_factory.mktemp("locust")
    subprocess.run(["uv", "venv", "-q", venv], check=True)
    subprocess.run(
        [
            "uv",
            "pip",
            "install",
            "-q",
            "-p",
            venv,
            "--compile-bytecode",
            "--group",
            "load",
            "-e",
            ".",
        ],
        check=True,
        cwd=ROOT,
    )
    with (
        processes.sim_replicas(tokenizer, processes.free_ports(2), EngineSpec()) as fleet,
        processes.router(fleet.urls) as router,
    ):
        size = (
            "--prompt-tokens",
            300,
            "--output-tokens",
            4,
            "--fleet-cache-tokens",
            3000,
            "--user-rate",
            5,
        )

        def command(*options, files="loadtests/locustfile.py"):
            paths = ",".join(str(ROOT / file) for file in files.split(","))
            return list(
                map(str, [venv / "bin/locust", "-f", paths, "-H", router.url, *size, *options])
            )

        yield command


def run(command, expect=0):
    result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert result.returncode == expect, result.stderr[-3000:]
    return result.stderr


def rows_of(prefix):
    with open(f"{prefix}_stats.csv") as file:
        return {
            (row["Name"], row["Type"]) for row in csv.DictReader(file) if int(row["Request Count"])
        }


def test_every_locust_user_reports_its_times_apart(locust, tmp_path):
    (tmp_path / "trace").write_text(
        '{"timestamp": 0, "input_length": 600, "output_length": 4, "hash_ids": [1, 2]}'
    )
    run(
        locust(
            "--headless",
            "-u",
            8,
            "-r",
            8,
            "-t",
            "4s",
            "--trace",
            tmp_path / "trace",
            "--csv",
            tmp_path / "out",
            "--min-token-reuse",
            0.1,
        )
    )
    workloads = ("documents", "chat", "agents", "hot", "one-document", "unique", "tenants", "trace")
    kinds = ("first token", "per token", "total", "token reuse %")
    assert {(name, kind) for name in workloads for kind in kinds} <= rows_of(tmp_path / "out")


@pytest.mark.parametrize(("shape", "users"), [("step", ["5", "10"]), ("burst", ["2", "10"])])
def test_a_missed_threshold_sets_the_exit_code_under_each_shape(locust, shape, users):
    options = (
        "--headless",
        "-u",
        10,
        "--shape",
        shape,
        "--stages",
        2,
        "--stage-seconds",
        2,
        "--min-token-reuse",
        0.5,
    )
    log = run(
        locust(*options, "Unique", files="loadtests/locustfile.py,loadtests/shapes.py"), expect=1
    )
    assert "threshold missed: token reuse is 0.0%" in log
    assert [line.split()[-6] for line in log.splitlines() if "Shape test updating" in line] == users


def test_a_distributed_run_with_the_web_ui(locust, tmp_path):
    port, web_port = processes.free_ports(2)
    master = ("--master", "--master-bind-host", "127.0.0.1", "--master-bind-port", port, "--expect-workers", 2,
              "--web-host", "127.0.0.1", "--web-port", web_port, "--autostart", "--autoquit", 1, "-u", 4, "-r", 4,
              "-t", "5s", "--csv", tmp_path / "out", "--min-token-reuse", 0.1, "Chat")  # fmt: skip
    worker = locust("--worker", "--master-host", "127.0.0.1", "--master-port", port)
    with (
        processes.child(locust(*master)) as process,
        processes.child(worker),
        processes.child(worker),
    ):
        processes.wait_until_ok(processes.local_url(web_port), process)
        assert process.wait(60) == 0
    assert ("chat", "first token") in rows_of(tmp_path / "out")
