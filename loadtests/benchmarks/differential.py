"""Many random fleets and their traffic, through warmroute and through plain round robin."""

import asyncio
import logging
from statistics import median

import typer

from loadtests.benchmarks.common import scratch
from router.config.settings import ModelSettings
from router.fleet.tokenizer_files import find_tokenizer
from router.prompt.encoder import Encoder
from tests.rig import differential
from tests.rig.virtual_time import VirtualTimeLoop

TINY = ["--seeds 1"]


def main(first: int = 0, seeds: int = 300) -> None:
    logging.disable(logging.WARNING)
    ratios, lost = [], 0
    with scratch() as folder:
        encoder = Encoder(find_tokenizer(str(folder), ModelSettings()))
        for seed in range(first, first + seeds):
            with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
                missing, ratio = runner.run(differential.compare(seed, folder, folder, encoder))
            ratios.append(ratio)
            lost += len(missing)
            if missing or ratio > differential.ALLOWED:
                case = differential.scenario(seed)
                print(
                    f"Seed {seed}: lost {len(missing)}, took {ratio:.3f} times: {case}", flush=True
                )
    slower = sum(ratio > differential.ALLOWED for ratio in ratios)
    print(
        f"{seeds} fleets: {lost} requests lost, {slower} batches over 5% longer. Time over round "
        f"robin's: {min(ratios):.2f} at best, median {median(ratios):.2f}, {max(ratios):.2f} at worst."
    )


if __name__ == "__main__":
    typer.run(main)
