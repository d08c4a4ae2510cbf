"""The figures that are shown for a run, by name."""

from collections.abc import Callable
from typing import NamedTuple

from router.lab.bench.run_file import Run
from router.lab.display import number, percent, print_table


class Figure(NamedTuple):
    read: Callable[[Run], float | None]
    decimals: int = 0


def _points(share: float | None) -> float | None:
    return None if share is None else 100 * share


def _percentile(times: str, name: str) -> Figure:
    return Figure(lambda run: getattr(run.summary, times)[name])


FIGURES: dict[str, Figure] = {
    "Token reuse, %": Figure(lambda run: _points(run.summary.token_reuse), 1),
    "Request reuse, %": Figure(lambda run: _points(run.summary.request_reuse), 1),
    **{f"First token {p}, ms": _percentile("first_token_ms", p) for p in ("p50", "p90", "p99")},
    **{f"Total time {p}, ms": _percentile("total_ms", p) for p in ("p50", "p90", "p99")},
    "Requests per second": Figure(lambda run: run.summary.requests_per_s, 2),
    "Output tokens per second": Figure(lambda run: run.summary.output_tokens_per_s),
    "Failed, %": Figure(lambda r: 100 * sum(r.summary.failures.values()) / r.summary.requests, 1),
    "Correct answers, %": Figure(lambda run: _points(run.summary.correct), 1),
    "Engine token reuse, %": Figure(lambda run: _points(run.engines.token_reuse), 1),
    "Engine queue, mean ms": Figure(lambda run: run.engines.queue_ms, 1),
    "Engine prefill, mean ms": Figure(lambda run: run.engines.prefill_ms, 1),
    "Engine decode, mean ms": Figure(lambda run: run.engines.decode_ms, 1),
    "Preemptions": Figure(lambda run: run.engines.preemptions),
    "Busiest replica over the mean": Figure(lambda run: run.engines.balance, 2),
}


def print_run(run: Run) -> None:
    rows = [[name, number(figure.read(run), figure.decimals)] for name, figure in FIGURES.items()]
    rows += [[f"Failed with {cause}", str(n)] for cause, n in run.summary.failures.items()]
    if agents := run.agents:
        rows.append(["Longest wait for a turn, s", number(agents.longest_wait_s, 1)])
        rows.append(["Tasks finished", str(agents.tasks)])
        rows += [[f"Task time {p}, s", number(s, 1)] for p, s in agents.task_s.items()]
    if run.engines.restarts:
        rows.append(["Replica restarts", str(run.engines.restarts)])
    if priming := run.priming:
        cost = f"{priming.requests} requests, {number(priming.prompt_tokens)} tokens"
        rows.append(["Priming, outside the window", f"{cost}, {priming.seconds:.1f} s"])
    print_table(
        [f"{run.manifest.workload}, {run.summary.requests} requests", run.manifest.label], rows
    )
    if tenants := run.summary.tenants:
        print_table(
            ["Tenant", "Requests", "Token reuse", "Request reuse"],
            [
                [n, t.requests, percent(t.token_reuse), percent(t.request_reuse)]
                for n, t in tenants.items()
            ],
        )
