"""One request as the page tells it: what happened when, and why."""

from typing import Any

from router.admin.status import words
from router.admin.status.traffic import is_failure
from router.telemetry.record import CLIENT_GONE, Record
from router.telemetry.reporter import fields_of


def story_of(record: Record, now: float, is_running: bool = False) -> dict[str, Any]:
    """The log line's fields, and more."""
    age_s = now - record.started_at
    total_s = age_s if is_running else record.total_s
    story = fields_of(record) | {
        "age_s": round(age_s, 1),
        "key": f"{record.request_id} {record.started_at:.6f}",  # a caller may reuse an id
        "total_ms": round(1000 * total_s, 1),
        "output_tokens": record.output or None,
        "why": _why(record),
        "timeline": _timeline(record, total_s),
    }
    if is_running:
        story |= {"status": None, "outcome": "It is still running."}
    elif record.status == CLIENT_GONE:
        story["outcome"] = "The client hung up before the answer was complete."
    elif is_failure(record.status):
        story["outcome"], story["fix"] = words.explain_error(record.status, record.error)
    return story


def _why(record: Record) -> str:
    why = [words.REASONS.get(record.reason, "")]
    if record.attempts > 1:
        why.insert(0, f"This was attempt {record.attempts}.")
    if record.transfer == "split":
        why.append(f"Its prompt was computed on {record.source}, and handed over.")
    elif record.transfer == "pull":
        why.append(f"The replica was told to fetch its cached prompt from {record.source}.")
    return " ".join(filter(None, why))


def _timeline(record: Record, total_s: float) -> list[dict[str, Any]]:
    """The time to upload the body is not measured, so it falls in the wait for the answer."""
    ends: list[tuple[float, str, str]] = []
    spent_s = 0.0
    for seconds, kind, text in (
        (record.routing_s, "router", "Read and routed"),
        (record.hold_s, "wait", "Held until a cache had room"),
        (record.queue_s, "wait", "Queued in the router"),
    ):
        if seconds is not None:
            ends.append((spent_s := spent_s + seconds, kind, text))
    for replica, cause, at in record.failed_attempts:
        ends.append((spent_s := max(spent_s, at), "failed", words.explain_attempt(replica, cause)))
    if record.transfer == "split" and record.prefill_s is not None:
        ends.append((spent_s + record.prefill_s, "prefill", f"Prefill on {record.source}"))
    has_failed = bool(record.failed_attempts) and record.failed_attempts[-1][0] == record.replica
    if record.first_token_s is not None:
        ends.append(
            (record.first_token_s, "prefill", f"Until the first token from {record.replica}")
        )
        ends.append((total_s, "answer", "Streaming"))
    elif record.replica and not (has_failed and is_failure(record.status)):
        ends.append((total_s, "answer", f"Waiting for {record.replica}"))
    elif not ends:
        ends.append((total_s, "router", "In the router"))
    steps, start = [], 0.0
    for end, kind, text in ends:
        end = min(total_s, max(start, end))
        ms = {"start_ms": round(1000 * start, 2), "ms": round(1000 * (end - start), 2)}
        steps.append({"kind": kind, "text": text, **ms})
        start = end
    return steps
