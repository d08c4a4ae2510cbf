import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.routing.replica import Replica
from router.routing.ring import Ring

KEYS = [random.Random(n).getrandbits(64) for n in range(6000)]
NAMES = st.lists(
    st.text("abcdef0123.:-", min_size=1, max_size=12), min_size=2, max_size=12, unique=True
)


def homes(replicas, ring=None):
    ring = ring or Ring()
    ring.set_members(replicas)
    return [ring.home(key, replicas).name for key in KEYS]


@settings(max_examples=25)
@given(NAMES)
def test_shares_are_even(names):
    counts = Counter(homes([Replica(name) for name in names]))
    assert all(0.7 < counts[name] * len(names) / len(KEYS) < 1.3 for name in names)


@settings(max_examples=25)
@given(NAMES)
def test_a_join_or_a_departure_moves_only_its_own_share(names):
    replicas, ring = [Replica(name) for name in names], Ring()
    before, after = homes(replicas[:-1], ring), homes(replicas, ring)
    moved = [new for old, new in zip(before, after, strict=True) if old != new]
    assert set(moved) == {names[-1]}
    assert len(moved) / len(KEYS) == pytest.approx(1 / len(names), rel=0.3)
    assert (
        [ring.home(key, replicas[:-1]).name for key in KEYS]
        == before
        == homes(replicas[-2::-1], ring)
    )


def test_shares_follow_weight_and_cache_size():
    counts = Counter(homes([Replica("a", 1000), Replica("b", 2000), Replica("c", 2000, weight=2)]))
    assert [7 * counts[name] / len(KEYS) for name in "abc"] == pytest.approx([1, 2, 4], rel=0.2)


def test_placements_are_pinned_across_versions():
    assert "".join(homes([Replica(name) for name in "abcd"])[:24]) == "bcacccdaacdcbaadccbcbddb"
