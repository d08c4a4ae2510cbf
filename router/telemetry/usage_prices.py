"""Prices tokens, in exact decimal arithmetic."""

import decimal
import re
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from router.config.base import ConfigError
from router.config.loading import read_yaml, validate

_EXACT = decimal.Context(prec=decimal.MAX_PREC)  # the default would round at 28 digits
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d\d?)?", re.ASCII)


class Charge(NamedTuple):
    cost: Decimal
    cache_saved: Decimal  # against paying the input price for cached tokens too
    avoidable_cost: Decimal  # the part of `cost` that avoidable misses added


def _exact_number(text: object) -> Decimal:
    if not isinstance(text, str) or not _NUMBER.fullmatch(text):
        raise ValueError("write a number such as 0.25, with no sign, currency or comma")
    return Decimal(text)


_PerMillion = Annotated[Decimal, BeforeValidator(_exact_number)]


class Price(BaseModel):
    """Not a `Section`, which drops blank keys: YAML reads `{input: 1,50}` as 1 and a blank key."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    input: _PerMillion
    cached_input: _PerMillion
    output: _PerMillion

    @model_validator(mode="after")
    def _cached_costs_no_more(self) -> Self:
        if self.cached_input > self.input:
            raise ValueError("`cached_input` is above `input`; are they swapped?")
        return self

    def charge(self, prompt: int, cached: int, output: int, avoidable: int) -> Charge:
        """Takes counts of tokens. `prompt` includes `cached`."""
        with decimal.localcontext(_EXACT):
            discount = self.input - self.cached_input
            cost = prompt * self.input - cached * discount + output * self.output
            amounts = cost, cached * discount, avoidable * discount
            return Charge(*(amount.scaleb(-6) for amount in amounts))


def read_prices(path: Path) -> dict[str, Price]:
    """By model. `read_yaml` leaves numbers as text, so no price is ever a float."""
    prices = {}
    for model, given in read_yaml(path).items():
        source = f"{path}: {model}"
        if not isinstance(given, dict):
            raise ConfigError(f"{source}: write {{input: 0.50, cached_input: 0.05, output: 1.50}}")
        if any(value is None and str(name)[:1].isdigit() for name, value in given.items()):
            raise ConfigError(f"{source}: a price has a comma; write it as in 1234.50")
        prices[str(model)] = validate(Price, given, {(): source})
    if not prices:
        raise ConfigError(f"{path}: it has no prices")
    return prices


def total_charge(charges: Iterable[Charge]) -> Charge:
    with decimal.localcontext(_EXACT):
        amounts = zip(Charge(Decimal(), Decimal(), Decimal()), *charges, strict=True)
        return Charge(*(sum(column, Decimal()).normalize() for column in amounts))
