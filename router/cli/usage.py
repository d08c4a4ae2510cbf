"""`warmroute usage`."""

import calendar
import contextlib
import re
import sys
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from router.cli.options import one_of
from router.cli.usage_formats import print_csv, print_json, print_tables, printable
from router.config.base import ConfigError, as_list
from router.telemetry.usage_prices import read_prices
from router.telemetry.usage_totals import GROUPS, Totals

_PROBLEMS_SHOWN = 10
_FORMATS = {"table": print_tables, "json": print_json, "csv": print_csv}
_DAY_OR_MONTH = re.compile(r"(\d{4})-(\d\d)(?:-(\d\d))?")


def usage(
    files: Annotated[list[Path], typer.Argument(help="Usage logs, plain or gzipped; - is stdin.")],
    by: Annotated[str, Option(help=f"Any of {', '.join(GROUPS)}.")] = "tenant,model,day",
    since: Annotated[
        str | None, Option(help="The first day to count, as 2027-01-01, or month, as 2027-01.")
    ] = None,
    until: Annotated[
        str | None, Option(help="The last day or month to count. It is included.")
    ] = None,
    prices: Annotated[
        Path | None,
        Option(help="YAML with each model's input, cached_input and output price for 1M tokens."),
    ] = None,
    form: Annotated[str, Option("--format", help="table, json or csv.")] = "table",
    as_json: Annotated[bool, Option("--json", help="Short for --format json.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Short for --format csv.")] = False,
) -> None:
    """Total usage logs by tenant, model and day (UTC), and price them."""
    if as_json and as_csv:
        raise ConfigError("Give only one of --json and --csv.")
    form = one_of("--format", "json" if as_json else "csv" if as_csv else form, list(_FORMATS))
    groups = [one_of("--by", name, GROUPS) for name in dict.fromkeys(as_list(by))]
    first = date.min if since is None else _days_of("--since", since)[0]
    last = date.max if until is None else _days_of("--until", until)[1]
    if first > last:
        raise ConfigError(f"--since {since} is after --until {until}.")
    totals = Totals(groups, first, last, read_prices(prices) if prices else {})
    with contextlib.closing(totals):
        for file in dict.fromkeys(files):
            totals.add_file(file)
    _FORMATS[form](totals)
    gaps = list(_gaps(totals))
    for message in (*_notes(totals), *gaps):
        print(message, file=sys.stderr)
    if gaps:
        raise typer.Exit(2)


def _days_of(option: str, text: str) -> tuple[date, date]:
    """The first and last day of a month, or one day twice."""
    with contextlib.suppress(ValueError):
        if match := _DAY_OR_MONTH.fullmatch(text):
            first = date(*map(int, match.groups("1")))
            days = calendar.monthrange(first.year, first.month)[1]
            return first, first if match[3] else first.replace(day=days)
    raise ConfigError(f"{option}: `{text}` is no date; write it as 2027-01-31, or 2027-01")


def _notes(totals: Totals) -> Iterator[str]:
    counts = totals.total().counts
    if not counts["requests"]:
        yield "No request was counted."
    if totals.repeats:
        yield f"{totals.repeats:,} line(s) were given again, and count once."
    if totals.prices and counts["audio_seconds"]:
        yield f"Only tokens are priced: cost leaves out {counts['audio_seconds']:,} s of audio."
    if totals.prices and totals.without_causes:
        requests = f"{totals.without_causes:,} request(s)"
        yield f"Avoidable cost leaves out {requests} whose lines give no cause for their misses."


def _gaps(totals: Totals) -> Iterator[str]:
    """What makes the totals unfit to bill from."""
    if totals.prices and (models := totals.unpriced_models()):
        yield from (f"The model `{printable(m)}` has no price." for m in models[:_PROBLEMS_SHOWN])
        yield f"The costs are INCOMPLETE: add {len(models):,} model(s) to --prices."
    if problems := totals.problems:
        yield from problems[:_PROBLEMS_SHOWN]
        yield f"The totals are INCOMPLETE: {len(problems):,} line(s) could not be read."
