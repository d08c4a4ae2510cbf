"""The `warmroute` command. Each command imports its parts late, so serving never loads the lab."""

import sys

import typer

from router.cli import lab_commands, serving
from router.config.base import ConfigError

app = typer.Typer(
    help="A cache-aware load balancer for vLLM replicas.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # it would print local variables, and those hold secrets
)
for command in (serving.serve, serving.check_config, lab_commands.demo):
    app.command()(command)


def main() -> None:
    try:
        app()
    except ConfigError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
