"""The one line in which requests wait: by priority, then by fair share, then by due time."""

import heapq
import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import count
from operator import attrgetter
from typing import Literal, TypeVar

from router.routing.constraint import Constraint
from router.routing.job import Flow, Job, Wait
from router.routing.overload import Overload
from router.routing.placement import Lease

Refusal = Literal["queue_full", "queue_timeout", "no_replica", "shutting_down"]
Answer = Lease | Refusal | Literal["ready"] | Exception  # the last is raised in the request's task

BURST_TOKENS = 16_384  # the credit that a tenant earns by being idle

_Key = TypeVar("_Key")
_due_at = attrgetter("due_at")


class Lane:
    """One flow's jobs that have the same constraint and reason to wait, by due time."""

    __slots__ = ("constraint", "jobs", "overload", "waits_for")

    def __init__(self, constraint: Constraint, waits_for: Wait) -> None:
        self.constraint, self.waits_for = constraint, waits_for
        self.jobs: list[Job] = []
        self.overload = Overload()

    @property
    def due_at(self) -> float:
        return self.jobs[0].due_at

    def next_job(self, now: float, late_after_s: float) -> Job:
        """Under lasting overload, first come first served makes every request late. So late jobs
        then give way to those that can still be on time."""
        jobs = self.jobs
        if self.waits_for == "saturated" and self.overload.holds(
            now, len(jobs), now - jobs[0].arrived_at, jobs[0].max_wait_s
        ):
            since = now - late_after_s
            later = jobs[bisect_left(jobs, since, key=_due_at) :]  # none is due before it arrives
            return next((job for job in later if job.arrived_at >= since), jobs[0])
        return jobs[0]


class FairQueue:
    def __init__(self) -> None:
        self.jobs: dict[Job, None] = {}
        self.tokens = 0  # uncached
        # Both by reason and model: each flow's jobs, and the tokens of all their prompts.
        self.flows: dict[tuple[Wait, str], Counter[Flow]] = {}
        self.prompt_tokens: Counter[tuple[Wait, str]] = Counter()
        self.served: dict[int, float] = {}  # weighted tokens, per tenant
        self.clock = 0.0  # the same measure, for the last tenant served
        self.just_served: set[int] = set()  # tenants of which peers have yet to hear
        self._lanes: dict[Flow, dict[tuple[Constraint, Wait | None], Lane]] = {}
        self._sizes: Counter[Flow] = Counter()
        self._expiries: list[tuple[float, int, Job]] = []
        self._order = count()

    def __len__(self) -> int:
        return len(self.jobs)

    def waiting_for(self, reason: Wait) -> int:
        return sum(flows.total() for key, flows in self.flows.items() if key[0] == reason)

    def rank(self, flow: Flow) -> tuple[int, float]:
        """Lowest first."""
        return flow.priority, self.served.get(flow.key, 0)

    def lane_of(self, job: Job) -> Lane:
        return self._lanes[job.flow][job.constraint, job.waits_for]

    def add(self, job: Job, reason: Wait, model: str, now: float) -> None:
        flow, key = job.flow, (job.constraint, reason)
        lanes = self._lanes.setdefault(flow, {})
        if key not in lanes:
            lanes[key] = Lane(*key)
            self.served[flow.key] = max(self.served.get(flow.key, 0), self.clock - BURST_TOKENS)
        insort(lanes[key].jobs, job, key=_due_at)
        self.jobs[job], job.waits_for, job.model, job.since = None, reason, model, now
        self._count(job, reason, 1)
        if job.expires_at < math.inf:
            heapq.heappush(self._expiries, (job.expires_at, next(self._order), job))

    def remove(self, job: Job, now: float, served_tokens: int = 0) -> None:
        lane, flow = self.lane_of(job), job.flow
        lane.jobs.remove(job)
        if not lane.jobs:
            del self._lanes[flow][job.constraint, job.waits_for]
            if not self._lanes[flow]:
                del self._lanes[flow]
        del self.jobs[job]
        self._count(job, lane.waits_for, -1)
        if job.waits_for == "no_room":
            job.held_s = (job.held_s or 0) + now - job.since
        else:
            job.queued_s = (job.queued_s or 0) + now - job.since
        job.waits_for = None
        if len(self._expiries) > 2 * len(self.jobs):
            self._expiries = sorted(entry for entry in self._expiries if _is_current(*entry))
        if served_tokens:
            lane.overload.note_served()
            self.clock = max(self.clock, self.served[flow.key])
            self.served[flow.key] += served_tokens / flow.weight
            self.just_served.add(flow.key)

    def catch_up(self, served: Mapping[int, float], clock: float) -> None:
        """Takes a peer's counts where they are ahead of ours."""
        self.clock = max(self.clock, clock)
        for tenant, tokens in served.items():
            self.served[tenant] = max(self.served.get(tenant, 0), tokens)

    def pop_expired(self, now: float) -> Job | None:
        """A job whose time to wait is up. The caller must take it out of the line."""
        while self._expiries and self._expiries[0][0] <= now:
            if _is_current(*(entry := heapq.heappop(self._expiries))):
                return entry[2]
        return None

    def turns(self) -> Iterator[Lane]:
        """The most deserving lane, again and again. One that gives up no job is not offered again."""
        flows = [(self.rank(flow), flow) for flow in self._lanes]
        heapq.heapify(flows)
        left: dict[Flow, list[Lane]] = {}  # each flow's lanes, with the one that is due first last
        while flows:
            flow = heapq.heappop(flows)[1]
            if flow not in left:
                left[flow] = sorted(self._lanes.get(flow, {}).values(), key=_due_at, reverse=True)
            lanes = left[flow]
            while lanes:
                lane = lanes.pop()
                if before := len(lane.jobs):
                    yield lane
                if len(lane.jobs) < before:
                    if lane.jobs:
                        insort(lanes, lane, key=lambda other: -other.due_at)
                    heapq.heappush(flows, (self.rank(flow), flow))
                    break

    def least_deserving(self, late_before: float) -> Job:
        """The job to refuse when the line is full: from the lowest class's most crowded tenant."""
        flow = max(self._sizes, key=lambda flow: (flow.priority, self._sizes[flow] / flow.weight))
        jobs = max((lane.jobs for lane in reversed(self._lanes[flow].values())), key=len)
        is_late = jobs[0].waits_for == "saturated" and jobs[0].arrived_at < late_before
        return jobs[0] if is_late else jobs[-1]

    def _count(self, job: Job, reason: Wait, change: int) -> None:
        _tally(self._sizes, job.flow, change)
        key = reason, job.model
        _tally(self.flows.setdefault(key, Counter()), job.flow, change)
        if not self.flows[key]:
            del self.flows[key]
        _tally(self.prompt_tokens, key, change * job.prompt.tokens)
        self.tokens += change * job.work


def _is_current(expires_at: float, order: int, job: Job) -> bool:
    return job.waits_for is not None and job.expires_at == expires_at


def _tally(counter: Counter[_Key], key: _Key, change: int) -> None:
    counter[key] += change
    if not counter[key]:
        del counter[key]
