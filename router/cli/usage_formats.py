"""Prints usage totals as a table, JSON or CSV. No format rounds money."""

import csv
import json
import sys
from collections.abc import Sequence
from decimal import Decimal

from router.telemetry.miss_causes import CAUSES
from router.telemetry.usage_prices import Charge
from router.telemetry.usage_totals import COUNTS, Row, Totals

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # spreadsheets read the wide forms too


class _Plain(Decimal):
    """A number that is never written with an exponent."""

    def __str__(self) -> str:
        return f"{self:f}"


def print_json(totals: Totals) -> None:
    """Money is text, since most readers of JSON turn numbers into floats."""
    objects = [
        dict(zip(totals.by, row.group, strict=True))
        | row.counts
        | ({"missed": row.missed} if row.missed else {})
        | _money(totals, row)
        for row in totals.rows()
    ]
    print(json.dumps(objects, indent=2, default=str))


def print_csv(totals: Totals) -> None:
    total = totals.total()
    causes = [*CAUSES, *sorted(total.missed.keys() - CAUSES)]
    headings = [*totals.by, *COUNTS, *(f"missed_{c}" for c in causes), *_money(totals, total)]
    sys.stdout.write(",".join(headings) + "\r\n")
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC)
    for row in totals.rows():
        missed = [row.missed.get(cause, 0) for cause in causes]
        numbers = [*row.counts.values(), *missed, *_money(totals, row).values()]
        writer.writerow([*map(_as_text, row.group), *numbers])


def print_tables(totals: Totals) -> None:
    from router.lab.display import print_table

    def show(title: str, headings: Sequence[str], lines: list[tuple[Row, list[str]]]) -> None:
        names = [name.replace("_", " ") for name in (*totals.by, *headings)]
        cells = [[*(printable(n) or "-" for n in row.group), *figures] for row, figures in lines]
        print_table(names, cells, title)

    label = ("Total", *[" "] * len(totals.by))[: len(totals.by)]
    total = totals.total()._replace(group=label)
    rows = [*totals.rows(), total]
    counts = [name for name in COUNTS if total.counts[name] or name != "audio_seconds"]
    show("", counts, [(row, [f"{row.counts[name]:,}" for name in counts]) for row in rows])
    if total.missed:
        misses = [(row, [cause, f"{n:,}"]) for row in rows for cause, n in row.missed.items()]
        show("Cache misses", ["cause", "tokens"], misses)
    if totals.prices:
        amounts = [amount for row in rows for amount in row.charge or ()]
        places = max([2, *(-int(amount.as_tuple().exponent) for amount in amounts)])
        show("Cost", Charge._fields, [(row, _aligned(row.charge, places)) for row in rows])


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _money(totals: Totals, row: Row) -> dict[str, Decimal | None]:
    if not totals.prices:
        return {}
    if row.charge is None:
        return dict.fromkeys(Charge._fields)
    return {name: _Plain(amount) for name, amount in row.charge._asdict().items()}


def _aligned(charge: Charge | None, places: int) -> list[str]:
    if charge is None:
        return ["no price"] * len(Charge._fields)
    return [f"{amount:,.{places}f}" for amount in charge]


def _as_text(name: str) -> str:
    """Callers choose some of these names, and a spreadsheet must not run one as a formula."""
    name = printable(name)
    return f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) else name
