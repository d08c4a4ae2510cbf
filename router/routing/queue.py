"""The order in which waiting requests leave: by priority, then fair share, then due time."""

import heapq
from bisect import insort
from collections import Counter
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Literal, NamedTuple, TypeVar

import msgspec

from router.prompt.chain import Prompt
from router.routing.constraint import Constraint
from router.routing.overload import Overload
from router.routing.placement import Lease
from router.routing.policies import Reason
from router.routing.replica import Replica

Refusal = Literal["queue_full", "queue_timeout", "no_replica", "shutting_down"]
Answer = Lease | Refusal | Exception  # the last is raised in the request's own task

# Under overload, a late request still gets one turn after this many fresh ones, so none starves.
_LATE_TURN = 20
_BURST_TOKENS = 16_384
_LOWEST_CLASS = 1

_Key = TypeVar("_Key")
_due_at = attrgetter("due_at")


class Flow(NamedTuple):
    """A tenant's place in the queue."""

    tenant: str = ""
    weight: float = 1.0
    priority: int = 0  # lower goes first
    has_rivals: bool = False  # other tenants are configured
    is_outranked: bool = False  # some of them are of a higher class


class Job(msgspec.Struct, eq=False):
    prompt: Prompt
    constraint: Constraint = Constraint()
    flow: Flow = Flow()
    indexed: bool = True
    shows_first_token: bool = True
    is_pinned: bool = False  # it refers to a response that one replica has stored
    uses_adapter: bool = False
    most_steps: int = 0  # that its answer can take; 0 if it has no limit
    preferred: Replica | None = None  # overrules the policy, for as long as it is a candidate
    preferred_reason: Reason = "warm"
    # Set for a job that has to wait.
    deliver: Callable[[Answer], None] | None = None
    arrived_at: float = 0.0
    work: int = 0  # uncached tokens; at least 1
    due_at: float = 0.0
    waiting: bool = False
    is_late: bool = False


class Lane:
    """One flow's jobs for one constraint. Either all of them have a replica, or none has."""

    __slots__ = ("constraint", "flow", "fresh", "fresh_turns", "late", "overload",
                 "stranded_at")  # fmt: skip

    def __init__(self, flow: Flow, constraint: Constraint) -> None:
        self.flow, self.constraint = flow, constraint
        self.fresh: list[Job] = []  # both by due time
        self.late: list[Job] = []
        self.fresh_turns = 0  # since a late job was served
        self.overload = Overload()
        self.stranded_at: float | None = None  # since when no replica has met the constraint

    def __len__(self) -> int:
        return len(self.fresh) + len(self.late)

    @property
    def due_at(self) -> float:
        return (self.late or self.fresh)[0].due_at

    def next_job(self, now: float, max_wait_s: float | None) -> tuple[Job, bool]:
        """The job whose turn it is, and whether the lane is overloaded.

        Under lasting overload, first come first served makes every request late. So a late job
        then gives way to those that can still be on time.
        """
        fresh, late = self.fresh, self.late
        oldest_s = now - (late or fresh)[0].arrived_at
        is_overloaded = self.overload.holds(now, len(self), oldest_s, max_wait_s)
        if not (fresh and late):
            return (fresh or late)[0], is_overloaded
        if is_overloaded:
            return (late if self.fresh_turns >= _LATE_TURN else fresh)[0], True
        return min(late[0], fresh[0], key=_due_at), False


class FairQueue:
    def __init__(self) -> None:
        self._lanes: dict[Flow, dict[Constraint, Lane]] = {}
        self.jobs: dict[Job, None] = {}  # oldest first
        self._fresh: dict[Job, None] = {}
        self._served: dict[str, float] = {}  # weighted tokens, per tenant
        self._clock = 0.0  # the same measure, for the last tenant served
        self._classes: Counter[tuple[str, int]] = Counter()  # lanes of rivals, by model and class
        self.constraints: Counter[Constraint] = Counter()  # the lanes that have each
        self._sizes: Counter[Flow] = Counter()
        self.tokens = 0

    def __len__(self) -> int:
        return len(self.jobs)

    def oldest(self) -> Job:
        return next(iter(self.jobs))

    def lane_of(self, job: Job) -> Lane:
        return self._lanes[job.flow][job.constraint]

    def add(self, job: Job) -> None:
        flow, constraint = job.flow, job.constraint
        lanes = self._lanes.setdefault(flow, {})
        if constraint not in lanes:
            lanes[constraint] = Lane(flow, constraint)
            self._count(lanes[constraint], 1)
            # Time spent idle earns credit for a short burst, and no more.
            floor = self._clock - _BURST_TOKENS
            self._served[flow.tenant] = max(self._served.get(flow.tenant, 0), floor)
        insort(lanes[constraint].fresh, job, key=_due_at)
        self.jobs[job] = self._fresh[job] = None
        _tally(self._sizes, flow, 1)
        self.tokens += job.work
        job.waiting, job.is_late = True, False

    def remove(self, job: Job, served_tokens: int = 0) -> None:
        lane = self.lane_of(job)
        (lane.late if job.is_late else lane.fresh).remove(job)
        if not lane:
            del self._lanes[job.flow][job.constraint]
            self._count(lane, -1)
            if not self._lanes[job.flow]:
                del self._lanes[job.flow]
        del self.jobs[job]
        self._fresh.pop(job, None)
        _tally(self._sizes, job.flow, -1)
        self.tokens -= job.work
        job.waiting = False
        if served_tokens:
            lane.fresh_turns = lane.fresh_turns + 1 if lane.late and not job.is_late else 0
            lane.overload.note_served()
            self._clock = max(self._clock, self._served[job.flow.tenant])
            self._served[job.flow.tenant] += served_tokens / job.flow.weight

    def mark_late(self, arrived_before: float) -> None:
        while self._fresh and (job := next(iter(self._fresh))).arrived_at < arrived_before:
            del self._fresh[job]
            lane = self.lane_of(job)
            lane.fresh.remove(job)
            insort(lane.late, job, key=_due_at)
            job.is_late = True

    def turns(self) -> Iterator[Lane]:
        """The most deserving lane, again and again. One that gives up no job is not offered again."""
        served = self._served
        flows = [(flow.priority, served[flow.tenant], flow) for flow in self._lanes]
        heapq.heapify(flows)
        left: dict[Flow, list[Lane]] = {}  # each flow's lanes, with the one that is due first last
        while flows:
            flow = heapq.heappop(flows)[2]
            if flow not in left:
                left[flow] = sorted(self._lanes.get(flow, {}).values(), key=_due_at, reverse=True)
            lanes = left[flow]
            while lanes:
                lane = lanes.pop()
                if before := len(lane):
                    yield lane
                if len(lane) < before:
                    if lane:
                        insort(lanes, lane, key=lambda other: -other.due_at)
                    heapq.heappush(flows, (flow.priority, served[flow.tenant], flow))
                    break

    def highest_classes(self) -> dict[str, int]:
        """The highest class that waits for each model, among tenants that others could yield to."""
        highest: dict[str, int] = {}
        for model, priority in self._classes:
            highest[model] = min(priority, highest.get(model, priority))
        return highest

    def least_deserving(self) -> Job:
        """The job to refuse when the queue is full: from the lowest class's most crowded tenant."""
        flow = max(self._sizes, key=lambda flow: (flow.priority, self._sizes[flow] / flow.weight))
        lane = max(self._lanes[flow].values(), key=len)
        return lane.late[0] if lane.late else lane.fresh[-1]

    def _count(self, lane: Lane, change: int) -> None:
        _tally(self.constraints, lane.constraint, change)
        if lane.flow.has_rivals and lane.flow.priority < _LOWEST_CLASS:
            _tally(self._classes, (lane.constraint.model, lane.flow.priority), change)


def _tally(counter: Counter[_Key], key: _Key, change: int) -> None:
    counter[key] += change
    if not counter[key]:
        del counter[key]
