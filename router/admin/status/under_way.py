"""The requests that have not ended. A saturated fleet ends few, so they are where its trouble shows."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from router.admin.status.parts import Parts
from router.routing.job import Wait
from router.telemetry.record import Record
from router.telemetry.series import in_parts

# A wait needs a person after this long: in the router, and for a first token.
LONG_QUEUE_S, SLOW_START_S = 2.0, 10.0

# Only a stream shows its first token, so any other request at a replica is `answering`.
Stage = Wait | Literal["first_token", "reading", "answering"]

# The page's word for each stage, in the order in which it lists them.
STATES: dict[Stage, str] = {
    "no_replica": "queued",
    "saturated": "queued",
    "no_room": "held",
    "first_token": "waiting",
    "reading": "arriving",
    "answering": "running",
}
IN_ROUTER: tuple[Stage, ...] = ("no_replica", "saturated", "no_room")


def stage_of(record: Record, parts: Parts) -> Stage:
    if record.first_token_s is not None:
        return "answering"
    job = parts.decider.waiting.jobs.get(id(record))
    if job and job.waits_for:
        return job.waits_for
    if not record.replica:
        return "reading"
    return "first_token" if record.is_stream else "answering"


@dataclass
class Waiters:
    """Requests that wait for one reason, and one model."""

    longest_s: float = 0.0
    tenants: Counter[str] = field(default_factory=Counter)
    replicas: Counter[str] = field(default_factory=Counter)

    def __len__(self) -> int:
        return self.tenants.total()

    def add(self, record: Record, waited_s: float) -> None:
        self.tenants[record.tenant] += 1
        self.replicas[record.replica] += 1
        self.longest_s = max(self.longest_s, waited_s)


class Census:
    """A count of the requests under way at one moment."""

    def __init__(self) -> None:
        self.states: Counter[str] = Counter()
        self.longest_s: defaultdict[str, float] = defaultdict(float)  # by state
        self.by_tenant: Counter[str] = Counter()
        self.waiting_by_tenant: Counter[str] = Counter()
        # By stage and model. Of those at a replica, only the slow ones are here.
        self.waiters: defaultdict[tuple[Stage, str], Waiters] = defaultdict(Waiters)
        self.tokenless_s: list[float] = []  # the age of each stream that has no token yet

    def take(self, parts: Parts, now: float) -> Iterator[bytes]:
        """Yields where the loop should turn."""
        for some in in_parts(parts.decider.reporter.under_way.values()):
            for record in some:
                self._add(record, stage_of(record, parts), now - record.started_at)
            yield b""

    def _add(self, record: Record, stage: Stage, age_s: float) -> None:
        state = STATES[stage]
        self.states[state] += 1
        self.by_tenant[record.tenant] += 1
        if age_s > self.longest_s[state]:
            self.longest_s[state] = age_s
        if stage in ("reading", "answering"):
            return
        self.waiting_by_tenant[record.tenant] += 1
        if record.is_stream:
            self.tokenless_s.append(age_s)
        if stage != "first_token":
            self.waiters[stage, record.model].add(record, age_s)
        elif (sent_s := age_s - (record.hold_s or 0) - (record.queue_s or 0)) >= SLOW_START_S:
            self.waiters[stage, record.model].add(record, sent_s)
