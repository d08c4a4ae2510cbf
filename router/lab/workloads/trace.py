"""Reads a Mooncake-format trace as a workload."""

from collections import Counter
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import Annotated

import msgspec

from router.config.base import ConfigError
from router.lab.workloads.generators import Part, Planned
from router.lab.workloads.json_lines import read_json_lines
from router.prompt.chain import STRIDE
from router.telemetry.recorder import TRACE_BLOCK_TOKENS as BLOCK

_COARSEST_CLOCK_MS = 5000
# Text is an opening that later traffic would send too, once it is in this share and this many.
_OPENING_SHARE, _OPENING_REQUESTS = 0.1, 20


class _Row(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e16)]  # milliseconds
    input_length: Annotated[int, msgspec.Meta(ge=1, le=100_000_000)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=100_000_000)]
    hash_ids: list[int]
    tenant: str | int | None = None
    user: str | int | None = None
    model: str | None = None
    fine_ids: list[int] = []  # for the prompt's first strides
    cached_tokens: Annotated[int, msgspec.Meta(ge=0, le=100_000_000)] | None = None


def read_trace(path: Path) -> list[Planned]:
    rows = []
    for where, record in read_json_lines(path):
        try:
            row = msgspec.convert(record, _Row, strict=False)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{where}: {error}") from None
        if not row.input_length // BLOCK <= len(row.hash_ids) <= row.input_length // BLOCK + 1:
            raise ConfigError(
                f"{where}: {len(row.hash_ids)} hash_ids do not fit an input_length of "
                f"{row.input_length}; give one id per {BLOCK} tokens"
            )
        if len(row.fine_ids) > row.input_length // STRIDE:
            raise ConfigError(
                f"{where}: {len(row.fine_ids)} fine_ids do not fit an input_length of "
                f"{row.input_length}; give at most one id per {STRIDE} tokens"
            )
        rows.append(row)
    rows.sort(key=lambda row: row.timestamp)
    # Requests that share a tick of a coarse clock did not arrive together, so they are spread.
    gaps = [b - a for a, b in pairwise(sorted({row.timestamp for row in rows}))]
    tick = min(*gaps, _COARSEST_CLOCK_MS) if gaps else 0
    conversations: dict[int, str] = {}
    planned: list[Planned] = []
    for timestamp, group in groupby(rows, lambda row: row.timestamp):
        batch = list(group)
        for index, row in enumerate(batch):
            at = (timestamp - rows[0].timestamp + tick * index / len(batch)) / 1000
            user = _conversation(row, conversations) if row.user is None else str(row.user)
            tenant = "" if row.tenant is None else str(row.tenant)
            parts = _parts(row, spare_key=-1 - len(planned))
            cached = row.cached_tokens and min(row.cached_tokens, row.input_length)
            output = max(1, row.output_length)
            planned.append(Planned(parts, output, tenant, user, at, row.model or "", cached))
    return planned


def by_model(trace: list[Planned]) -> dict[str, list[Planned]]:
    """The model with the most prompt tokens comes first."""
    models: dict[str, list[Planned]] = {}
    for request in trace:
        models.setdefault(request.model, []).append(request)
    return dict(sorted(models.items(), key=lambda item: -prompt_tokens(item[1])))


def prompt_tokens(requests: list[Planned]) -> int:
    return sum(part.tokens for request in requests for part in request.parts)


def lengthened(trace: list[Planned], requests: int) -> list[Planned]:
    """The trace again and again, each time in new words, so that no copy hits an earlier one."""
    if requests <= len(trace):
        return trace[:requests]
    uses = Counter(key for request in trace for key in {part.key for part in request.parts})
    common = max(_OPENING_REQUESTS, _OPENING_SHARE * len(trace))
    period_s, longer = trace[-1].at * (1 + 1 / len(trace)), list(trace)
    while len(longer) < requests:
        copy, index = divmod(len(longer), len(trace))
        request = trace[index]
        parts = list(request.parts)
        # Nothing after a part that differs can hit.
        own = next((n for n, part in enumerate(parts) if uses[part.key] < common), len(parts) - 1)
        parts[own] = parts[own]._replace(key=hash((parts[own].key, copy)))
        user, at = f"{request.user}/{copy}", request.at + copy * period_s
        longer.append(replace(request, parts=tuple(parts), user=user, at=at))
    return longer


def _parts(row: _Row, spare_key: int) -> tuple[Part, ...]:
    parts = [Part("user", key, STRIDE) for key in row.fine_ids]
    start, keys = STRIDE * len(parts), [*row.hash_ids, spare_key]
    while start < row.input_length:
        end = min(row.input_length, (start // BLOCK + 1) * BLOCK)
        parts.append(Part("user", keys[start // BLOCK], end - start))
        start = end
    return tuple(parts)


def _conversation(row: _Row, conversations: dict[int, str]) -> str:
    """A request continues the one whose last full block it contains, if that is not its first."""
    full = row.hash_ids[1 : row.input_length // BLOCK]
    earlier = (conversations[block] for block in reversed(full) if block in conversations)
    user = next(earlier, None) or f"conversation{row.timestamp}/{row.hash_ids[-1:]}"
    if full:
        conversations[full[-1]] = user
    return user
