"""Mooncake's traces, and our own, which add fields to theirs: JSON lines with ids for blocks."""

from collections.abc import Iterable
from typing import Annotated, Any

import msgspec

from router.config.base import ConfigError
from router.lab.traces.blocks import Time, Tokens, checked
from router.lab.workloads.generators import Part, Planned
from router.prompt.chain import STRIDE
from router.telemetry.recorder import TRACE_BLOCK_TOKENS as BLOCK


class _Row(msgspec.Struct):
    timestamp: Time  # milliseconds
    input_length: Annotated[int, msgspec.Meta(ge=1, le=100_000_000)]
    output_length: Tokens
    hash_ids: list[int]
    tenant: str | int | None = None
    user: str | int | None = None
    model: str | None = None
    fine_ids: list[int] = []  # for the prompt's first strides
    cached_tokens: Tokens | None = None
    think_ms: Time | None = None  # the pause after this user's last answer


def read(records: Iterable[tuple[str, dict[str, Any]]]) -> list[Planned]:
    rows = sorted((_row(where, record) for where, record in records), key=lambda r: r.timestamp)
    conversations: dict[int, str] = {}
    return [
        Planned(
            _parts(row, spare_key=-1 - number),
            row.output_length,
            tenant="" if row.tenant is None else str(row.tenant),
            user=_conversation(row, conversations) if row.user is None else str(row.user),
            at=(row.timestamp - rows[0].timestamp) / 1000,
            model=row.model or "",
            cached_tokens=row.cached_tokens and min(row.cached_tokens, row.input_length),
            think_s=row.think_ms and row.think_ms / 1000,
        )
        for number, row in enumerate(rows)
    ]


def _row(where: str, record: dict[str, Any]) -> _Row:
    row = checked(where, record, _Row)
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
    return row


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
