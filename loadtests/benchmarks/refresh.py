"""Runs the commands in docs/benchmarks.md, and writes what each prints under it.

A command is a paragraph that holds one code span: a benchmark's name, then its arguments. Its
results follow, between `<!-- results -->` and `<!-- end -->`.
"""

import os
import re
import runpy
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence
from string import Template
from typing import Annotated

import typer

from tests.rig import ROOT

TINY = ["--list"]
PAGE = ROOT / "docs" / "benchmarks.md"
PACKAGE = "loadtests.benchmarks"
BLOCK = re.compile(
    r"^`(?P<command>(?P<name>\w+)[^`]*)`\n\n<!-- results -->\n(?P<results>.*?)^<!-- end -->",
    re.MULTILINE | re.DOTALL,
)
_CHILD_CODE = f"from {PACKAGE}.refresh import run_with_markdown; run_with_markdown()"


def print_markdown(
    headings: Sequence[str], rows: Iterable[Sequence[object]], title: str = ""
) -> None:
    def line(cells: Sequence[object]) -> str:
        texts = (" ".join(str(cell).split()).replace("|", r"\|") for cell in cells)
        return f"| {' | '.join(texts)} |"

    rule = "|---" * len(headings) + "|"
    print(title, "", line(headings), rule, *map(line, rows), "", sep="\n", flush=True)


def run_with_markdown() -> None:
    """Runs the module that the first argument names. Every benchmark prints by `print_table`."""
    from router.lab import display

    display.print_table = print_markdown
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def arguments_of(command: str) -> list[str]:
    """Recorded traces are not in the repository, so commands name them by variables."""
    try:
        return [Template(word).substitute(os.environ) for word in shlex.split(command)]
    except KeyError as error:
        sys.exit(f"Set the variable {error.args[0]} for `{command}`; see {PAGE.name}.")


def results_of(name: str, *arguments: str) -> str:
    """Empty if the benchmark fails. Its standard error shows its progress."""
    command = [sys.executable, "-c", _CHILD_CODE, f"{PACKAGE}.{name}", *arguments]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8")
    # Markdown would join lines of text, so each becomes a paragraph.
    spaced = re.sub(r"(?m)^(?!\|) *(.+)$", r"\n\1\n", done.stdout)
    return "" if done.returncode else re.sub(r"\n{3,}", "\n\n", spaced).strip()


def with_results(page: str, command: str, results: str) -> str:
    def replace(block: re.Match[str]) -> str:
        if block["command"] != command:
            return block[0]
        return f"`{command}`\n\n<!-- results -->\n\n{results}\n\n<!-- end -->"

    return BLOCK.sub(replace, page)


def main(
    names: Annotated[list[str] | None, typer.Argument(help="All by default.")] = None,
    only_list: Annotated[bool, typer.Option("--list", help="Print the commands.")] = False,
) -> None:
    name_of = {b["command"]: b["name"] for b in BLOCK.finditer(PAGE.read_text("utf-8"))}
    if unknown := [name for name in names or () if name not in name_of.values()]:
        known = ", ".join(dict.fromkeys(name_of.values()))
        sys.exit(f"{PAGE.name} has no results of {', '.join(unknown)}; use any of {known}.")
    commands = [command for command, name in name_of.items() if not names or name in names]
    if only_list:
        print(*commands, sep="\n")
        return
    runs = {command: arguments_of(command) for command in commands}  # before hours are spent
    failed = []
    for command, arguments in runs.items():
        print(f"Running {command}", file=sys.stderr)
        if results := results_of(*arguments):
            # The page is read again, since it may have been edited during a long run.
            PAGE.write_text(with_results(PAGE.read_text("utf-8"), command, results), "utf-8")
        else:
            failed.append(command)
    if failed:
        sys.exit("\n".join(f"`{command}` failed, and keeps its old results." for command in failed))
    print("Now check the text beside the new results, and the figures in README.md.")


if __name__ == "__main__":
    typer.run(main)
