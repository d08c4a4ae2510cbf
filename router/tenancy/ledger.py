"""What each tenant has used in the last minute, on this router and on those that it hears from.

Use is kept by the second in which it was booked, and leaves the count sixty seconds later. So no
minute holds more than a limit, which a token bucket would let through twice.
"""

import time
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

WINDOW_S = 60

Entry = tuple[str, int, int, int]  # tenant, second, requests and tokens


class Rate(NamedTuple):
    """A tenant's limits for a minute; 0 is none."""

    requests: int
    tokens: int


class Window:
    __slots__ = ("_second", "_seconds", "_unheard", "requests", "tenant", "tokens", "typical_output",
                 "unheard_requests", "unheard_tokens", "unsent")  # fmt: skip

    def __init__(self, tenant: str) -> None:
        self.tenant = tenant
        self.requests = self.tokens = 0
        self.typical_output = 256.0
        # This router's part, until every other router has said that it knows of it.
        self.unheard_requests = self.unheard_tokens = 0
        self._unheard: dict[int, list[int]] = {}
        self.unsent: dict[int, list[int]] = {}
        self._seconds: dict[int, list[int]] = {}  # requests and tokens
        self._second = 0

    def advance(self, second: int) -> None:
        if second > self._second:
            self._second = second
            for old in [s for s in self._seconds if s <= second - WINDOW_S]:
                requests, tokens = self._seconds.pop(old)
                self.requests -= requests
                self.tokens -= tokens
                self.unsent.pop(old, None)  # nobody needs to hear of it now
                requests, tokens = self._unheard.pop(old, (0, 0))
                self.unheard_requests -= requests
                self.unheard_tokens -= tokens

    def add(self, second: int, requests: int, tokens: int) -> bool:
        """False if that second has left the window."""
        if second <= self._second - WINDOW_S:
            return False
        _add(self._seconds, second, requests, tokens)
        self.requests += requests
        self.tokens += tokens
        return True

    def add_unheard(self, second: int, requests: int, tokens: int) -> None:
        if second in self._seconds:
            _add(self._unheard, second, requests, tokens)
            self.unheard_requests += requests
            self.unheard_tokens += tokens

    def is_idle(self, second: int) -> bool:
        return self._second <= second - WINDOW_S

    def frees_at(self, requests: int, tokens: int) -> int:
        """The second by which that much will have left the window."""
        at = self._second
        for second, used in sorted(self._seconds.items()):
            if requests <= 0 and tokens <= 0:
                break
            requests, tokens, at = requests - used[0], tokens - used[1], second + WINDOW_S
        return at


class Ledger:
    def __init__(self) -> None:
        self.routers = 1  # that share it now, or did when they were last heard
        self.is_cut_off = False
        self.is_shared = False
        self.on_news: Callable[[], None] = lambda: None  # for use that others should hear of now
        self._windows: dict[str, Window] = {}
        self._changed: dict[Window, None] = {}  # oldest first
        self._sweep_at_size = 1024
        self._epoch = time.time() - time.monotonic()

    def now(self) -> float:
        """The time of day, which routers can compare, but with no jumps."""
        return self._epoch + time.monotonic()

    def window(self, tenant: str, second: int) -> Window:
        if (window := self._windows.get(tenant)) is None:
            if len(self._windows) >= self._sweep_at_size:
                self._windows = {t: w for t, w in self._windows.items() if not w.is_idle(second)}
                self._changed = {w: None for w in self._changed if not w.is_idle(second)}
                self._sweep_at_size = max(1024, 2 * len(self._windows))
            window = self._windows[tenant] = Window(tenant)
        window.advance(second)
        return window

    def book(self, window: Window, rate: Rate, second: int, requests: int, tokens: int) -> None:
        """This router's own use. The numbers are negative for what is given back."""
        if not (window.add(second, requests, tokens) and self.is_shared):
            return
        _add(window.unsent, second, requests, tokens)
        window.add_unheard(second, requests, tokens)
        self._changed[window] = None
        if self.routers == 1:
            return
        # They are told long before this router has spent its share of what is left.
        parts = 4 * self.routers
        if (
            rate.requests and parts * abs(window.unheard_requests) > rate.requests - window.requests
        ) or (
            rate.tokens
            and parts * max(abs(tokens), abs(window.unheard_tokens)) > rate.tokens - window.tokens
        ):
            self.on_news()

    def take_unsent(self, most: int) -> list[Entry]:
        """About `most` entries, so that no reader is held up for long."""
        entries: list[Entry] = []
        for window in list(islice(self._changed, most)):
            if len(entries) >= most:
                break
            del self._changed[window]
            entries += [(window.tenant, s, used[0], used[1]) for s, used in window.unsent.items()]
            window.unsent.clear()
        return entries

    @property
    def has_unsent(self) -> bool:
        return bool(self._changed)

    def note_heard(self, entries: list[Entry]) -> None:
        for tenant, second, requests, tokens in entries:
            if window := self._windows.get(tenant):
                window.add_unheard(second, -requests, -tokens)

    def add_from_peer(self, entries: list[Entry], skew_s: int) -> None:
        now = int(self.now())
        for tenant, second, requests, tokens in entries:
            # A clock that is a little ahead is allowed for, and nothing stays for much longer.
            self.window(tenant, now).add(min(second + skew_s, now + 2), requests, tokens)


def _add(seconds: dict[int, list[int]], second: int, requests: int, tokens: int) -> None:
    if used := seconds.get(second):
        used[0] += requests
        used[1] += tokens
    else:
        seconds[second] = [requests, tokens]
