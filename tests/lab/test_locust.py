import csv
import subprocess

import pytest

from router.lab import processes
from router.lab.engine.scheduler import EngineSpec
from router.lab.workloads.generators import WORKLOADS
from tests.rig import ROOT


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
    # Locust leaves a class out unless there is a user for each.
    workloads = (*WORKLOADS, "trace")
    run(
        locust(
            "--headless",
            "-u",
            len(workloads),
            "-r",
            len(workloads),
            "-t",
            "8s",
            "--trace",
            tmp_path / "trace",
            "--csv",
            tmp_path / "out",
            "--min-token-reuse",
            0.1,
        )
    )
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
