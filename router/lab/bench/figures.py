"""The figures that are shown for a run, by name."""

import math
from collections.abc import Callable
from typing import NamedTuple

from router.lab.bench.run_file import Run
from router.lab.bench.summary import waits_s
from router.lab.display import number, percent, print_table
from router.lab.statistics import percentile

NEVER = "never"  # for a percentile that falls among the failed requests

_LATE_S, _LATE_SHARE = 0.02, 0.1  # of the p90 first-token time
_OTHER_TRAFFIC = 1.1


class Figure(NamedTuple):
    read: Callable[[Run], float | None]
    decimals: int = 0


def _points(share: float | None) -> float | None:
    return None if share is None else 100 * share


def _percentile(kind: str, rank: int) -> Figure:
    def read(run: Run) -> float | None:
        seconds = percentile(waits_s(run.results, kind), rank)
        return None if seconds is None else 1000 * seconds

    return Figure(read)


def shown(value: float | None, decimals: int = 0) -> str:
    return NEVER if value == math.inf else number(value, decimals)


FIGURES: dict[str, Figure] = {
    "Token reuse, %": Figure(lambda run: _points(run.summary.token_reuse), 1),
    "Request reuse, %": Figure(lambda run: _points(run.summary.request_reuse), 1),
    **{f"First token p{p}, ms": _percentile("first_token_s", p) for p in (50, 90, 99)},
    **{f"Total time p{p}, ms": _percentile("total_s", p) for p in (50, 90, 99)},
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


def cautions(run: Run) -> list[str]:
    """What would make a reader take the run's figures for something that they are not."""
    found, summary = [], run.summary
    if failed := sum(summary.failures.values()):
        causes = ", ".join(f"{count} with {cause}" for cause, count in summary.failures.items())
        found.append(
            f"{failed} of {summary.requests} requests failed ({causes}). They count as never "
            "answered in the percentiles, and are left out of reuse."
        )
    # A closed loop's counters also cover its warm-up.
    served = 0 if run.agents else run.engines.requests or 0
    if served > _OTHER_TRAFFIC * summary.requests:
        found.append(
            f"The replicas served {served:,} requests and this run sent {summary.requests:,}, so "
            "the engines' figures include other traffic."
        )
    late_s = percentile([result.sent_late_s for result in run.results], 90) or 0
    if late_s > max(_LATE_S, _LATE_SHARE * (summary.first_token_ms["p90"] or math.inf) / 1000):
        found.append(
            f"The bench itself sent a tenth of its requests {1000 * late_s:,.0f} ms or more late, "
            "and that is in the times. Lower --rate, or give it a core of its own."
        )
    return found


def print_run(run: Run) -> None:
    rows = [[name, shown(figure.read(run), figure.decimals)] for name, figure in FIGURES.items()]
    rows += [[f"Failed with {cause}", str(n)] for cause, n in run.summary.failures.items()]
    if agents := run.agents:
        rows.append(["Longest wait for a turn, s", number(agents.longest_wait_s, 1)])
        if agents.batch_s:
            rows.append(["Time to finish the batch, s", number(agents.batch_s, 1)])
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
    for caution in cautions(run):
        print(caution)
