"""Many random fleets and their traffic, through warmroute and through plain round robin."""

import asyncio
import logging
from collections.abc import Coroutine
from statistics import fmean, median
from typing import Any, TypeVar

import typer

from loadtests.benchmarks.common import scratch
from router.config.settings import ModelSettings
from router.fleet.tokenizer_files import find_tokenizer
from router.prompt.encoder import Encoder
from tests.rig import differential
from tests.rig.virtual_time import VirtualTimeLoop

TINY = ["--seeds 1"]

ORDERS = 8  # in which a slow batch is played, since which request ends last is partly luck

T = TypeVar("T")


def in_virtual_time(play: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(play)


def main(first: int = 0, seeds: int = 300) -> None:
    logging.disable(logging.WARNING)
    ratios, means, lucks, lost = [], [], [], 0
    with scratch() as folder:
        parts = folder, folder, Encoder(find_tokenizer(str(folder), ModelSettings()))
        for seed in range(first, first + seeds):
            missing, ratio = in_virtual_time(differential.compare(seed, *parts))
            ratios.append(ratio)
            if luck := in_virtual_time(differential.luck(seed, *parts)):
                lucks.append(luck)
            if missing or ratio > differential.ALLOWED:
                plays = [(missing, ratio)] + [
                    in_virtual_time(differential.compare(seed, *parts, order))
                    for order in range(1, ORDERS)
                ]
                lost += (lost_here := sum(len(missing) for missing, _ in plays))
                means.append(fmean(ratio for _, ratio in plays))
                print(
                    f"Seed {seed}: lost {lost_here}, took {ratio:.3f} times, and {means[-1]:.3f} over "
                    f"{ORDERS} orders: {differential.scenario(seed)}",
                    flush=True,
                )
    print(
        f"{seeds} fleets: {lost} requests lost. Time over round robin's: {min(ratios):.2f} at best, "
        f"median {median(ratios):.2f}, {max(ratios):.2f} at worst.\n"
        f"Over 5% longer: {count_slow(ratios)}, and {count_slow(means)} in the mean of {ORDERS} orders.\n"
        f"Round robin against itself in another order: {count_slow(lucks)} of {len(lucks)}."
    )


def count_slow(ratios: list[float]) -> int:
    return sum(ratio > differential.ALLOWED for ratio in ratios)


if __name__ == "__main__":
    typer.run(main)
