"""`warmroute demo`."""

from typing import Annotated

import typer
from typer import Option


def demo(
    keep: Annotated[bool, Option(help="Leave the router up, and print a curl line.")] = False,
    seconds: Annotated[float, Option(min=1, help="Of traffic for each policy.")] = 12,
) -> None:
    """Compare round robin with `warm` on simulated replicas. Needs no GPU and no Redis."""
    from router.lab.tools.demo import run_demo

    raise typer.Exit(run_demo(seconds, keep))
