"""Works out the sizes of an engine's caches, from the settings or else from its metrics."""

from typing import NamedTuple

from router.fleet.metrics_page import EnginePage
from router.routing.replica import DEFAULT_CACHE_TOKENS

# Too large a guess costs only misses that would have come anyway. Too small a one loses hits.
_ASSUMED_TIMES_GPU, _ASSUMED_TIMES_CPU = 8, 4
_MOST_OFFLOAD_TOKENS = 1 << 25  # bounds the router's memory, at about 4 MB of fingerprints


class GivenSizes(NamedTuple):
    cache_tokens: int | None = None
    offload_tokens: int | None = None  # 0 says to ignore any tier


class Sizes(NamedTuple):
    cache_tokens: int
    offload_tokens: int = 0
    offload_is_assumed: bool = False


def sizes_of(shown: EnginePage, gpu_tokens: int | None, *given: GivenSizes) -> Sizes:
    """`gpu_tokens` is what the metrics say or last said. The first size that is given wins."""
    gpu = next(
        (g.cache_tokens for g in given if g.cache_tokens), gpu_tokens or DEFAULT_CACHE_TOKENS
    )
    offload = next((g.offload_tokens for g in given if g.offload_tokens is not None), None)
    is_assumed = offload is None and shown.has_unsized_tier
    if is_assumed:
        offload = max(_ASSUMED_TIMES_GPU * gpu, _ASSUMED_TIMES_CPU * (shown.cpu_tokens or 0))
    elif offload is None:
        offload = shown.cpu_tokens or 0
    # A tier works even where the GPU's own prefix cache is off.
    return Sizes(
        0 if shown.caching is False else gpu, min(offload, _MOST_OFFLOAD_TOKENS), is_assumed
    )
