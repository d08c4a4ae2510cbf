"""Decides when a request is placed: at once, or from the queue when a replica has room.

The queue orders work, and neither loses nor withholds it. A request is refused only by the limits
that the operator can set, or when no replica that could take it is left.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from router.routing.constraint import Candidates, Constraint
from router.routing.gate import Gate, Need
from router.routing.placement import ANSWER_TOKENS, Lease, Placer
from router.routing.policies import Choice
from router.routing.queue import Answer, FairQueue, Job, Lane, Refusal
from router.routing.replica import Replica

STRANDED_FOR_S = 60.0  # how long waiting requests outlast the loss of their last replica

_COLD = ("ring", "least_load", "no_prefix")
_OVERTAKEN_FOR = 4  # times a request's own prefill time
_BATCH_EACH = 4  # a lane with this many jobs for each replica is a batch, as is one that is late
_CALM_AFTER_S = 1.0
_CROWDED, _FEW = 1.05, 8
_ANSWERS_PER_PASS = 16  # a longer pass would hold up the streams


@dataclass(frozen=True)
class QueueLimits:
    max_requests: int = 4096  # 0 sends every request on at once
    max_wait_s: float | None = None
    late_after_s: float = 1.0
    backlog_s: float = 0.1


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
        self.gate = Gate(limits.backlog_s)
        self._limits = limits
        self._batch_tokens = 0
        self._overloaded_at = -_CALM_AFTER_S

    def submit(self, job: Job, now: float) -> Lease | None:
        """A lease, or None if the job must `wait`."""
        self.placer.advance(now)
        candidates = self.candidates(job.constraint)
        if not self._limits.max_requests:
            return self.place(job, candidates, now)
        if not self.queue:
            need = Need(job.flow)
            for replica in candidates:
                if self.gate.has_room(replica, need, now):
                    return self.place(job, candidates, now, need)
        return None

    def wait(self, job: Job, now: float) -> None:
        """Queues the job. Its `deliver` is called once, from here or from a later `release`."""
        candidates, limits = self.candidates(job.constraint), self._limits
        held = self.placer.occupancy.match(job.prompt.chain, job.prompt.scale).held
        job.arrived_at, job.work = now, max(1, job.prompt.tokens - max(held.values(), default=0))
        # Short prefills go first, and a long one is overtaken only for a bounded time.
        overtaken_s = _OVERTAKEN_FOR * job.work / candidates[0].prefill_rate if candidates else 0
        job.due_at = now + min(overtaken_s, (limits.max_wait_s or float("inf")) / 4)
        if not self.queue:
            self._batch_tokens = 0
        self.queue.add(job)
        # Only a full queue needs a pass now. Otherwise one pass serves a whole burst of arrivals.
        if len(self.queue) in (1, limits.max_requests + 1):
            self.release(now)
        else:
            self.placer.on_room()
        if len(self.queue) > limits.max_requests:
            self._shed(self.queue.least_deserving(), "queue_full", now)

    def withdraw(self, job: Job) -> None:
        if job.waiting:
            self.queue.remove(job)

    def place(
        self, job: Job, candidates: Sequence[Replica], now: float, need: Need | None = None
    ) -> Lease:
        """Places the job whatever the load. A retry comes straight here."""
        choice, held = self.placer.choose(job.prompt, candidates)
        if job.preferred and job.preferred in candidates:
            choice = Choice(job.preferred, job.preferred_reason)
            held = self.placer.match(job.prompt).held.get(job.preferred, 0)
        elif need and choice.reason in _COLD and not self.gate.has_room(choice.replica, need, now):
            # Its turn has come because some replica has room, and nothing ties it to this one.
            with_room = [r for r in candidates if self.gate.has_room(r, need, now)]
            other, other_held = self.placer.choose(job.prompt, with_room or candidates)
            # Room can also mean that no limit is known, which must not draw the whole queue.
            is_crowded = other.replica.requests > _CROWDED * choice.replica.requests + _FEW
            if not is_crowded or job.flow.is_outranked:
                choice, held = other, other_held
        if job.is_pinned:
            choice = Choice(choice.replica, "pinned")
        return self.placer.book(job.prompt, choice, held, now, job.indexed, job.shows_first_token)

    def release(self, now: float) -> None:
        """Call whenever load may have fallen, and every few milliseconds while jobs wait."""
        self.placer.advance(now)
        queue, max_wait_s = self.queue, self._limits.max_wait_s
        while queue and max_wait_s and now - queue.oldest().arrived_at > max_wait_s:
            self._shed(queue.oldest(), "queue_timeout", now)
        queue.mark_late(now - self._limits.late_after_s)
        with_room: dict[Need, set[Replica]] = {}
        answers = 0
        for lane in queue.turns():
            job, is_overloaded = lane.next_job(now, max_wait_s)
            answer: Answer | None
            try:
                answer = self._answer(lane, job, is_overloaded, with_room, now)
            except Exception as fault:  # noqa: BLE001 - left in the queue, it would fail every pass
                answer = fault
            if answer is not None:
                self.deliver(job, answer)
                if (answers := answers + 1) == _ANSWERS_PER_PASS:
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

    def _answer(
        self,
        lane: Lane,
        job: Job,
        is_overloaded: bool,
        with_room: dict[Need, set[Replica]],
        now: float,
    ) -> Answer | None:
        """None if the job has to wait on. `with_room` spares each lane a look at every replica."""
        candidates, has_room = self.candidates(job.constraint), self.gate.has_room
        if not candidates:
            return None if self._outlasts(lane, now) else "no_replica"
        lane.stranded_at = None
        self._watch_for_batch(job, len(lane) / len(candidates), is_overloaded, now)
        # The gate does not ask whose request it is, so tenants of one class share its answers.
        need = Need(job.flow._replace(tenant="", weight=1), self._batch_tokens)
        if need not in with_room:
            with_room[need] = {r for r in self.placer.replicas.values() if has_room(r, need, now)}
        if not with_room[need] or with_room[need].isdisjoint(candidates):
            return None
        lease = self.place(job, candidates, now, need)
        for other_need, replicas in with_room.items():
            if not has_room(lease.replica, other_need, now):
                replicas.discard(lease.replica)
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
        elif job.is_late or each >= _BATCH_EACH:
            self._batch_tokens = max(self._batch_tokens, 1 << job.work.bit_length())

    def _outlasts(self, lane: Lane, now: float) -> bool:
        if lane.stranded_at is None:
            lane.stranded_at = now
        return now - lane.stranded_at < STRANDED_FOR_S and self._may_return(lane.constraint)

    def _shed(self, job: Job, refusal: Refusal, now: float) -> None:
        self.queue.lane_of(job).overload.note_refused(now)
        self.deliver(job, refusal)
