"""How long requests wait in each engine's own queue, from its gauges.

vLLM reports a queue time only when a request ends, which is too late for a warning. But if N wait
now, the last of them waits until N more have started.
"""

from router.fleet.metrics_page import EnginePage


class Backlog:
    """Lasts for as long as the engine's queue is not empty."""

    def __init__(self) -> None:
        self.waiting = 0
        self._clears_at = 0.0  # the count of started requests that includes those being timed
        self._timed_from = self._timed_s = self._last_timed_s = 0.0

    @property
    def wait_s(self) -> float:
        """A lower bound."""
        return max(self._timed_s, self._last_timed_s)

    def observe(self, engine: EnginePage, now: float) -> None:
        values = engine.values
        self.waiting = int(values["num_requests_waiting"])
        started = values["request_success_total"] + values["num_requests_running"]
        if started >= self._clears_at:
            self._last_timed_s, self._timed_from = self._timed_s, now
            self._clears_at = started + self.waiting
        # Requests that hang up leave the queue without starting.
        self._clears_at = min(self._clears_at, started + self.waiting)
        self._timed_s = now - self._timed_from
