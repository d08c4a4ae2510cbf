"""Sets runs side by side. Runs with one label are repeats, and the first label is the baseline."""

import math
from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from router.config.base import ConfigError
from router.lab.bench.conditions import differences
from router.lab.bench.figures import FIGURES, NEVER, cautions
from router.lab.bench.run_file import Run
from router.lab.display import MISSING, number
from router.lab.statistics import difference_margin_95, margin_95

Verdict = Literal["ACCEPTED", "REJECTED", "INCOMPARABLE"]

_THROUGHPUT_KEPT = 0.97


class _Goal(NamedTuple):
    figure: str
    name: str
    sign: int  # of an improvement


_SOONER = _Goal("First token p90, ms", "p90 first-token time", -1)
_MORE_TURNS = _Goal("Requests per second", "the rate of turns", 1)


@dataclass
class Judgement:
    label: str
    verdict: Verdict
    reasons: list[str]


class Comparison:
    def __init__(self, runs: list[Run], min_gain: float) -> None:
        self.groups: dict[str, list[Run]] = {}
        for run in runs:
            self.groups.setdefault(run.manifest.label, []).append(run)
        self.baseline, *candidates = self.groups
        # Agents that get more done also wait differently, so a closed loop is judged by its rate.
        self._goal = _MORE_TURNS if runs[0].manifest.agents else _SOONER
        if not 0 <= min_gain < (1 if self._goal is _SOONER else math.inf):
            raise ConfigError(f"--min-gain: {min_gain:g} cannot be met; write 30% as 0.3")
        self.rule = (
            f"{self._goal.name} at least {100 * min_gain:g}% {'above' if self._goal.sign > 0 else 'below'} "
            f"the baseline's, beyond the noise between repeats; no more failures; "
            f"{_THROUGHPUT_KEPT:.0%} of its throughput; and no fewer correct answers."
        )
        self.judgements = [self._judge(label, min_gain) for label in candidates]

    def values(self, label: str, figure: str) -> list[float]:
        """Empty unless every repeat has the figure."""
        found = [FIGURES[figure].read(run) for run in self.groups[label]]
        return [] if None in found else [value or 0 for value in found]

    def headings(self) -> list[str]:
        return ["Mean ± 95% interval", *(f"{k} (n={len(runs)})" for k, runs in self.groups.items())]

    def rows(self) -> list[list[str]]:
        rows = [[name, *(self._cell(label, name) for label in self.groups)] for name in FIGURES]
        failures = [
            sum((Counter(run.summary.failures) for run in runs), Counter[str]())
            for runs in self.groups.values()
        ]
        for cause in sorted({cause for counts in failures for cause in counts}):
            rows.append([f"Failed with {cause}, in all", *(str(c[cause]) for c in failures)])
        return rows

    def cautions(self) -> list[str]:
        return [
            f"{label}{f', run {n}' * (len(runs) > 1)}: {caution}"
            for label, runs in self.groups.items()
            for n, run in enumerate(runs, 1)
            for caution in cautions(run)
        ]

    def _cell(self, label: str, figure: str) -> str:
        values, decimals = self.values(label, figure), FIGURES[figure].decimals
        if not values:
            return MISSING
        if math.inf in values:
            return NEVER
        margin = margin_95(values)
        mean = number(fmean(values), decimals)
        return mean if margin is None else f"{mean} ± {number(margin, decimals)}"

    def _noise(self, label: str, before: list[float], after: list[float]) -> float | None:
        """Seeds differ in how hard their traffic is, so runs are paired by seed if they can be."""
        old, new = (
            {run.manifest.seed: value for run, value in zip(self.groups[side], values, strict=True)}
            for side, values in ((self.baseline, before), (label, after))
        )
        if len(old) == len(before) == len(after):
            return margin_95([new[seed] - old[seed] for seed in old])
        return difference_margin_95(before, after)

    def _judge(self, label: str, min_gain: float) -> Judgement:
        sides = ([run.manifest for run in self.groups[side]] for side in (self.baseline, label))
        if unlike := differences(*sides):
            return Judgement(label, "INCOMPARABLE", unlike)
        faults = []
        for figure, limit, is_worse in (
            ("Failed, %", "may not rise", lambda old, new: new > old),
            ("Correct answers, %", "may not fall", lambda old, new: new < old),
            ("Requests per second", f"must keep {_THROUGHPUT_KEPT:.0%}",
             lambda old, new: new < _THROUGHPUT_KEPT * old),
        ):  # fmt: skip
            before, after = self.values(self.baseline, figure), self.values(label, figure)
            if before and after and is_worse(fmean(before), fmean(after)):  # type: ignore[no-untyped-call]
                faults.append(
                    f"{figure}: {fmean(after):.4g} against {fmean(before):.4g}, and it {limit}"
                )
        goal = self._goal
        before, after = self.values(self.baseline, goal.figure), self.values(label, goal.figure)
        if not any(before) or not after:
            return Judgement(label, "REJECTED", [*faults, f"{goal.name} was not measured"])
        if math.inf in after:
            return Judgement(label, "REJECTED", [*faults, "over a tenth of a run was not answered"])
        if math.inf in before:
            reasons = faults or ["over a tenth of a run of the baseline was not answered"]
            return Judgement(label, "REJECTED" if faults else "ACCEPTED", reasons)
        gain = goal.sign * (fmean(after) - fmean(before))
        change = f"{goal.name} changes by {goal.sign * gain / fmean(before):+.1%}"
        noise = self._noise(label, before, after)
        if gain < min_gain * fmean(before):
            faults.append(f"{change}, and --min-gain asks for {100 * goal.sign * min_gain:+g}%")
        elif noise is not None and gain <= noise:
            margin = noise / fmean(before)
            faults.append(f"{change}, which is within the noise of ±{margin:.1%}; add repeats")
        caveat = ["a side has one run, so the noise is not known"] if noise is None else []
        return Judgement(label, "REJECTED" if faults else "ACCEPTED", (faults or [change]) + caveat)
