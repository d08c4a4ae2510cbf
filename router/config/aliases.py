"""The `aliases` setting: for each name or pattern, the models behind it and their percentages."""

import math
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

Sides = dict[str, float]

_DEEPEST = 16


def flatten(aliases: dict[str, Sides]) -> dict[str, Sides]:
    """Follows aliases that name other aliases. In a split, an alias's own name means the model."""
    flat: dict[str, Sides] = {}

    def follow(path: list[str]) -> Sides:
        name = path[-1]
        if name in path[:-1] or len(path) > _DEEPEST:
            raise ValueError(f"{' -> '.join(path)} is a loop; end it at a model that is served")
        if name not in flat:
            sides: Sides = {}
            for side, percent in aliases[name].items():
                is_model = side not in aliases or (side == name and len(aliases[name]) > 1)
                for model, part in ({side: 100} if is_model else follow([*path, side])).items():
                    sides[model] = sides.get(model, 0) + percent * part / 100
            flat[name] = sides
        return flat[name]

    return {name: follow([name]) for name in aliases}


def _one_model(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: v.removesuffix("%") if isinstance(v, str) else v for k, v in value.items()}
    if not isinstance(value, str):
        raise ValueError("give a model's name, or percentages as in {old: 90, new: 10}")
    return {value: 100}


def _whole(sides: Sides) -> Sides:
    if not math.isclose(total := sum(sides.values()), 100, abs_tol=0.11):
        raise ValueError(f"its percentages add up to {total:g}; make that 100")
    return sides


def _ending_at_models(aliases: dict[str, Sides]) -> dict[str, Sides]:
    for name, sides in flatten(aliases).items():
        if pattern := next((model for model in sides if "*" in model), None):
            raise ValueError(f"{name} leads to {pattern}, but only an alias can be a pattern")
    return aliases


_Name = Annotated[str, Field(min_length=1, max_length=256)]
_Sides = Annotated[
    dict[_Name, Annotated[float, Field(ge=0)]], BeforeValidator(_one_model), AfterValidator(_whole)
]
AliasSettings = Annotated[dict[_Name, _Sides], AfterValidator(_ending_at_models)]
