"""Sets runs side by side. Runs with one label are repeats, and the first label is the baseline."""

from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from router.lab.bench.figures import FIGURES
from router.lab.bench.run_file import Run
from router.lab.display import MISSING, number
from router.lab.statistics import difference_margin_95, margin_95

Verdict = Literal["ACCEPTED", "REJECTED", "INCOMPARABLE"]

# Policy, case and the cache flag are what a comparison varies. These must stay the same.
_FIXED = (
    "engine_version",
    "model",
    "tokenizer_digest",
    "template_digest",
    "replicas",
    "fleet_cache_tokens",
    "workload",
    "size",
    "warm_up_requests",
    "requests",
    "window_s",
    "agents",
    "think_s",
)
_VARIED = ("policy", "case", "prefix_caching")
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
        self.rule = (
            f"{self._goal.name} at least {min_gain:.0%} {'above' if self._goal.sign > 0 else 'below'} "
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
        return [[name, *(self._cell(label, name) for label in self.groups)] for name in FIGURES]

    def _cell(self, label: str, figure: str) -> str:
        values, decimals = self.values(label, figure), FIGURES[figure].decimals
        if not values:
            return MISSING
        margin = margin_95(values)
        mean = number(fmean(values), decimals)
        return mean if margin is None else f"{mean} ± {number(margin, decimals)}"

    def _differences(self, label: str) -> list[str]:
        pair = self.groups[self.baseline], self.groups[label]
        found = []
        for name in _FIXED:
            values = {str(getattr(run.manifest, name)) for group in pair for run in group}
            if len(values) > 1:
                found.append(f"{name} differs: {' against '.join(sorted(values))}")
        seeds = [sorted({run.manifest.seed for run in group}) for group in pair]
        if seeds[0] != seeds[1]:
            found.append(f"seeds differ: {seeds[0]} against {seeds[1]}")
        found += [
            f"the runs labelled {group[0].manifest.label} differ in {name}; give each its --label"
            for group in pair
            for name in _VARIED
            if len({getattr(run.manifest, name) for run in group}) > 1
        ]
        return found

    def _judge(self, label: str, min_gain: float) -> Judgement:
        if differences := self._differences(label):
            return Judgement(label, "INCOMPARABLE", differences)
        faults = []
        for figure, is_worse in (
            ("Failed, %", lambda old, new: new > old),
            ("Correct answers, %", lambda old, new: new < old),
            ("Requests per second", lambda old, new: new < _THROUGHPUT_KEPT * old),
        ):
            before, after = self.values(self.baseline, figure), self.values(label, figure)
            if before and after and is_worse(fmean(before), fmean(after)):  # type: ignore[no-untyped-call]
                faults.append(f"{figure}: {fmean(after):.1f} against {fmean(before):.1f}")
        goal = self._goal
        before, after = self.values(self.baseline, goal.figure), self.values(label, goal.figure)
        if not any(before) or not after:
            return Judgement(label, "REJECTED", [*faults, "a run has no first-token times"])
        gain = goal.sign * (fmean(after) - fmean(before))
        change = f"{goal.name} changes by {goal.sign * gain / fmean(before):+.0%}"
        noise = difference_margin_95(before, after)
        if gain < min_gain * fmean(before):
            faults.append(change)
        elif noise is not None and gain <= noise:
            faults.append(f"{change}, which is within the noise; add repeats")
        caveat = ["one run a side, so the noise is not known"] if noise is None else []
        return Judgement(label, "REJECTED" if faults else "ACCEPTED", (faults or [change]) + caveat)
