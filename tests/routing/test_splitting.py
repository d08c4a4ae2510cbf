import pytest

from router.prompt.chain import Prompt, chain_of, pack
from router.routing.job import Job
from router.routing.placement import Placer
from router.routing.policies import Choice, Tuning
from router.routing.replica import Replica
from router.routing.splitting import book_prefill, choose_holder


def prompt_of(tokens, first=0):
    return Prompt(chain_of(0, pack(range(first, first + tokens))), tokens, exact=True)


@pytest.fixture
def placer():
    placer, replicas = Placer("warm", Tuning()), [Replica(name) for name in "abc"]
    for replica in replicas:
        replica.resize(replica.cache_tokens, 1_000_000, False)
    placer.set_members(replicas)
    return placer


def book(placer, name, prompt):
    replica = placer.replicas[name]
    held = placer.match(prompt).held.get(replica, 0)
    return placer.book(Job(prompt), Choice(replica, "warm", held), 0)


def test_a_prompt_is_split_only_above_4096_uncached_tokens(placer):
    decoder, prefiller, _ = placer.replicas.values()
    short = book(placer, "a", prompt_of(4096))
    assert book_prefill(placer, short, [prefiller], 0) is None
    short.close()
    warm = book(placer, "a", prompt_of(8192))
    assert book_prefill(placer, warm, [prefiller], 0) is None
    warm.close()
    assert book_prefill(placer, book(placer, "a", prompt_of(4097, 1)), [prefiller], 0)
    assert (decoder.backlog, prefiller.backlog) == (0, 4097)


def test_decoders_help_out_once_the_prefillers_are_seconds_behind(placer):
    decoder, prefiller, _ = placer.replicas.values()
    for first in range(30):
        book_prefill(placer, book(placer, "a", prompt_of(10_000, first)), [prefiller], 0)
    assert decoder.backlog > 0
    assert 5 < prefiller.backlog / prefiller.prefill_rate <= 6 + 2 * decoder.backlog / 20_000


def test_a_pull_is_from_the_deepest_holder_that_may_send_and_only_if_it_pays(placer):
    _, b, c = placer.replicas.values()
    book(placer, "b", prompt_of(1024))
    book(placer, "c", prompt_of(2048))
    lease = book(placer, "a", prompt_of(4096))
    assert choose_holder(placer, lease, lambda replica: True) == (c, 2048)
    assert choose_holder(placer, lease, lambda replica: replica is not c) == (b, 1024)
    lease.replica.prefill_rate = 1e6
    assert choose_holder(placer, lease, lambda replica: True) == (None, 0)
