import asyncio
import time

import pytest

from router.pacing import Pacer


@pytest.fixture
def spend(monkeypatch):
    """Moves the pacer's clock, as work would."""
    now = [1.0]
    monkeypatch.setattr("router.pacing.time", type(time)("clock"))
    monkeypatch.setattr("router.pacing.time.monotonic", lambda: now[0], raising=False)
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


async def rounds_of(pacer, spend, work):
    """The lanes whose work ran in each round of the loop."""
    rounds = [[]]

    async def one(lane, seconds):
        await pacer.turn(lane)
        spend(seconds)
        rounds[-1].append(lane)

    tasks = asyncio.gather(*(one(*each) for each in work))
    while not tasks.done():
        await asyncio.sleep(0)
        rounds.append([])
    return list(filter(None, rounds))


async def test_costly_work_of_all_lanes_shares_one_budget_and_no_lane_waits_for_another(spend):
    rounds = await rounds_of(Pacer(), spend, [("canary", 0.003)] * 20 + [("requests", 0.003)] * 2)
    assert {len(lanes) for lanes in rounds} == {1} and len(rounds) == 22
    assert rounds[:4].count(["requests"]) == 2


async def test_cheap_work_shares_a_round(spend):
    rounds = await rounds_of(Pacer(), spend, [("probes", 0.0006)] * 40)
    assert max(map(len, rounds)) == 4 and len(rounds) < 13


async def test_requests_wait_only_after_much_work_and_only_for_a_round():
    pacer = Pacer()
    pacer.note_request(0.001)
    assert not pacer.is_busy
    pacer.note_request(0.006)
    assert pacer.is_busy
    await asyncio.sleep(0)
    assert not pacer.is_busy


async def test_a_cancelled_wait_holds_nobody_up():
    pacer = Pacer()
    waits = [asyncio.create_task(pacer.turn("requests")) for _ in range(20)]
    await asyncio.sleep(0)
    for wait in waits[:-1]:
        wait.cancel()
    await asyncio.wait_for(waits[-1], 5)
