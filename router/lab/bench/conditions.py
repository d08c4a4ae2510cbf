"""A run's conditions in words, and whether two groups of runs were made under the same ones."""

from collections.abc import Sequence

import msgspec

from router.lab.bench.run_file import Manifest

_NAMES = {
    "engine_version": "engine version",
    "tokenizer_digest": "tokenizer's digest",
    "template_digest": "chat template's digest",
    "prefix_caching": "prefix caching",
    "replicas": "number of replicas",
    "fleet_cache_tokens": "replicas' cache in tokens",
    "block_tokens": "block size in tokens",
    "warm_up_requests": "--warm-up",
    "requests": "number of requests",
    "window_s": "schedule's length in seconds (see --rate)",
    "agents": "--agents",
    "think_s": "--think-s",
}
# These are what a comparison varies, so they need only be the same among one label's repeats.
_VARIED = ("policy", "case", _NAMES["prefix_caching"])
_FREE = ("started", "seed", _NAMES["block_tokens"])
# Arrivals are drawn from the seed.
_BY_SEED = (_NAMES["window_s"],)


def conditions(manifest: Manifest) -> dict[str, str]:
    fields = msgspec.structs.asdict(manifest)
    del fields["label"]
    sizes = {f"--{name.replace('_', '-')}": value for name, value in fields.pop("size").items()}
    return {_NAMES.get(name, name): _text(value) for name, value in (fields | sizes).items()}


def differences(baseline: Sequence[Manifest], candidate: Sequence[Manifest]) -> list[str]:
    """Why the two sides cannot be compared; empty if they can."""
    sides = {side[0].label: list(map(conditions, side)) for side in (baseline, candidate)}
    runs = [run for side in sides.values() for run in side]

    def values(name: str, among: Sequence[dict[str, str]]) -> list[str]:
        return sorted({run.get(name, "none") for run in among})

    def by_side(name: str) -> str:
        found = (f"{' and '.join(values(name, side))} in {label}" for label, side in sides.items())
        return ", ".join(found)

    by_seed = [[run for run in runs if run["seed"] == seed] for seed in values("seed", runs)]
    found = [
        f"{name} differs: {by_side(name)}"
        for name in dict.fromkeys(name for run in runs for name in run)
        if name not in _VARIED + _FREE
        and any(len(values(name, alike)) > 1 for alike in (by_seed if name in _BY_SEED else [runs]))
    ]
    if len({tuple(values("seed", side)) for side in sides.values()}) > 1:
        found.append(f"seeds differ: {by_side('seed')}")
    return found + [
        f"the runs labelled {label} differ in {name}; give each its --label"
        for label, side in sides.items()
        for name in _VARIED
        if len(values(name, side)) > 1
    ]


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, int | float):
        return f"{value:,.12g}"
    return "unknown" if value is None else str(value)
