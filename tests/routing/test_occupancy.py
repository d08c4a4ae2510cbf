from collections import OrderedDict

from hypothesis import given, settings
from hypothesis import strategies as st

from router.prompt.chain import STRIDE, WIDTH, chain_of, pack
from router.routing.occupancy import Occupancy
from router.routing.replica import Replica

CAPACITY = 12  # strides
PROMPTS = st.lists(st.integers(0, 2), min_size=1, max_size=7)


def chain(symbols):
    return chain_of(0, pack([symbol for symbol in symbols for _ in range(STRIDE)]))


def index(count):
    replicas, occupancy = [Replica(str(n), CAPACITY * STRIDE) for n in range(count)], Occupancy()
    occupancy.set_members(replicas)
    return occupancy, replicas


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 2), PROMPTS), max_size=40))
def test_it_equals_a_plain_cache_of_blocks_that_evicts_tails_first(requests):
    occupancy, replicas = index(3)
    plain = {replica: OrderedDict() for replica in replicas}
    for target, symbols in requests:
        prefixes = [tuple(symbols[: n + 1]) for n in range(len(symbols))]
        expected = {r: STRIDE * sum(p in blocks for p in prefixes) for r, blocks in plain.items()}
        assert occupancy.match(chain(symbols)).held == {r: n for r, n in expected.items() if n}
        occupancy.record(replicas[target], chain(symbols))
        blocks = plain[replicas[target]]
        for prefix in reversed(prefixes):
            blocks[prefix] = None
            blocks.move_to_end(prefix)
        while len(blocks) > CAPACITY:
            blocks.popitem(last=False)
        assert occupancy.tokens_held(replicas[target]) == STRIDE * len(blocks)


@settings(max_examples=400)
@given(st.lists(st.tuples(st.sampled_from("rrrtu"), st.integers(0, 1), PROMPTS), max_size=40))
def test_any_order_of_hints_leaves_a_sound_index_that_a_snapshot_restores(steps):
    occupancy, replicas = index(2)
    for action, target, symbols in steps:
        if action == "t":
            occupancy.take_back(replicas[target], chain(symbols))
        else:
            occupancy.record(replicas[target], chain(symbols), 80 * (action == "u"))
    restored = Occupancy()
    restored.set_members(replicas)
    for replica in replicas:
        for recorded, unnamed in occupancy.snapshot(replica).replay():
            restored.record(replica, recorded, unnamed)
        assert (
            restored.tokens_held(replica) == occupancy.tokens_held(replica) <= replica.cache_tokens
        )
    for _, _, symbols in steps:
        assert restored.match(chain(symbols)).held == occupancy.match(chain(symbols)).held
    occupancy.set_members([])
    assert not occupancy._nodes


def test_taking_back_keeps_what_other_requests_used():
    occupancy, (replica,) = index(1)
    occupancy.record(replica, chain([0, 0]))
    occupancy.record(replica, chain([0, 0, 1, 1]))
    occupancy.take_back(replica, chain([0, 0, 1, 1]))
    assert occupancy.match(chain([0, 0, 1, 1])).held == {replica: 2 * STRIDE}


def test_an_opening_is_popular_only_while_it_has_too_few_holders():
    occupancy, replicas = index(8)
    for n in range(200):
        shared = n % 4 == 0  # twice one replica's share, which calls for three holders
        occupancy.record(
            replicas[0 if shared else 7], chain([0 if shared else 1 + n]), is_request=True
        )
    opening = chain([0])[:WIDTH]
    assert occupancy.match(opening).popular == STRIDE
    for replica in replicas[1:4]:
        occupancy.record(replica, opening)
    assert occupancy.match(opening).popular == 0


def tiered(count):
    occupancy, replicas = index(count)
    for replica in replicas:
        replica.resize(CAPACITY * STRIDE, 3 * CAPACITY * STRIDE)
    occupancy.set_members(replicas)
    return occupancy, replicas


def test_a_prompt_leaves_the_gpu_tail_first_and_stays_in_the_tier_until_that_is_full():
    occupancy, (replica,) = tiered(1)
    first, found = chain([0] * 8), []
    occupancy.record(replica, first)
    for n in range(1, 6):
        occupancy.record(replica, chain([n] * 8))
        held, _, offloaded = occupancy.match(first)
        found.append((held.get(replica, 0) // STRIDE, offloaded.get(replica, 0) // STRIDE))
    assert found == [(8, 4), (8, 8), (8, 8), (4, 4), (0, 0)]


def test_a_tier_follows_only_so_many_prompts_and_keeps_the_newest(monkeypatch):
    monkeypatch.setattr("router.routing.occupancy._MOST_OFFLOADED_USES", 3)
    occupancy, (replica,) = tiered(1)
    for n in range(1, 6):
        occupancy.record(replica, chain([0, n, n]))
    found = [occupancy.offloaded(chain([0, n, n]))[replica] // STRIDE for n in range(1, 6)]
    assert found == [1, 1, 3, 3, 3]


def test_output_takes_no_room_in_the_tier():
    occupancy, (replica,) = tiered(1)
    occupancy.record(replica, chain([0, 0]), 10 * CAPACITY * STRIDE)
    occupancy.record(replica, b"", 10 * CAPACITY * STRIDE)
    assert occupancy.match(chain([0, 0])).offloaded == {replica: 2 * STRIDE}


def test_a_tier_that_shows_itself_late_has_what_the_gpu_has():
    occupancy, (replica,) = index(1)
    occupancy.record(replica, chain([0, 0]))
    replica.resize(CAPACITY * STRIDE, 3 * CAPACITY * STRIDE)
    occupancy.set_members([replica])
    assert occupancy.offloaded(chain([0, 0])) == {replica: 2 * STRIDE}


def test_a_prompt_that_never_arrived_or_was_lost_in_a_restart_is_in_neither_tier():
    occupancy, (a, b) = tiered(2)
    for replica in (a, b):
        occupancy.record(replica, chain([0, 0]))
    occupancy.take_back(a, chain([0, 0]))
    occupancy.clear(b)
    assert occupancy.match(chain([0, 0])).held == {}


def test_the_tier_of_a_replica_that_is_leaving_stays_known_until_it_has_gone():
    occupancy, (a, b) = tiered(2)
    occupancy.record(a, chain([0, 0]))
    occupancy.set_members([b], leaving=[a])
    assert occupancy.offloaded(chain([0, 0])) == {a: 2 * STRIDE}
    occupancy.set_members([b])
    assert occupancy.offloaded(chain([0, 0])) == {}
