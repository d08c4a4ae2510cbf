import pytest

from tests.rig import differential


@pytest.mark.virtual_time
@pytest.mark.parametrize(
    "seed", [1, 4, 100, 122, 150, 153, 1011, 1051, 3051, 5060, 5062, 5111, 7070]
)
async def test_we_complete_what_round_robin_does_and_take_at_most_5_percent_longer(
    seed, tmp_path, tokenizer, encoder
):
    lost, ratio = await differential.compare(seed, tmp_path, tokenizer, encoder)
    assert not lost and ratio <= differential.ALLOWED, differential.scenario(seed)
