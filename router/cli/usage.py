"""`warmroute usage`."""

import contextlib
import csv
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from router.cli.options import one_of
from router.config.base import ConfigError, as_list
from router.telemetry.usage_totals import COUNTS, GROUPS, Totals

_PROBLEMS_SHOWN = 10
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # spreadsheets read the wide forms too


def usage(
    files: Annotated[list[Path], typer.Argument(help="Usage logs, plain or gzipped; - is stdin.")],
    by: Annotated[str, Option(help=f"Any of {', '.join(GROUPS)}.")] = "tenant,model,day",
    form: Annotated[str, Option("--format", help="table, json or csv.")] = "table",
    as_json: Annotated[bool, Option("--json", help="Short for --format json.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Short for --format csv.")] = False,
) -> None:
    """Total usage logs by tenant, model and day (UTC)."""
    if as_json and as_csv:
        raise ConfigError("Give only one of --json and --csv.")
    form = "json" if as_json else "csv" if as_csv else form
    one_of("--format", form, ("table", "json", "csv"))
    totals = Totals([one_of("--by", name, GROUPS) for name in dict.fromkeys(as_list(by))])
    with contextlib.closing(totals):
        for file in dict.fromkeys(files):
            totals.add_file(file)
    rows = totals.rows()
    if form == "json":
        print(json.dumps(rows, indent=2))
    elif form == "csv":
        writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC)
        sys.stdout.write(",".join([*totals.by, *COUNTS]) + "\r\n")
        writer.writerows([_as_text(cell) for cell in row.values()] for row in rows)
    else:
        _print_table(totals.by, rows)
    if totals.repeats:
        print(f"{totals.repeats:,} line(s) were given again, and count once.", file=sys.stderr)
    if problems := totals.problems:
        summary = f"The totals are INCOMPLETE: {len(problems):,} line(s) could not be read."
        print(*problems[:_PROBLEMS_SHOWN], summary, sep="\n", file=sys.stderr)
        raise typer.Exit(2)


def _as_text(cell: str | int) -> str | int:
    """Callers choose some of these names, and a spreadsheet must not run one as a formula."""
    if isinstance(cell, int):
        return cell
    cell = _printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _print_table(by: Sequence[str], rows: list[dict[str, str | int]]) -> None:
    from router.lab.display import print_table

    sums = {name: sum(int(row[name]) for row in rows) for name in COUNTS}
    counts = [name for name in COUNTS if sums[name] or name != "audio_seconds"]
    lines = [
        [*(_printable(str(row[name])) or "-" for name in by), *(f"{row[n]:,}" for n in counts)]
        for row in rows
    ]
    total = ["Total", *[""] * len(by)][: len(by)] + [f"{sums[name]:,}" for name in counts]
    print_table([name.replace("_", " ") for name in (*by, *counts)], [*lines, total])
