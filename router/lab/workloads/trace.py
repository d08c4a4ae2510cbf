"""Reads a Mooncake-format trace as a workload."""

from itertools import groupby, pairwise
from pathlib import Path
from typing import Annotated

import msgspec

from router.config.base import ConfigError
from router.lab.workloads.generators import Part, Planned
from router.lab.workloads.json_lines import read_json_lines
from router.telemetry.recorder import TRACE_BLOCK_TOKENS as BLOCK

_COARSEST_CLOCK_MS = 5000


class _Row(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e16)]  # milliseconds
    input_length: Annotated[int, msgspec.Meta(ge=1, le=100_000_000)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=100_000_000)]
    hash_ids: list[int]
    tenant: str | int | None = None
    user: str | int | None = None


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
            planned.append(Planned(parts, max(1, row.output_length), tenant, user, at))
    return planned


def _parts(row: _Row, spare_key: int) -> tuple[Part, ...]:
    starts = range(0, row.input_length, BLOCK)
    keys = [*row.hash_ids, spare_key]
    return tuple(
        Part("user", key, min(BLOCK, row.input_length - start))
        for key, start in zip(keys, starts, strict=False)
    )


def _conversation(row: _Row, conversations: dict[int, str]) -> str:
    """A request continues the one whose last full block it contains, if that is not its first."""
    full = row.hash_ids[1 : row.input_length // BLOCK]
    earlier = (conversations[block] for block in reversed(full) if block in conversations)
    user = next(earlier, None) or f"conversation{row.timestamp}/{row.hash_ids[-1:]}"
    if full:
        conversations[full[-1]] = user
    return user
