"""Sets a run's figures against its thresholds, and turns that into log lines and an exit code."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import figures
import gevent
import waiting
from locust import events
from locust.runners import MasterRunner, WorkerRunner
from locust.stats import calculate_response_time_percentile
from options import add_number

_WARN_EVERY_S = 5
_REASONS_SHOWN = 3

_verdicts: list[list[str]] = []  # what each run missed
_logged: list[str] = []  # of the present run


class Check(NamedTuple):
    name: str
    figure: str
    threshold: str  # empty if none is set
    miss: str  # empty unless it is missed

    def __str__(self) -> str:
        return f"{self.name}: {self.figure} ({self.threshold or 'no threshold is set'})"


@events.init_command_line_parser.add_listener
def add_thresholds(parser: Any) -> None:
    add_number(parser, "--max-first-token-ms", 0.0, 0, help="at p90; 0 for no threshold")
    add_number(parser, "--max-per-token-ms", 0.0, 0, help="at p90; 0 for no threshold")
    add_number(parser, "--min-token-reuse", 0.0, 0, 1, help="0 to 1")
    add_number(parser, "--max-failures", 0.0, 0, 1, help="a share of requests, 0 to 1")


def checks(environment: Any) -> list[Check]:
    options = environment.parsed_options
    return [
        _failures(environment),
        *_times(environment, figures.FIRST_TOKEN, options.max_first_token_ms),
        *_times(environment, figures.PER_TOKEN, options.max_per_token_ms),
        _reuse(options.min_token_reuse),
    ]


def missed_thresholds(environment: Any) -> list[str]:
    missed = [check.miss for check in checks(environment) if check.miss]
    if environment.runner.exceptions:
        missed.insert(0, "a user raised an exception")
    if not environment.stats.total.num_requests:
        missed.insert(0, "no request has ended")
    return missed


def reasons(environment: Any) -> list[str]:
    """The commonest, for the requests that failed."""
    counts = Counter[str]()
    for entry in environment.stats.errors.values():
        counts[str(entry.error)] += entry.occurrences
    return [f"{count:,} failed with {text}" for text, count in counts.most_common(_REASONS_SHOWN)]


def waits_in_words(environment: Any) -> str:
    """Empty if every request under way is getting tokens."""
    patience_s = waiting.patience_s(environment)
    waits = [w for w in waiting.waits(environment) if not w.has_token or w.silent_s > patience_s]
    if not waits:
        return ""
    names = ", ".join(sorted({wait.workload for wait in waits}))
    longest_s = max(wait.silent_s for wait in waits)
    return f"{len(waits):,} waiting for a token, the longest for {longest_s:.1f} s, in {names}"


def _failures(environment: Any) -> Check:
    total, most = environment.stats.total, environment.parsed_options.max_failures
    hung = len(waiting.hung(environment))
    failed, requests = total.num_failures + hung, total.num_requests + hung
    figure = f"{failed:,} of {requests:,}"
    miss = f"{figure} requests failed{' or are hung' * bool(hung)}" * (failed > most * requests)
    return Check("Failed or hung requests", figure, f"at most {100 * most:g}%", miss)


def _times(environment: Any, kind: str, limit: float) -> Iterator[Check]:
    """A request that has already waited past the limit for its first token counts with that wait."""
    rows = [row for row in environment.stats.entries.values() if row.method == kind]
    times = {row.name: Counter(row.response_times) for row in rows if row.num_requests}
    for wait in waiting.waits(environment) if limit and kind == figures.FIRST_TOKEN else ():
        if not wait.has_token and 1000 * wait.silent_s > limit:
            times.setdefault(wait.workload, Counter())[round(1000 * wait.silent_s)] += 1
    threshold = f"at most {limit:,g} ms" * bool(limit)
    if not times:
        miss = f"no {kind} time was measured" * bool(limit)
        yield Check(f"p90 {kind}", "not measured", threshold, miss)
    for name, counts in sorted(times.items()):
        p90 = calculate_response_time_percentile(counts, counts.total(), 0.9)
        miss = f"{name}: p90 {kind} is {p90:g} ms, over {limit:g}" * (0 < limit < p90)
        yield Check(f"p90 {kind}, {name}", f"{p90:,g} ms", threshold, miss)


def _reuse(least: float) -> Check:
    reuse = figures.token_reuse(figures.all_tokens())
    figure = figures.reuse_in_words(figures.all_tokens())
    miss = f"token reuse is {figure}, under {100 * least:g}%" * ((reuse or 0) < least)
    return Check("Token reuse", figure, f"at least {100 * least:g}%" * bool(least), miss)


@events.init.add_listener
def warn_of_hangs(environment: Any, **_: Any) -> None:
    def watch() -> None:
        while True:
            gevent.sleep(_WARN_EVERY_S)
            if waiting.hung(environment):
                logging.warning("requests are hung: %s", waits_in_words(environment))

    if not isinstance(environment.runner, WorkerRunner):
        gevent.spawn(watch)


@events.test_start.add_listener
def begin_run(**_: Any) -> None:
    _logged.clear()
    _verdicts.append([])


@events.test_stop.add_listener
def end_run(environment: Any, **_: Any) -> None:
    runner = environment.runner
    if isinstance(runner, WorkerRunner):
        # The master judges the run as soon as we have stopped, which is before our next report.
        last: dict[str, Any] = {}
        events.report_to_master.fire(client_id=runner.client_id, data=last)
        runner.send_message("stats", last)
    # A master that is about to quit has not stopped its workers yet.
    elif not (isinstance(runner, MasterRunner) and runner.user_count):
        judge(environment)


@events.quitting.add_listener
def judge(environment: Any, **_: Any) -> None:
    if isinstance(environment.runner, WorkerRunner):
        return
    _verdicts[-1:] = [missed := missed_thresholds(environment)]
    environment.process_exit_code = int(any(_verdicts))
    if prefix := environment.parsed_options.csv_prefix:
        figures.write_tokens(f"{prefix}_tokens.csv")
    lines = [
        f"{name}: token reuse is {figures.reuse_in_words(n)}" for name, n in figures.token_rows()
    ]
    lines += [*map(str, checks(environment)), *reasons(environment)]
    if _logged != lines + missed:
        _logged[:] = lines + missed
        for line in lines if missed else [*lines, "every threshold was met"]:
            logging.info("%s", line)
        for threshold in missed:
            logging.error("threshold missed: %s", threshold)
