"""How a queue is split between engines that differ in slots, before they have shown their pace."""

from collections import Counter

import pytest

from router.prompt.chain import Prompt
from router.routing.dispatch import Dispatcher, QueueLimits
from router.routing.placement import Placer
from router.routing.policies import Tuning
from router.routing.queue import Job
from router.routing.replica import Replica


def full(slots):
    replica = Replica(f"{slots} slots")
    for _ in range(8):
        replica.slots.observe(slots, 0, 20, slots + 20)
    return replica


def part_of_first(replicas, prompt_tokens, limits):
    dispatcher = Dispatcher(Placer("least-load", Tuning()), QueueLimits(), lambda _: replicas)
    jobs = [
        Job(Prompt(tokens=prompt_tokens), most_steps=limits[n % len(limits)]) for n in range(400)
    ]
    placed = Counter(dispatcher.place(job, replicas, 0).replica for job in jobs)
    return placed[replicas[0]] / len(jobs)


@pytest.mark.parametrize(
    ("prompt_tokens", "limits", "least", "most"),
    [(2000, [2], 0.45, 0.5), (2000, [0], 0, 0.2), (2000, [2, 2, 0], 0, 0.2), (10, [8], 0, 0.2)],
    ids=["mostly prefill", "no limit", "some with no limit", "mostly decoding"],
)
def test_few_slots_cost_only_as_much_as_the_answers_can_last(prompt_tokens, limits, least, most):
    assert least < part_of_first([full(4), full(64)], prompt_tokens, limits) <= most


def test_requests_sent_during_a_long_step_do_not_make_an_engine_look_large():
    silent = Replica("in its first step")
    for _ in range(2):
        silent.slots.observe(0, 0, 0, 32)
    assert part_of_first([full(4), silent], 100, [0]) == pytest.approx(0.5, abs=0.02)
