"""The parts of a router that the page reads."""

from typing import Protocol

from router.config.settings import Settings
from router.decision.decider import Decider
from router.fleet.fleet import Fleet
from router.fleet.kubernetes import Discovery
from router.hints.sharing import Sharing
from router.routing.dispatch import Dispatcher
from router.telemetry.usage_log import UsageLog


class _Troubled(Protocol):
    @property
    def problem(self) -> str: ...


class Parts(Protocol):
    settings: Settings
    fleet: Fleet
    decider: Decider
    dispatcher: Dispatcher
    sharing: Sharing | None
    watches: list[Discovery]
    usage_log: UsageLog | None

    @property
    def edits(self) -> _Troubled: ...

    def why_unready(self) -> str: ...
