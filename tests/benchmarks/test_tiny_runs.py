"""Runs each benchmark at a tiny size, so that none rots. The figures mean nothing at that size.

A benchmark lists its tiny runs in `TINY`, one command line each.
"""

import ast
import contextlib
import os
import re
import subprocess
import sys

import psutil
import pytest

from loadtests.benchmarks.common import RUNNING_FLEET, vllm_fleet
from tests.rig import ROOT

SERVERS = ("stub_replica",)  # programs that benchmarks start
HUNG_AFTER_S = 400  # before pytest's own timeout, which ends the worker and names no cause


def tiny_runs(source):
    """Read and not imported, since a benchmark's imports are slow."""
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "TINY":
            return ast.literal_eval(node.value)
    return []


SOURCES = {file.stem: file.read_text() for file in (ROOT / "loadtests/benchmarks").glob("*.py")}
BENCHMARKS = {
    name: source
    for name, source in sorted(SOURCES.items())
    if '"__main__"' in source and name not in SERVERS
}


def runs(on_vllm):
    return [
        pytest.param(name, line, id=f"{name} {line}")
        for name, source in BENCHMARKS.items()
        for line in tiny_runs(source)
        if bool(re.search(r"(vllm|small)_fleet\(|vllm\.(replicas|servers)\(", source)) == on_vllm
    ]


def run(name, line, **env):
    command = [sys.executable, "-m", f"loadtests.benchmarks.{name}", *line.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | env, **pipes) as process:
        try:
            printed, errors = process.communicate(timeout=HUNG_AFTER_S)
        except subprocess.TimeoutExpired:
            for member in (*psutil.Process(process.pid).children(recursive=True), process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            pytest.fail(f"it hung, after printing {process.communicate()}")
    assert process.returncode == 0, printed + errors
    assert re.search(r"\d", printed), "it printed no figure"


@pytest.fixture(scope="module")
def fleet():
    with vllm_fleet(2, for_peers=True) as urls:
        yield urls


def test_every_benchmark_has_a_tiny_run():
    assert BENCHMARKS and not [name for name, source in BENCHMARKS.items() if not tiny_runs(source)]


def test_every_command_of_a_benchmark_has_a_tiny_run():
    for name, source in BENCHMARKS.items():
        commands = re.findall(r"@app\.command\(\)\ndef (\w+)", source)
        covered = {line.partition(" ")[0].replace("-", "_") for line in tiny_runs(source)}
        assert set(commands) <= covered, name


@pytest.mark.system
@pytest.mark.parametrize(("name", "line"), runs(on_vllm=False))
def test_it_runs(name, line):
    run(name, line)


@pytest.mark.vllm
@pytest.mark.parametrize(("name", "line"), runs(on_vllm=True))
def test_it_runs_on_real_vllm(name, line, fleet):
    run(name, line, **{RUNNING_FLEET: ",".join(fleet)})
