"""The file that a bench run leaves. A change that old files cannot meet needs a new FORMAT."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from router.config.base import ConfigError
from router.lab.bench.agents import AgentFigures
from router.lab.bench.client import Result
from router.lab.bench.counters import EngineFigures
from router.lab.bench.summary import Summary
from router.lab.workloads.json_lines import read_any_text

FORMAT = 1


class Manifest(msgspec.Struct, kw_only=True):
    label: str
    started: str
    engine_version: str | None = None
    model: str
    tokenizer_digest: str | None = None
    template_digest: str | None = None
    prefix_caching: bool | None = None
    replicas: int | None = None
    fleet_cache_tokens: int | None = None
    block_tokens: int | None = None
    policy: str | None = None
    case: str
    workload: str
    size: dict[str, float] = {}
    seed: int
    warm_up_requests: int
    requests: int
    window_s: float
    agents: int = 0  # in a closed loop; 0 for an open one
    think_s: float = 0


class Run(msgspec.Struct):
    format: int
    manifest: Manifest
    summary: Summary
    engines: EngineFigures
    priming: Summary | None
    results: list[Result]
    agents: AgentFigures | None = None


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """A run that is given twice would pass for two repeats that agree perfectly."""
    runs, seen = [], dict[bytes, Path]()
    for path in paths:
        runs.append(read_run(path))
        measured = msgspec.json.encode(runs[-1].results)
        if measured in seen:
            again = (
                "is given twice"
                if seen[measured] == path
                else f"is the same run as {seen[measured]}"
            )
            raise ConfigError(f"{path} {again}; each repeat must be a run of its own")
        seen[measured] = path
    return runs


def read_run(path: Path) -> Run:
    text = read_any_text(path)
    try:
        if (found := msgspec.json.decode(text, type=dict).get("format", FORMAT)) != FORMAT:
            raise ConfigError(f"{path}: it has format {found}; upgrade warmroute to read it")
        run = msgspec.json.decode(text, type=Run)
    except msgspec.DecodeError as error:
        raise ConfigError(f"{path}: not a file from `warmroute bench`: {error}") from None
    if not run.results or run.summary.requests < 1:
        raise ConfigError(f"{path}: it holds no requests")
    return run
