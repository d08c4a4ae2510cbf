"""Engine constants from a bench run."""

from statistics import fmean

from router.config.base import ConfigError
from router.lab.bench.run_file import Run
from router.lab.engine.profiles import DEFAULT_ENGINE
from router.lab.engine.scheduler import EngineSpec
from router.lab.simulation.regression import lower_line

_MIN_REQUESTS = 20
_MIN_SPREAD_TOKENS = 200


def fit_engine(run: Run) -> EngineSpec:
    """The costs of context are not told apart: they are folded in, at the run's own sizes."""
    good = [r for r in run.results if not r.error and r.first_token_s and r.prompt_tokens]
    if len(good) < _MIN_REQUESTS or run.summary.token_reuse is None:
        raise ConfigError(
            f"--fit needs a run of {_MIN_REQUESTS} requests or more whose replies report cached "
            "tokens; start vLLM with --enable-prompt-tokens-details"
        )
    points = [((r.prompt_tokens or 0) - (r.cached_tokens or 0), r.first_token_s or 0) for r in good]
    if max(points)[0] - min(points)[0] < _MIN_SPREAD_TOKENS:
        raise ConfigError("--fit needs prompts of different sizes; bench with --workload chat")
    token_s, base_s = lower_line(points, rounds=8)  # through the requests that waited least
    gaps = [
        ((r.total_s or 0) - (r.first_token_s or 0)) / ((r.output_tokens or 0) - 1)
        for r in good
        if (r.output_tokens or 0) > 1
    ]
    if token_s <= 0 or not gaps:
        raise ConfigError("--fit found no steady prefill speed; bench again at a lower --rate")
    manifest = run.manifest
    replicas = manifest.replicas or 1
    # Other requests' prefill takes its share of the time between tokens.
    prefilling = token_s * sum(tokens for tokens, _ in points) / run.summary.seconds / replicas
    step_s = max(min(gaps), fmean(gaps) * (1 - prefilling))
    return EngineSpec(
        cache_tokens=(manifest.fleet_cache_tokens or 0) // replicas or DEFAULT_ENGINE.cache_tokens,
        block_tokens=manifest.block_tokens or EngineSpec.block_tokens,
        step_s=step_s,
        prefill_tokens_per_s=1 / token_s,
        kv_read_s_per_token=0,
        overhead_s=max(0.0, base_s - step_s),
        caching=manifest.prefix_caching is not False,
    )
