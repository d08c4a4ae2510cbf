"""What reports teach of an engine's room, given that its gauges are those of its last step."""

import math

import pytest

from router.routing.engine_stats import EngineReport, EngineStats
from router.routing.placement import ANSWER_TOKENS
from router.routing.replica import UNKNOWN_SENDER, Replica


def engine_with(requests, tokens_each=100):
    engine = EngineStats(Replica("gpu"))
    engine.replica.add(requests, 0, requests * (tokens_each + ANSWER_TOKENS), 0)
    return engine


def show(engine, *fields, times=1, **more):
    for _ in range(times):
        engine.observe(EngineReport(*fields, **more), engine.booked())


@pytest.mark.parametrize(
    ("running", "reports", "is_raised"), [(16, 3, False), (16, 4, True), (18, 1, True)]
)
def test_a_known_limit_outlasts_the_steps_in_which_new_requests_do_not_show(
    running, reports, is_raised
):
    engine = engine_with(18)
    show(engine, 16, 2, times=2)
    show(engine, running, 0, times=reports)
    assert (engine.replica.slots.count > 16) is is_raised


@pytest.mark.parametrize(("reports", "count"), [(1, 16), (2, 32)], ids=["just sent", "outside"])
def test_requests_in_no_gauge_raise_the_limit_only_if_they_stay_out(reports, count):
    engine = engine_with(18)
    show(engine, 16, 2, times=2)
    engine.replica.add(16, 0, 0, 0)
    show(engine, 16, 2, times=reports)
    assert engine.replica.slots.count == count


def test_requests_sent_in_place_of_those_that_ended_keep_the_limit_up():
    engine = engine_with(18)
    show(engine, 16, 2, times=2)
    show(engine, 3, 2)
    assert engine.replica.slots.count == 16


@pytest.mark.parametrize("tokens", [1, 20])
def test_an_engine_seen_only_between_rounds_still_shows_its_slots(tokens):
    engine = engine_with(12)
    for rounds in (1, 2):
        steps, ended = rounds * tokens, rounds * 8
        outputs = {"first_tokens": ended, "token_gaps": ended * (tokens - 1)}
        show(engine, 0, 12, steps=steps, finished=ended, **outputs)
    assert engine.replica.slots.count == 8


def test_a_request_counts_once_in_the_step_that_ends_it():
    engine = engine_with(12)
    show(engine, 4, 8, steps=1, first_tokens=4)
    show(engine, 0, 8, steps=2, first_tokens=4, token_gaps=4, finished=4)
    assert engine.replica.slots.running == 4


@pytest.mark.parametrize(
    ("adapter_requests", "waiting", "is_full"),
    [(20, 28, True), (28, 28, False), (20, 20, False)],
    ids=["base requests wait", "only adapters may", "the base requests may not have arrived"],
)
def test_with_no_reasons_given_a_waiting_base_request_shows_a_full_engine(
    adapter_requests, waiting, is_full
):
    engine = engine_with(32)
    replica = engine.replica
    replica.has_adapters, replica.adapter_requests = True, adapter_requests
    show(engine, 4, waiting)
    assert (replica.slots.was_full, replica.is_deferring) == (is_full, not is_full)


def test_a_few_quick_requests_do_not_set_the_pace_of_an_engine_that_has_shown_more():
    engine = engine_with(30)
    for finished, seconds in ((0, 0), (100, 100), (120, 102)):
        show(engine, 4, 26, finished=finished, slot_seconds=seconds)
    assert engine.replica.slots.held_s == 102 / 120


@pytest.mark.parametrize(("steps", "is_rising"), [((1, 1), True), ((1, 2), False)])
def test_an_engine_has_stopped_filling_once_a_step_starts_no_more(steps, is_rising):
    engine = engine_with(24)
    for count in steps:
        show(engine, 4, 20, steps=count)
    assert engine.replica.slots.is_rising is is_rising


def test_other_senders_are_not_lost_behind_our_requests_that_do_not_show_yet():
    engine = engine_with(0)
    show(engine, 16, 4, times=3)
    engine.replica.add(30, 0, 0, 0)
    show(engine, 16, 4)
    assert engine.replica.other(UNKNOWN_SENDER).requests == 20
    show(engine, 16, 14)
    assert engine.replica.other(UNKNOWN_SENDER).requests == 0


@pytest.mark.parametrize(("ended_each_step", "others"), [(1, 2), (0, 0)])
def test_a_few_other_senders_are_not_lost_in_our_own_turnover(ended_each_step, others):
    engine = engine_with(0)
    show(engine, 2, times=2)
    engine.replica.add(30, 0, 0, 0)
    for steps in (50, 100, 150):
        show(engine, 4, 26, steps=steps, finished=steps * ended_each_step)
    assert engine.replica.other(UNKNOWN_SENDER).requests == others


@pytest.mark.parametrize(("ours", "is_shared"), [(0, True), (1, False)])
def test_one_report_proves_other_senders_only_where_we_have_sent_nothing(ours, is_shared):
    engine = engine_with(ours)
    show(engine, ours)
    show(engine, 4, 16)
    assert engine.replica.is_shared is is_shared


def test_others_prompts_are_taken_to_be_like_ours_until_the_engine_has_counted_some():
    engine = engine_with(10, tokens_each=25)
    show(engine, 4, 16, times=2)
    assert engine.replica.other(UNKNOWN_SENDER).prefill == 10 * 25


def test_the_window_follows_what_an_engine_has_shown_and_ends_with_its_reports():
    engine = engine_with(300)
    window = engine.replica.window
    show(engine, 100)
    show(engine, 0, times=20)
    assert window.size == 206
    show(engine, 4, 296)
    assert window.size == 32
    show(engine, 4, 296, deferred=296)
    assert (window.size, window.proven) == (606, 14)
    engine.forget_report()
    assert window.size == math.inf


@pytest.mark.parametrize(("reports", "proven"), [(1, 70), (2, 134)])
def test_room_that_others_requests_prove_is_claimed_only_once_they_count_as_load(reports, proven):
    engine = engine_with(32)
    show(engine, 64, times=reports)
    assert (engine.replica.window.size, engine.replica.window.proven) == (134, proven)


@pytest.mark.parametrize(
    ("ours", "shown", "reports", "is_needed"),
    [(32, 64, 1, True), (32, 64, 2, False), (2, 10, 1, False), (100, 130, 1, False)],
    ids=["doubled", "confirmed", "few", "small part"],
)
def test_a_jump_in_others_requests_calls_for_a_second_report(ours, shown, reports, is_needed):
    engine = engine_with(ours)
    show(engine, shown, times=reports)
    assert engine.needs_second_report is is_needed
    engine.forget_report()
    assert not engine.needs_second_report


def test_only_a_window_that_holds_requests_back_grows_without_a_report():
    engine = engine_with(0)
    replica, window = engine.replica, engine.replica.window
    show(engine, 0)
    replica.note_finished(1)
    window.press(0)
    show(engine, 0)  # that burst is over
    window.press(10)
    assert window.size == 32
    replica.note_finished(1)
    window.press(10.5)
    assert window.size == 66


def test_a_window_does_not_grow_while_the_engine_has_prompts_to_compute():
    engine = engine_with(32)
    window = engine.replica.window
    show(engine, 0)
    for now in (0, 1, 2):
        window.press(now, has_work=True)
    window.press(2.4)
    assert window.size == 32
    window.press(2.5)
    assert window.size == 64


@pytest.mark.parametrize(("prefills", "each"), [(0, 100), (2, 225), (64, 4100)])
def test_an_engines_first_few_prompts_do_not_set_the_size_of_unknown_ones(prefills, each):
    engine = engine_with(4)
    show(engine, 5, 0, prefill_tokens=4100 * prefills, prefills=prefills, times=2)
    assert engine.replica.other(UNKNOWN_SENDER).tokens == each
