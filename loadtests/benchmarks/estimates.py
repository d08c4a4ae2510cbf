"""How true the router's predictions and `simulate` are, on three real vLLM replicas."""

import json
import subprocess
import sys
from typing import Any

import typer

from loadtests.benchmarks.common import metric, scratch, vllm_fleet
from router.lab import processes
from router.lab.display import number, percent, print_table

TINY = ["--fitted-requests 24 --judged-requests 6"]  # a fit needs 20

CHATS = [
    "--workload",
    "chat",
    "--prompt-tokens",
    "1500",
    "--output-tokens",
    "16",
    "--working-set",
    "0.6",
]
FITTED = [*CHATS, "--rate", "3", "--seed", "9"]
JUDGED = [*CHATS, "--rate", "8", "--seed", "1"]


def warmroute(*arguments: object) -> str:
    command = [sys.executable, "-m", "router", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"warmroute {arguments[0]} failed: {result.stderr}")
    return result.stdout


def figures(run: dict[str, Any]) -> list[str]:
    return [percent(run["token_reuse"]), number(run["first_token_ms"]["p50"])]


def main(fitted_requests: int = 90, judged_requests: int = 400) -> None:
    fitted = [*FITTED, "--requests", fitted_requests]
    judged = [*JUDGED, "--requests", judged_requests]
    rows = []
    with scratch() as folder, vllm_fleet() as replicas:
        fit, out = folder / "fit.json", folder / "run.json"
        with processes.router(replicas, "--policy", "least-load") as router:
            warmroute("bench", router.url, "--admin-url", router.admin_url, *fitted, "--out", fit)
        for policy in ("round-robin", "warm"):
            with processes.router(replicas, "--policy", policy) as router:
                warmroute(
                    "bench", router.url, "--admin-url", router.admin_url, *judged, "--out", out
                )
                tokens = [
                    metric(router, "checked_tokens_total", k)
                    for k in ('"prompt"', '"predicted"', '"actual"')
                ]
                close, checked = (
                    metric(router, "checked_requests_total", k) for k in ("within_stride", '"all"')
                )
            options = ("--fit", fit, "--batch-tokens", 2048, "--policy", policy, "--json")
            simulated = json.loads(warmroute("simulate", *judged, *options))
            predicted = [
                percent(tokens[1] / tokens[0]),
                percent(tokens[2] / tokens[0]),
                percent(close / checked),
            ]
            rows.append(
                [
                    policy,
                    *figures(json.loads(out.read_text())["summary"]),
                    *figures(simulated),
                    *predicted,
                ]
            )
    print(simulated["engine"])
    headings = [
        "",
        "Real reuse",
        "p50, ms",
        "Simulated reuse",
        "p50, ms",
        "Router predicted",
        "Actual",
        "Within a stride",
    ]
    print_table(headings, rows)


if __name__ == "__main__":
    typer.run(main)
