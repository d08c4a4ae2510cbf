"""The fleet's state as operators see it: on `/fleet` and as gauges."""

from collections.abc import Callable
from typing import Any

from router.fleet.fleet import UNLISTED_MODEL, Fleet
from router.fleet.metrics_page import EnginePage
from router.fleet.server import Server
from router.routing.dispatch import Dispatcher
from router.routing.replica import Replica
from router.telemetry.metrics import Metrics
from router.telemetry.reporter import Reporter, fields_of


def describe(fleet: Fleet, dispatcher: Dispatcher, reporter: Reporter) -> dict[str, Any]:
    return {
        "replicas": [
            _describe_replica(fleet, server, rank)
            for server in fleet.servers.values()
            for rank in server.ranks
        ],
        "models": [
            {"name": model.name, "base": model.base, "scheme": model.scheme}
            for model in fleet.models.values()
        ],
        "queue": {"requests": len(dispatcher.queue), "tokens": dispatcher.queue.tokens},
        "recent": [fields_of(record) for record in reversed(reporter.recent)],
    }


def _describe_replica(fleet: Fleet, server: Server, rank: int | None) -> dict[str, Any]:
    replica = server.ranks[rank].replica
    engines = server.page.engines
    engine = engines.get(rank) if rank is not None else next(iter(engines.values()), None)
    counters = (engine or EnginePage()).values
    queries = counters["prefix_cache_queries_total"]
    return {
        "name": replica.name,
        "url": server.endpoint.url,
        "rank": rank,
        "state": server.state,
        "healthy": server.state == "up",
        "problem": server.problem,
        "models": list(server.models),
        "requests": replica.requests,
        "prefill_tokens": replica.prefill,
        "tokens_in_flight": replica.tokens,
        "share": round(replica.share, 2),
        "prefill_tokens_per_s": round(replica.prefill_rate),
        "cache_tokens": replica.cache_tokens,
        "cache_tokens_held": fleet.placer.occupancy.tokens_held(replica),
        "token_reuse": counters["prefix_cache_hits_total"] / queries if queries else None,
        "salt_checks": server.verdicts,
    }


def export_gauges(metrics: Metrics, fleet: Fleet, dispatcher: Dispatcher) -> None:
    def per_replica(name: str, meaning: str, read: Callable[[Replica], float]) -> None:
        metrics.gauges(
            f"replica_{name}", meaning, ("replica",),
            lambda: [((r.name,), read(r)) for s in fleet.servers.values() for r in s.replicas],
        )  # fmt: skip

    def is_up(replica: Replica) -> bool:
        return replica in fleet.seats and fleet.seats[replica].server.state == "up"

    def queued_seconds() -> float:
        live = [replica for replica in fleet.seats if is_up(replica)]
        tokens = dispatcher.queue.tokens + sum(replica.own.prefill for replica in live)
        return tokens * len(live) / sum(replica.prefill_rate for replica in live) if live else 0

    per_replica("up", "1 if the replica gets requests.", is_up)
    per_replica("requests", "Requests in flight, from any sender.", lambda r: r.requests)
    per_replica("prefill_tokens", "Uncached tokens sent and not yet computed.", lambda r: r.prefill)
    per_replica("tokens", "Tokens of the requests in flight.", lambda r: r.tokens)
    per_replica("cache_tokens", "The size of its prefix cache.", lambda r: r.cache_tokens)
    per_replica("cache_held_tokens", "Tokens believed cached.", fleet.placer.occupancy.tokens_held)
    metrics.gauge(
        "replicas_up", "Replicas that get requests.", lambda: sum(map(is_up, fleet.seats))
    )
    metrics.gauge("queue_requests", "Requests held in this router.", lambda: len(dispatcher.queue))
    metrics.gauge("queue_tokens", "Their uncached tokens.", lambda: dispatcher.queue.tokens)
    metrics.gauge(
        "queued_work_seconds",
        "Replica-seconds of prefill that this router holds or has sent. Sum it over routers.",
        queued_seconds,
    )
    metrics.gauges(
        "tokenizer_loaded", "0 while a model is fingerprinted as bytes.", ("model",),
        lambda: [
            ((model.name,), model.tokenizer is not None)
            for model in fleet.models.values()
            if model.name != UNLISTED_MODEL
        ],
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
