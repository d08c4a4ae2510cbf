"""One OpenTelemetry span per request. Imported only when `otlp_endpoint` is set."""

from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from router.telemetry.record import Record
from router.telemetry.reporter import fields_of


class Tracing:
    def __init__(self, endpoint: str) -> None:
        url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        self._provider = TracerProvider(resource=Resource.create({"service.name": "warmroute"}))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=5)))
        self._tracer = self._provider.get_tracer("warmroute")
        self._propagator = TraceContextTextMapPropagator()

    def start(self, headers: Mapping[str, str]) -> tuple[trace.Span, str]:
        """The request's span, and the `traceparent` that makes the replica's its child."""
        parent = self._propagator.extract(headers)
        span = self._tracer.start_span("request", parent, trace.SpanKind.SERVER)
        carrier: dict[str, str] = {}
        self._propagator.inject(carrier, trace.set_span_in_context(span))
        return span, carrier.get("traceparent", "")

    def finish(self, span: trace.Span, record: Record) -> None:
        span.update_name(record.route)
        span.set_attributes({f"warmroute.{k}": v for k, v in fields_of(record).items()})
        span.set_attribute("http.response.status_code", record.status)
        if record.status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()
