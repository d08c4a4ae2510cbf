"""What the scheduler takes from scrapes."""

import pytest

from router.routing.engine_stats import EngineReport
from tests.rig.scheduling import Rig


def speeds_after(*seconds_for_each_sample):
    """Every engine computes 10,000 tokens a second, and its requests spend that long on them."""
    rig = Rig(len(seconds_for_each_sample))
    for now in range(1, 13):
        reports = (
            {"prefill_tokens": 10_000 * now, "prefill_seconds": first + later * (now - 1)}
            for first, later in seconds_for_each_sample
        )
        rig.scrape(*reports, now=now, times=1)
    return [replica.speed for replica in rig.replicas]


def test_load_follows_measured_speed_on_mixed_gpus():
    assert speeds_after((0.4, 0.4), (0.44, 0.44), (0.8, 0.8)) == pytest.approx([1, 1, 0.55])


@pytest.mark.parametrize("odd", [(1, 1), (0.1, 1), (0.4, 3)], ids=["no luck", "luck", "busier"])
def test_neither_luck_nor_load_makes_a_gpu_of_the_same_kind_look_different(odd):
    assert speeds_after(odd, (0.4, 1), (0.4, 1)) == [1, 1, 1]


def test_a_saturated_engine_is_not_taken_for_a_slow_one():
    assert speeds_after((1, 1), (1, 1), (4, 4)) == [1, 1, 1]


def test_an_engine_has_the_others_prefill_speed_until_it_shows_its_own():
    rig = Rig(3)
    for now in (0, 1):
        rig.scrape(
            *({"prefill_tokens": 10_000, "prefill_seconds": s} for s in (10, 5)), {}, now=now
        )
    assert [replica.prefill_rate for replica in rig.replicas] == [1000, 2000, 1500]


def test_a_scrape_adds_only_load_that_nobody_booked():
    rig = Rig(1)
    (replica,) = rig.replicas
    for _ in range(2):
        rig.scheduler.observe(replica, EngineReport(running=5), 5, 0)  # all five ended meanwhile
    assert replica.requests == 0
    rig.scrape({"running": 2, "waiting": 1}, times=1)
    assert replica.requests == 0
    rig.scrape({"running": 2, "waiting": 1}, times=1)
    assert replica.requests == 3


def test_a_replica_with_no_scrape_is_taken_to_have_the_usual_unknown_senders():
    rig = Rig(2)
    for now in (0, 1):
        rig.scrape({"running": 40}, None, now=now)
    for n in range(40):
        rig.place((n, 2048))
    assert rig.replicas[0].own.requests == pytest.approx(20, abs=2)
