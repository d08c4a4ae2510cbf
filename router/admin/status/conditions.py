"""Every reason why a server gets no traffic, or less than its part."""

import re
from typing import Literal, NamedTuple

from router.admin.status.parts import Parts
from router.config.settings import Settings
from router.fleet.checks.probes import PROBES
from router.fleet.checks.salt_versions import gap_for_route
from router.fleet.server import Server

# `bad` loses or refuses requests, `warn` serves them worse, and `note` needs nobody.
Level = Literal["bad", "warn", "note"]
LEVELS: tuple[Level, ...] = ("bad", "warn", "note")

_ADDRESS = re.compile(r" \('[^']*'[, \d]*\)")
_ITS_LOG = "See its own log."


class Condition(NamedTuple):
    level: Level
    label: str  # a word or two, in place of "up"
    text: str
    fix: str = ""


def conditions_of(server: Server, parts: Parts, now: float) -> list[Condition]:
    """The worst comes first."""
    found, fleet = _health(server), parts.fleet
    if server.is_usable:
        found += _isolation(server, parts.settings) if parts.decider.tenants.are_configured else []
        found += _handicaps(server, parts.settings, now)
        if fleet.has_transfers and (problem := fleet.sources.problem(server, now)):
            fix = "Check its `--kv-transfer-config`, and that other replicas can reach it."
            label = "unused" if server.endpoint.role == "prefill" else "up"
            found.append(Condition("warn", label, f"Not used as a source of KV: {problem}.", fix))
    return sorted(found, key=lambda condition: LEVELS.index(condition.level))


def _health(server: Server) -> list[Condition]:
    # Without its address, a cause is the same for all the servers that share it.
    found, cause = [], _ADDRESS.sub("", server.problem)
    if server.health == "unknown":
        found.append(Condition("note", "checking", "Its first health check has not ended."))
    elif server.health == "down":
        fix = "Start it or mend its address; it is used again as soon as it answers."
        found.append(Condition("bad", "down", f"Down: {cause}.", fix))
    elif server.health == "frozen":
        fix = "Restart it. If it is only slow, raise `health.timeout_s`."
        found.append(Condition("bad", "frozen", f"Frozen: {cause}.", fix))
    elif server.ejected:
        fix = f"{_ITS_LOG} It is tried again within `health.longest_ejection_s`."
        found.append(Condition("bad", "ejected", f"Ejected: {cause}.", fix))
    if server.asleep:
        found.append(Condition("warn", "asleep", "Its engine is asleep.", "Call its `/wake_up`."))
    elif server.is_paused:
        found.append(Condition("warn", "paused", "Its engine is paused.", "Call its `/resume`."))
    elif server.readiness == "unready" and server.health == "up":
        text = "Its /health_generate fails, so it is stopping or its engine is stuck."
        found.append(Condition("warn", "unready", text, _ITS_LOG))
    if server.is_drained:
        is_empty = not any(replica.requests for replica in server.replicas)
        text = f"Listed under drain, and {'empty' if is_empty else 'finishing its requests'}."
        found.append(Condition("note", "drained", text))
    return found


def _isolation(server: Server, settings: Settings) -> list[Condition]:
    closed: dict[str, list[str]] = {}
    for route, verdict in server.verdicts.items():
        if verdict == "leaks":
            closed.setdefault("it gives cache hits across salts", []).append(route)
        elif verdict == "ignores_salt":
            gap = gap_for_route(route, server.version)
            closed.setdefault(str(gap or "it ignores cache_salt"), []).append(route)
    fix = "Upgrade vLLM or its KV store, or accept the leak with `canary.trust_routes`."
    found = [
        Condition(
            "bad", "closed", f"Closed to tenants on {', '.join(sorted(routes))}: {cause}.", fix
        )
        for cause, routes in closed.items()
    ]
    trusted = settings.canary.trust_routes
    if unproved := [r for r in PROBES if r not in server.verdicts and r not in trusted]:
        if server.canary_has_run:
            text = f"Not yet shown to keep tenants apart on {', '.join(unproved)}."
            fix = "The router's log says what its probes got."
            found.append(Condition("warn", "unproved", text, fix))
        else:
            found.append(
                Condition("note", "proving", "Being tested before tenants are sent to it.")
            )
    return found


def _handicaps(server: Server, settings: Settings, now: float) -> list[Condition]:
    found, first = [], server.replicas[0]
    if server.hides_models:
        text = "It refuses /v1/models, so it is sent requests for any model."
        fix = "Set `WARMROUTE_UPSTREAM_API_KEY` to its `--api-key`."
        found.append(Condition("warn", "no key", text, fix))
    if not server.is_scraped and server.health == "up":
        text = "Its metrics cannot be read, so its queue and reuse are not known."
        fix = "Let the router reach its `/metrics`, and drop `--disable-log-stats`."
        found.append(Condition("warn", "no metrics", text, fix))
    if any(engine.caching is False for engine in server.page.engines.values()):
        found.append(Condition("note", "up", "Its prefix caching is off."))
    # vLLM gives its tier's size only from its first step on.
    if server.page.total("prompt_tokens_total") and any(
        r.offload_is_assumed for r in server.replicas
    ):
        text = "It offloads its cache and does not say how much, so the size is assumed."
        found.append(
            Condition("warn", "up", text, "Set `offload_tokens` under `replicas` or `models`.")
        )
    if first.weight != 1:
        found.append(Condition("note", "up", f"Its weight is {first.weight:g}."))
    elif first.speed < 1 and server.state == "up":
        found.append(Condition("note", "up", "Slower than its like, so it gets less."))
    return found
