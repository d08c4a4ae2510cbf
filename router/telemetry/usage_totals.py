"""Totals usage logs."""

import gzip
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC
from pathlib import Path

import msgspec

from router.config.base import ConfigError
from router.telemetry.usage_log import VERSION, UsageLine

GROUPS = ("day", "tenant", "model", "user", "alias", "route", "status")
COUNTS = ("requests", "estimated_requests", "prompt_tokens", "cached_tokens", "output_tokens",
          "audio_seconds")  # fmt: skip


class _Versioned(msgspec.Struct):
    version: int


_decode = msgspec.json.Decoder(UsageLine, strict=False).decode
_decode_version = msgspec.json.Decoder(_Versioned, strict=False).decode


@dataclass
class Totals:
    by: Sequence[str]
    skipped: list[str] = field(default_factory=list)  # each names a line and its fault
    _counts: defaultdict[tuple[str, ...], list[int]] = field(
        default_factory=lambda: defaultdict(lambda: [0] * len(COUNTS))
    )

    def add_file(self, path: Path) -> None:
        for number, text in enumerate(_lines(path), 1):
            if not (text := text.removeprefix(b"\xef\xbb\xbf").strip()):
                continue
            try:
                if (version := _decode_version(text).version) != VERSION:
                    raise ValueError(f"it is of version {version}; upgrade warmroute")
                self._add(_decode(text))
            except (ValueError, OverflowError, RecursionError) as error:
                self.skipped.append(f"{path}: line {number}: {error}")

    def rows(self) -> list[dict[str, str | int]]:
        names = [*self.by, *COUNTS]
        rows = sorted(self._counts.items())
        return [dict(zip(names, (*group, *counts), strict=True)) for group, counts in rows]

    def _add(self, line: UsageLine) -> None:
        added = (1, line.estimated, line.prompt_tokens, line.cached_tokens, line.output_tokens,
                 line.audio_seconds)  # fmt: skip
        if min(added) < 0:
            raise ValueError("a count is negative")
        day = (line.time.astimezone(UTC) if line.time.tzinfo else line.time).date()
        counts = self._counts[tuple(str(day if n == "day" else getattr(line, n)) for n in self.by)]
        for index, count in enumerate(added):
            counts[index] += count


def _lines(path: Path) -> Iterator[bytes]:
    """logrotate compresses old logs, so those are read too."""
    try:
        with open(sys.stdin.fileno() if str(path) == "-" else path, "rb") as file:
            is_packed = file.peek(2).startswith(b"\x1f\x8b")
            yield from gzip.GzipFile(fileobj=file) if is_packed else file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"{path}: cannot be read: {cause}") from None
