import pytest

from tests.rig import differential

QUICK = (4, 122, 5062, 5111, 7070)
SLOW = (1, 100, 150, 153, 208, 1011, 1051, 2014, 3051, 5060, 7060, 8140, 8235, 9005, 9138, 9153)
SLOW += (20006, 30126, 30176, 31267, 32298, 33173, 34028, 35155, 41059)


@pytest.mark.virtual_time
@pytest.mark.parametrize(
    "seed", [*QUICK, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW)]
)
async def test_we_complete_what_round_robin_does_and_take_at_most_5_percent_longer(
    seed, tmp_path, tokenizer, encoder
):
    lost, ratio = await differential.compare(seed, tmp_path, tokenizer, encoder)
    assert not lost and ratio <= differential.ALLOWED, differential.scenario(seed)
