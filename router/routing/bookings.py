"""Follows conversations through their turns, and keeps each booked in its replica's room.

A conversation is booked while a turn runs. One that has a place stays booked between turns, for as
long as agents usually think; nobody says when a conversation is over. Each router keeps the same
books, from its own turns and from its peers' reports of theirs.
"""

import heapq
from collections.abc import Callable, Container
from functools import lru_cache
from itertools import count

from router.prompt.chain import Prompt, digest
from router.routing.conversations import Conversation, Conversations, State, tip_of
from router.routing.queue import Job
from router.routing.replica import Replica
from router.routing.rooms import Room, landmarks_of

MAX_CONVERSATIONS = 100_000
MOST_WEIGHT = 1e6  # and its inverse the least, so that sums of weights stay exact enough

_AGENT_THINK_S = 15.0  # slower than this is a person, however large the cache
_RETURNS_IN_TIME = 0.95  # the share of agents' turns that a place is kept long enough for
_LEAST_KEPT = 1 / 16  # of a refill, so that a hiccup does not cost a quick agent its place
_FORGOTTEN_AFTER_S = 120.0
_PEER_TURN_S = 900.0  # a peer's turn that seems to last longer has lost its last report
# What a request adds to the evidence: if it has the tip, or is only a longer or shorter relative.
_CONTINUED, _LONGER, _SHORTER = 3, 1, -3
_ENOUGH_EVIDENCE, _MOST_EVIDENCE = 6, 9

_tenant_digest = lru_cache(maxsize=4096)(digest)


class Bookings:
    def __init__(self, router: str, stride: int) -> None:
        """`router` is a name that keeps the ids of its conversations apart from its peers'."""
        self.conversations = Conversations()
        self.rooms: dict[Replica, Room] = {}
        self.stride = stride
        # Hears of each change that peers should know, with the tokens of history recomputed.
        self.report: Callable[[Conversation, int], None] = lambda conversation, lost_tokens: None
        self._ids = count(digest(router) >> 2)
        self._lapses: list[tuple[float, int, int]] = []  # when, the conversation's id, its turn
        self._keep_s = 0.0

    def room(self, replica: Replica) -> Room:
        room = self.rooms.get(replica)
        if room is None:
            room = self.rooms[replica] = Room(replica, self.stride)
        return room

    def room_of(self, conversation: Conversation) -> Room | None:
        """Where it is booked, or last was."""
        return self.rooms.get(conversation.replica) if conversation.replica else None

    def is_agent(self, conversation: Conversation, room: Room) -> bool:
        """Keeping a history for longer than a refill wastes more than recomputing it would."""
        is_quick = conversation.think_s <= min(_AGENT_THINK_S, room.refill_s)
        return is_quick and conversation.evidence >= _ENOUGH_EVIDENCE

    def begin_turn(self, job: Job, session: int, now: float) -> tuple[Conversation, int]:
        """The job's conversation, not booked anywhere, and the tokens that it should find cached."""
        self.advance(now)
        prompt = job.prompt
        conversation, history_tokens = self._recognise(prompt, session, now)
        conversation.tip, conversation.family = tip_of(prompt), session or prompt.opening
        conversation.tenant, conversation.model = (
            _tenant_digest(job.flow.tenant),
            job.constraint.model,
        )
        conversation.weight = min(MOST_WEIGHT, max(1 / MOST_WEIGHT, job.flow.weight))
        conversation.priority = job.flow.priority
        conversation.tokens, conversation.landmarks = prompt.tokens, landmarks_of(prompt.chain)
        conversation.state, conversation.since, conversation.router = State.RUNNING, now, ""
        conversation.turns += 1
        self.conversations.add(conversation)
        return conversation, history_tokens

    def is_latest(self, conversation: Conversation, turn: int) -> bool:
        """Whether this turn is under way, and has not been overtaken by one at a peer."""
        is_known = self.conversations.by_id.get(conversation.id) is conversation
        return is_known and conversation.turns == turn and conversation.state is not State.ENDED

    def book(self, conversation: Conversation, room: Room) -> None:
        if conversation not in room.booked:
            self._unbook(conversation)
            room.book(conversation)

    def end_turn(self, conversation: Conversation, lost_tokens: int, now: float) -> None:
        conversation.state, conversation.since = State.ENDED, now
        room = self.room_of(conversation)
        if room and (conversation.placed_at is not None or conversation.steered_turns):
            room.note_turn(conversation, lost_tokens, now)
        if room and conversation in room.booked and conversation.placed_at is not None:
            wanted_s = max(self._keep_s, 2 * conversation.think_s, _LEAST_KEPT * room.refill_s)
            keep_s = min(room.refill_s, wanted_s)
            heapq.heappush(self._lapses, (now + keep_s, conversation.id, conversation.turns))
        else:
            self._vacate(conversation)

    def adopt(self, report: Conversation, lost_tokens: int, now: float) -> None:
        """Takes a peer's account of a conversation in place of ours."""
        self.advance(now)
        if known := self.conversations.by_id.get(report.id):
            self._remove(known)
        self.conversations.add(report)
        if report.replica and report.landmarks and report.state is not State.HELD:
            self.book(report, self.room(report.replica))
        if report.state is State.ENDED:
            self.end_turn(report, lost_tokens, now)

    def advance(self, now: float) -> None:
        """Frees the room of conversations that have not come back, and later forgets them."""
        known = self.conversations.by_id
        while self._lapses and self._lapses[0][0] <= now:
            _, identity, turns = heapq.heappop(self._lapses)
            found = known.get(identity)
            if found and found.turns == turns and found.state is State.ENDED:
                self._vacate(found)
        # A few at a time keep up with arrivals, and never stall one.
        for _ in range(min(8, len(known))):
            oldest = next(iter(known.values()))
            age_s, is_full = now - oldest.since, len(known) >= MAX_CONVERSATIONS
            if age_s < _FORGOTTEN_AFTER_S and not is_full:
                break
            if oldest.state is State.ENDED or (oldest.router and (is_full or age_s > _PEER_TURN_S)):
                self._remove(oldest)
            else:
                known.move_to_end(oldest.id)

    def drop_rooms_except(self, replicas: Container[Replica]) -> None:
        self.rooms = {r: room for r, room in self.rooms.items() if room.booked or r in replicas}

    def _recognise(self, prompt: Prompt, session: int, now: float) -> tuple[Conversation, int]:
        found = self.conversations.continued_by(prompt)
        # A peer's report that a turn has ended can be slower than the client's next turn.
        if found and (
            found.state is State.ENDED
            or (found.router and found.state is State.RUNNING and prompt.tokens > found.tokens)
        ):
            self._remove(found)
            self._note_return(found, found, _CONTINUED, now)
            return found, found.tokens
        new = Conversation(next(self._ids))
        has_past = session or prompt.tokens > prompt.opening_tokens
        if has_past and (last := self.conversations.only_relative(session or prompt.opening)):
            # It takes over the place. The relative stays known, as it may be a parent that returns.
            new.turns, new.replica = last.turns, last.replica
            new.queued_at, new.placed_at = last.queued_at, last.placed_at
            self._note_return(new, last, _LONGER if prompt.tokens > last.tokens else _SHORTER, now)
            self._vacate(last)
            if last.placed_at is not None:
                self.report(last, 0)
        return new, 0

    def _note_return(
        self, turn: Conversation, last: Conversation, evidence: int, now: float
    ) -> None:
        turn.evidence = min(_MOST_EVIDENCE, max(0, last.evidence + evidence))
        # One long tool call does not make a person of an agent.
        think_s = min(now - last.since, 3 * _AGENT_THINK_S) if last.state is State.ENDED else 0
        turn.think_s = last.think_s + (think_s - last.think_s) / min(max(1, last.turns), 6)
        if last.placed_at is not None:
            # These steps cancel out where the wanted share of think times is shorter.
            step = 0.1 * ((think_s > self._keep_s) - (1 - _RETURNS_IN_TIME))
            self._keep_s = (self._keep_s or 3 * think_s) * (1 + step)

    def _unbook(self, conversation: Conversation) -> None:
        room = self.room_of(conversation)
        if room and conversation in room.booked:
            room.unbook(conversation)

    def _vacate(self, conversation: Conversation) -> None:
        self._unbook(conversation)
        conversation.landmarks = b""
        self.conversations.deactivate(conversation)

    def _remove(self, conversation: Conversation) -> None:
        self._unbook(conversation)
        self.conversations.remove(conversation)
