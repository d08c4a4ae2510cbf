"""Picks the row of a sweep to advise, or none. A change must meet the SLO and be clearly better."""

import math
from collections.abc import Callable
from typing import NamedTuple, get_args

from router.lab.simulation.capacity import RESOLUTION, Slo
from router.lab.simulation.report import Answer, name_of
from router.routing.policies import PolicyName

# Differences that another seed could undo: in turns a second, in the share of requests within the
# SLO, and in p90 first-token time.
_TURNS_NOISE, _SLO_NOISE, _TIME_NOISE = 0.03, 0.02, 0.1


class Choice(NamedTuple):
    answer: Answer
    is_advised: bool
    notes: list[str]


def choose(answers: list[Answer], slo: Slo, changes: Callable[[Answer], int]) -> Choice:
    """Among those that an operator can configure, if any is. `changes` counts a row's settings
    that are not those in force."""
    rows = [a for a in answers if a["policy"] in get_args(PolicyName)] or answers
    best = max(rows, key=lambda row: (_works(row, slo), *_merit(row)))
    if not best["variant"]:
        return Choice(best, False, [])
    if not _works(best, slo):
        which = "that you can configure " * (len(rows) < len(answers))
        failure = "gets a turn done" if "agents" in best else "meets the SLO"
        return Choice(best, False, [f"No row {which}{failure}, so no change is advised."])
    tied = [best, *(r for r in rows if r is not best and _works(r, slo) and not _beats(best, r))]
    chosen = min(tied, key=changes)
    if not changes(chosen):
        note = f"Nothing is clearly ahead of {name_of(chosen)}, which you have now."
        return Choice(chosen, True, [note] * (len(tied) > 1))
    if len(tied) == len(rows):
        return Choice(best, False, ["No row is clearly ahead of another, so no change is advised."])
    notes = []
    if others := "; ".join(name_of(row) for row in tied if row is not chosen):
        notes.append(f"{name_of(chosen)} is not clearly ahead of {others}.")
    if all(map(changes, rows)):
        notes.append("No row has the settings that you have now, which may be better still.")
    return Choice(chosen, True, notes)


def compare(first: Answer, second: Answer) -> bool | None:
    """Whether the first did better on every seed than the second on any. None if they overlap."""

    def span(answer: Answer) -> list[float]:
        if "replicas_needed" in answer:
            return sorted(-count for count in answer["replicas_needed_range"] or [math.inf] * 2)
        low, high = answer["capacity_range"] or [math.inf] * 2
        return [low, high * RESOLUTION]

    (low, high), (other_low, other_high) = span(first), span(second)
    return True if low > other_high else False if high < other_low else None


def _works(row: Answer, slo: Slo) -> bool:
    if "agents" in row:
        return bool(row["turns_per_s"])
    if "capacity" in row or "replicas_needed" in row:
        return row.get("capacity") != 0 and row.get("replicas_needed", 1) is not None
    return bool(row["slo_met"] >= slo.share and row["keeps_up"] and not row["refused"])


def _merit(row: Answer) -> tuple[float, ...]:
    rate = row.get("capacity", row.get("turns_per_s", 0))
    return (
        math.inf if rate is None else rate,
        -(row.get("replicas_needed") or math.inf),
        row.get("slo_met", 0),
        -_p90(row),
    )


def _beats(best: Answer, row: Answer) -> bool:
    if "agents" in best:
        return bool(best["turns_per_s"] > (1 + _TURNS_NOISE) * row["turns_per_s"])
    if "capacity" in best or "replicas_needed" in best:
        return compare(best, row) is not None
    is_sooner = _p90(best) < (1 - _TIME_NOISE) * _p90(row)
    return bool(best["slo_met"] > row["slo_met"] + _SLO_NOISE or is_sooner)


def _p90(row: Answer) -> float:
    return float(row["first_token_ms"]["p90"] or math.inf)
