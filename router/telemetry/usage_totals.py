"""Totals usage logs."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_digest

from router.telemetry.usage_lines import usage_lines
from router.telemetry.usage_log import UsageLine
from router.telemetry.usage_prices import Charge, Price, total_charge

GROUPS = ("day", "month", "tenant", "model", "user", "alias", "route", "status")
COUNTS = ("requests", "estimated_requests", "prompt_tokens", "cached_tokens", "output_tokens",
          "audio_seconds")  # fmt: skip


class Row(NamedTuple):
    group: tuple[str, ...]
    counts: dict[str, int]
    missed: dict[str, int]  # tokens by cause, most first
    charge: Charge | None  # None if some of its tokens have no price


@dataclass(slots=True)
class _Used:
    """What one group has used of one model."""

    model: str
    counts: list[int] = field(default_factory=lambda: [0] * len(COUNTS))
    missed: Counter[str] = field(default_factory=Counter)

    def billable(self) -> tuple[int, int, int, int]:
        _, _, prompt, cached, output, _ = self.counts
        return prompt, cached, output, self.missed.total() - self.missed["new"]


class Totals:
    """A line counts once, however many files hold it. Its time, to the microsecond, and its id
    keep it apart from every other request's."""

    def __init__(
        self, by: Sequence[str], since: date, until: date, prices: Mapping[str, Price]
    ) -> None:
        self.by, self.prices = by, prices
        self._since, self._until = since, until
        self.problems: list[str] = []  # each names a line that is not in the totals
        self.repeats = 0
        self.without_causes = 0  # requests that have uncached tokens, and do not say why
        self._used: defaultdict[tuple[str, ...], dict[str, _Used]] = defaultdict(dict)
        # In a temporary file, since a month's lines would not fit in memory.
        self._seen = sqlite3.connect("")
        self._seen.execute("CREATE TABLE seen (time, hash, PRIMARY KEY (time, hash)) WITHOUT ROWID")

    def add_file(self, path: Path) -> None:
        for line in usage_lines(path, self.problems):
            if not self._since <= line.time.date() <= self._until:
                continue
            text = msgspec.json.encode(line, order="deterministic")
            key = int(line.time.timestamp()), xxh3_64_digest(text)
            if not self._seen.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", key).rowcount:
                self.repeats += 1
            elif self.prices and line.cached_tokens > line.prompt_tokens:
                self.problems.append(f"{path}: {line.id!r}: more tokens are cached than were sent")
            else:
                self._add(line)

    def close(self) -> None:
        self._seen.close()

    def rows(self) -> list[Row]:
        return [self._row(group, used.values()) for group, used in sorted(self._used.items())]

    def total(self) -> Row:
        return self._row((), self._all_used())

    def unpriced_models(self) -> list[str]:
        """Refused requests need no price, whichever model they named."""
        models = {used.model for used in self._all_used() if any(used.billable())}
        return sorted(models - self.prices.keys())

    def _all_used(self) -> Iterable[_Used]:
        return (used for by_model in self._used.values() for used in by_model.values())

    def _row(self, group: tuple[str, ...], parts: Iterable[_Used]) -> Row:
        counts, charges, is_priced = dict.fromkeys(COUNTS, 0), [], True
        missed: Counter[str] = Counter()
        for used in parts:
            for name, count in zip(COUNTS, used.counts, strict=True):
                counts[name] += count
            missed += used.missed
            if price := self.prices.get(used.model):
                charges.append(price.charge(*used.billable()))
            elif any(used.billable()):
                is_priced = False
        charge = total_charge(charges) if is_priced else None
        return Row(group, counts, dict(missed.most_common()), charge)

    def _add(self, line: UsageLine) -> None:
        day = line.time.date().isoformat()
        dates = {"day": day, "month": day[:-3]}
        by_model = self._used[tuple(dates.get(n) or str(getattr(line, n)) for n in self.by)]
        used = by_model.get(line.model) or by_model.setdefault(line.model, _Used(line.model))
        added = (1, line.estimated, line.prompt_tokens, line.cached_tokens, line.output_tokens,
                 line.audio_seconds)  # fmt: skip
        for index, count in enumerate(added):
            used.counts[index] += count
        if line.missed:
            used.missed.update(line.missed)
        elif line.prompt_tokens > line.cached_tokens:
            self.without_causes += 1
