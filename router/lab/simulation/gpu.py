"""Runs one engine on the virtual clock, and keeps the counters that vLLM would."""

from collections.abc import Callable
from typing import Any, Protocol

from router.lab.engine.scheduler import Engine, Request, Step
from router.routing.engine_stats import EngineReport


class Host(Protocol):
    now: float

    def at(self, time: float, action: Callable[..., None], *arguments: Any) -> None: ...
    def prefilled(self, request: Request) -> None: ...
    def finished(self, request: Request) -> None: ...


class Gpu:
    """Identical decode steps are taken as one, until a request interrupts."""

    def __init__(self, host: Host, engine: Engine, speed: float) -> None:
        self._host, self.engine, self._speed = host, engine, speed
        self._step: Step | None = None
        self._began_at = self._loading_until = 0.0
        self._admitted_at: dict[Request, float] = {}
        self._prefill_tokens = self._prefill_seconds = self._prefills = 0.0
        self._loaded_tokens = self._load_seconds = self._generated_tokens = self._hit_tokens = 0.0

    def add(self, request: Request) -> None:
        if load_s := self.engine.load_s(request):
            # Loads take turns on one link.
            self._loading_until = max(self._loading_until, self._host.now) + load_s
            self._load_seconds += 0 if request.is_received else load_s
            self._host.at(self._loading_until, self._start, request)
        else:
            self._start(request)

    def report(self) -> EngineReport:
        counters = self._prefill_tokens, self._prefill_seconds, self._prefills
        report = EngineReport(self.engine.running, len(self.engine.waiting), 0, *counters)
        report.loaded_tokens, report.load_seconds = self._loaded_tokens, self._load_seconds
        report.generated_tokens = self._generated_tokens
        report.hit_tokens = self._hit_tokens
        report.cache_usage = self.engine.cache.in_use / max(1, self.engine.cache.capacity)
        return report

    def _start(self, request: Request) -> None:
        self.engine.add(request)
        if self._step is None:
            self._begin()
        elif self._step.repeats > 1:
            done = int((self._host.now - self._began_at) / self._step.seconds)
            if done + 1 < self._step.repeats:
                self._step = step = Step(self._step.seconds, [], [], done + 1)
                self._host.at(self._began_at + step.seconds * step.repeats, self._end, step)

    def _begin(self) -> None:
        self._step = step = self.engine.begin_step()
        self._began_at = now = self._host.now
        step.seconds /= self._speed
        for request in step.admitted:
            self._admitted_at[request] = now
            self._hit_tokens += request.cached
        self._host.at(now + step.seconds * step.repeats, self._end, step)

    def _end(self, step: Step) -> None:
        if step is not self._step:
            return
        now, self._step = self._host.now, None
        for request in step.prefilled:
            self._host.prefilled(request)
            self._loaded_tokens += request.loaded
            self._prefill_tokens += request.prompt_tokens - request.cached
            self._prefill_seconds += now - self._admitted_at.pop(request)
            self._prefills += 1
        self._generated_tokens += len(self.engine.decoding) * step.repeats
        for request in self.engine.end_step(step.repeats):
            self._host.finished(request)
        if self.engine.has_work:
            self._begin()
