"""The `warmroute` command. Lab commands import their parts late, so serving never loads the lab."""

import io
import sys
from typing import Annotated

import typer

from router.api.surface import own_version
from router.cli import audit, bench, demo, explain, key, serving, sim_replicas, simulate, usage
from router.config.base import ConfigError

app = typer.Typer(
    help="A cache-aware load balancer for vLLM replicas.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # it would print local variables, and those hold secrets
)
for command in (
    serving.serve,
    serving.check_config,
    key.key,
    usage.usage,
    demo.demo,
    sim_replicas.sim_replicas,
    audit.audit,
    simulate.simulate,
    explain.explain,
):
    app.command()(command)
app.add_typer(bench.app, name="bench")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"warmroute {own_version()}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that are not UTF-8
    arguments = sys.argv[1:]
    if arguments[:1] == ["bench"] and arguments[1:2] not in ([], ["run"], ["compare"], ["--help"]):
        arguments.insert(1, "run")
    try:
        app(arguments, prog_name="warmroute")
    except ConfigError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
