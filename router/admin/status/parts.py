"""The parts of a router that the page and the gauges read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from router.admin.scaling import Scaling
from router.config.settings import Settings
from router.decision.decider import Decider
from router.fleet.discovery.kubernetes import Discovery
from router.fleet.fleet import Fleet
from router.hints.sharing import Sharing
from router.routing.scheduler import Scheduler
from router.telemetry.usage_log import UsageLog
from router.tenancy.watcher import Snapshot


class _Edits(Protocol):
    snapshot: Snapshot

    @property
    def problem(self) -> str: ...


@dataclass(frozen=True)
class Parts:
    settings: Settings
    fleet: Fleet
    decider: Decider
    scheduler: Scheduler
    scaling: Scaling
    sharing: Sharing | None
    watches: list[Discovery]
    usage_log: UsageLog | None
    edits: _Edits
    why_unready: Callable[[], str]

    @property
    def redis(self) -> str:
        return "off" if self.sharing is None else "up" if self.sharing.is_up else "away"
