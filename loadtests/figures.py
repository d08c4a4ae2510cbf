"""Turns each answer into Locust statistics, and the thresholds into a verdict and an exit code.

Locust's own table is in milliseconds, so tokens are counted apart from it.
"""

import csv
import logging
from collections import Counter, defaultdict
from typing import Any

from locust import events
from locust.runners import MasterRunner, WorkerRunner
from options import add_number

from router.lab.bench.client import Result

FIRST_TOKEN, PER_TOKEN, TOTAL = "first token", "per token", "total"

# By workload: prompt, cached and output tokens, and the replies that had `reports` of cached ones.
tokens: defaultdict[str, Counter[str]] = defaultdict(Counter)
_verdicts: list[list[str]] = []  # what each run missed
_logged: list[str] = []  # of the present run


@events.init_command_line_parser.add_listener
def add_thresholds(parser: Any) -> None:
    add_number(parser, "--max-first-token-ms", 0.0, 0, help="at p90; 0 for no threshold")
    add_number(parser, "--max-per-token-ms", 0.0, 0, help="at p90; 0 for no threshold")
    add_number(parser, "--min-token-reuse", 0.0, 0, 1, help="0 to 1")
    add_number(parser, "--max-failures", 0.0, 0, 1, help="a share of requests, 0 to 1")


def report(environment: Any, workload: str, result: Result, reply_bytes: int = 0) -> None:
    """Only the total is a request to Locust, so that its rate and failure ratio stay true."""
    environment.events.request.fire(
        request_type=TOTAL,
        name=workload,
        response_time=1000 * (result.total_s or 0),
        response_length=reply_bytes,
        exception=RuntimeError(result.error) if result.error else None,
    )
    if result.error or result.first_token_s is None:
        return
    entry, prompt, output = environment.stats.get, result.prompt_tokens, result.output_tokens or 0
    entry(workload, FIRST_TOKEN).log(1000 * result.first_token_s, 0)
    if output > 1:
        decoding_s = (result.total_s or 0) - result.first_token_s
        entry(workload, PER_TOKEN).log(1000 * decoding_s / (output - 1), 0)
    counts = tokens[workload]
    counts.update(prompt=prompt or 0, output=output, cached=result.cached_tokens or 0)
    counts["reports"] += result.cached_tokens is not None


def all_tokens() -> Counter[str]:
    return sum(tokens.values(), Counter())


def token_reuse(counts: Counter[str]) -> float | None:
    """Some servers leave the count out on a miss, but one that never sends it has told us nothing."""
    return counts["cached"] / counts["prompt"] if counts["prompt"] and counts["reports"] else None


def token_rows() -> list[tuple[str, Counter[str]]]:
    return [*sorted(tokens.items()), ("all", all_tokens())]


def missed_thresholds(environment: Any) -> list[str]:
    options, stats = environment.parsed_options, environment.stats
    missed = []
    if not stats.total.num_requests:
        missed.append("no request was made")
    if environment.runner.exceptions:
        missed.append("a user raised an exception")
    if stats.total.fail_ratio > options.max_failures:
        missed.append(f"{stats.total.num_failures} of {stats.total.num_requests} requests failed")
    limits = {FIRST_TOKEN: options.max_first_token_ms, PER_TOKEN: options.max_per_token_ms}
    for kind, limit in limits.items():
        rows = [row for row in stats.entries.values() if row.method == kind and row.num_requests]
        if limit and not rows:
            missed.append(f"no {kind} time was measured")
        for row in rows if limit else ():
            if (p90 := row.get_response_time_percentile(0.9)) > limit:
                missed.append(f"{row.name}: p90 {kind} is {p90:g} ms, over {limit:g}")
    if (token_reuse(all_tokens()) or 0) < options.min_token_reuse:
        missed.append(f"{_reuse_in_words(all_tokens())}, under {100 * options.min_token_reuse:g}%")
    return missed


@events.init.add_listener
def follow_runs(environment: Any, **_: Any) -> None:
    def hand_over(data: dict[str, Any], **_: Any) -> None:
        data["tokens"] = {name: dict(counts) for name, counts in tokens.items()}
        tokens.clear()

    def take_over(data: dict[str, Any], **_: Any) -> None:
        for name, counts in data.get("tokens", {}).items():
            tokens[name].update(counts)

    events.report_to_master.add_listener(hand_over)
    events.worker_report.add_listener(take_over)
    events.reset_stats.add_listener(tokens.clear)
    if environment.reset_stats:
        events.spawning_complete.add_listener(lambda **_: tokens.clear())


@events.test_start.add_listener
def begin_run(**_: Any) -> None:
    tokens.clear()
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
        _write_tokens(f"{prefix}_tokens.csv")
    reuse = [f"{name}: {_reuse_in_words(counts)}" for name, counts in token_rows()]
    if _logged != reuse + missed:
        _logged[:] = reuse + missed
        for line in reuse if missed else [*reuse, "every threshold was met"]:
            logging.info(line)
        for threshold in missed:
            logging.error("threshold missed: %s", threshold)


def _reuse_in_words(counts: Counter[str]) -> str:
    reuse = token_reuse(counts)
    return "token reuse is not reported" if reuse is None else f"token reuse is {reuse:.1%}"


def _write_tokens(path: str) -> None:
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["Name", "Prompt Tokens", "Cached Tokens", "Output Tokens", "Token Reuse"])
        for name, n in token_rows():
            cached = n["cached"] if n["reports"] else None
            writer.writerow([name, n["prompt"], cached, n["output"], token_reuse(n)])
