"""The requests that have not ended. Locust counts a request only when it ends, so a hang is silent."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from locust import events
from locust.runners import STATE_MISSING, MasterRunner

from router.lab.bench.client import Result

_LEAST_PATIENCE_S = 10


class Wait(NamedTuple):
    workload: str
    silent_s: float  # since it was sent, or since its last token
    has_token: bool


@dataclass(eq=False)
class Open:
    workload: str
    result: Result
    heard_at: float = field(default_factory=time.perf_counter)

    def wait(self) -> Wait:
        has_token = self.result.first_token_s is not None
        return Wait(self.workload, time.perf_counter() - self.heard_at, has_token)


_open: set[Open] = set()
_of_workers: dict[str, list[Wait]] = {}


@contextlib.contextmanager
def under_way(workload: str, result: Result) -> Iterator[Open]:
    _open.add(request := Open(workload, result))
    try:
        yield request
    finally:
        _open.discard(request)


def waits(environment: Any) -> list[Wait]:
    if not isinstance(runner := environment.runner, MasterRunner):
        return [request.wait() for request in _open]
    present = [w.id for w in runner.clients.values() if w.state != STATE_MISSING]
    return [wait for worker in present for wait in _of_workers.get(worker, ())]


def patience_s(environment: Any) -> float:
    """A request that has been silent for longer counts as hung."""
    return max(_LEAST_PATIENCE_S, 2 * environment.parsed_options.max_first_token_ms / 1000)


def hung(environment: Any) -> list[Wait]:
    return [wait for wait in waits(environment) if wait.silent_s > patience_s(environment)]


@events.report_to_master.add_listener
def hand_over(data: dict[str, Any], **_: Any) -> None:
    data["waits"] = [list(request.wait()) for request in _open]


@events.worker_report.add_listener
def take_over(client_id: str, data: dict[str, Any], **_: Any) -> None:
    _of_workers[client_id] = [Wait(*wait) for wait in data.get("waits", ())]
