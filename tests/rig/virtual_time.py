"""An event loop whose clock jumps ahead whenever no socket is ready.

Routers, simulated replicas and clients on it talk over real loopback sockets, and a minute of their
time passes at once. CPU costs no time, so what a test measures does not depend on the machine.
Everything must be in this process: the clock does not wait for another.
"""

import asyncio
import selectors
import threading
import time
from unittest import mock


class _Selector(selectors.DefaultSelector):
    def __init__(self):
        super().__init__()
        self.now = 1000.0  # fixed, since rounding decides which of two timers comes first
        self._other_threads = threading.active_count()

    def select(self, timeout=None):
        if (ready := super().select(0)) or timeout == 0:
            return ready
        if timeout is None or threading.active_count() > self._other_threads:
            return super().select(0.002)  # a tokenizer is being loaded
        self.now += max(timeout, 1e-6)
        return []


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    def run_forever(self):
        with mock.patch.multiple(time, monotonic=self.time, perf_counter=self.time):
            super().run_forever()

    def run_in_executor(self, executor, function, *arguments):
        done = self.create_future()
        done.set_result(function(*arguments))
        return done
