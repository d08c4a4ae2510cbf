"""Tables and progress bars. Text from outside is never read as markup."""

import contextlib
import os
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

MISSING = "missing"

_PIPED_WIDTH = 140
_PROSE_WIDTH = 100
_GAP = 3  # a column's padding and rule


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Lines break only between words. Columns that do not fit go on in another table below.

    A row may end early, which leaves its other cells empty.
    """
    console = _console()
    cells = [[*map(str, row), *[""] * (len(headings) - len(row))] for row in rows]
    columns = [[row[index] for row in cells] for index in range(len(headings))]
    room = console.width - 1
    widths = [
        _widest([heading, *column]) for heading, column in zip(headings, columns, strict=True)
    ]
    if sum(widths) + _GAP * len(widths) > room:
        widths = [
            _narrowest(heading, column, room // 2 - _GAP)
            for heading, column in zip(headings, columns, strict=True)
        ]
    if title:
        print_prose(title)
    for indexes in _side_by_side(widths, room):
        table = Table(box=box.SIMPLE_HEAD)
        for index in indexes:
            table.add_column(
                headings[index],
                justify="right" if index else "left",
                overflow="fold",
                width=widths[index],
            )
        for row in cells:
            table.add_row(*(row[index] for index in indexes))
        console.print(table)


def print_prose(text: str, bullet: str = "") -> None:
    wrapper = textwrap.TextWrapper(
        min(_PROSE_WIDTH, _console().width),
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )
    print(wrapper.fill(text))


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not (console.is_terminal or os.environ.get("COLUMNS", "").isdecimal()):
        console.width = _PIPED_WIDTH
    return console


def _widest(texts: Iterable[str]) -> int:
    return max(map(cell_len, texts), default=0)


def _narrowest(heading: str, cells: list[str], most: int) -> int:
    """The heading may wrap to about three lines, and so may cells that are wider than `most`."""
    longest_word = _widest(" ".join([heading, *cells]).split())
    return max(min(most, _widest(cells)), longest_word, cell_len(heading) // 3 + 1)


def _side_by_side(widths: list[int], room: int) -> list[list[int]]:
    """The columns of each table. Every table starts with the first column, which names the rows."""
    tables = [[0]]
    for index in range(1, len(widths)):
        if tables[-1][1:] and sum(widths[i] + _GAP for i in (*tables[-1], index)) > room:
            tables.append([0])
        tables[-1].append(index)
    return tables


@contextlib.contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[..., None]]:
    """Yields a function to call once per finished step. It draws on standard error."""
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as bar:
        task = bar.add_task(description, total=total)
        yield lambda *_: bar.advance(task)


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{share:.1%}"


def number(value: float | None, decimals: int = 0) -> str:
    return MISSING if value is None else f"{value:,.{decimals}f}"
