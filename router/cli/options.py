"""What several commands share in reading their options."""

from typing import Literal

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
