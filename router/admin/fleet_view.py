"""The fleet's state as `/fleet` shows it."""

import json
from collections.abc import Iterator
from typing import Any

from router.admin.status.parts import Parts
from router.fleet.fleet import Fleet
from router.fleet.metrics_page import EnginePage
from router.fleet.server import Server
from router.prompt.fingerprint import Model
from router.telemetry.reporter import fields_of


def describe(parts: Parts) -> Iterator[bytes]:
    """One JSON object, in parts."""
    fleet, queue, reporter = parts.fleet, parts.scheduler.queue, parts.decider.reporter
    view = {
        "policy": parts.settings.policy,
        "unready": parts.why_unready(),
        "redis": parts.redis,
        "models": [_describe_model(name, model) for name, model in fleet.models.items()],
        "queue": {"requests": len(queue), "tokens": queue.tokens},
        "recent": [fields_of(record) for record in reversed(reporter.recent)],
    }
    yield json.dumps(view).encode()[:-1] + b', "replicas": ['
    comma = b""
    for server in list(fleet.servers.values()):
        replicas = [_describe_replica(fleet, server, number) for number in server.engines]
        yield comma + json.dumps(replicas).encode()[1:-1]
        comma = b", "
    yield b"]}"


def _describe_model(name: str, model: Model) -> dict[str, Any]:
    result, advice = model.tokenizer.finding if model.tokenizer else ("unchecked", "")
    described = {"name": name, "base": model.base, "scheme": model.scheme}
    return {**described, "prompt_check": result, "prompt_advice": advice}


def _describe_replica(fleet: Fleet, server: Server, number: int | None) -> dict[str, Any]:
    replica = server.engines[number]
    engines = server.page.engines
    engine = engines.get(number) if number is not None else next(iter(engines.values()), None)
    engine = engine or EnginePage()
    hits, queries = engine.cached_by_source(), engine.values["prefix_cache_queries_total"]
    # What a decoder is handed shows as a hit from a peer or from elsewhere, and is no reuse.
    handed_over = hits["peer"] + hits["other"] if server.endpoint.role == "decode" else 0
    return {
        "name": replica.name,
        "url": server.endpoint.url,
        "rank": replica.rank,
        "role": server.endpoint.role,
        "state": server.state,
        "healthy": server.state == "up",
        "problem": server.problem,
        "models": list(server.models.cards),
        "requests": replica.requests,
        "prefill_tokens": replica.prefill,
        "tokens_in_flight": replica.tokens,
        "share": round(replica.speed, 2),
        "prefill_tokens_per_s": round(replica.prefill_rate),
        "cache_tokens": replica.cache_tokens,
        "cache_tokens_held": fleet.placer.occupancy.tokens_held(replica),
        "protected_tokens": replica.protected_tokens,
        "capacity_tokens": replica.capacity_tokens,
        "is_hybrid": replica.checkpoints is not None,
        "offload_tokens": replica.offload_tokens,
        "offload_tokens_held": fleet.placer.occupancy.tokens_offloaded(replica),
        "offload_is_assumed": replica.offload_is_assumed,
        "times_emptied": replica.times_emptied,
        "token_reuse": (sum(hits.values()) - handed_over) / queries if queries else None,
        "cached_tokens_by_source": hits,
        "salt_checks": server.verdicts,
    }
