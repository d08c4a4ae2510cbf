"""Alibaba Bailian's traces: JSON lines with ids for 16-token blocks, and each turn's parent."""

from collections.abc import Iterable
from typing import Any

import msgspec

from router.lab.traces.blocks import Blocks, Time, Tokens, checked
from router.lab.workloads.generators import Planned

_BLOCK_TOKENS = 16


class _Row(msgspec.Struct):
    chat_id: int
    parent_chat_id: int  # -1 for a first turn
    timestamp: Time  # seconds
    input_length: Tokens
    output_length: Tokens
    hash_ids: list[int]


def read(records: Iterable[tuple[str, dict[str, Any]]]) -> list[Planned]:
    blocks, users, planned = Blocks(_BLOCK_TOKENS), dict[int, str](), []
    for where, record in records:
        row = checked(where, record, _Row)
        user = users[row.chat_id] = users.get(row.parent_chat_id, f"chat{row.chat_id}")
        parts = blocks.parts(row.hash_ids, row.input_length)
        planned.append(Planned(parts, row.output_length, user=user, at=row.timestamp))
    return planned
