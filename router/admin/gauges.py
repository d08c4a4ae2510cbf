"""The metrics that are read from the router's state when they are scraped."""

import time
from collections.abc import Callable, Iterator, Mapping

from router.admin.status.engines import Engines
from router.admin.status.parts import Parts
from router.decision import standby
from router.fleet.fleet import UNLISTED_MODEL, Fleet
from router.fleet.reuse import pages_of
from router.routing.queue import FairQueue
from router.routing.replica import Replica
from router.telemetry.metrics import Metrics


def export_gauges(metrics: Metrics, parts: Parts, engines: Engines) -> None:
    gauge, gauges = metrics.gauge, metrics.gauges
    decider, scheduler, watches, sharing = (
        parts.decider,
        parts.scheduler,
        parts.watches,
        parts.sharing,
    )
    _export_fleet(metrics, parts.fleet, scheduler.queue)
    _export_savings(metrics, engines)
    _export_front_door(metrics, parts)
    gauges(
        "replicas_needed", "The servers that its traffic needs, on all routers. Scale on this.",
        ("model",), lambda: [((m,), needed) for m, (_, needed) in parts.scaling.by_model().items()],
    )  # fmt: skip
    gauges(
        "replicas_serving", "The servers that it has.",
        ("model",), lambda: [((m,), up) for m, (up, _) in parts.scaling.by_model().items()],
    )  # fmt: skip
    gauge("requests_in_flight", "Requests inside this router.", lambda: decider.limits.in_flight)
    gauge("buffered_bytes", "Request bodies held in memory.", lambda: decider.buffers.bytes)
    gauges(
        "prediction_drift", "1 while predicted and actual reuse disagree.", ("model",),
        lambda: [((model,), drifts) for model, drifts in decider.reporter.drifting.items()],
    )  # fmt: skip
    gauges(
        "discovery_up", "0 while a Service cannot be watched.", ("service",),
        lambda: [((watch.name,), watch.is_connected) for watch in watches],
    )  # fmt: skip
    gauge("tenants_stale", "1 after a failed reload.", lambda: bool(parts.edits.snapshot.problem))
    if scheduler.may_hold:
        gauge(
            "conversations_running",
            "Conversations whose blocks are protected, on any router.",
            lambda: scheduler.placer.protection.conversations(time.monotonic()),
        )
        gauge(
            "conversations_held",
            "Requests that wait in this router for cache room.",
            lambda: scheduler.queue.waiting_for("no_room"),
        )
        gauge(
            "cache_pressure",
            "What conversations need over the caches' size, for the fullest model.",
            lambda: scheduler.highest_pressure,
        )
    if sharing:
        gauge("redis_up", "1 while hints are shared.", lambda: bool(sharing.is_up))
        gauge("redis_peers", "Other routers heard from.", lambda: len(sharing.peers))
        gauge(
            "redis_differing_peers",
            "Those with another scheme.",
            lambda: sharing.peers.differing,
        )
        gauge("redis_outbox_bytes", "Hints waiting to be sent.", lambda: sharing.outbox.bytes)


def _export_savings(metrics: Metrics, engines: Engines) -> None:
    """Every router reads the same engines, so these are not to be summed over routers."""

    def by_model(name: str, meaning: str, read: Callable[[], Mapping[str, float]]) -> None:
        metrics.gauges(name, meaning, ("model",), lambda: [((m,), n) for m, n in read().items()])

    by_model(
        "fleet_prompt_tokens_total", "Prompt tokens that the engines answered, from any sender.",
        lambda: engines.answered_tokens,
    )  # fmt: skip
    by_model(
        "fleet_computed_tokens_total", "Those that an engine computed; the rest were cached.",
        lambda: engines.computed_tokens,
    )  # fmt: skip
    by_model(
        "fleet_prefill_tokens_per_second", "The fastest that a replica has shown.", engines.speeds
    )


def _export_fleet(metrics: Metrics, fleet: Fleet, queue: FairQueue) -> None:
    def per_replica(name: str, meaning: str, read: Callable[[Replica], float]) -> None:
        metrics.gauges(
            f"replica_{name}", meaning, ("replica",),
            lambda: [((r.name,), read(r)) for s in fleet.servers.values() for r in s.replicas],
        )  # fmt: skip

    def hits() -> Iterator[tuple[tuple[str, str], float]]:
        for server in fleet.servers.values():
            for replica, engine in pages_of(server):
                for source, tokens in engine.cached_by_source().items():
                    if tokens or source == "gpu":
                        yield (replica.name, source), tokens

    def is_up(replica: Replica) -> bool:
        return replica in fleet.server_of and fleet.server_of[replica].state == "up"

    def queued_seconds() -> float:
        live = [replica for replica in fleet.server_of if is_up(replica)]
        tokens = queue.tokens + sum(replica.own.prefill for replica in live)
        known_s = tokens * len(live) / sum(replica.prefill_rate for replica in live) if live else 0
        # The size of a request for a model with no replica is not known, so each counts a second.
        return known_s + queue.waiting_for("no_replica")

    per_replica("up", "1 if the replica gets requests.", is_up)
    per_replica("requests", "Requests in flight, from any sender.", lambda r: r.requests)
    per_replica("prefill_tokens", "Uncached tokens sent and not yet computed.", lambda r: r.prefill)
    per_replica("tokens", "Tokens of the requests in flight.", lambda r: r.tokens)
    per_replica("cache_tokens", "The size of its prefix cache.", lambda r: r.cache_tokens)
    per_replica("cache_held_tokens", "Tokens believed cached.", fleet.placer.occupancy.tokens_held)
    per_replica(
        "capacity_tokens", "What its caches really hold, as learnt.", lambda r: r.capacity_tokens
    )
    per_replica("offload_tokens", "The size of its tier below the GPU.", lambda r: r.offload_tokens)
    per_replica(
        "offload_held_tokens",
        "Tokens believed to be in it.",
        fleet.placer.occupancy.tokens_offloaded,
    )
    per_replica(
        "cache_emptied_total", "Times that its hits stopped coming.", lambda r: r.times_emptied
    )
    metrics.gauges(
        "replica_cached_tokens_total", "Its engine's own count of hits, from any sender.",
        ("replica", "source"), hits,
    )  # fmt: skip
    metrics.gauge(
        "replicas_up", "Replicas that get requests.", lambda: sum(map(is_up, fleet.server_of))
    )
    metrics.gauge(
        "queue_requests",
        "Requests that wait in this router for a replica, or for a saturated one.",
        lambda: len(queue) - queue.waiting_for("no_room"),
    )
    metrics.gauge(
        "queue_tokens", "Uncached tokens of all requests that wait.", lambda: queue.tokens
    )
    metrics.gauge(
        "queued_work_seconds",
        "Replica-seconds of prefill that this router holds or has sent. Sum it over routers.",
        queued_seconds,
    )
    metrics.gauges(
        "tokenizer_loaded", "0 while a model is fingerprinted as bytes.", ("model",),
        lambda: [
            ((name,), model.tokenizer is not None)
            for name, model in fleet.models.items()
            if name != UNLISTED_MODEL
        ],
    )  # fmt: skip
    metrics.gauges(
        "prompt_check", "1 for how our rendering compared with a replica's.", ("model", "result"),
        lambda: [((base, spec.finding.result), 1) for base, spec in fleet.catalog.tokenizers.items()],
    )  # fmt: skip
    metrics.gauges(
        "route_closed", "1 where the canary saw the salt ignored.", ("replica", "route"),
        lambda: [
            ((server.name, route), 1)
            for server in fleet.servers.values()
            for route, verdict in server.verdicts.items()
            if verdict in ("ignores_salt", "leaks")
        ],
    )  # fmt: skip


def _export_front_door(metrics: Metrics, parts: Parts) -> None:
    gauge, decider, keys = metrics.gauge, parts.decider, parts.decider.tenants.signing_keys
    gauge("sign_in_failing", "1 while its keys cannot be fetched.", lambda: bool(keys.problem))
    gauge("config_stale", "1 while an edit is not in force.", lambda: bool(parts.edits.problem))
    if decider.waiting.awaits_replicas:
        metrics.gauges(
            "standby_requests", "Requests that wait for a model's first replica.", ("model",),
            lambda: [((m,), n) for m, n in standby.by_model(parts.fleet, parts.scheduler.queue).items()],
        )  # fmt: skip
    if usage := decider.reporter.usage_log:
        gauge("usage_log_failing", "1 while it cannot be written.", lambda: bool(usage.problem))
        gauge("usage_log_waiting_lines", "Lines not yet written.", lambda: usage.waiting)
