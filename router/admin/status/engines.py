"""What the replicas' own counters have gained lately. They count every sender, so it is the fleet's."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from router.admin.status.backlogs import Backlog
from router.admin.status.speeds import PrefillSpeed
from router.admin.status.trailing import HISTORY_S, MINUTE_S, NOW_S, Windows, share
from router.fleet.fleet import Fleet
from router.fleet.metrics_page import SOURCES, EnginePage, MetricsPage, has_restarted
from router.fleet.reuse import count_tokens, pages_of, prompt_and_cached
from router.fleet.server import Server
from router.routing.replica import DEFAULT_PREFILL_TOKENS_PER_S, Replica
from router.telemetry.series import in_parts
from router.trailing import Trailing

_HANDED_OVER = ("peer", "other")  # where a decoder counts what a prefiller has computed for it
_COUNTERS = {
    "requests": "request_success_total",
    "queue_us": "request_queue_time_seconds_sum",
    "prefill_us": "request_prefill_time_seconds_sum",
    "prefills": "request_prefill_time_seconds_count",
    "prefill_tokens": "request_prefill_kv_computed_tokens_sum",
    "gaps": "inter_token_latency_seconds_count",
    "gaps_us": "inter_token_latency_seconds_sum",
}
_UNSEEN, _PROBED = (MetricsPage(), -math.inf), (MetricsPage(), -math.inf)


class Engines:
    def __init__(self, fleet: Fleet, is_probed: Callable[[Server], bool], now: float) -> None:
        self._fleet, self._is_probed = fleet, is_probed
        self._seen: dict[Server, tuple[MetricsPage, float]] = {}
        self.counts = Windows[str](now, NOW_S, HISTORY_S)
        self.saved_by_model = Trailing[str](HISTORY_S, now)
        # By replica.
        self.backlogs: dict[Replica, Backlog] = {}
        self.requests = Trailing[str](MINUTE_S, now)
        self.prompt_tokens = Trailing[str](NOW_S, now)
        self.cached_tokens = Trailing[str](NOW_S, now)
        # By model, since this router started.
        self.answered_tokens, self.computed_tokens = Counter[str](), Counter[str]()
        self._speeds: defaultdict[str, PrefillSpeed] = defaultdict(PrefillSpeed)

    def sample_in_parts(self) -> Iterator[bytes]:
        """Takes in the latest scrapes, and yields where the loop should turn."""
        servers = self._fleet.servers.values()
        self._seen = {server: self._seen[server] for server in servers if server in self._seen}
        server_of = self._fleet.server_of
        self.backlogs = {
            r: backlog
            for r, backlog in self.backlogs.items()
            if r in server_of and server_of[r].is_scraped and server_of[r].is_live
        }
        splits = any(server.endpoint.role == "prefill" for server in servers)
        for some in in_parts(servers, samples_each=8):
            self._sample(some, splits, time.monotonic())
            yield b""

    def _sample(self, servers: list[Server], splits: bool, now: float) -> None:
        counts, saved, requests, prompts, hits = (Counter[str]() for _ in range(5))
        own_sources = [s for s in SOURCES if not (splits and s in _HANDED_OVER)]
        for server, name, gains in self._gains(servers, now):
            counts.update(gains)
            model = server.models.base
            self._speeds[model].add(gains)
            self.answered_tokens[model] += gains["answered"]
            self.computed_tokens[model] += gains["computed"]
            saved[model] += gains["answered"] - gains["computed"]
            requests[name] = gains["requests"]
            prompts[name] = gains["answered"] + gains["prefilled"]
            hits[name] = sum(gains[source] for source in own_sources)
        self.counts.add(counts, now)
        self.saved_by_model.add({model: n for model, n in saved.items() if n}, now)
        self.requests.add(+requests, now)
        self.prompt_tokens.add(+prompts, now)
        self.cached_tokens.add(+hits, now)

    def figures(self, seconds: float) -> dict[str, Any]:
        trailing = self.counts[seconds]
        counts = trailing.totals
        prompt, cached = prompt_and_cached(counts)
        below = [
            s for s in SOURCES if s != "gpu" and not (counts["prefilled"] and s in _HANDED_OVER)
        ]
        sources = Counter({source: counts[source] for source in below})
        return {
            "prompt_tokens": prompt,
            "cached_tokens": cached,
            "cached_tokens_per_s": round(cached / max(1, trailing.span_s)),
            "cached_by_source": +Counter({"gpu": cached - sources.total(), **sources}),
            "token_reuse": share(cached, prompt),
            "engine_wait_ms": share(
                (counts["queue_us"] + counts["prefill_us"]) / 1000, counts["prefills"]
            ),
        }

    def speeds(self) -> dict[str, float]:
        """The fastest prefill, in tokens a second, that a replica of each model has shown."""
        speeds = {model: speed.tokens_per_s() for model, speed in self._speeds.items()}
        # The replicas' own speeds also cover the time before this router started.
        for replica, server in self._fleet.server_of.items():
            if replica.prefill_rate != DEFAULT_PREFILL_TOKENS_PER_S:
                model = server.models.base
                speeds[model] = max(replica.prefill_rate, speeds.get(model, 0))
        return {model: speed for model, speed in speeds.items() if speed}

    def savings(self) -> list[dict[str, Any]]:
        """For each model, the time that its fastest replica would have needed for the hits."""
        speeds = self.speeds()
        return [
            {
                "model": model,
                "tokens": tokens,
                "tokens_per_s": round(speed := speeds.get(model, DEFAULT_PREFILL_TOKENS_PER_S)),
                "is_assumed": model not in speeds,
                "seconds": round(tokens / speed, 3),
            }
            for model, tokens in (+self.saved_by_model.totals).most_common()
        ]

    def _gains(
        self, servers: list[Server], now: float
    ) -> Iterator[tuple[Server, str, Counter[str]]]:
        """For each replica that has been scraped since the last call."""
        for server in servers:
            page, (old, seen_at) = server.page, self._seen.get(server, _UNSEEN)
            if self._is_probed(server):
                self._seen[server] = _PROBED
                continue
            if old is _PROBED[0]:
                # The canary's prompts would pass for savings, so counting starts at the next scrape.
                server.ask_for_metrics()
                old = page
            is_new = page is not old and bool(page.engines)
            self._seen[server] = (page, now) if is_new else (old, seen_at)
            # After a long gap in the scrapes, nobody knows when the gains were made.
            if is_new and now < seen_at + MINUTE_S:
                earlier = [] if has_restarted(old, page) else sorted(old.engines.items())
                for rank, (replica, engine) in enumerate(pages_of(server)):
                    backlog = self.backlogs.pop(replica, None)
                    if engine.values["num_requests_waiting"]:
                        self.backlogs[replica] = backlog = (earlier and backlog) or Backlog()
                        backlog.observe(engine, now)
                    gains = _read(server, engine)
                    if rank < len(earlier):
                        gains -= _read(server, earlier[rank][1])
                    if gains:
                        yield server, replica.name, gains


def has_counters(server: Server) -> bool:
    """Whether its requests and its hits can be counted now."""
    return server.is_scraped and all(
        "request_success_total" in engine.values
        and (engine.caching is False or "prefix_cache_queries_total" in engine.values)
        for engine in server.page.engines.values()
    )


def _read(server: Server, engine: EnginePage) -> Counter[str]:
    counts = count_tokens(engine, is_prefiller=server.endpoint.role == "prefill")
    for name, series in _COUNTERS.items():
        counts[name] = int(engine.values[series] * (1e6 if name.endswith("_us") else 1))
    return counts
