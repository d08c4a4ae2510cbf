"""Many random fleets and their traffic, through warmroute and through plain round robin."""

import asyncio
import logging
import sys
from concurrent.futures import ProcessPoolExecutor
from statistics import geometric_mean, median

import typer

from loadtests.benchmarks.common import scratch
from router.config.settings import ModelSettings
from router.fleet.tokenizers.files import find_tokenizer
from router.prompt.encoder import Encoder
from tests.rig import differential
from tests.rig.virtual_time import VirtualTimeLoop

TINY = ["--seeds 1 --jobs 1"]

SLOWER = 1.05


def compare(seed: int) -> tuple[int, float]:
    logging.disable(logging.WARNING)
    with scratch() as folder, asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        encoder = Encoder(find_tokenizer(str(folder), ModelSettings()))
        missing, ratio = runner.run(differential.compare(seed, folder, folder, encoder))
    if missing or ratio > SLOWER:
        case = differential.scenario(seed)
        print(f"Seed {seed}: lost {len(missing)}, took {ratio:.2f} times: {case}", file=sys.stderr)
    return len(missing), ratio


def main(first: int = 0, seeds: int = 300, jobs: int = 2) -> None:
    with ProcessPoolExecutor(jobs) as pool:
        lost, ratios = zip(*pool.map(compare, range(first, first + seeds)), strict=True)
    print(
        f"{seeds} fleets: {sum(lost)} requests lost. Time over round robin's: "
        f"{geometric_mean(ratios):.3f} in the geometric mean, {min(ratios):.2f} at best, "
        f"{median(ratios):.2f} at the median, {max(ratios):.2f} at worst. "
        f"Within 5%: {sum(ratio <= SLOWER for ratio in ratios) / seeds:.1%}."
    )


if __name__ == "__main__":
    typer.run(main)
