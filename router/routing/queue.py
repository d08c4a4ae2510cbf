"""The order in which waiting requests leave: by priority, then fair share, then lane order."""

from bisect import insort
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal, NamedTuple

from router.prompt.chain import Prompt
from router.routing.constraint import Constraint
from router.routing.placement import Lease
from router.routing.policies import Reason
from router.routing.replica import Replica

Refusal = Literal["queue_full", "queue_timeout", "no_replica", "shutting_down"]
Answer = Lease | Refusal | Exception  # the last if placing the job met a fault in the router

# A late request goes ahead of fresh ones on one turn in this many, so that none starves.
_LATE_TURN = 20
_BURST_TOKENS = 16_384


class Flow(NamedTuple):
    tenant: str = ""
    weight: float = 1.0
    priority: int = 0  # lower goes first


@dataclass(slots=True, eq=False)
class Job:
    prompt: Prompt
    constraint: Constraint = Constraint()  # noqa: RUF009 - immutable
    flow: Flow = field(default_factory=Flow)
    indexed: bool = True
    shows_first_token: bool = True
    is_pinned: bool = False  # it refers to a response that one replica has stored
    preferred: Replica | None = None  # overrules the policy, for as long as it is a candidate
    preferred_reason: Reason = "warm"
    # Set for a job that has to wait.
    deliver: Callable[[Answer], None] | None = None
    arrived_at: float = 0.0
    work: int = 0
    due_at: float = 0.0
    waiting: bool = False


@dataclass(slots=True, eq=False)
class _Lane:
    """One tenant's jobs for one constraint."""

    flow: Flow
    fresh: list[Job] = field(default_factory=list)  # by `due_at`
    late: dict[Job, None] = field(default_factory=dict)  # oldest first
    turns: int = 0

    def __len__(self) -> int:
        return len(self.fresh) + len(self.late)

    def __iter__(self) -> Iterator[Job]:
        if self.late and self.turns >= _LATE_TURN:
            yield next(iter(self.late))
        yield from self.fresh
        yield from self.late


class FairQueue:
    """Under lasting overload, first come first served makes every request late. So a job that is
    already late gives way to those that can still be on time."""

    def __init__(self) -> None:
        self._lanes: dict[tuple[Flow, Constraint], _Lane] = {}
        self._jobs: dict[Job, None] = {}  # oldest first
        self._fresh: dict[Job, None] = {}
        self._served: dict[str, float] = {}  # weighted tokens, per tenant
        self._clock = 0.0  # the same measure, for the last tenant served
        self.tokens = 0

    def __len__(self) -> int:
        return len(self._jobs)

    def oldest(self) -> Job:
        return next(iter(self._jobs))

    def add(self, job: Job) -> None:
        key = (job.flow, job.constraint)
        if key not in self._lanes:
            self._lanes[key] = _Lane(job.flow)
            # Time spent idle earns credit for a short burst, and no more.
            tenant = job.flow.tenant
            self._served[tenant] = max(self._served.get(tenant, 0), self._clock - _BURST_TOKENS)
        insort(self._lanes[key].fresh, job, key=attrgetter("due_at"))
        self._jobs[job] = self._fresh[job] = None
        self.tokens += job.work
        job.waiting = True

    def remove(self, job: Job, served_tokens: int = 0) -> None:
        key = (job.flow, job.constraint)
        lane = self._lanes[key]
        if job in lane.late:
            del lane.late[job]
            lane.turns = 0 if served_tokens else lane.turns
        else:
            lane.fresh.remove(job)
            del self._fresh[job]
            lane.turns += bool(served_tokens and lane.late)
        if not lane:
            del self._lanes[key]
        del self._jobs[job]
        self.tokens -= job.work
        job.waiting = False
        if served_tokens:
            self._clock = max(self._clock, self._served[job.flow.tenant])
            self._served[job.flow.tenant] += served_tokens / job.flow.weight

    def mark_late(self, arrived_before: float) -> None:
        while self._fresh and (job := next(iter(self._fresh))).arrived_at < arrived_before:
            del self._fresh[job]
            lane = self._lanes[job.flow, job.constraint]
            lane.fresh.remove(job)
            lane.late[job] = None

    def lanes(self) -> list[tuple[Constraint, Iterator[Job]]]:
        """Each lane's constraint and jobs, the most deserving lane first."""
        keys = sorted(self._lanes, key=lambda key: (key[0].priority, self._served[key[0].tenant]))
        return [(key[1], iter(self._lanes[key])) for key in keys]

    def least_deserving(self) -> Job:
        """The job to refuse when the queue is full: from the lowest class's most crowded lane."""
        lane = max(self._lanes.values(), key=lambda x: (x.flow.priority, len(x) / x.flow.weight))
        return next(iter(lane.late)) if lane.late else lane.fresh[-1]
