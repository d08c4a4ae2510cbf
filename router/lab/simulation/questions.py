"""Answers what `warmroute simulate` is asked, for each variant of the settings."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any, get_args

import yaml

from router.config.base import ConfigError
from router.config.loading import validate
from router.config.settings import Settings
from router.lab.simulation.arrivals import Arrival, Scope, arrivals_of
from router.lab.simulation.capacity import Slo, capacity, rate_of, replicas_needed, summarise
from router.lab.simulation.closed_loop import run_agents
from router.lab.simulation.world import POLICIES, Setup, World
from router.lab.workloads.agent_tasks import ClosedLoop
from router.lab.workloads.generators import Planned
from router.routing.dispatch import QueueLimits
from router.routing.policies import PolicyName, Tuning

_SECTIONS = {
    **{field.name: "routing" for field in fields(Tuning)},
    **{field.name: "queue" for field in fields(QueueLimits)},
    "max_hold_s": "queue",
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
    loop: ClosedLoop | None = None  # run in place of the planned requests

    def __post_init__(self) -> None:
        self._arrivals: dict[str, list[Arrival]] = {}

    def answer(self, variant: Variant) -> dict[str, Any]:
        scope: Any = variant.get("scope", self.scope)
        settings = self.settings_for(variant)
        setup = replace(
            self.setup,
            policy=variant.get("policy", self.setup.policy),
            tuning=settings.routing.tuning(),
            limits=settings.queue.limits(),
            longest_hold_s=settings.queue.patience().longest_hold_s(None, streams=True),
        )
        answer = {"variant": variant, "policy": setup.policy, "replicas": setup.replicas}
        if self.loop:
            return answer | run_agents(setup, self.loop, scope)
        if scope not in self._arrivals:
            self._arrivals[scope] = arrivals_of(self.planned, self.setup.engine.block_tokens, scope)
        arrivals = self._arrivals[scope]
        answer |= summarise(World(setup).run(arrivals), self.slo)
        if self.finds_capacity:
            rate = capacity(setup, arrivals, self.slo, rate_of(arrivals))
            answer["capacity"] = round(rate, 3) if math.isfinite(rate) else None
        if self.finds_replicas:
            answer["replicas_needed"] = replicas_needed(setup, arrivals, self.slo)
        return answer

    def settings_for(self, variant: Variant) -> Settings:
        return changed(self.settings, variant, "--sweep")

    def best(self, answers: list[dict[str, Any]]) -> dict[str, Any]:
        """Among those that an operator can configure, if any is."""

        def merit(answer: dict[str, Any]) -> tuple[float, ...]:
            return (
                answer["policy"] in get_args(PolicyName),
                answer.get("capacity") or answer.get("turns_per_s") or 0,
                -(answer.get("replicas_needed") or math.inf),
                answer.get("slo_met", 0),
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


def changed(settings: Settings, values: Mapping[str, object], source: str) -> Settings:
    data = settings.model_dump(include={"policy", "routing", "queue"}, exclude_unset=True)
    for name in values.keys() & _SECTIONS.keys():
        data.setdefault(_SECTIONS[name], {})[name] = values[name]
    return validate(Settings, data, {(): source})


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
