"""Every metric of the router. Label values come from the fleet and the config, never a caller."""

from collections.abc import Callable, Container, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from router.prompt.chain import STRIDE
from router.telemetry.record import Record
from router.telemetry.series import PREFIX, Columns, Counter, Histogram, Labels, Table, in_parts
from router.telemetry.writer import DROPPED_LINES

MAX_TENANT_LABELS = 200

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120)
_FAST_SECONDS = (5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.5, 2)

Reading = Callable[[], Iterable[tuple[Labels, float]]]


class _Only(NamedTuple):
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


def _check(row: list[int], record: Record, prompt: int, cached: int) -> None:
    predicted = record.predicted
    row[0] += prompt
    row[1] += predicted
    row[2] += cached
    row[3] += 1
    row[4] += predicted > 0
    row[5] += cached > 0
    row[6] += abs(predicted - cached) <= STRIDE
    row[7] += record.exact and record.tokens != prompt


class Metrics:
    def __init__(self) -> None:
        who = ("model", "tenant")
        self.requests = Counter(
            "requests", "Requests answered.", "route", "replica", "status", "reason"
        )
        self.errors = Counter("errors", "Errors that the router itself gave.", "code")
        self.retries = Counter("retries", "Attempts that failed and were tried elsewhere.", "cause")
        self.cut_streams = Counter("cut_streams", "Streams that a replica cut.", "outcome")
        self.transfers = Counter(
            "kv_transfers", "Splits and pulls, done or given up.", "kind", "outcome"
        )
        self.fallbacks = Counter(
            "fingerprint_fallbacks", "Requests not fingerprinted by tokens.", "model", "cause"
        )
        self.tenant_requests = Counter(
            "tenant_requests", "Requests per tenant.", "tenant", "status"
        )
        self.alias_requests = Counter(
            "alias_requests", "Requests on each side of an alias.", "alias", "model", "status"
        )
        self._served, self._checked = served, checked = Table(3, *who), Table(8, *who)
        self.prompt_tokens = Columns(
            "prompt_tokens", "Prompt tokens of served requests.", served, 0
        )
        self.output_tokens = Columns(
            "output_tokens", "Output tokens of served requests.", served, 1
        )
        self.predicted_tokens = Columns(
            "predicted_cached_tokens", "Prompt tokens predicted to be cached.", served, 2
        )
        self.checked_tokens = Columns(
            "checked_tokens",
            "For replies that report cached tokens: prompt, predicted and actual tokens.",
            *(checked, 0, ("prompt", "predicted", "actual")),
        )
        self.checked_requests = Columns(
            "checked_requests",
            "For those replies: all, predicted_hit, actual_hit, within_stride and miscounted.",
            *(checked, 3, ("all", "predicted_hit", "actual_hit", "within_stride", "miscounted")),
        )
        self.missed_tokens = Counter(
            "missed_tokens", "Prompt tokens that were not cached, by why not.", "tenant", "cause"
        )
        self.hints = Counter("hints", "Redis entries sent, received, skipped and dropped.", "kind")
        self.dropped_lines = DROPPED_LINES
        self.first_token = Histogram(
            "first_token_seconds", "Time to a stream's first output token.", _SECONDS, *who
        )
        self.alias_first_token = Histogram(
            "alias_first_token_seconds",
            "The same for each side of an alias; warm if half of the prompt was cached.",
            *(_SECONDS, "alias", "model", "cache"),
        )
        self.routing = Histogram(
            "routing_seconds", "Time to parse, fingerprint and choose.", _FAST_SECONDS
        )
        self.queue_wait = Histogram("queue_wait_seconds", "Time held in the queue.", _SECONDS)
        self.hold = Histogram(
            "hold_seconds", "Time that an agent's turn was held for room.", (*_SECONDS[5:], 300)
        )
        self.hint_lag = Histogram(
            "hint_lag_seconds", "From a peer's decision to its hint's arrival here.", _SECONDS
        )
        self._series = [
            s for s in vars(self).values() if isinstance(s, Counter | Columns | Histogram)
        ]
        self._gauges: list[tuple[str, str, Labels, Reading]] = []
        self._tenants: set[str] = set()
        self._process = ProcessCollector(namespace=PREFIX.rstrip("_"), registry=None)

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        self.gauges(name, meaning, (), lambda: [((), read())])

    def gauges(self, name: str, meaning: str, labels: Labels, read: Reading) -> None:
        """A name that ends in `_total` is exported as a counter."""
        self._gauges.append((name, meaning, labels, read))

    def observe(self, record: Record) -> None:
        status, tenant = str(record.status), record.tenant
        self.requests[record.route, record.replica, status, record.reason] += 1
        if record.error:
            self.errors[record.error,] += 1
        if tenant:
            tenant = self._bounded(tenant)
            self.tenant_requests[tenant, status] += 1
        if record.routing_s is not None:
            self.routing.observe(record.routing_s)
        if record.hold_s is not None:
            self.hold.observe(record.hold_s)
        if record.queue_s is not None:
            self.queue_wait.observe(record.queue_s)
        if record.alias:
            self._observe_alias(record, status)
        if record.first_token_s is not None and record.status == 200 and record.tokens:
            self.first_token.observe(record.first_token_s, (record.model, tenant))

    def observe_tokens(self, record: Record) -> None:
        prompt, _, output, _ = record.bill
        if not (prompt or output):
            return
        who = record.model, record.tenant and self._bounded(record.tenant)
        for cause, tokens in record.missed:
            self.missed_tokens[who[1], cause] += tokens
        row = self._served[who]
        row[0] += prompt
        row[1] += output
        row[2] += min(prompt, record.predicted)
        if record.status == 200 and record.cached is not None and record.tokens:
            _check(self._checked[who], record, prompt, record.cached)

    def _observe_alias(self, record: Record, status: str) -> None:
        self.alias_requests[record.alias, record.model, status] += 1
        if record.first_token_s is not None:
            cached = record.predicted if record.cached is None else record.cached
            cache = "warm" if 2 * cached >= (record.reported_tokens or record.tokens) else "cold"
            self.alias_first_token.observe(
                record.first_token_s, (record.alias, record.model, cache)
            )

    def forget_replicas_except(self, current: Container[str]) -> None:
        """Pods come and go, and their series must not pile up."""
        for labels in [k for k in self.requests if k[1] and k[1] not in current]:
            del self.requests[labels]

    def collect(self) -> Iterator[Metric]:
        """Every metric. One with many series comes in several parts, one after another."""
        for series in self._series:
            yield from series.parts()
        for name, meaning, labels, read in self._gauges:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            for part in in_parts(read()):
                family = kind(PREFIX + name, meaning, labels=labels)
                for values, number in part:
                    family.add_metric(values, number)
                yield family

    def page_parts(self) -> Iterator[bytes]:
        name = ""
        for family in chain(self.collect(), self._process.collect()):
            text = generate_latest(_Only(family))
            # HELP and TYPE stand once for each metric.
            yield text.split(b"\n", 2)[2] if family.name == name else text
            name = family.name

    def _bounded(self, tenant: str) -> str:
        if len(self._tenants) < MAX_TENANT_LABELS:
            self._tenants.add(tenant)
        return tenant if tenant in self._tenants else "other"
