"""Decides where each request goes, and whether it waits first. docs/routing.md has the whole rule.

It has no I/O and no clock. The router and the simulator both drive it in the same way: `submit`
each request, `tick` while any waits, `observe` each scrape, and close each lease.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Protocol

from router.routing import admission
from router.routing.constraint import Constraint
from router.routing.engine_stats import (
    EngineReport,
    EngineStats,
    compare_speeds,
    guess_unknown_senders,
)
from router.routing.job import Job, Wait
from router.routing.occupancy import Match
from router.routing.peer_lines import PeerLines
from router.routing.placement import ANSWER_TOKENS, Lease, Placer
from router.routing.protection import SHORT
from router.routing.queue import Answer, FairQueue, Refusal
from router.routing.replica import Replica

STRANDED_FOR_S = 60.0  # how long waiting requests outlast the loss of their last replica

_OVERTAKEN_FOR = 4  # times a request's own prefill time
_SHORT_OF_TYPICAL = 0.6
_ANSWERS_PER_TICK = 16  # more would hold up the streams
_SATURATED_TICK_S, _TICK_S = 0.01, 0.1
_LEARN_EVERY_S = 1.0
_CONTENDED_ABOVE, _CONTENDED_FOR_S = 1.0, 60.0  # a pressure, and the time after it was last passed


@dataclass(frozen=True)
class QueueLimits:
    max_requests: int | None = None  # 0 sends every request on at once
    max_wait_s: float | None = None
    late_after_s: float = 1.0
    backlog_s: float = 0.1
    wait_for_replica_s: float = 0.0


class Pool(Protocol):
    def candidates(self, constraint: Constraint) -> Sequence[Replica]:
        """The replicas that meet the constraint now. The caller must not change the list."""

    def may_return(self, constraint: Constraint) -> bool:
        """Whether a replica that is out of service would meet it."""

    def ask_for_report(self, replica: Replica) -> None:
        """Has the replica scraped ahead of time."""


class Scheduler:
    def __init__(self, placer: Placer, pool: Pool, limits: QueueLimits) -> None:
        self.placer, self.queue = placer, FairQueue()
        self.peer_lines = PeerLines(self.queue)
        self.may_hold = placer.follows_caches and limits.max_requests != 0
        # By model: its protected tokens and the prompts that wait for room, over its caches' size.
        self.pressure: dict[str, float] = {}
        self._pool, self._limits = pool, limits
        self._engines: dict[Replica, EngineStats] = {}
        self._learnt_at = -math.inf
        self._contended_until: dict[str, float] = {}

    @property
    def highest_pressure(self) -> float:
        return max(self.pressure.values(), default=0)

    @property
    def tick_s(self) -> float:
        """The longest that the caller should leave between ticks while any job waits."""
        is_saturated = any(reason == "saturated" for reason, _ in self.queue.flows)
        return _SATURATED_TICK_S if is_saturated else _TICK_S

    def waiting(self, model: str) -> int:
        """The model's requests that wait for room or their turn, on any router."""
        keys: list[tuple[Wait, str]] = [("no_room", model), ("saturated", model)]
        own = sum(self.queue.flows[key].total() for key in keys if key in self.queue.flows)
        return own + sum(self.peer_lines.requests(key) for key in keys)

    def could_hold(self, job: Job) -> bool:
        """False for most requests, whose callers need not then work out `max_hold_s`."""
        return self.may_hold and job.prompt.tokens > SHORT * self.placer.least_cache_tokens

    def stats_of(self, replica: Replica) -> EngineStats:
        return self._engines.get(replica) or EngineStats(replica)

    def submit(self, job: Job, now: float) -> Answer | None:
        """None if the job waits. The caller then sets its `deliver`, which is called once."""
        self.placer.advance(now)
        job.arrived_at, job.max_wait_s = now, job.max_wait_s or self._limits.max_wait_s
        if job.is_rollout and not self.queue.jobs:
            self._note_new_batch(job)
        found = self._attempt(job, now)
        if isinstance(found, Lease):
            return found
        most = self._limits.max_requests or math.inf
        answers: list[Answer] = []
        job.deliver = answers.append
        self._enqueue(job, found, now)
        if len(self.queue) > most:
            self.tick(now)  # nobody is refused before a look for room
        while len(self.queue) > most:
            self._give_up(self.queue.least_deserving(now - self._limits.late_after_s), now, True)
        self.placer.on_change()
        return answers[0] if answers else None

    def tick(self, now: float) -> None:
        """Lets waiting jobs go on. Call it after each `on_change` of the placer too."""
        self.placer.advance(now)
        queue, limits = self.queue, self._limits
        while job := queue.pop_expired(now):
            self._give_up(job, now, is_full=False)
        blocked: set[tuple[int, Wait]] = set()
        answers = 0
        for lane in queue.turns():
            # Nobody overtakes, and lanes that share their replicas share one look at them.
            key = id(self._pool.candidates(lane.constraint)), lane.waits_for
            if key in blocked and lane.waits_for != "no_replica":
                continue
            if not self._advance(lane.next_job(now, limits.late_after_s), now):
                blocked.add(key)
            elif (answers := answers + 1) == _ANSWERS_PER_TICK:
                self.placer.on_change()
                return

    def observe(
        self, replica: Replica, report: EngineReport | None, booked: int, now: float
    ) -> None:
        """`report` is None if the scrape failed. `booked` is the replica's when the scrape began."""
        if replica not in self._engines:
            self._engines[replica] = EngineStats(replica)
        self._engines[replica].observe(report, booked, now)
        if report and report.hit_tokens is not None:
            waiting = int(report.waiting + report.deferred)
            self.placer.judge_by_counter(replica, report.hit_tokens, waiting)
        if now >= self._learnt_at + _LEARN_EVERY_S:
            self._learnt_at = now
            self._learn(now)
        self.placer.on_change()

    def place(
        self, job: Job, candidates: Sequence[Replica], now: float, match: Match | None = None
    ) -> Lease:
        """Places the job whatever the load. A retry comes straight here."""
        match = match or self.placer.match(job.prompt)
        lease = self.placer.book(job, self.placer.policy(job.prompt, match, candidates), now)
        lease.deepest = max(match.held.values(), default=0)
        if job.is_pinned:
            lease.reason = "pinned"
        return lease

    def deliver(self, job: Job, answer: Answer, now: float) -> None:
        """Takes a waiting job out of the line, with this answer."""
        served_tokens = answer.prefill + ANSWER_TOKENS if isinstance(answer, Lease) else 0
        self.queue.remove(job, now, served_tokens)
        assert job.deliver
        job.deliver(answer)

    def stop_holding(self, now: float) -> None:
        self.may_hold = False
        for job in [job for job in self.queue.jobs if job.waits_for == "no_room"]:
            self._give_up(job, now, is_full=False)

    def _note_new_batch(self, job: Job) -> None:
        """A new rollout on an idle fleet begins a batch, so the last batch's histories are over."""
        able, protection = self._pool.candidates(job.constraint), self.placer.protection
        is_idle = able and not any(replica.requests for replica in able)
        if is_idle and not protection.pauses[able[0].model].is_next_turn(job.prompt.chain):
            for replica in able:
                protection.release_idle(replica)

    def _attempt(self, job: Job, now: float) -> Lease | Wait:
        if job.is_ready or not (able := self._pool.candidates(job.constraint)):
            return "no_replica"
        match, candidates, limits = self.placer.match(job.prompt), able, self._limits
        is_admitted = False
        if job.max_hold_s and self.may_hold and job.prompt.tokens > SHORT * able[0].cache_tokens:
            candidates = self._with_room(job, match, able)
            if not candidates and not self._is_never_held(job, able[0].model):
                return "no_room"
            is_admitted = bool(candidates) and job.indexed and self._is_contended(able[0].model)
            candidates = candidates or able
        if limits.max_requests != 0 and (job.flow.has_rivals or job.max_wait_s or job.is_rollout):
            candidates = self._unsaturated(job, match, candidates, is_admitted)
            if not candidates:
                return "saturated"
        lease = self.place(job, candidates, now, match)
        if job.waits_for == "no_room" or job.held_s is not None:
            lease.reason = "admitted" if job.max_hold_s else "overdue"
        elif len(candidates) < len(able):
            lease.note_passed_over(len(able) - len(candidates), match)
        return lease

    def _with_room(self, job: Job, match: Match, able: Sequence[Replica]) -> Sequence[Replica]:
        """Replicas with room are preferred. A job waits for one only while the caches are contended."""
        model, tokens, flow, held = able[0].model, job.prompt.tokens, job.flow, match.held
        pauses = self.placer.protection.pauses[model]
        if not (pauses.keep_s and job.indexed):
            return able
        if not self._is_contended(model):
            return admission.with_room(able, tokens, held, pauses.typical_tokens) or able
        waiting, peers = self.queue.flows.get(("no_room", model), ()), self.peer_lines
        if flow.has_rivals and (
            any(other.priority > flow.priority for other in waiting)
            or peers.have_lower_class(flow, "no_room", model)
        ):
            return admission.with_room(able, tokens, held, 0)
        is_new = job.waits_for != "no_room" and job.held_s is None
        if (waiting and is_new) or peers.outrank(flow, "no_room", model):
            # Only a prompt that is mostly cached may pass those that wait.
            able = [replica for replica in able if 2 * held.get(replica, 0) > tokens]
        return admission.with_room(able, tokens, held, pauses.typical_tokens)

    def _is_contended(self, model: str) -> bool:
        return self._contended_until.get(model, -math.inf) > self._learnt_at

    def _is_never_held(self, job: Job, model: str) -> bool:
        """A short conversation costs little, and a slow one has a person waiting."""
        pauses, prompt = self.placer.protection.pauses[model], job.prompt
        return job.waits_for != "no_room" and (
            prompt.tokens < _SHORT_OF_TYPICAL * pauses.typical_tokens
            or pauses.is_slow(prompt.chain, job.arrived_at)
        )

    def _unsaturated(
        self, job: Job, match: Match, able: Sequence[Replica], is_admitted: bool
    ) -> Sequence[Replica]:
        """If there are any, a saturated replica that holds more of the prompt is among them too."""
        model, backlog_s = able[0].model, self._limits.backlog_s
        if job.waits_for != "saturated" and ("saturated", model) in self.queue.flows:
            return ()
        gives_way = self.peer_lines.outrank(job.flow, "saturated", model)
        if is_admitted and not gives_way:
            return able  # it has room in a contended cache, and would lose its history by waiting
        free = [r for r in able if not admission.is_saturated(r, backlog_s, gives_way)]
        if not free:
            for replica in able:
                self._pool.ask_for_report(replica)
        elif len(free) < len(able):
            deepest = max(match.popular, *(match.held.get(replica, 0) for replica in free))
            free += [replica for replica in able if match.held.get(replica, 0) > deepest]
        return free

    def _advance(self, job: Job, now: float) -> bool:
        """Says whether the job has left its lane."""
        found: Answer | Wait
        try:
            found = "ready" if job.is_ready and job.is_ready() else self._attempt(job, now)
        except Exception as fault:  # noqa: BLE001 - left in the line, it would fail every tick
            found = fault
        if found == "no_replica" and not self._patience_s(job):
            self.deliver(job, "no_replica", now)
        elif found == job.waits_for:
            return False
        elif found == "no_replica" or found == "no_room" or found == "saturated":
            self.queue.remove(job, now)
            self._enqueue(job, found, now)
            self.placer.on_change()
        else:
            self.deliver(job, found, now)
        return True

    def _give_up(self, job: Job, now: float, is_full: bool) -> None:
        """For a job that can wait no longer. One that waits for room is never refused for that."""
        if job.waits_for == "no_room":
            job.max_hold_s = 0
            self._advance(job, now)
            return
        self.queue.lane_of(job).overload.note_refused(now)
        timeout: Refusal = "no_replica" if job.waits_for == "no_replica" else "queue_timeout"
        self.deliver(job, "queue_full" if is_full else timeout, now)

    def _patience_s(self, job: Job) -> float:
        """How long a job may wait for a replica. A stored response does not outlive its own."""
        limits, may_return = self._limits, self._pool.may_return(job.constraint)
        if job.is_ready:
            return limits.wait_for_replica_s - (job.queued_s or 0)
        stranded_s = may_return * min(STRANDED_FOR_S, job.max_wait_s or math.inf)
        return max(stranded_s, 0 if job.is_pinned else limits.wait_for_replica_s)

    def _enqueue(self, job: Job, reason: Wait, now: float) -> None:
        held = self.placer.match(job.prompt).held
        job.work = max(1, job.prompt.tokens - max(held.values(), default=0))
        if reason == "no_replica":
            job.due_at = job.expires_at = now + self._patience_s(job)
            self.queue.add(job, reason, job.constraint.model, now)
            return
        first = self._pool.candidates(job.constraint)[0]
        if reason == "no_room":
            job.expires_at = job.arrived_at + job.max_hold_s - _TICK_S
            job.due_at = job.expires_at - job.waited_s
        else:
            # Short prefills go first, and a long one is overtaken only for a bounded time.
            max_wait_s = job.max_wait_s or math.inf
            overtaken_s = min(_OVERTAKEN_FOR * job.work / first.prefill_rate, max_wait_s / 4)
            job.due_at = job.arrived_at - job.waited_s + overtaken_s
            job.expires_at = now + max_wait_s - (job.held_s or 0)
        self.queue.add(job, reason, first.model, now)

    def _learn(self, now: float) -> None:
        members, protection = self.placer.replicas, self.placer.protection
        self.placer.advance(now)
        protection.drop_orphans()
        self._engines = {r: e for r, e in self._engines.items() if members.get(r.name) is r}
        alike: defaultdict[tuple[str, bool], list[EngineStats]] = defaultdict(list)
        for replica in members.values():
            alike[replica.model, replica.is_prefiller].append(self.stats_of(replica))
        self.pressure = {}
        for (model, is_prefiller), engines in alike.items():
            compare_speeds(engines)
            replicas = [engine.replica for engine in engines]
            guess_unknown_senders(engines)
            if not is_prefiller and (capacity := sum(r.capacity_tokens for r in replicas)):
                protection.pauses[model].learn(median(engine.refill_s for engine in engines))
                key: tuple[Wait, str] = "no_room", model
                waiting = self.queue.prompt_tokens[key] + self.peer_lines.tokens(key)
                protected = sum(replica.protected_tokens for replica in replicas)
                self.pressure[model] = (protected + waiting) / capacity
                if self.pressure[model] > _CONTENDED_ABOVE:
                    self._contended_until[model] = now + _CONTENDED_FOR_S
