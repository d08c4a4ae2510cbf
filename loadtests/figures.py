"""Turns each answer into Locust statistics.

Locust's own table is in milliseconds, so tokens are counted apart from it.
"""

import csv
from collections import Counter, defaultdict
from typing import Any

from locust import events

from router.lab.bench.client import Result

FIRST_TOKEN, PER_TOKEN, TOTAL = "first token", "per token", "total"

# By workload: prompt, cached and output tokens, and the replies that had `reports` of cached ones.
tokens: defaultdict[str, Counter[str]] = defaultdict(Counter)


class Failure(Exception):
    """Locust lists a failure by its `repr`, and a master gets only that."""

    def __repr__(self) -> str:
        return str(self)


def report(environment: Any, workload: str, result: Result, reply_bytes: int = 0) -> None:
    """Only the total is a request to Locust, so that its rate and failure ratio stay true."""
    environment.events.request.fire(
        request_type=TOTAL,
        name=workload,
        response_time=1000 * (result.total_s or 0),
        response_length=reply_bytes,
        exception=Failure(result.error) if result.error else None,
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


def reuse_in_words(counts: Counter[str]) -> str:
    reuse = token_reuse(counts)
    return "not reported" if reuse is None else f"{reuse:.1%}"


def write_tokens(path: str) -> None:
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["Name", "Prompt Tokens", "Cached Tokens", "Output Tokens", "Token Reuse"])
        for name, n in token_rows():
            cached = n["cached"] if n["reports"] else None
            writer.writerow([name, n["prompt"], cached, n["output"], token_reuse(n)])
