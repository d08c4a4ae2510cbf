"""Turns a trace's block ids into the parts of a prompt."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import msgspec

from router.config.base import ConfigError
from router.lab.workloads.generators import Part
from router.prompt.chain import STRIDE
from router.telemetry.recorder import FINE_TOKENS, TRACE_BLOCK_TOKENS

Tokens = Annotated[int, msgspec.Meta(ge=0, le=100_000_000)]
Time = Annotated[float, msgspec.Meta(ge=0, le=1e16)]

_Row = TypeVar("_Row")


def checked(where: str, record: Any, shape: type[_Row]) -> _Row:
    try:
        return msgspec.convert(record, shape, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{where}: {error}") from None


class Blocks:
    """Merges small blocks into parts as long as those of our own traces. Equal parts are one
    object, since a session repeats its whole history in every turn."""

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._parts: dict[int, Part] = {}

    def parts(
        self, ids: Sequence[int], tokens: int, scope: int = 0, shared_tokens: int = 0
    ) -> tuple[Part, ...]:
        """Equal ids are equal text within one `scope`, and in the first `shared_tokens` of all
        prompts that share as many."""
        parts, start, size = [], 0, self._block_tokens
        while start < tokens:
            end = min(tokens, start + (STRIDE if start < FINE_TOKENS else TRACE_BLOCK_TOKENS))
            own = ids[start // size : -(-end // size)]
            # Text that has no id is like no other.
            name = own if len(own) * size >= end - start else [-1, len(self._parts)]
            key = hash((shared_tokens if end <= shared_tokens else scope, start, end, *name))
            parts.append(self._parts.setdefault(key, Part("user", key, end - start)))
            start = end
        return tuple(parts)
