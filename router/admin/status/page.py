"""Samples the router each second, and answers the page's two questions.

Both answers come in parts, and the loop turns between two parts.
"""

import asyncio
import json
import logging
import socket
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from operator import itemgetter
from typing import Any

from router.admin.status import tenants
from router.admin.status.advice import problems
from router.admin.status.archive import Archive
from router.admin.status.conditions import LEVELS, Condition, conditions_of
from router.admin.status.engines import Engines, has_counters
from router.admin.status.misses import miss_problems, miss_rows
from router.admin.status.parts import Parts
from router.admin.status.replicas import Group, by_model_and_role
from router.admin.status.search import Search
from router.admin.status.traffic import Traffic, failures_in
from router.admin.status.trailing import HISTORY_S, NOW_S
from router.admin.status.under_way import Census
from router.fleet.server import Server
from router.telemetry.series import in_parts

log = logging.getLogger(__name__)

TICK_S = 1.0

_POINT_EVERY_S = 2.0
_RECORDS_PER_TURN = 250
_ARCHIVE_BYTES, _FAILURES_BYTES = 20 << 20, 4 << 20
_FAILURES_FOR_S = 3600
_SERIES = ("replicas_up", "requests_per_s", "failed_share", "first_token_p50_ms",
            "first_token_p90_ms", "token_reuse", "reported_reuse", "cached_tokens_per_s", "queued",
            "held")  # fmt: skip
_CHARTED = itemgetter(*_SERIES)


class StatusPage:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._started_at = now = time.monotonic()
        self._traffic, self.engines = Traffic(now), Engines(parts.fleet, self._is_probed, now)
        self._finished = Archive(_ARCHIVE_BYTES, HISTORY_S, now)
        # Kept apart as well, so that a flood of successes does not push them out.
        self._failed = Archive(_FAILURES_BYTES, _FAILURES_FOR_S, now)
        self._points: deque[tuple[float, tuple[float | None, ...]]] = deque(
            maxlen=round(HISTORY_S / _POINT_EVERY_S)
        )

    async def run(self) -> None:
        while True:
            # Counting starts from the first scrape that is seen, so the first ticks come sooner.
            await asyncio.sleep(min(TICK_S, 0.1 + (time.monotonic() - self._started_at) / 4))
            try:
                await self._tick()
            except Exception:
                # Other background work stops the router when it fails. No request depends on this.
                log.exception("the status page missed a sample")

    def status(self, query: Mapping[str, str]) -> Iterator[bytes]:
        """One JSON object. `tenant` narrows its list of tenants."""
        yield from self._catch_up()
        parts, traffic, now = self._parts, self._traffic, time.monotonic()
        yield from (census := Census()).take(parts, now)
        groups = by_model_and_role(parts.fleet)
        conditions: dict[Server, list[Condition]] = {}
        for some in in_parts(chain(*groups), samples_each=4):
            conditions |= {s: conditions_of(s, parts, now) for s in some}
            yield b""
        yield b"{" + _members(self._summary(census, now))
        found = problems(parts, conditions, traffic, self.engines, census)
        misses = miss_rows(traffic, parts.fleet)
        found = sorted([*found, *miss_problems(misses)], key=lambda p: LEVELS.index(p.level))
        yield b"," + _members({"problems": [p._asdict() for p in found], "misses": misses})
        names = tenants.busiest(parts.decider, traffic, census, query.get("tenant", ""))
        yield b""
        described = [tenants.describe_tenant(n, parts.decider, traffic, census) for n in names]
        yield b',%b,"groups":[' % _members({"tenants": described})
        for number, servers in enumerate(groups):
            group = Group(servers, parts.fleet, traffic, self.engines)
            yield b"," * bool(number) + b'{%b,"replicas":[' % _members(group.heading())
            for index, some in enumerate(in_parts(servers, samples_each=6)):
                rows = [row for server in some for row in group.rows(server, conditions)]
                yield b"," * bool(index) + _members(rows)
            yield b"]}"
        yield b"]}"

    def requests(self, query: Mapping[str, str]) -> Iterator[bytes]:
        """The requests that match `q`; with `failed`, only those that failed; with `exact`, by id."""
        text, only_failed = query.get("q", "").strip(), query.get("failed", "") not in ("", "0")
        search = Search(self._parts, text, now := time.monotonic(), "exact" in query)
        # In this order, a request that ends meanwhile is found twice rather than never.
        if not only_failed:
            yield from search.among_under_way()
        yield from self._catch_up()
        archives = [self._failed] if only_failed else [self._finished, self._failed]
        yield from search.among_ended(archives)
        reach_s = max(0, round(now - archives[0].whole_since))
        yield b"{%b}" % _members({"reach_s": reach_s, **search.answer()})

    async def _tick(self) -> None:
        for _ in self._catch_up():
            await self._parts.fleet.pacer.turn("chores")
        now = time.monotonic()
        if not self._points or now > self._points[-1][0] + _POINT_EVERY_S - TICK_S / 2:
            for _ in (census := Census()).take(self._parts, now):
                await self._parts.fleet.pacer.turn("chores")
            figures = self._figures(NOW_S, census.tokenless_s)
            self._points.append((now, _CHARTED(figures | self._levels())))

    def _catch_up(self) -> Iterator[bytes]:
        """Takes in what has happened since the last call, and yields where the loop should turn."""
        unread = self._parts.decider.reporter.unread
        for _ in range(1 + len(unread) // _RECORDS_PER_TURN):
            records = [unread.popleft() for _ in range(min(len(unread), _RECORDS_PER_TURN))]
            now = time.monotonic()
            self._traffic.add(records, now)
            self._finished.add(records, now)
            self._failed.add(failures_in(records), now)
            yield b""
        self._traffic.add_under_way(self._parts.decider.reporter.under_way, time.monotonic())
        yield from self.engines.sample_in_parts()

    def _is_probed(self, server: Server) -> bool:
        return self._parts.decider.tenants.are_configured and not server.canary_has_run

    def _figures(self, seconds: float, tokenless_s: Iterable[float] = ()) -> dict[str, Any]:
        return self._traffic.figures(seconds, tokenless_s) | self.engines.figures(seconds)

    def _levels(self) -> dict[str, Any]:
        parts, servers = self._parts, self._parts.fleet.servers.values()
        queue, held = parts.scheduler.queue, parts.scheduler.queue.waiting_for("no_room")
        return {
            "replicas": sum(len(server.replicas) for server in servers),
            "replicas_up": sum(len(server.replicas) for server in servers if server.state == "up"),
            "in_flight": parts.decider.limits.in_flight,
            "queued": len(queue) - held,
            "queued_tokens": queue.tokens,
            "held": held if parts.scheduler.may_hold else None,
        }

    def _summary(self, census: Census, now: float) -> dict[str, Any]:
        parts, traffic, sharing = self._parts, self._traffic, self._parts.sharing
        scheduler, tenancy = parts.scheduler, parts.decider.tenants
        holds, protection = scheduler.may_hold, scheduler.placer.protection
        levels, figures = self._levels(), self._figures(NOW_S, census.tokenless_s)
        times, points = zip(*self._points, (now, _CHARTED(figures | levels)), strict=True)
        history = dict(zip(_SERIES, zip(*points, strict=True), strict=True))
        return {
            "router": socket.gethostname(),
            "uptime_s": round(now - self._started_at),
            "policy": parts.settings.policy,
            "unready": parts.why_unready(),
            "redis": parts.redis,
            "other_routers": len(sharing.peers) if sharing else 0,
            "split_above_tokens": parts.settings.kv_transfer.split_above_tokens,
            "has_tenants": tenancy.are_configured,
            "tenant_count": len(tenancy.directory.tenants) if tenancy.directory else 0,
            "unscraped": sum(
                s.is_live and not has_counters(s) for s in parts.fleet.servers.values()
            ),
            **levels,
            "under_way": {
                state: {"requests": count, "longest_s": round(census.longest_s[state], 1)}
                for state, count in census.states.items()
            },
            "engine_queued": sum(backlog.waiting for backlog in self.engines.backlogs.values()),
            "conversations": protection.conversations(now) if holds else None,
            "cache_pressure": round(scheduler.highest_pressure, 2) if holds else None,
            "now": figures,
            "lately": self._figures(HISTORY_S),
            "savings": self.engines.savings(),
            "history": {"age_s": [round(now - at, 1) for at in times], **history},
            "failures": traffic.failures(HISTORY_S),
            "reasons": traffic.reasons.totals.most_common(),
            "aliases": [(*side, count) for side, count in traffic.by_alias.totals.most_common(20)],
        }


def _members(value: dict[str, Any] | list[Any]) -> bytes:
    """Its JSON, less the brackets."""
    return json.dumps(value, separators=(",", ":")).encode()[1:-1]
