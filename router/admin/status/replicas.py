"""The page's replicas, by model and role."""

from collections.abc import Mapping, Sequence
from typing import Any

from router.admin.status.conditions import Condition
from router.admin.status.engines import Engines, has_counters
from router.admin.status.traffic import Traffic
from router.admin.status.trailing import share
from router.fleet.fleet import Fleet
from router.fleet.server import Server
from router.routing.replica import Replica


def by_model_and_role(fleet: Fleet) -> list[list[Server]]:
    """A server that has never answered has no model, and comes first."""
    groups: dict[tuple[str, str], list[Server]] = {}
    for server in fleet.servers.values():
        groups.setdefault((server.models.base, server.endpoint.role), []).append(server)
    return [groups[key] for key in sorted(groups)]


class Group:
    def __init__(
        self, servers: Sequence[Server], fleet: Fleet, traffic: Traffic, engines: Engines
    ) -> None:
        self._servers, self._engines, self._occupancy = servers, engines, fleet.placer.occupancy
        self._failed_attempts = traffic.failed_attempts.totals
        # Shares of the fleet's requests add up only if every working replica gives its count.
        self._is_fleets = all(has_counters(server) for server in servers if server.is_live)
        counted = (engines.requests if self._is_fleets else traffic.by_replica).totals
        self._requests = {r.name: counted[r.name] for server in servers for r in server.replicas}
        self._longest = max(server.models.context_tokens for server in servers)
        self._total = sum(self._requests.values())

    def heading(self) -> dict[str, Any]:
        first = self._servers[0]
        return {
            "model": first.models.base,
            "role": first.endpoint.role,
            "adapters": len(first.models.cards) - len(first.models.bases),
            "requests": self._total,
            "requests_of": "fleet" if self._is_fleets else "router",
        }

    def rows(
        self, server: Server, conditions: Mapping[Server, list[Condition]]
    ) -> list[dict[str, Any]]:
        found = conditions[server]
        notes = [condition.text for condition in found]
        if not server.models.fits(self._longest):
            notes.append(
                f"It takes only requests of up to {server.models.context_tokens:,} tokens."
            )
        state = {
            "level": found[0].level if found and found[0].label != "up" else "good",
            "state": found[0].label if found else "up",
            "notes": notes,
        }
        return [
            state | self._backlog(replica) | self._figures(server, replica)
            for replica in server.replicas
        ]

    def _backlog(self, replica: Replica) -> dict[str, Any]:
        backlog = self._engines.backlogs.get(replica)
        return {"waiting": backlog.waiting, "wait_s": round(backlog.wait_s)} if backlog else {}

    def _figures(self, server: Server, replica: Replica) -> dict[str, Any]:
        name, engines = replica.name, self._engines
        most = replica.capacity_tokens
        is_sized = server.endpoint.cache_tokens or any(
            engine.cache_tokens for engine in server.page.engines.values()
        )
        on_gpu = self._occupancy.tokens_held(replica)
        offloaded = self._occupancy.tokens_offloaded(replica)
        tiers = [
            ("GPU", on_gpu, min(replica.cache_tokens, most), not is_sized),
            ("CPU", offloaded, min(replica.offload_tokens, most), replica.offload_is_assumed),
        ]
        return {
            "name": name,
            "share": share(self._requests.get(name, 0), self._total),
            "failed_attempts": self._failed_attempts[name],
            "in_flight": replica.requests,
            "prefill_tokens": replica.prefill,
            "token_reuse": share(
                engines.cached_tokens.totals[name], engines.prompt_tokens.totals[name]
            ),
            "tiers": [
                {"name": tier, "held": held, "tokens": tokens, "is_assumed": is_assumed}
                for tier, held, tokens, is_assumed in tiers
                if tokens and server.is_usable
            ],
        }
