"""One replica whose engine is a plain cache of blocks, and a placer that hears its replies."""

import random

import pytest

from router.lab.engine.scheduler import BlockStore
from router.prompt.chain import STRIDE, Prompt
from router.routing.job import Job
from router.routing.misses import CountedHits
from router.routing.placement import Placer
from router.routing.policies import Tuning
from router.routing.replica import Replica

GPU = 1024 * STRIDE


def prompt(name, strides=16, opening=0):
    chain = random.Random("opening").randbytes(8 * opening)
    chain += random.Random(name).randbytes(8 * strides)
    return Prompt(chain, len(chain) // 8 * STRIDE + 1, True)


class Rig:
    def __init__(self, true_tokens=GPU, *sizes):
        self.replica, self.placer = Replica("a"), Placer("warm", Tuning())
        self.replica.resize(GPU, *sizes)
        self.placer.set_members([self.replica])
        self.true_tokens = true_tokens
        self.empty()

    def empty(self):
        self.cache = BlockStore(self.true_tokens // STRIDE)

    def book(self, asked):
        choice = self.placer.policy(asked, self.placer.match(asked), [self.replica])
        return self.placer.book(Job(asked), choice, 0)

    def ask(self, name, reads_cache=True, **shape):
        """The predicted and the actual hit."""
        asked = prompt(name, **shape)
        lease, blocks = self.book(asked), memoryview(asked.chain).cast("Q")
        cached = STRIDE * self.cache.match(blocks) * reads_cache
        self.cache.use(blocks)
        lease.close(cached_tokens=cached)
        return lease.cached, cached

    def wrong(self, names, **options):
        answers = [self.ask(name, **options) for name in names]
        return sum(predicted != cached for predicted, cached in answers)


def warm(*arguments, count=20, **shape):
    rig = Rig(*arguments)
    assert rig.wrong([*range(count)] * 2, **shape) == 0
    return rig


@pytest.mark.parametrize("opening", [0, 100], ids=["alone", "behind a long shared opening"])
@pytest.mark.parametrize("tier", [(), (4 * GPU,), (8 * GPU, True)], ids=["GPU", "tier", "assumed"])
def test_three_misses_show_that_a_cache_was_emptied(tier, opening, caplog):
    rig = warm(4 * GPU if tier else GPU, *tier, opening=opening)
    rig.empty()
    assert rig.wrong(range(20), opening=opening) == 3
    # What came after it was emptied is still known, those three included.
    assert rig.wrong(range(20), opening=opening) == 0
    assert rig.replica.times_emptied == caplog.text.count("taken as emptied") == 1
    assert rig.replica.capacity_tokens == (tier[0] if tier else GPU)


def test_requests_that_often_skip_the_cache_do_not_cost_the_others_their_affinity():
    rig, rng = warm(), random.Random(1)
    for n in range(10):
        rig.ask(n, reads_cache=n % 2)
    for _ in range(1000):
        rig.ask(rng.randrange(20), reads_cache=rng.random() > 0.3)
    assert rig.replica.times_emptied == 0


def test_one_prompt_that_keeps_missing_proves_nothing():
    rig = warm()
    assert rig.wrong([0] * 10, reads_cache=False) == 10 and rig.replica.times_emptied == 0


def test_an_engine_that_always_reports_no_hit_is_not_believed():
    rig = Rig()
    assert rig.wrong([*range(20)] * 3, reads_cache=False) == 40 and rig.replica.times_emptied == 0


def test_misses_of_the_oldest_prompts_are_taken_for_eviction():
    rig = warm(count=60)
    rig.true_tokens = GPU * 9 // 10
    rig.empty()
    assert rig.wrong(range(60)) < 10 and rig.replica.times_emptied == 0
    assert rig.replica.capacity_tokens == pytest.approx(rig.true_tokens, rel=0.1)


def test_one_recent_miss_after_two_evictions_is_no_run():
    rig = warm(count=60)
    assert rig.wrong([0, 1, 59], reads_cache=False) == 3 and rig.replica.times_emptied == 0


def test_misses_on_an_engine_that_is_full_are_taken_for_preemption():
    rig = warm()
    rig.replica.has_queue = True
    assert rig.wrong(range(20), reads_cache=False) == 20 and rig.replica.times_emptied == 0


def test_so_are_those_on_an_engine_whose_cache_is_mostly_in_use():
    rig = warm(count=3)
    rig.replica.add(1, 0, GPU * 6 // 10, 0)
    assert rig.wrong(range(3), reads_cache=False) == 3 and rig.replica.times_emptied == 0


def test_a_prompt_that_came_from_another_replica_says_nothing_of_this_one():
    rig = warm()
    for n in range(20):
        lease = rig.book(prompt(n, strides=32))
        lease.receive(32 * STRIDE)
        assert (lease.cached, rig.replica.prefill, rig.replica.backlog) == (32 * STRIDE, 1, 1)
        lease.close(cached_tokens=0)
    assert rig.replica.times_emptied == 0 and rig.replica.own == (0, 0, 0)


@pytest.mark.parametrize("true_size", [1, 3])
def test_an_assumed_tier_comes_to_its_true_size(true_size):
    rig, rng = Rig(true_size * GPU, 8 * GPU, True), random.Random(1)
    rig.wrong(rng.randrange(500) for _ in range(1000))
    assert rig.replica.capacity_tokens == pytest.approx(true_size * GPU, rel=0.2)
    assert rig.wrong(rng.randrange(500) for _ in range(500)) < 30


def test_an_assumed_tier_grows_back_while_prompts_hit():
    rig = warm(4 * GPU, 8 * GPU, True)
    rig.replica.correct_capacity(GPU)
    rig.replica.resize(GPU, 8 * GPU, True)  # as each scrape does
    assert rig.replica.capacity_tokens == GPU
    rig.wrong([*range(20)] * 60)
    assert rig.replica.capacity_tokens == 8 * GPU


def test_where_the_counter_shows_too_few_hits_the_oldest_prompts_are_taken_to_have_missed():
    counted = CountedHits()
    counted.outcomes(0, waiting=0)
    for last_used in (2, 1, 3):
        counted.expect(1000, last_used, stamp=9)
    found = counted.outcomes(2000, waiting=0) + counted.outcomes(2000, waiting=0)
    assert {outcome.last_used: outcome.cached for outcome in found} == {3: 1000, 2: 1000, 1: 0}
