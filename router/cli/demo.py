"""`warmroute demo`."""

from typing import Annotated

import typer
from typer import Option


def demo(
    keep: Annotated[bool, Option(help="Leave the router up, and print a curl line.")] = False,
    seconds: Annotated[float, Option(min=1, help="Of chat for each policy.")] = 8,
) -> None:
    """Show cache-aware routing and the agents' hold on simulated replicas. Needs no GPU."""
    from router.lab.tools.demo import run_demo

    raise typer.Exit(run_demo(seconds, keep))
