import random

import pytest

from tests.rig import differential


@pytest.mark.virtual_time
@pytest.mark.parametrize(
    "number", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 12))]
)
async def test_we_complete_what_round_robin_does_on_a_random_fleet(
    number, tmp_path, tokenizer, encoder
):
    """Times are judged over hundreds of fleets, by the benchmark."""
    seed = random.SystemRandom().randrange(1_000_000)
    lost, _ = await differential.compare(seed, tmp_path, tokenizer, encoder)
    assert not lost, f"seed {seed}: {differential.scenario(seed)}"
