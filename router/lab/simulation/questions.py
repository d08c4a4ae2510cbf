"""Answers what `warmroute simulate` is asked, for each variant of the settings."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import product
from typing import Any, get_args

import yaml

from router.config.base import ConfigError
from router.config.loading import validate
from router.config.settings import Settings
from router.decision.patience import LONGEST_S
from router.lab.simulation import notes
from router.lab.simulation.arrivals import Scope
from router.lab.simulation.capacity import WARM_UP, Slo, summarise, times_at, times_of
from router.lab.simulation.choice import choose, compare
from router.lab.simulation.closed_loop import run_agents
from router.lab.simulation.report import Answer, name_of
from router.lab.simulation.setup import POLICIES, Setup
from router.lab.simulation.sizing import Sizing, keeps_up, resized
from router.lab.simulation.traffic import Traffic
from router.lab.simulation.world import World
from router.lab.statistics import reuse
from router.lab.traces.reshaping import prompt_tokens
from router.lab.workloads.agent_tasks import ClosedLoop
from router.routing.policies import PolicyName, Tuning
from router.routing.scheduler import QueueLimits

_SECTIONS = {
    **{each.name: "routing" for each in fields(Tuning)},
    **{each.name: "queue" for each in fields(QueueLimits)},
    "max_hold_s": "queue",
    "split_above_tokens": "kv_transfer",
}
_CHOICES = {"policy": POLICIES, "scope": get_args(Scope)}
_COUNTS = ("prefillers", "offload_tokens")

SETTINGS = ("policy", "routing", "queue", "kv_transfer")  # that bear on a simulation

Variant = dict[str, str]


@dataclass(frozen=True)
class Asked:
    capacity: bool = False
    replicas: bool = False
    split: bool = False  # answer again, with the best division into prefillers and decoders
    seeds: int = 1
    keeps_fleet: bool = True  # or else the figures are those of the fleet that is needed


@dataclass
class Study:
    load: Traffic | ClosedLoop
    setup: Setup
    settings: Settings
    scope: Scope
    slo: Slo
    asked: Asked
    model: str = ""
    notes: list[str] = field(default_factory=list)
    _advised: Answer | None = None
    _rows_by_note: dict[str, list[str]] = field(default_factory=dict)

    def answer(self, variant: Variant) -> Answer:
        scope: Any = variant.get("scope", self.scope)
        setup, load = self.setup_for(variant), self.load
        about = {"variant": variant, "model": self.model, "policy": setup.policy}
        if isinstance(load, ClosedLoop):
            answer = about | _fleet(setup) | run_agents(setup, load, scope)
            self._note(answer, notes.on_agents(answer))
            return answer
        sizing = Sizing(load, scope, self.slo, setup)
        answer = about | self._size(load, sizing, setup, setup)
        self._note(answer, notes.on_answer(answer, sizing.least_s))
        if self.asked.split:
            answer["split"] = split = about | self._split(load, sizing, setup, answer)
            self._note(split, notes.on_answer(split, sizing.least_s))
            self._note(answer, notes.on_split(split))
        return answer

    def setup_for(self, variant: Variant) -> Setup:
        settings, engine = self.settings_for(variant), self.setup.engine
        offload_tokens = int(variant.get("offload_tokens", engine.offload_tokens))
        hold_s = LONGEST_S if settings.queue.max_hold_s is None else settings.queue.max_hold_s
        setup = replace(
            self.setup,
            policy=variant.get("policy", self.setup.policy),
            prefillers=int(variant.get("prefillers", self.setup.prefillers)),
            split_above_tokens=settings.kv_transfer.split_above_tokens,
            engine=replace(engine, offload_tokens=offload_tokens),
            tuning=settings.routing.tuning(),
            limits=settings.queue.limits(),
            longest_hold_s=min(hold_s, (settings.queue.max_wait_s or math.inf) / 2),
        )
        if self.asked.split and setup.prefillers:
            raise ConfigError("--split finds the number of prefillers, so leave that out.")
        if setup.replicas <= (setup.prefillers or (self.asked.split and self.asked.capacity)):
            raise ConfigError(
                "Prefillers are counted in --replicas, so raise it to have a decoder."
            )
        return setup

    def settings_for(self, variant: Variant) -> Settings:
        return changed(self.settings, variant, "--sweep")

    def best(self, answers: list[Answer]) -> Answer:
        """Also writes the notes on the rows, and on whether to change anything."""
        choice = choose(answers, self.slo, self._changes)
        self._advised = choice.answer if choice.is_advised else None
        if isinstance(self.load, Traffic):
            self.notes += notes.on_slo(self.slo)
        self.notes += choice.notes
        every_row = [name_of(row) for a in answers for row in (a, a.get("split")) if row]
        for note, rows in self._rows_by_note.items():
            which = (
                "Every row" if len(rows) == len(every_row) > 1 else "; ".join(filter(None, rows))
            )
            self.notes.append(f"{which}: {note}" if which else note)
        return choice.answer

    def _changes(self, answer: Answer) -> int:
        return sum(
            value != self.scope if name == "scope" else self._differs(name, value)
            for name, value in answer["variant"].items()
        )

    def _differs(self, name: str, value: str) -> bool:
        return self.setup_for({name: value}) != self.setup_for({})

    def snippet(self, answer: dict[str, Any]) -> str:
        """Scope is left out: it is a choice about isolation, not a setting to optimise."""
        if answer is not self._advised:
            return ""
        settings = self.settings_for(answer["variant"])
        config: dict[str, Any] = {}
        if "policy" in answer["variant"] and answer["policy"] in get_args(PolicyName):
            config["policy"] = answer["policy"]
        for name in answer["variant"].keys() & _SECTIONS.keys():
            section = _SECTIONS[name]
            config.setdefault(section, {})[name] = getattr(getattr(settings, section), name)
        return yaml.safe_dump(config) if config else ""

    def _size(
        self,
        traffic: Traffic,
        sizing: Sizing,
        given: Setup,
        scaled: Setup | None,
        near: tuple[float, int] = (0, 0),
    ) -> Answer:
        """Each answer is the one that held on every seed, and the figures are from the seed that
        decided it. `scaled` has the share of prefillers for a fleet of any size."""
        asked, answer, shown = self.asked, Answer(), given
        seeds = range(given.seed, given.seed + asked.seeds)
        if asked.capacity:
            rates = sizing.capacities(given, seeds, near[0])
            finite = [round(rate, 3) for rate in rates.values() if rate < math.inf]
            answer["capacity"] = min(finite, default=None)
            answer["capacity_range"] = [min(finite), max(finite)] if finite else None
            shown = replace(given, seed=min(rates, key=rates.__getitem__))
        if asked.replicas:
            answer |= dict.fromkeys(("replicas_needed", "replicas_needed_range"))
            if scaled and (counts := sizing.replica_counts(scaled, seeds, near[1])):
                seed = max(counts, key=counts.__getitem__)
                needed = resized(replace(scaled, seed=seed), counts[seed])
                answer["replicas_needed"] = needed.replicas
                answer["replicas_needed_range"] = [min(counts.values()), needed.replicas]
                answer["prefill_needed"] = needed.prefillers
                answer["decode_needed"] = needed.replicas - needed.prefillers
                shown = replace(given, seed=seed) if asked.keeps_fleet else needed
        if answer:
            answer["seeds"] = list(seeds)
        return self._run(traffic, sizing, shown, lengthens=asked.replicas) | answer

    def _split(self, traffic: Traffic, sizing: Sizing, setup: Setup, unsplit: Answer) -> Answer:
        given, scaled, rate = None, None, 0.0
        if self.asked.capacity:
            given, rate = sizing.best_division(setup, unsplit["capacity"] or 0)
        if self.asked.replicas:
            scaled = sizing.smallest_split(setup, unsplit["replicas_needed"])
        halves = replace(setup, replicas=2, prefillers=1)
        given = given or resized(scaled or halves, max(2, setup.replicas))
        near = rate, scaled.replicas if scaled else 0
        split = self._size(traffic, sizing, given, scaled, near)
        return split | {"beats_unsplit": compare(split, unsplit)}

    def _run(self, traffic: Traffic, sizing: Sizing, setup: Setup, lengthens: bool) -> Answer:
        """It starts as gently as a search's runs do, so that its figures agree with theirs."""
        arrivals = sizing.arrivals(setup, traffic.rate * lengthens)
        outcomes = World(setup).run(arrivals, times_at(arrivals, traffic.rate))
        reported = [r for r in traffic.trace or () if r.cached_tokens is not None]
        cache_tokens = setup.replicas * setup.engine.cache_tokens
        hits = sum(request.cached_tokens or 0 for request in reported)
        return {
            **_fleet(setup),
            **summarise(outcomes, self.slo),
            **times_of(outcomes[int(len(outcomes) * WARM_UP) :]),
            "rate": round(traffic.rate, 3),
            "slo": asdict(self.slo),
            "requests_to_warm": notes.requests_to_warm(outcomes, cache_tokens),
            "keeps_up": keeps_up(outcomes, self.slo),
            "prefill_floor": sizing.floor(setup, traffic.rate, lengthens),
            "recorded_token_reuse": reuse([(prompt_tokens(reported), hits)])[0],
        }

    def _note(self, answer: Answer, found: Iterator[str]) -> None:
        is_one_of_several = answer["variant"] or "beats_unsplit" in answer
        for note in found:
            row = name_of(answer) if is_one_of_several else ""
            self._rows_by_note.setdefault(note, []).append(row)


def _fleet(setup: Setup) -> Answer:
    return {
        "replicas": setup.replicas,
        "prefill_replicas": setup.prefillers,
        "decode_replicas": setup.replicas - setup.prefillers,
    }


def changed(settings: Settings, values: Mapping[str, object], source: str) -> Settings:
    data = settings.model_dump(include=set(SETTINGS), exclude_unset=True)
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
        if not axes[name] or name not in (*_CHOICES, *_COUNTS, *_SECTIONS):
            names = ", ".join((*_CHOICES, *_COUNTS, *_SECTIONS))
            raise ConfigError(f"--sweep: write NAME=A,B with one of {names}")
        if name in _CHOICES and not set(axes[name]) <= set(_CHOICES[name]):
            raise ConfigError(f"--sweep: {name} must be among {', '.join(_CHOICES[name])}")
        if name in _COUNTS and not all(v.isdecimal() and len(v) < 13 for v in axes[name]):
            raise ConfigError(f"--sweep: {name} must be whole numbers")
    for values in product(*axes.values()):
        yield dict(zip(axes, values, strict=True))
