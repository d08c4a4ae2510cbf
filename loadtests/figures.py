"""Turns each answer into Locust statistics, and the thresholds into an exit code."""

import logging
from typing import Any

from locust import events
from locust.runners import WorkerRunner

from router.lab.bench.client import Result

FIRST_TOKEN, PER_TOKEN, TOTAL, REUSE = "first token", "per token", "total", "token reuse %"


@events.init_command_line_parser.add_listener
def add_thresholds(parser: Any) -> None:
    add = parser.add_argument
    add("--max-first-token-ms", type=float, default=0, help="at p90; 0 for no threshold")
    add("--max-per-token-ms", type=float, default=0, help="at p90; 0 for no threshold")
    add("--min-token-reuse", type=float, default=0, help="0 to 1")
    add("--max-failures", type=float, default=0, help="a share of requests, 0 to 1")


def report(environment: Any, workload: str, result: Result) -> None:
    """Only the total is a request to Locust, so that its rate and failure ratio stay true."""
    environment.events.request.fire(
        request_type=TOTAL,
        name=workload,
        response_time=1000 * (result.total_s or 0),
        response_length=result.output_tokens or 0,
        exception=RuntimeError(result.error) if result.error else None,
    )
    if result.error or result.first_token_s is None:
        return
    entry = environment.stats.get
    entry(workload, FIRST_TOKEN).log(1000 * result.first_token_s, 0)
    if (tokens := result.output_tokens or 0) > 1:
        decoding_s = (result.total_s or 0) - result.first_token_s
        entry(workload, PER_TOKEN).log(1000 * decoding_s / (tokens - 1), 0)
    if result.cached_tokens is not None and result.prompt_tokens:
        # The sizes of these two rows are summed across workers, and give the weighted figure.
        entry(workload, REUSE).log(
            100 * result.cached_tokens / result.prompt_tokens, result.cached_tokens
        )
        entry(workload, "prompt tokens").log(result.prompt_tokens, result.prompt_tokens)


@events.quitting.add_listener
def judge(environment: Any, **_: Any) -> None:
    if isinstance(environment.runner, WorkerRunner):
        return
    options, stats = environment.parsed_options, environment.stats
    rows = list(stats.entries.values())
    broken = []
    if not stats.total.num_requests:
        broken.append("no request was made")
    if environment.runner.exceptions:
        broken.append("a user raised an exception")
    if stats.total.fail_ratio > options.max_failures:
        broken.append(f"{stats.total.fail_ratio:.1%} of requests failed")
    limits = {FIRST_TOKEN: options.max_first_token_ms, PER_TOKEN: options.max_per_token_ms}
    for row in rows:
        if (limit := limits.get(row.method)) and (
            p90 := row.get_response_time_percentile(0.9)
        ) > limit:
            broken.append(f"{row.name}: p90 {row.method} is {p90} ms, over {limit:g}")
    cached, prompt = (
        sum(row.total_content_length for row in rows if row.method == kind)
        for kind in (REUSE, "prompt tokens")
    )
    reuse = f"token reuse is {cached / prompt:.1%}" if prompt else "token reuse is not reported"
    logging.info(reuse)
    if options.min_token_reuse and (not prompt or cached / prompt < options.min_token_reuse):
        broken.append(reuse)
    for threshold in broken:
        logging.error("threshold missed: %s", threshold)
    environment.process_exit_code = int(bool(broken))
