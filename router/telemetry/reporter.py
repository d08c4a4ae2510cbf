"""Tells metrics, the log and the status page of each request, and warns of a wrong estimate."""

import logging
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

from router.telemetry.metrics import Metrics
from router.telemetry.record import Record
from router.telemetry.usage_log import UsageLog

log = logging.getLogger(__name__)

DRIFT_WINDOW = 100  # requests
DRIFT_POINTS = 0.15

_FALLBACK_ADVICE = {
    "no_tokenizer": "its tokenizer is not loaded; see --tokenizer",
    "no_template": "its tokenizer has no chat template; set --chat-template",
    "template_failed": "its chat template failed on a request; check --chat-template",
    "too_slow": "a request took too long to render",
    "unreadable": "part of a request's prompt was not in a known form",
}


@dataclass
class _Window:
    requests: int = 0
    miscounted: int = 0
    tokens: int = 0
    predicted: int = 0
    actual: int = 0


class Reporter:
    def __init__(self, metrics: Metrics, usage_log: UsageLog | None = None) -> None:
        self.metrics, self.usage_log = metrics, usage_log
        self.under_way: dict[int, Record] = {}  # by `id`, from arrival until `finished`
        self.recent: deque[Record] = deque(maxlen=50)
        self.unread: deque[Record] = deque(maxlen=50_000)  # the status page takes them each second
        self.drifting: dict[str, bool] = {}
        self._windows: defaultdict[str, _Window] = defaultdict(_Window)

    def finished(self, record: Record) -> None:
        self.under_way.pop(id(record), None)
        if not record.is_running:
            self.billed(record)
        self.metrics.observe(record)
        self.unread.append(record)
        if record.replica:
            self.recent.append(record)
        if record.exact and record.reported_tokens:
            self._watch_drift(record, record.reported_tokens)
        if log.isEnabledFor(logging.INFO):
            log.info("request", extra={"fields": fields_of(record)})

    def billed(self, record: Record) -> None:
        if self.usage_log:
            self.usage_log.write(record)
        self.metrics.observe_tokens(record)

    def fell_back(self, model: str, cause: str) -> None:
        if (model, cause) not in self.metrics.fallbacks:
            log.warning("%s: not fingerprinted by tokens, as %s", model, _FALLBACK_ADVICE[cause])
        self.metrics.fallbacks[model, cause] += 1

    def _watch_drift(self, record: Record, tokens: int) -> None:
        window = self._windows[record.model]
        window.requests += 1
        window.miscounted += record.tokens != tokens
        if record.cached is not None:
            window.tokens += tokens
            window.predicted += record.predicted * tokens // max(1, record.tokens)  # in its count
            window.actual += record.cached
        if window.requests < DRIFT_WINDOW:
            return
        del self._windows[record.model]
        predicted, actual = (n / max(1, window.tokens) for n in (window.predicted, window.actual))
        # Short prompts hit in blocks that are finer than a stride, which is no fault.
        rounding = 64 * window.requests / max(1, window.tokens)
        apart = predicted - actual > DRIFT_POINTS or actual - predicted > DRIFT_POINTS + rounding
        drifting = apart or 2 * window.miscounted > window.requests
        if drifting and not self.drifting.get(record.model):
            log.warning(
                "%s: predicted token reuse is %.0f%% and actual %.0f%%, and %d of %d prompts had "
                "another length than we counted. Check that --tokenizer and --chat-template match "
                "the replicas', and that all traffic passes routers that share one Redis",
                *(record.model, 100 * predicted, 100 * actual, window.miscounted, window.requests),
            )
        self.drifting[record.model] = drifting


def fields_of(record: Record) -> dict[str, Any]:
    fields = {
        "id": record.request_id,
        "route": record.route,
        "status": record.status,
        "error": record.error,
        "tenant": record.tenant,
        "model": record.model,
        "alias": record.alias,
        "replica": record.replica,
        "reason": record.reason,
        "costs": " ".join(map("%s:%.0f/%d/%.0f".__mod__, record.scores)),
        "popular": record.popular or None,
        "passed_over": record.passed_over or None,
        "attempts": record.attempts if record.attempts > 1 else None,
        "resumes": record.resumes or None,
        "not_resumed": record.not_resumed,
        "transfer": record.transfer,
        "source": record.source,
        "prefill_ms": _ms(record.prefill_s),
        "prompt_tokens": record.reported_tokens or record.tokens or None,
        "predicted_cached": record.predicted if record.tokens else None,
        "cached": record.cached,
        "missed": " ".join(map("%s:%d".__mod__, record.missed)),
        "changed_at": record.changed_at,
        "hold_ms": _ms(record.hold_s),
        "queue_ms": _ms(record.queue_s),
        "first_token_ms": _ms(record.first_token_s),
        "total_ms": _ms(record.total_s),
    }
    return {name: value for name, value in fields.items() if value is not None and value != ""}


def _ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 1)
