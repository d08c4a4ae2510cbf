"""Token reuse by the engines' own counters, over every tier of cache.

A split request is counted by two engines, and the decoder takes what it is handed for a hit. So a
fleet's reuse is not a sum of hits. It is the prompt tokens that were answered, less those that any
engine computed.
"""

from collections import Counter

from router.fleet.metrics_page import EnginePage
from router.fleet.server import Server
from router.routing.replica import Replica


def pages_of(server: Server) -> list[tuple[Replica, EnginePage]]:
    """Each replica with its part of the last scrape; none if there has been no scrape."""
    engines = server.page.engines
    return list(zip(server.replicas, map(engines.__getitem__, sorted(engines)), strict=False))


def count_tokens(engine: EnginePage, *, is_prefiller: bool) -> Counter[str]:
    """Since the engine started: its hits by source, `computed`, and `answered` or `prefilled`."""
    hits = {source: int(count) for source, count in engine.cached_by_source().items()}
    # An engine with no prefix cache makes no queries, and computes everything.
    series = "prompt_tokens_total" if engine.caching is False else "prefix_cache_queries_total"
    prompt = int(engine.values[series])
    computed = max(0, prompt - sum(hits.values()))
    return Counter(
        {**hits, "computed": computed, "prefilled" if is_prefiller else "answered": prompt}
    )


def prompt_and_cached(counts: Counter[str]) -> tuple[int, int]:
    """For the sum of some engines' counts."""
    prompt = counts["answered"] or counts["prefilled"]
    return prompt, max(0, prompt - counts["computed"])
