"""Totals usage logs."""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec
from xxhash import xxh3_64_digest

from router.telemetry.usage_lines import usage_lines
from router.telemetry.usage_log import UsageLine

GROUPS = ("day", "tenant", "model", "user", "alias", "route", "status")
COUNTS = ("requests", "estimated_requests", "prompt_tokens", "cached_tokens", "output_tokens",
          "audio_seconds")  # fmt: skip


class Totals:
    """A line counts once, however many files hold it. Its time, to the microsecond, and its id
    keep it apart from every other request's."""

    def __init__(self, by: Sequence[str]) -> None:
        self.by = by
        self.problems: list[str] = []  # each names a line that is not in the totals
        self.repeats = 0
        self._counts: defaultdict[tuple[str, ...], list[int]] = defaultdict(
            lambda: [0] * len(COUNTS)
        )
        # In a temporary file, since a month's lines would not fit in memory.
        self._seen = sqlite3.connect("")
        self._seen.execute("CREATE TABLE seen (time, hash, PRIMARY KEY (time, hash)) WITHOUT ROWID")

    def add_file(self, path: Path) -> None:
        for line in usage_lines(path, self.problems):
            key = int(line.time.timestamp()), xxh3_64_digest(msgspec.json.encode(line))
            if self._seen.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", key).rowcount:
                self._add(line)
            else:
                self.repeats += 1

    def close(self) -> None:
        self._seen.close()

    def rows(self) -> list[dict[str, str | int]]:
        names = [*self.by, *COUNTS]
        rows = sorted(self._counts.items())
        return [dict(zip(names, (*group, *counts), strict=True)) for group, counts in rows]

    def _add(self, line: UsageLine) -> None:
        added = (1, line.estimated, line.prompt_tokens, line.cached_tokens, line.output_tokens,
                 line.audio_seconds)  # fmt: skip
        day = line.time.date()
        counts = self._counts[tuple(str(day if n == "day" else getattr(line, n)) for n in self.by)]
        for index, count in enumerate(added):
            counts[index] += count
