"""Fits a line to times that noise can only lengthen."""

from collections.abc import Sequence
from statistics import linear_regression, median


def lower_line(points: Sequence[tuple[float, float]], rounds: int) -> tuple[float, float]:
    """The slope and intercept through the lower half. The points must have two different x."""
    kept = points
    for _ in range(rounds):
        slope, intercept = linear_regression(*zip(*kept, strict=True))
        excesses = [y - slope * x - intercept for x, y in points]
        usual = median(excesses)
        lower = [point for point, excess in zip(points, excesses, strict=True) if excess <= usual]
        kept = lower if len({x for x, _ in lower}) > 1 else kept
    return slope, intercept
