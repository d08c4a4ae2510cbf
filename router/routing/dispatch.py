"""Decides when a request is placed: at once, or from the queue when a replica has room."""

from collections.abc import Sequence
from dataclasses import dataclass

from router.routing.constraint import Candidates
from router.routing.placement import ANSWER_TOKENS, Lease, Placer
from router.routing.policies import Choice
from router.routing.queue import Answer, FairQueue, Job, Refusal
from router.routing.replica import Replica

# One engine step's budget. A shorter backlog would leave steps half empty.
_MIN_BACKLOG_TOKENS = 2048
_COLD = ("ring", "least_load", "no_prefix")
_OVERTAKEN_FOR = 4  # times a request's own prefill time


@dataclass(frozen=True)
class QueueLimits:
    max_requests: int = 4096  # 0 sends every request on at once
    max_wait_s: float = 60.0
    late_after_s: float = 1.0
    backlog_s: float = 0.1


class Dispatcher:
    def __init__(self, placer: Placer, limits: QueueLimits, candidates: Candidates) -> None:
        self.placer = placer
        self.candidates = candidates
        self.queue = FairQueue()
        self._limits = limits

    def submit(self, job: Job, now: float) -> Lease | None:
        """A lease, or None if the job must `wait`."""
        self.placer.advance(now)
        candidates = self.candidates(job.constraint)
        if self._limits.max_requests and (self.queue or not self._has_room(candidates)):
            return None
        return self.place(job, candidates, now)

    def wait(self, job: Job, now: float) -> None:
        """Queues the job. Its `deliver` is called once, perhaps before this returns."""
        candidates = self.candidates(job.constraint)
        if not candidates:
            assert job.deliver
            job.deliver("no_replica")
            return
        _, held = self.placer.choose(job.prompt, candidates)
        job.arrived_at, job.work = now, max(1, job.prompt.tokens - held)
        # Short prefills go first, and a long one is overtaken only for a bounded time.
        job.due_at = now + _OVERTAKEN_FOR * job.work / candidates[0].prefill_rate
        self.queue.add(job)
        self.release(now)
        if len(self.queue) > self._limits.max_requests:
            self._refuse(self.queue.least_deserving(), "queue_full")

    def withdraw(self, job: Job) -> None:
        if job.waiting:
            self.queue.remove(job)

    def place(self, job: Job, candidates: Sequence[Replica], now: float) -> Lease:
        """Places the job whatever the load. A retry comes straight here."""
        tokens = job.prompt.tokens
        fitting = [r for r in candidates if tokens <= (r.max_prompt_tokens or tokens)] or candidates
        choice, held = self.placer.choose(job.prompt, fitting)
        if job.waiting and choice.reason in _COLD and self.is_saturated(choice.replica):
            # Its turn has come because some replica has room, and nothing ties it to this one.
            # Guesses count here, or that replica could be given the whole queue.
            with_room = [r for r in fitting if not r.engine_waiting and r.prefill <= self._room(r)]
            choice, held = self.placer.choose(job.prompt, with_room or fitting)
        if job.preferred and job.preferred in fitting:
            choice = Choice(job.preferred, job.preferred_reason)
            held = self.placer.occupancy.match(job.prompt.chain).held.get(job.preferred, 0)
        if job.is_pinned:
            choice = Choice(choice.replica, "pinned")
        guess_at = None if job.shows_first_token else now
        return self.placer.book(job.prompt, choice, held, indexed=job.indexed, guess_at=guess_at)

    def release(self, now: float) -> None:
        """Call whenever load may have fallen, and every few milliseconds while jobs wait."""
        self.placer.advance(now)
        queue = self.queue
        while queue and now - queue.oldest().arrived_at > self._limits.max_wait_s:
            self._refuse(queue.oldest(), "queue_timeout")
        queue.mark_late(now - self._limits.late_after_s)
        while queue and self._release_one(now):
            pass

    def refuse_all(self, refusal: Refusal) -> None:
        while self.queue:
            self._refuse(self.queue.oldest(), refusal)

    def _release_one(self, now: float) -> bool:
        for _, jobs in self.queue.lanes():
            job = next(jobs)
            answer: Answer | None
            try:
                answer = self._answer(job, now)
            except Exception as fault:  # noqa: BLE001 - left in the queue, it would fail every pass
                answer = fault
            if answer is not None:
                served = answer.prefill + ANSWER_TOKENS if isinstance(answer, Lease) else 0
                self.queue.remove(job, served)
                assert job.deliver
                job.deliver(answer)
                return True
        return False

    def _answer(self, job: Job, now: float) -> Answer | None:
        """None if the job has to wait on."""
        candidates = self.candidates(job.constraint)
        if not candidates:
            return "no_replica"
        return self.place(job, candidates, now) if self._has_room(candidates) else None

    def _has_room(self, replicas: Sequence[Replica]) -> bool:
        return not all(map(self.is_saturated, replicas))

    def is_saturated(self, replica: Replica) -> bool:
        # A guess that is too slow would cap throughput, so it counts only if the engine agrees.
        backlog = replica.prefill - (0 if replica.engine_had_queue else replica.guessed_prefill)
        return replica.engine_waiting > 0 or backlog > self._room(replica)

    def _room(self, replica: Replica) -> float:
        return max(_MIN_BACKLOG_TOKENS, self._limits.backlog_s * replica.prefill_rate)

    def _refuse(self, job: Job, refusal: Refusal) -> None:
        self.queue.remove(job)
        assert job.deliver
        job.deliver(refusal)
