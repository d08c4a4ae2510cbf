"""Answers what `warmroute simulate` is asked, for each variant of the settings."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any, get_args

import yaml

from router.config.base import ConfigError
from router.config.loading import validate
from router.config.settings import Settings
from router.lab.simulation.arrivals import Arrival, Scope, arrivals_of
from router.lab.simulation.capacity import Slo, capacity, rate_of, replicas_needed, summarise
from router.lab.simulation.world import POLICIES, Setup, World
from router.lab.workloads.generators import Planned
from router.routing.dispatch import QueueLimits
from router.routing.policies import PolicyName, Tuning

_SECTIONS = {
    **{field.name: "routing" for field in fields(Tuning)},
    **{field.name: "queue" for field in fields(QueueLimits)},
}
_CHOICES = {"policy": POLICIES, "scope": get_args(Scope)}

Variant = dict[str, str]


@dataclass
class Study:
    planned: list[Planned]
    setup: Setup
    settings: Settings
    scope: Scope
    slo: Slo
    finds_capacity: bool
    finds_replicas: bool

    def __post_init__(self) -> None:
        self._arrivals: dict[str, list[Arrival]] = {}

    def answer(self, variant: Variant) -> dict[str, Any]:
        scope: Any = variant.get("scope", self.scope)
        if scope not in self._arrivals:
            self._arrivals[scope] = arrivals_of(self.planned, self.setup.engine.block_tokens, scope)
        arrivals, settings = self._arrivals[scope], self.settings_for(variant)
        setup = replace(
            self.setup,
            policy=variant.get("policy", self.setup.policy),
            tuning=settings.routing.tuning(),
            limits=settings.queue.limits(),
        )
        answer = {"variant": variant, "policy": setup.policy, "replicas": setup.replicas}
        answer |= summarise(World(setup).run(arrivals), self.slo)
        if self.finds_capacity:
            rate = capacity(setup, arrivals, self.slo, rate_of(arrivals))
            answer["capacity"] = round(rate, 3) if math.isfinite(rate) else None
        if self.finds_replicas:
            answer["replicas_needed"] = replicas_needed(setup, arrivals, self.slo)
        return answer

    def settings_for(self, variant: Variant) -> Settings:
        data = self.settings.model_dump(include={"routing", "queue"})
        for name in variant.keys() & _SECTIONS.keys():
            data[_SECTIONS[name]][name] = variant[name]
        return validate(Settings, data, {(): "--sweep"})

    def best(self, answers: list[dict[str, Any]]) -> dict[str, Any]:
        """Among those that an operator can configure, if any is."""

        def merit(answer: dict[str, Any]) -> tuple[float, ...]:
            return (
                answer["policy"] in get_args(PolicyName),
                answer.get("capacity") or 0,
                -(answer.get("replicas_needed") or math.inf),
                answer["slo_met"],
                -(answer["first_token_ms"]["p90"] or math.inf),
            )

        return max(answers, key=merit)

    def snippet(self, answer: dict[str, Any]) -> str:
        """Scope is left out: it is a choice about isolation, not a setting to optimise."""
        settings = self.settings_for(answer["variant"])
        config: dict[str, Any] = {}
        if "policy" in answer["variant"] and answer["policy"] in get_args(PolicyName):
            config["policy"] = answer["policy"]
        for name in answer["variant"].keys() & _SECTIONS.keys():
            section = _SECTIONS[name]
            config.setdefault(section, {})[name] = getattr(getattr(settings, section), name)
        return yaml.safe_dump(config) if config else ""


def variants(sweeps: list[str]) -> Iterator[Variant]:
    """Every combination, from options such as `miss_cost=4,8,16`."""
    axes: dict[str, list[str]] = {}
    for sweep in sweeps:
        name, _, listed = sweep.partition("=")
        name = name.rpartition(".")[2].strip()
        axes[name] = [value.strip() for value in listed.split(",") if value.strip()]
        if not axes[name] or name not in (*_CHOICES, *_SECTIONS):
            names = ", ".join((*_CHOICES, *_SECTIONS))
            raise ConfigError(f"--sweep: write NAME=A,B with one of {names}")
        if name in _CHOICES and not set(axes[name]) <= set(_CHOICES[name]):
            raise ConfigError(f"--sweep: {name} must be among {', '.join(_CHOICES[name])}")
    for values in product(*axes.values()):
        yield dict(zip(axes, values, strict=True))
