"""Decides when a request is placed: at once, or from the queue when a replica has room.

The queue orders work, and neither loses nor withholds it. A request is refused only by the limits
that the operator can set, or when no replica that could take it is left.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from router.routing.constraint import Candidates, Constraint
from router.routing.gate import Gate, Need
from router.routing.loads import sure_requests
from router.routing.placement import ANSWER_TOKENS, Lease, Placer
from router.routing.policies import Choice
from router.routing.queue import Answer, FairQueue, Flow, Job, Lane, Refusal
from router.routing.replica import Replica
from router.routing.spread import is_blind, within_part

STRANDED_FOR_S = 60.0  # how long waiting requests outlast the loss of their last replica

_OVERTAKEN_FOR = 4  # times a request's own prefill time
_BATCH_EACH = 4  # a lane with this many jobs for each replica is a batch, as is one that is late
_CALM_AFTER_S = 1.0
_MORE_REQUESTS = 2
_LARGER = 1.5  # times as many requests running; less may be only a difference in their prompts
_BRIEF_STEPS = 16
# A longer pass would hold up the streams.
_ANSWERS_PER_PASS, _REPLICAS_PER_PASS, _LANES_WITHOUT_ROOM = 16, 1000, 64


@dataclass(frozen=True)
class QueueLimits:
    max_requests: int = 4096  # 0 sends every request on at once
    max_wait_s: float | None = None
    late_after_s: float = 1.0
    backlog_s: float = 0.1


class _Room:
    """The replicas that have room, in one pass. It spares each lane a look at every replica."""

    def __init__(self, gate: Gate, wanted: set[Replica], now: float) -> None:
        self._gate, self.wanted, self._now = gate, wanted, now
        self._by_need: dict[Need, set[Replica]] = {}

    @property
    def is_used_up(self) -> bool:
        return bool(self._by_need) and not any(self._by_need.values())

    def for_need(self, need: Need) -> set[Replica]:
        if need not in self._by_need:
            self._by_need[need] = {
                r for r in self.wanted if self._gate.has_room(r, need, self._now)
            }
        return self._by_need[need]

    def look_again(self, replica: Replica) -> None:
        for need, replicas in self._by_need.items():
            if not self._gate.has_room(replica, need, self._now):
                replicas.discard(replica)


class Dispatcher:
    def __init__(
        self,
        placer: Placer,
        limits: QueueLimits,
        candidates: Candidates,
        may_return: Callable[[Constraint], bool] = lambda constraint: False,
    ) -> None:
        """`may_return` says whether a replica that is out of service would meet a constraint."""
        self.placer, self.candidates, self._may_return = placer, candidates, may_return
        self.queue = FairQueue()
        self.gate = Gate(limits.backlog_s, bounds_wait=limits.max_wait_s is not None)
        self._limits = limits
        self._batch_tokens = 0
        self._overloaded_at = -_CALM_AFTER_S

    def submit(self, job: Job, now: float) -> Lease | None:
        """A lease, or None if the job must `wait`."""
        self.placer.advance(now)
        candidates = self.candidates(job.constraint)
        if not self._limits.max_requests:
            return self.place(job, candidates, now)
        if not self.queue.jobs:
            has_room = partial(self.gate.has_room, need=Need(job.flow), now=now)
            if any(map(has_room, candidates)):
                return self.place(job, candidates, now, has_room)
        return None

    def wait(self, job: Job, now: float) -> None:
        """Queues the job. Its `deliver` is called once, from here or from a later `release`."""
        candidates, limits = self.candidates(job.constraint), self._limits
        held = self.placer.match(job.prompt).held
        job.arrived_at, job.work = now, max(1, job.prompt.tokens - max(held.values(), default=0))
        # Short prefills go first, and a long one is overtaken only for a bounded time.
        overtaken_s = _OVERTAKEN_FOR * job.work / candidates[0].prefill_rate if candidates else 0
        job.due_at = now + min(overtaken_s, (limits.max_wait_s or float("inf")) / 4)
        if not self.queue:
            self._batch_tokens = 0
        self.queue.add(job)
        # One pass serves a whole burst of arrivals, but nobody is refused before a look for room.
        if len(self.queue) == 1 or len(self.queue) > limits.max_requests:
            self.release(now)
        else:
            self.placer.on_room()
        if len(self.queue) > limits.max_requests:
            self._shed(self.queue.least_deserving(), "queue_full", now)

    def withdraw(self, job: Job) -> None:
        if job.waiting:
            self.queue.remove(job)

    def place(
        self,
        job: Job,
        candidates: Sequence[Replica],
        now: float,
        has_room: Callable[[Replica], bool] | None = None,
    ) -> Lease:
        """Places the job whatever the load. A retry comes straight here."""
        # With the queue off, the policy has the last word. Simulated peers rely on that.
        is_split = self._limits.max_requests > 0 and is_blind(candidates)
        if job.preferred and job.preferred in candidates:
            choice = Choice(job.preferred, job.preferred_reason)
            held = self.placer.match(job.prompt).held.get(job.preferred, 0)
            has_room = None
        else:
            choice, held = self.placer.choose(job.prompt, candidates)
            if is_split and choice.is_movable:
                candidates = within_part(candidates, job.constraint, now)
                if choice.replica not in candidates:
                    choice, held = self.placer.choose(job.prompt, candidates)
        if has_room and choice.is_movable and not has_room(choice.replica):
            # Its turn has come because some replica has room, and nothing ties it to this one.
            with_room = list(filter(has_room, candidates))
            other, other_held = self.placer.choose(job.prompt, with_room or candidates)
            if job.flow.is_outranked or _may_stand_in(other.replica, choice.replica):
                choice, held = other, other_held
        if job.is_pinned:
            choice = Choice(choice.replica, "pinned")
        choice.replica.note_sent(job.most_steps)
        lease = self.placer.book(
            job.prompt, choice, held, now, job.indexed, job.shows_first_token, job.uses_adapter
        )
        if is_split:
            lease.count_as(job.constraint)
        return lease

    def release(self, now: float) -> None:
        """Call whenever load may have fallen, and every few milliseconds while jobs wait."""
        self.placer.advance(now)
        queue, max_wait_s = self.queue, self._limits.max_wait_s
        while queue and max_wait_s and now - queue.oldest().arrived_at > max_wait_s:
            self._shed(queue.oldest(), "queue_timeout", now)
        queue.mark_late(now - self._limits.late_after_s)
        room = _Room(self.gate, self._wanted(), now)
        self.gate.queued_each = len(queue) / max(1, len(room.wanted))
        answers = max(1, min(_ANSWERS_PER_PASS, _REPLICAS_PER_PASS // (len(room.wanted) + 1)))
        for looks, lane in enumerate(queue.turns()):
            # The lanes that are left are of no higher class, so they would find no room either.
            if looks > _LANES_WITHOUT_ROOM and room.is_used_up:
                return
            job, is_overloaded = lane.next_job(now, max_wait_s)
            answer: Answer | None
            try:
                answer = self._answer(lane, job, is_overloaded, room, now)
            except Exception as fault:  # noqa: BLE001 - left in the queue, it would fail every pass
                answer = fault
            if answer is not None:
                self.deliver(job, answer)
                if not (answers := answers - 1):
                    self.placer.on_room()
                    return

    def deliver(self, job: Job, answer: Answer) -> None:
        """Takes a waiting job out of the queue, with this answer."""
        self.queue.remove(job, answer.prefill + ANSWER_TOKENS if isinstance(answer, Lease) else 0)
        assert job.deliver
        job.deliver(answer)

    def refuse_all(self, refusal: Refusal) -> None:
        while self.queue:
            self.deliver(self.queue.oldest(), refusal)

    def _wanted(self) -> set[Replica]:
        """The replicas that could take some waiting job. Constraints often share one list."""
        lists = {id(found): found for found in map(self.candidates, self.queue.constraints)}
        return set().union(*lists.values())

    def _answer(
        self, lane: Lane, job: Job, is_overloaded: bool, room: "_Room", now: float
    ) -> Answer | None:
        """None if the job has to wait on."""
        candidates, flow = self.candidates(job.constraint), job.flow
        if not candidates:
            return None if self._outlasts(lane, now) else "no_replica"
        lane.stranded_at = None
        self._watch_for_batch(job, len(lane) / len(candidates), is_overloaded, now)
        # The gate does not ask whose request it is, so tenants of one class share its answers.
        need = Need(
            Flow("", 1, flow.priority, flow.has_rivals, flow.is_outranked),
            self._batch_tokens,
            0 < job.most_steps <= _BRIEF_STEPS and not flow.has_rivals,
        )
        with_room = room.for_need(need)
        if not with_room or with_room.isdisjoint(candidates):
            return None
        lease = self.place(job, candidates, now, with_room.__contains__)
        room.look_again(lease.replica)
        return lease

    def _watch_for_batch(self, job: Job, each: float, is_overloaded: bool, now: float) -> None:
        """Engines are kept fuller once the queue is too long for a short wait anyway. That holds
        for every lane until the queue empties, or the batch would take all the room as it came."""
        if is_overloaded:
            self._overloaded_at = now
        # Tenants under a limit on waiting have more to lose by it than to gain.
        is_urgent = job.flow.has_rivals and self._limits.max_wait_s is not None
        if is_urgent or now < self._overloaded_at + _CALM_AFTER_S:
            self._batch_tokens = 0
        elif job.is_late or (each >= _BATCH_EACH and not job.flow.has_rivals):
            self._batch_tokens = max(self._batch_tokens, 1 << job.work.bit_length())

    def _outlasts(self, lane: Lane, now: float) -> bool:
        if lane.stranded_at is None:
            lane.stranded_at = now
        return now - lane.stranded_at < STRANDED_FOR_S and self._may_return(lane.constraint)

    def _shed(self, job: Job, refusal: Refusal, now: float) -> None:
        self.queue.lane_of(job).overload.note_refused(now)
        self.deliver(job, refusal)


def _may_stand_in(with_room: Replica, cheapest: Replica) -> bool:
    """Room can also mean that no limit is known, or that others' requests entitle us to any number.
    Neither may draw the whole queue, so only the proven room of a larger engine counts in full."""
    if with_room.slots.has_round_waiting and not cheapest.slots.was_full:
        return False
    if with_room.slots.was_full and cheapest.slots.running > _LARGER * with_room.slots.running:
        return False  # as many requests would take it far longer
    most = 0 if with_room.hides_senders else _MORE_REQUESTS
    here, there = sure_requests((cheapest, with_room))
    is_larger = with_room.slots.running > _LARGER * cheapest.slots.running
    return there <= here + most or (is_larger and there <= with_room.window.proven)
