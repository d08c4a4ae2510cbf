"""The hold on its own: one replica, requests that take no time, and a clock that the test moves."""

import random
from functools import cache

import pytest

from router.prompt.chain import Prompt, chain_of, digest
from router.routing import bookings
from router.routing.bookings import Bookings
from router.routing.dispatch import Dispatcher, QueueLimits
from router.routing.hold import Hold
from router.routing.patience import Patience
from router.routing.placement import Placer
from router.routing.policies import Tuning
from router.routing.queue import Flow, Job
from router.routing.replica import Replica

CACHE = 200_000  # a refill takes 10 s, and eight of the agents below fit


@cache
def prompt(*messages):
    """Each message is a name and its tokens. The first two are the opening."""
    data = b"".join(random.Random(name).randbytes(4 * tokens) for name, tokens in messages)
    opening = messages[:2]
    tokens = sum(tokens for _, tokens in opening)
    return Prompt(chain_of(0, data), len(data) // 4, True, digest(str(opening)), tokens)


class Agent:
    def __init__(self, name, tokens=20_000, system=1000, session=0, **flow):
        self.messages = [("system", system), (f"{name} task", tokens)]
        self.name, self.session, self.flow, self.turn, self.served = (
            name,
            session,
            Flow(**flow),
            None,
            0,
        )

    @property
    def is_held(self):
        return bool(self.turn and self.turn.is_held)


class Fleet:
    def __init__(self, max_held=100, longest_s=1000):
        self.replica, placer = Replica("a", CACHE), Placer("warm", Tuning())
        placer.set_members([self.replica])
        self.dispatcher = Dispatcher(placer, QueueLimits(), lambda constraint: [self.replica])
        self.hold = Hold(Bookings("router", 64), self.dispatcher.candidates, max_held)
        self.room = self.hold.bookings.room(self.replica)
        self.now, self.longest_s, self.reported_cached = 0.0, longest_s, None

    def send(self, agent, ends=True):
        job = Job(prompt(*agent.messages, *[("replies", 64)] * bool(agent.served)), flow=agent.flow)
        agent.turn = turn = self.hold.arrive(job, self.now, self.longest_s, agent.session)
        if agent.is_held:
            turn.resume = lambda: self.serve(agent, job, ends)
        else:
            self.serve(agent, job, ends)
        return turn

    def serve(self, agent, job, ends):
        agent.lease = self.dispatcher.place(job, [self.replica], self.now)
        agent.served += 1
        if agent.turn:
            self.hold.placed(agent.turn, agent.lease)
        if ends:
            agent.lease.close()
            if agent.turn:
                self.hold.ended(agent.turn, self.now, self.reported_cached)

    def play(self, agents, rounds, think_s=1.0):
        for _ in range(rounds):
            for agent in agents:
                self.now += think_s / len(agents)
                if not agent.is_held:
                    self.send(agent)
            self.hold.release(self.now)
        return [agent for agent in agents if agent.is_held]


def agents(number, name="agent", **options):
    return [Agent(f"{name}{n}", **options) for n in range(number)]


def contended(**options):
    fleet, crowd = Fleet(**options), agents(16)
    assert fleet.play(crowd, 10)
    return fleet, crowd


def test_agents_that_fit_never_wait():
    assert not Fleet().play(agents(9), 20)


def test_only_as_many_run_as_fit_and_they_find_their_history():
    fleet, crowd = contended()
    held = fleet.play(crowd, 60)
    running = [agent for agent in crowd if agent not in held]
    assert running == crowd[: len(running)] and 7 <= len(running) <= 9
    assert all(agent.lease.cached > 20_000 for agent in running)


def test_a_shared_opening_is_counted_once():
    fleet = Fleet()
    assert not fleet.play(agents(12, tokens=5000, system=60_000), 10)
    assert 120_000 <= fleet.room.tokens < 170_000


def test_nothing_is_held_while_the_engine_reports_hits():
    """It may have a cache tier that we do not know of."""
    fleet = Fleet()
    fleet.reported_cached = 21_000
    assert not fleet.play(agents(16), 10)


def test_as_many_run_as_fit_in_the_cpu_tier():
    fleet = Fleet()
    fleet.replica.resize(CACHE, 2 * CACHE)
    fleet.dispatcher.placer.set_members([fleet.replica])
    crowd = agents(40)
    assert not fleet.play(crowd[:16], 10)
    held = fleet.play(crowd, 60)
    assert 14 <= len(crowd) - len(held) <= 19
    # Those stop, and as many others take their places.
    assert 14 <= len(held) - len(fleet.play(held, 30)) <= 19


def test_slow_chats_reserve_no_room_and_are_never_held():
    fleet = Fleet()
    assert not fleet.play(agents(16), 10, think_s=30) and fleet.room.tokens == 0


@pytest.mark.parametrize("session", [0, 7])
def test_one_off_prompts_reserve_no_room_and_are_never_held(session):
    fleet, _ = contended()
    reserved, sizes = fleet.room.tokens, random.Random(1)
    for n in range(30):
        one_off = Agent(f"question {n}", sizes.randint(5000, 9000), session=session)
        assert not fleet.send(one_off).is_held
    assert fleet.room.tokens == reserved


def test_short_conversations_are_not_held_behind_agents():
    fleet, crowd = contended()
    short = Agent("short", tokens=1000)
    fleet.play([*crowd, short], 10)
    assert short.served == 10


def test_a_high_priority_agent_takes_a_place_at_once():
    fleet, crowd = contended()
    urgent = Agent("urgent", priority=-1)
    fleet.play([*crowd, urgent], 20)
    assert urgent.served == 20 and urgent.lease.cached > 20_000


def test_tenants_share_the_room_by_weight():
    fleet = Fleet()
    first = agents(40, "first", tokens=5000, tenant="first")
    heavy = agents(40, "heavy", tokens=5000, tenant="heavy", weight=3)
    fleet.play(first, 10)
    held = fleet.play(first + heavy, 80)
    running = [sum(agent not in held for agent in group) for group in (first, heavy)]
    assert 1.5 * running[0] <= running[1] <= 4 * running[0]


def test_a_turn_goes_on_when_it_is_due():
    fleet, crowd = contended(longest_s=20)
    last, served = crowd[-1], crowd[-1].served
    fleet.play(crowd, 20)
    assert last.served == served + 1 and last.lease.reason == "overdue"


def test_a_conversation_that_stops_frees_its_place_for_the_next_in_line():
    fleet, crowd = contended()
    waiting = fleet.play(crowd, 60)
    assert fleet.play(crowd[3:], 8) == waiting[len(waiting) - len(fleet.hold.held) :] != waiting
    assert waiting[0].served > waiting[-1].served


def test_conversations_that_never_end_take_turns():
    fleet, crowd = contended(longest_s=10_000)
    fleet.play(crowd, 280, think_s=5)
    assert min(agent.served for agent in crowd) > 50


def test_the_line_is_bounded_and_the_rest_go_on():
    fleet, crowd = contended(max_held=3)
    assert len(fleet.play(crowd, 5)) == 3


def test_a_client_that_gave_up_is_held_for_half_as_long():
    fleet, crowd = contended()
    fleet.play(crowd, 20)
    last, waited_s = crowd[-1], fleet.now - crowd[-1].turn.conversation.since
    fleet.hold.ended(last.turn, fleet.now)
    assert 0 < fleet.send(last).due_at - fleet.now <= waited_s / 2


@pytest.mark.parametrize(
    ("session", "rewrite"),
    [
        (0, lambda opening: [*opening, ("the answers without their reasoning", 300)]),
        (7, lambda opening: [opening[0], ("a summary", 8000)]),
    ],
    ids=["reasoning dropped", "compacted, with a session id"],
)
def test_a_rewritten_history_keeps_its_place(session, rewrite):
    fleet, agent = Fleet(), Agent("a", session=session)
    agent.messages.append(("answers with reasoning", 3000))
    fleet.play([agent], 5)
    before, agent.messages = agent.turn.conversation, rewrite(agent.messages[:2])
    after = fleet.send(agent).conversation
    assert after.placed_at == before.placed_at is not None and list(fleet.room.booked) == [after]


def test_a_history_that_is_rewritten_on_every_turn_is_still_an_agents():
    fleet, agent = Fleet(), Agent("a")
    for n in range(8):
        agent.messages = [*agent.messages[:2], ("past", 500 * n), (f"reasoning {n}", 400)]
        fleet.play([agent], 1)
    assert list(fleet.room.booked) == [agent.turn.conversation]


def test_branches_are_conversations_of_their_own_that_share_their_trunk():
    fleet, branches = Fleet(), [Agent("rollout") for _ in range(4)]
    for number, branch in enumerate(branches):
        fleet.send(branch, ends=False)
        branch.messages.append((f"branch {number}", 10_000))
    for branch in branches:
        fleet.hold.ended(branch.turn, fleet.now)
    fleet.play(branches, 6)
    assert len(fleet.room.booked) == 4
    assert fleet.room.tokens == pytest.approx(21_000 + 4 * 10_000, rel=0.07)


def test_conversations_are_forgotten_by_age_and_by_number(monkeypatch):
    monkeypatch.setattr(bookings, "MAX_CONVERSATIONS", 20)
    fleet = Fleet()
    fleet.play(agents(50, tokens=4000), 1)
    assert len(fleet.hold.bookings.conversations) in (19, 20)
    for _ in range(3):
        fleet.hold.release(fleet.now + 200)
    assert not any(vars(fleet.hold.bookings.conversations).values())


@pytest.mark.parametrize(
    ("patience", "client_timeout_s", "streams", "expected"),
    [
        (Patience(), None, True, 45),
        (Patience(), None, False, 30),
        (Patience(), 600, True, 300),
        (Patience(), 600, False, 30),
        (Patience(), 20, True, 10),
        (Patience(max_hold_s=200), None, False, 200),
        (Patience(max_hold_s=200), 60, True, 30),
        (Patience(max_wait_s=10), 600, True, 5),
    ],
)
def test_a_long_hold_needs_evidence(patience, client_timeout_s, streams, expected):
    assert patience.longest_hold_s(client_timeout_s, streams=streams) == expected
