import random

import pytest

from router.lab.engine.scheduler import Engine, EngineSpec, Request


def request(name, prompt_tokens, output_tokens):
    blocks = range(100_000 * name, 100_000 * name + (prompt_tokens + output_tokens) // 16)
    return Request(blocks, prompt_tokens, output_tokens)


def finish(engine, *requests, merging=True):
    """Runs the engine dry. Returns the step at which each request ended, and the time taken."""
    for each in requests:
        engine.add(each)
    ended, seconds = {}, 0
    while engine.has_work:
        step = engine.begin_step()
        assert engine.cache.in_use <= engine.cache.capacity
        repeats = step.repeats if merging else 1
        seconds += repeats * step.seconds
        ended |= dict.fromkeys(engine.end_step(repeats), engine.steps)
    return [ended[each] for each in requests], seconds


def test_requests_beyond_max_num_seqs_wait_for_a_slot():
    requests = [request(name, 100, 5) for name in range(3)]
    assert finish(Engine(EngineSpec(max_num_seqs=2)), *requests)[0] == [5, 5, 10]


def test_the_newest_request_is_preempted_when_answers_outgrow_the_cache():
    engine = Engine(EngineSpec(cache_tokens=1024))
    older, newer = request(1, 320, 400), request(2, 320, 400)
    (first, second), _ = finish(engine, older, newer)
    assert (older.preemptions, newer.preemptions, engine.preemptions) == (0, 1, 1)
    # Each had 31 of the 63 blocks, so 177 tokens, and the newer one does not make those again.
    assert (first, second) == (400, 400 + 400 - 177)
    assert newer.cached == 0 and engine.cache.in_use == 0


def test_merging_steps_changes_no_ending():
    def endings(merging):
        rng, engine = random.Random(1), Engine(EngineSpec(cache_tokens=4096, batch_tokens=256))
        requests = [request(n, rng.randint(20, 900), rng.randint(1, 900)) for n in range(40)]
        return finish(engine, *requests, merging=merging)[0], engine.preemptions

    assert endings(True) == endings(False) and endings(True)[1] > 10


def test_an_aborted_prefill_leaves_only_what_it_computed():
    engine, long = Engine(EngineSpec(batch_tokens=256)), request(1, 1000, 5)
    engine.add(long)
    engine.end_step(engine.begin_step().repeats)
    engine.abort(long)
    assert (engine.hit_blocks(long.blocks), engine.cache.in_use) == (16, 0)


def test_prefill_slows_with_context():
    spec = EngineSpec(step_s=0, kv_read_s_per_token=0, prefill_doubling_tokens=40_000)
    _, seconds = finish(Engine(spec), request(1, 80_000, 1))
    assert seconds == pytest.approx(2 * 80_000 / spec.prefill_tokens_per_s)
