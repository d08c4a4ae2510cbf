"""One entry in the list of what needs a person."""

from collections.abc import Iterable
from typing import NamedTuple

from router.admin.status.conditions import Level

_NAMES_SHOWN = 3


class Problem(NamedTuple):
    level: Level
    subject: str
    text: str
    fix: str = ""  # settings stand in backticks, so it holds no name from outside
    search: str = ""  # finds the requests that it is about


def some_of(names: Iterable[str]) -> str:
    listed = list(filter(None, names))
    more = len(listed) - _NAMES_SHOWN
    return ", ".join(listed[:_NAMES_SHOWN]) + f" and {more:,} more" * (more > 0)


def named(noun: str, counts: dict[str, int]) -> str:
    """Such as "tenants acme, bolt", with the commonest first. Empty if none has a name."""
    names = sorted(filter(None, counts), key=counts.__getitem__, reverse=True)
    return f"{noun}{'s' * (len(names) > 1)} {some_of(names)}" if names else ""


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
