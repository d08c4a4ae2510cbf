"""Says why a request missed the cache: in its record, and to a caller that asks in its SDK's way."""

import json
import re
from collections.abc import Callable
from typing import Any

from router.api.usage import read_usage
from router.decision.parsing import ParsedBody
from router.prompt.chain import STRIDE, digest
from router.routing.placement import Lease, Placer
from router.telemetry.miss_causes import Case, History, Sent, has_restarted, split
from router.telemetry.record import Record

_ID = re.compile(rb'"id": ?"([^"\\]{1,256})"')
# Where the reply's own object opens: in a whole reply, and in an event that holds all of it.
_REPLY = re.compile(rb"\A\s*\{")
_EVENT = re.compile(
    rb'^data: ?\{(?:"type": ?"[\w.]+", ?)?"(?:response|message)": ?\{', re.MULTILINE
)
_OPENAI_REASONS = {"system_changed": "input_changed", "messages_changed": "input_changed"}


class Diagnoser:
    def __init__(self, placer: Placer, on_named: Callable[[int, Sent], None] | None = None) -> None:
        """`on_named` tells other routers which request a reply's id stands for."""
        self.placer, self.history, self.on_named = placer, History(), on_named

    def begin(self, parsed: ParsedBody, lease: Lease) -> "Diagnosis | None":
        if not (lease.indexed and (outline := parsed.prompt.outline)):
            return None
        return Diagnosis(self, self.history.begin(lease.replica, lease.prompt.chain, outline))


class Diagnosis:
    __slots__ = ("_case", "_diagnoser")

    def __init__(self, diagnoser: Diagnoser, case: Case) -> None:
        self._diagnoser, self._case = diagnoser, case

    def explain(self, record: Record, lease: Lease) -> None:
        """For a request that has its bill. `lease` is that of the replica which computed it."""
        prompt, cached, _, _ = record.bill
        finding, scale = self._diagnoser.history.finding(self._case), lease.prompt.scale
        shared, repeated = int(finding.shared * scale), int(finding.repeated * scale)
        ends = [*self._losses(lease, shared, finding.source), (finding.change, repeated)]
        record.missed = split(prompt, cached, ends if max(shared, repeated) > cached else [])
        if finding.change in dict(record.missed):
            record.changed_at = max(shared, cached)

    def name(self, tenant: str, reply_id: str) -> None:
        diagnoser, key = self._diagnoser, self._key(tenant, reply_id)
        diagnoser.history.named.put(key, sent := diagnoser.history.finding(self._case).sent)
        if diagnoser.on_named:
            diagnoser.on_named(key, sent)

    def compare(self, tenant: str, reply_id: str, lease: Lease, cached: int) -> tuple[str, int]:
        """The cause and the tokens that were lost against that request; no cause if none were."""
        history, case = self._diagnoser.history, self._case
        if not (earlier := history.named.get(self._key(tenant, reply_id))):
            return "not_found", 0
        reusable = min(lease.prompt.tokens, int(STRIDE * earlier.strides * lease.prompt.scale))
        if not earlier.is_start_of(case.chain):
            return earlier.change_in(case.outline, history.finding(case).shared), max(
                0, reusable - cached
            )
        causes = split(reusable, min(cached, reusable), self._losses(lease, reusable, earlier))
        return next((pair for pair in causes if pair[0] != "new"), ("", 0))

    def _losses(self, lease: Lease, shared: int, source: Sent | None) -> list[tuple[str, int]]:
        """Why each part of a start that had been sent before was not reused."""
        block, held = lease.replica.block_tokens, lease.choice.held
        is_gone = source and has_restarted(source, self._diagnoser.placer.replicas)
        return [
            ("evicted", lease.expected),
            # On a hybrid, the second request at a fork is the first that can leave a checkpoint.
            ("new", 2 * held - lease.expected if lease.replica.checkpoints else 0),
            ("moved", lease.deepest if lease.deepest > held else 0),
            ("replica_restarted" if is_gone else "evicted", shared - shared % block),
        ]

    def _key(self, tenant: str, reply_id: str) -> int:
        return digest(str(self._case.outline.space), tenant, reply_id)


def with_diagnostics(
    data: bytes,
    is_stream: bool,
    parsed: ParsedBody,
    record: Record,
    lease: Lease,
    diagnosis: Diagnosis | None,
) -> bytes:
    """`data` is a whole reply, or whole events, for a caller that has asked."""
    is_messages, asked = record.route == "/v1/messages", parsed.compared_id

    def add(opening: re.Match[bytes]) -> bytes:
        if is_messages and diagnosis and (own_id := _ID.search(data, opening.end())):
            diagnosis.name(record.tenant, own_id[1].decode(errors="replace"))
        usage = read_usage(data)
        cached = lease.cached if not usage or usage.cached is None else usage.cached
        cause, tokens = "unavailable" if asked else "", 0
        if asked and diagnosis:
            cause, tokens = diagnosis.compare(record.tenant, asked, lease, cached)
        member = (_for_messages if is_messages else _for_responses)(cause, tokens)
        return opening[0] + json.dumps(member).encode()[1:-1] + b","

    return (_EVENT if is_stream else _REPLY).sub(add, data)


def _for_messages(cause: str, tokens: int) -> dict[str, Any]:
    reason: dict[str, Any] = {"type": "previous_message_not_found"}
    if cause.endswith("_changed"):
        reason = {"type": cause, "cache_missed_input_tokens": tokens}
    elif cause != "not_found":  # the API has no word for a loss on the server's side
        reason = {"type": "unavailable", "cause": cause, "cache_missed_input_tokens": tokens}
    return {"diagnostics": {"cache_miss_reason": reason} if cause else None}


def _for_responses(cause: str, tokens: int) -> dict[str, Any]:
    found: dict[str, Any] = {"type": "comparison_response_not_found" if cause else "cache_hit"}
    if cause.endswith("_changed"):
        found = {"type": "cache_miss", "reason": _OPENAI_REASONS.get(cause, cause)}
    elif cause not in ("", "not_found"):
        found = {"type": "unavailable"}
    if cause not in ("", "not_found"):
        found |= {"cause": cause, "cache_missed_tokens": tokens}
    return {"prompt_cache_diagnostics": found}
