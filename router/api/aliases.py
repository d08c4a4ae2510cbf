"""From the name that a client asks for to a model, and to one side of a split.

A side is drawn from the conversation's opening and nothing else, so every router draws the same one
for every turn, with nothing stored.
"""

import fnmatch
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from xxhash import xxh3_64_intdigest

from router.config.aliases import Sides, flatten
from router.prompt.body import Body
from router.prompt.chain import digest
from router.prompt.inputs import BILLING_LINE, Tick


class Alias(NamedTuple):
    name: str  # as the config has it, so it is safe as a label
    sides: Sides

    def sides_for(self, asked: str, allowed: frozenset[str] | None) -> Sides:
        """A tenant that is held to some models may be given the alias, or models behind it."""
        if allowed is None or asked in allowed or self.name in allowed:
            return self.sides
        return {model: percent for model, percent in self.sides.items() if model in allowed}


@dataclass(frozen=True, slots=True)
class Aliases:
    exact: dict[str, Alias]
    patterns: list[tuple[re.Pattern[str], Alias]]  # the most specific first
    models: frozenset[str]  # all that some alias leads to
    split_models: frozenset[str]
    # These three are set for one request.
    session: str = ""
    away: frozenset[str] = frozenset()  # sides with no replica now
    holder_models: frozenset[str] | None = None  # of the replica with the response that it follows

    @classmethod
    def of(cls, settings: dict[str, Sides]) -> Self | None:
        every = [Alias(name, sides) for name, sides in flatten(settings).items()]
        patterns = [alias for alias in every if "*" in alias.name]
        patterns.sort(key=lambda alias: (-len(alias.name.replace("*", "")), alias.name))
        found = cls(
            {alias.name: alias for alias in every if "*" not in alias.name},
            [(_pattern(alias.name), alias) for alias in patterns],
            frozenset(model for alias in every for model in alias.sides),
            frozenset(model for alias in every if len(alias.sides) > 1 for model in alias.sides),
        )
        return found if every else None

    def find(self, name: str, is_served: bool) -> Alias | None:
        """A pattern never takes the name of a model."""
        if (alias := self.exact.get(name)) or is_served or name in self.models:
            return alias
        return next((alias for pattern, alias in self.patterns if pattern.match(name)), None)

    def draw(self, sides: Sides, conversation: int) -> str:
        """By weighted rendezvous hashing: a side that grows loses none of its conversations."""
        if held := sides.keys() & (self.holder_models or ()):
            sides = {model: sides[model] or 1e-9 for model in held}

        def standing(model: str) -> tuple[bool, bool, float]:
            chance = ((digest(model, str(conversation)) >> 12) + 0.5) / (1 << 52)
            return sides[model] > 0, model not in self.away, sides[model] / -math.log(chance)

        return max(sides, key=standing)


def _pattern(name: str) -> re.Pattern[str]:
    """Only `*` is special. Clients' model names can hold brackets."""
    return re.compile(fnmatch.translate(re.sub(r"([\[?])", r"[\1]", name)))


def opening_of(body: Body, tick: Tick) -> int:
    """A digest of a conversation through its first user message, or of a whole plain prompt."""
    found = digest(_text(body.get("system") or body.get("instructions"), tick))
    turns = body.get("messages") or body.get("input") or body.get("prompt")
    if not (isinstance(turns, list) and isinstance(turns[0], dict)):
        # The Responses API takes a string for one user message.
        return digest(
            str(found), turns if isinstance(turns, str) else str(xxh3_64_intdigest(body.raw))
        )
    for turn in turns:
        tick()
        if isinstance(turn, dict):
            found = digest(str(found), _text(turn.get("content"), tick))
            if turn.get("role") == "user":
                break
    return found


def _text(content: Any, tick: Tick) -> str:
    """The same whether it is a string or parts, and wherever a client puts `cache_control`."""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        tick()
        if isinstance(part, dict):
            part = part.get("text") or repr(part.get("image_url") or part.get("source") or "")
        if isinstance(part, str):
            texts.append(part.partition("\n")[2] if part.startswith(BILLING_LINE) else part)
    return "".join(texts)
