"""What several commands share in reading their options."""

from typing import Annotated, Literal

from typer import Option

from router.config.base import ConfigError
from router.config.settings import base_url

AgentKind = Literal["quick", "paced"]


def url_of(text: str) -> str:
    try:
        return base_url(text)
    except ValueError as error:
        raise ConfigError(f"A URL cannot be used: {error}") from None


def one_of(option: str, value: str, choices: tuple[str, ...] | list[str]) -> str:
    if value not in choices:
        raise ConfigError(f"{option}: `{value}` is not known; use one of {', '.join(choices)}")
    return value


Rollouts = Annotated[int | None, Option(min=1, help="Run one batch of this many, and time it.")]
Group = Annotated[int, Option(min=1, help="Rollouts that begin with the same prompt.")]


def closed_loop(agents: int | None, rollouts: int | None, group: int) -> tuple[int, int]:
    """The number of agents, and their group's size if they are a batch."""
    if agents and rollouts:
        raise ConfigError("--agents runs for --seconds, and --rollouts until done: give only one.")
    return (rollouts, group) if rollouts else (agents or 0, 0)
