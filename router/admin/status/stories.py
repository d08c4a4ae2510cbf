"""One request as the page tells it: what happened when, and why."""

import math
from typing import Any

from router.admin.status import words
from router.admin.status.problem import plural
from router.admin.status.traffic import is_failure
from router.admin.status.under_way import IN_ROUTER, STATES, Stage
from router.fleet.fleet import UNLISTED_MODEL
from router.routing.job import Job
from router.telemetry.record import CLIENT_GONE, Record
from router.telemetry.reporter import fields_of

_NOT_LOADED = "The router asked {} in case the name was an adapter that is loaded on demand."


def story_of(record: Record, now: float) -> dict[str, Any]:
    """For a request that has ended."""
    story = _story(record, now, record.total_s, record.hold_s, record.queue_s)
    if record.status == CLIENT_GONE:
        when = "before the answer was complete" if record.replica else "before it was sent on"
        story["outcome"] = f"The client hung up {when}."
    elif is_failure(record.status):
        story["outcome"], story["fix"] = words.explain_error(record.status, record.error)
    if record.error == "model_not_found":
        # Replicas may have been asked, but the request was never placed on one.
        for name in ("model", "replica", "reason", "attempts", "costs", "predicted_cached"):
            story.pop(name, None)
        asked = len({replica for replica, _, _ in record.failed_attempts})
        story["why"] = _NOT_LOADED.format(plural(asked, "replica")) if asked else ""
    return story


def story_so_far(record: Record, now: float, stage: Stage, job: Job | None) -> dict[str, Any]:
    """`job` is the request's place in the line, whose times are not yet in its record."""
    hold_s, queue_s = (job.held_s, job.queued_s) if job else (record.hold_s, record.queue_s)
    if job and job.waits_for == "no_room":
        hold_s = (hold_s or 0) + max(0, now - job.since)
    elif job and job.waits_for:
        queue_s = (queue_s or 0) + max(0, now - job.since)
    story = _story(record, now, max(0, now - record.started_at), hold_s, queue_s)
    story |= {"status": None, "state": STATES[stage], "outcome": words.STAGES[stage]}
    if stage in IN_ROUTER:
        story["waits_for"] = stage
        story["outcome"] += f" It has waited {(hold_s or 0) + (queue_s or 0):,.0f} s."
        if job and job.expires_at < math.inf:
            then = "goes on without room" if stage == "no_room" else "is refused"
            story["why"] = (
                f"Unless its turn comes, it {then} in {max(0, job.expires_at - now):,.0f} s."
            )
    return story


def _story(
    record: Record, now: float, total_s: float, hold_s: float | None, queue_s: float | None
) -> dict[str, Any]:
    """The log line's fields, and more."""
    story = fields_of(record) | {
        "route": record.path or record.route,
        "age_s": round(now - record.started_at, 1),
        "key": f"{record.request_id} {record.started_at:.6f}",  # a caller may reuse an id
        "total_ms": round(1000 * total_s, 1),
        "output_tokens": record.output or None,
        "why": _why(record),
        "timeline": _timeline(record, total_s, hold_s, queue_s),
    }
    for name, seconds in (("hold_ms", hold_s), ("queue_ms", queue_s)):
        if seconds is not None:
            story[name] = round(1000 * seconds, 1)
    if record.model == UNLISTED_MODEL:
        story["model"] = "one that no replica lists"
    return story


def _why(record: Record) -> str:
    why = [words.REASONS.get(record.reason, "")]
    if record.attempts > 1:
        why.insert(0, f"This was attempt {record.attempts}.")
    if record.not_resumed:
        why.append(f"Its stream was cut, and could not go on because of {record.not_resumed}.")
    elif record.resumes:
        why.append(f"Its stream was cut, and went on from there on {record.replica}.")
    if record.transfer == "split":
        why.append(f"Its prompt was computed on {record.source}, and handed over.")
    elif record.transfer == "pull":
        why.append(f"The replica was told to fetch its cached prompt from {record.source}.")
    return " ".join(filter(None, why))


def _timeline(
    record: Record, total_s: float, hold_s: float | None, queue_s: float | None
) -> list[dict[str, Any]]:
    """The time to upload the body is not measured, so it falls in the wait for the answer."""
    ends: list[tuple[float, str, str]] = []
    spent_s = 0.0
    for seconds, kind, text in (
        (record.routing_s, "router", "Read and routed"),
        (hold_s, "wait", "Held for room in a cache"),
        (queue_s, "wait", "Queued in the router"),
    ):
        if seconds is not None:
            ends.append((spent_s := spent_s + seconds, kind, text))
    for replica, cause, at in record.failed_attempts:
        ends.append((spent_s := max(spent_s, at), "failed", words.explain_attempt(replica, cause)))
    if record.transfer == "split" and record.prefill_s is not None:
        ends.append((spent_s + record.prefill_s, "prefill", f"Prefill on {record.source}"))
    has_failed = bool(record.failed_attempts) and record.failed_attempts[-1][0] == record.replica
    if record.resumes and not record.not_resumed:
        ends.append((total_s, "answer", f"Resumed on {record.replica}"))
    elif record.first_token_s is not None:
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
