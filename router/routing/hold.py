"""Holds agents' turns back when their histories overflow the caches.

An agent sends its whole history every few seconds. Once the histories do not fit, each is evicted
just before it is needed, and the engines spend their time recomputing. The hold is a stage in front
of the dispatcher that lets only as many conversations run as fit.

Every agent has a place until the rooms are full and the engines are seen to lose time on evicted
histories. The rooms are then contended. A turn whose conversation has a place goes to its replica
at once, unless the room has overflowed and the conversation ranks last there. Any other agent's turn
is held until a room has space for it, or until its client cannot safely wait longer. An overdue turn
runs once, and its conversation usually goes back to the line.

Rank is by priority, then by the tenant's share, then by age. Letting the oldest run to their end
finishes tasks soonest, and leaves the young to wait, whose overdue turns are cheap because their
histories are short. A place is given up after a while, so conversations that never end take turns.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from itertools import count

import msgspec

from router.prompt.chain import WIDTH
from router.routing.bookings import Bookings
from router.routing.constraint import Candidates, Constraint
from router.routing.conversations import Conversation, State
from router.routing.fair_shares import FairShares
from router.routing.placement import Lease
from router.routing.policies import Reason
from router.routing.queue import Job
from router.routing.replica import Replica
from router.routing.rooms import Room

TICK_S = 0.25  # how often `release` should be called while turns are held

_SHORT = 1 / 64  # of a GPU's cache. Shorter prompts are neither followed nor held.
_CONTENDED_LOSS = 0.15  # of the engines' time
_MOVE_LOSS = 0.05  # of one engine's time
_OVERFLOW = 0.1  # of a cache, past its room's fill, at which places are taken away
_GROWN = 0.7  # of a typical history. A shorter one is counted as that, since it will grow.
_CHEAP_TO_MOVE = 0.25  # of a typical history
_SAMPLED_ROOMS, _CONSIDERED_ROOMS = 64, 4
_SHARES_S = 1.0
_SEARCHES_PER_TICK = 64  # for a room; more could stall a router with hundreds of replicas
# In the time that it takes to compute a whole cache:
_CONTENDED_FOR = 4  # after a turn was last held
_PLACE_KEPT_FOR = 40

_Rank = tuple[int, int, float]  # lowest first


class Turn(msgspec.Struct, eq=False):
    conversation: Conversation
    number: int
    job: Job
    history_tokens: int  # what it would find cached if nothing were evicted
    due_at: float = 0.0  # when it goes on whatever the room
    is_held: bool = False
    resume: Callable[[], object] | None = None  # for the caller to set while it is held
    lease: Lease | None = None


class Hold:
    def __init__(self, bookings: Bookings, candidates: Candidates, max_held: int) -> None:
        self.bookings = bookings
        self.held: dict[Conversation, Turn | None] = {}  # None if a peer has the turn
        self._candidates, self._max_held = candidates, max_held
        self._shares, self._shares_at = FairShares(), -math.inf
        self._samples = count()

    def follows(self, job: Job) -> bool:
        if not job.indexed or len(job.prompt.chain) <= WIDTH:
            return False
        candidates = self._candidates(job.constraint)
        return bool(candidates) and 0 < _SHORT * candidates[0].cache_tokens < job.prompt.tokens

    def arrive(self, job: Job, now: float, longest_s: float, session: int = 0) -> Turn | None:
        """Follows the job, and may hold it for up to `longest_s`. None if it is of no concern.

        Unless the turn `is_held`, the job goes to the dispatcher now. Call `placed` for each lease
        that it gets, and `ended` on every ending.
        """
        return self.follow(job, now, longest_s, session) if self.follows(job) else None

    def follow(self, job: Job, now: float, longest_s: float, session: int) -> Turn:
        """`arrive`, for a job that it `follows`."""
        bookings, candidates = self.bookings, self._candidates(job.constraint)
        conversation, history_tokens = bookings.begin_turn(job, session, now)
        turn = Turn(conversation, conversation.turns, job, history_tokens)
        steered_turns, conversation.steered_turns = conversation.steered_turns, 0
        room = bookings.room_of(conversation)
        if not room or not bookings.is_agent(conversation, room):
            conversation.queued_at, conversation.placed_at = now, None
        elif room.replica not in candidates:
            conversation.placed_at = None
        elif not self._is_contended(room, candidates, now):
            if conversation.placed_at is None:
                conversation.placed_at = now
                self._steer(turn, self._better_room(turn, room), "admitted")
            elif room.lost_share(now) > _MOVE_LOSS and self._is_surplus(conversation, room):
                # This room alone has overflowed, so its youngest move out if they can.
                self._steer(turn, self._room_with_space(conversation, job.constraint), "admitted")
            if not job.preferred:
                bookings.book(conversation, room)
        elif not self._keeps_place(conversation, room, now):
            longest_s = min(longest_s, (conversation.gave_up_after_s or math.inf) / 2)
            # Turns that were held together would otherwise all come due together.
            turn.due_at = now + (longest_s - TICK_S) * (1 - conversation.tip % 256 / 1280)
            self._hold(turn, now)
        elif self.held:
            conversation.steered_turns = steered_turns
            self._steer(turn, room, "warm")
        else:
            bookings.book(conversation, room)
        return turn

    def placed(self, turn: Turn, lease: Lease) -> None:
        turn.lease, bookings = lease, self.bookings
        if bookings.is_latest(turn.conversation, turn.number):
            conversation, room = turn.conversation, bookings.room(lease.replica)
            # A first turn's room matters only beside another's, and booking it is costly.
            if room.booked or conversation.replica:
                bookings.book(conversation, room)
            else:
                conversation.replica = lease.replica
            bookings.report(turn.conversation, 0)

    def ended(self, turn: Turn, now: float, cached_tokens: int | None = None) -> None:
        """`cached_tokens` is what the engine reported. It outranks our own prediction."""
        conversation, bookings, lost_tokens = turn.conversation, self.bookings, 0
        if turn.is_held:
            turn.is_held, conversation.gave_up_after_s = False, now - conversation.since
            del self.held[conversation]
        elif turn.lease:
            cached = turn.lease.cached if cached_tokens is None else cached_tokens
            rounding = 2 * max(bookings.stride, turn.lease.replica.block_tokens)
            lost_tokens = max(0, turn.history_tokens - cached - rounding)
        if bookings.is_latest(conversation, turn.number):
            bookings.end_turn(conversation, lost_tokens, now)
            bookings.report(conversation, lost_tokens)

    def release(self, now: float) -> None:
        """Lets held turns go on: those that there is space for, and those that are due."""
        self.bookings.advance(now)
        self._measure_shares(now)
        # Nobody overtakes, or a long history would never find enough space.
        blocked: set[Constraint] = set()
        full: set[tuple[Replica, ...]] = set()  # adapters that share replicas share one search
        answers = 0
        for conversation in sorted(self.held, key=self._rank):
            turn = self.held[conversation]
            if not turn and not self.bookings.is_latest(conversation, conversation.turns):
                del self.held[conversation]
                continue
            constraint = turn.job.constraint if turn else Constraint(conversation.model)
            may_search = answers < _SEARCHES_PER_TICK
            if may_search and constraint not in blocked:
                replicas = tuple(self._candidates(constraint))
                room = None if replicas in full else self._room_with_space(conversation, constraint)
                if room:
                    # A peer comes to the same choice for its own turn, and reports it soon after.
                    self._give_place(conversation, room, now)
                    self._resume(conversation, room, "admitted")
                else:
                    blocked.add(constraint)
                    if replicas not in full:
                        full.add(replicas)
                        self._mark_contended(replicas, now)
            if turn and turn.is_held and now >= turn.due_at:
                room = self._room_when_due(turn, now) if may_search else None
                self._resume(conversation, room, "overdue")
            answers += conversation not in self.held

    def release_all(self) -> None:
        for conversation in list(self.held):
            self._resume(conversation, None, "overdue")

    def hear(self, report: Conversation, lost_tokens: int, now: float) -> None:
        """Takes a peer's account of a conversation, unless ours is later."""
        if known := self.bookings.conversations.by_id.get(report.id):
            if (known.turns, known.state) > (report.turns, report.state):
                return
            if known in self.held:
                self._resume(known, None, "overdue")
        self.bookings.adopt(report, lost_tokens, now)
        if report.state is State.HELD and len(self.held) < self._max_held:
            self.held[report] = None

    def forget_peer(self, router: str, now: float) -> None:
        """The peer has gone, and its turns with it."""
        booked = [c for room in self.bookings.rooms.values() for c in room.booked]
        for conversation in (*booked, *self.held):
            if conversation.router == router and conversation.state is not State.ENDED:
                self.held.pop(conversation, None)
                self.bookings.end_turn(conversation, 0, now)

    def _is_contended(self, room: Room, candidates: Sequence[Replica], now: float) -> bool:
        if now >= room.contended_until and room.lost_share(now) > _CONTENDED_LOSS:
            rooms = self._sample(candidates)
            is_full = sum(each.free_tokens for each in rooms) < 0
            if is_full and sum(r.lost_share(now) for r in rooms) > _CONTENDED_LOSS * len(rooms):
                self._mark_contended(candidates, now)
        return now < room.contended_until

    def _mark_contended(self, candidates: Sequence[Replica], now: float) -> None:
        for room in map(self.bookings.room, candidates):
            if now >= room.contended_until:
                room.contended_from = now
            room.contended_until = now + _CONTENDED_FOR * room.refill_s

    def _keeps_place(self, conversation: Conversation, room: Room, now: float) -> bool:
        if conversation.placed_at is None:
            return False
        self._measure_shares(now)
        kept_s = now - max(conversation.placed_at, room.contended_from)
        if self.held and kept_s > _PLACE_KEPT_FOR * room.refill_s:
            conversation.queued_at = now
        elif not self._is_surplus(conversation, room):
            return True
        conversation.placed_at = None
        self._shares.count(conversation, -1)
        return False

    def _is_surplus(self, conversation: Conversation, room: Room) -> bool:
        """Whether the room would overflow even without all that rank below this conversation."""
        limit = (room.fill + _OVERFLOW) * room.replica.capacity_tokens
        excess = room.tokens + room.needed_by(conversation) - limit
        if excess <= 0:
            return False
        rank = self._rank(conversation)
        below = [c for c in room.booked if c.placed_at is None or self._rank(c) > rank]
        return len(below) < len(room.booked) and sum(c.own_tokens for c in below) < excess

    def _hold(self, turn: Turn, now: float) -> None:
        conversation = turn.conversation
        if not self.held and (room := self._room_with_space(conversation, turn.job.constraint)):
            self._give_place(conversation, room, now)
            self._steer(turn, room, "admitted")
        elif turn.due_at <= now or len(self.held) >= self._max_held:
            self._steer(turn, self._room_when_due(turn, now), "overdue")
        else:
            conversation.state, self.held[conversation], turn.is_held = State.HELD, turn, True
            self.bookings.report(conversation, 0)

    def _room_with_space(self, conversation: Conversation, constraint: Constraint) -> Room | None:
        """Places of a lower priority, or of a tenant with more than its share, count as free."""
        claim = self._rank(conversation)[:2]
        for room in self._likely_rooms(conversation, constraint):
            grown, taken, rivals = _GROWN * room.typical_tokens, float(room.tokens), 0
            for other in room.booked:
                if other.placed_at is None or self._rank(other)[:2] > claim:
                    taken -= other.own_tokens
                else:
                    taken, rivals = taken + max(0, grown - other.own_tokens), rivals + 1
            taken += max(grown, room.needed_by(conversation))
            if not rivals or taken <= room.fill * room.replica.capacity_tokens:
                return room
        return None

    def _better_room(self, turn: Turn, room: Room) -> Room | None:
        """A history that is still short is cheap to move to where it will have more space to grow."""
        conversation, typical = turn.conversation, room.typical_tokens
        if conversation.own_tokens >= _CHEAP_TO_MOVE * typical:
            return None

        def space(room: Room) -> float:
            placed = (c for c in room.booked if c.placed_at is not None)
            return room.free_tokens - sum(max(0, typical - c.own_tokens) for c in placed)

        best = max(self._likely_rooms(conversation, turn.job.constraint), key=space)
        is_cheap = best.needed_by(conversation) < _CHEAP_TO_MOVE * typical
        return best if is_cheap and space(best) > space(room) + typical / 2 else None

    def _room_when_due(self, turn: Turn, now: float) -> Room | None:
        """The emptiest room. It gets a place there if it outranks one that has a place."""
        conversation, rank = turn.conversation, self._rank(turn.conversation)
        rooms = self._likely_rooms(conversation, turn.job.constraint)
        room = max(rooms, key=lambda r: r.free_tokens - r.needed_by(conversation), default=None)
        if room and any(c.placed_at is not None and self._rank(c) > rank for c in room.booked):
            self._give_place(conversation, room, now)
        return room

    def _likely_rooms(self, conversation: Conversation, constraint: Constraint) -> list[Room]:
        """Its last room, which may still have its history, and then those with the most space."""
        candidates, last = self._candidates(constraint), self.bookings.room_of(conversation)
        rooms = heapq.nlargest(_CONSIDERED_ROOMS, self._sample(candidates), lambda r: r.free_tokens)
        return [last, *rooms] if last and last.replica in candidates else rooms

    def _sample(self, candidates: Sequence[Replica]) -> list[Room]:
        """The rooms of a small fleet, and of a large one the next few in rotation."""
        step = -(-len(candidates) // _SAMPLED_ROOMS) or 1
        return list(map(self.bookings.room, candidates[next(self._samples) % step :: step]))

    def _rank(self, conversation: Conversation) -> _Rank:
        return conversation.priority, self._shares.standing(conversation), conversation.queued_at

    def _measure_shares(self, now: float) -> None:
        if now >= self._shares_at + _SHARES_S:
            self._shares_at = now
            rooms = (room for room in self.bookings.rooms.values() if now < room.contended_until)
            placed = (c for room in rooms for c in room.booked if c.placed_at is not None)
            self._shares.measure(placed, self.held)

    def _give_place(self, conversation: Conversation, room: Room, now: float) -> None:
        conversation.placed_at = now
        self.bookings.book(conversation, room)
        self._shares.count(conversation, 1)

    def _resume(self, conversation: Conversation, room: Room | None, reason: Reason) -> None:
        if turn := self.held.pop(conversation):
            conversation.state, turn.is_held = State.RUNNING, False
            self._steer(turn, room, reason)
            if turn.resume:
                turn.resume()

    def _steer(self, turn: Turn, room: Room | None, reason: Reason) -> None:
        if room:
            self.bookings.book(turn.conversation, room)
            turn.conversation.steered_turns += 1
            turn.job.preferred, turn.job.preferred_reason = room.replica, reason
