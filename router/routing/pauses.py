"""Learns how long blocks are worth keeping, from how soon prompts are continued.

The time is the p90 of the pauses between an answer and the next turn. It is capped at a share of
the time that an engine takes to compute its whole cache, since past that the engine would stand
idle to save less work than it could have done. It is 0 where few prompts are continued within
that whole time.
"""

import math
from bisect import bisect_right
from collections import OrderedDict, deque
from itertools import takewhile

from router.prompt.chain import WIDTH

_PERCENTILE, _LEAST_S = 0.9, 1.0
_MOST_OF_REFILL = 0.3
_LEAST_CONTINUED = 0.25  # of the prompts
_SLOW = 8  # times the median pause
_SAMPLES, _LEAST_SAMPLES = 256, 8
_REMEMBERED = 50_000


class Pauses:
    """Of one model's long prompts, from every router."""

    def __init__(self) -> None:
        self.keep_s = 0.0
        self.typical_tokens = 0.0  # a moving mean
        self.paused_token_s = 0.0  # a counter: histories' tokens, times their pauses past `keep_s`
        self._ended_at: OrderedDict[int, float] = OrderedDict()  # by a fingerprint near the end
        self._paces: OrderedDict[int, float] = OrderedDict()  # its conversation's mean pause
        self._prompts = 0
        self._usual_s = self._slow_s = math.inf
        # Each pause, after the number of prompts that had ended by then.
        self._pauses: deque[tuple[int, float]] = deque([(0, math.inf)], _SAMPLES)

    def arrived(self, chain: bytes, now: float) -> None:
        if mark := self._continued(chain):
            _remember(self._paces, chain, self._pace(mark, now))
            self._pauses.append((self._prompts, pause := now - self._ended_at.pop(mark)))
            self.paused_token_s += self.typical_tokens * max(
                0, min(pause, self._usual_s) - self.keep_s
            )

    def is_next_turn(self, chain: bytes) -> bool:
        return self._continued(chain) is not None

    def is_slow(self, chain: bytes, now: float) -> bool:
        """Whether its conversation pauses far longer than most, as a person's does among agents."""
        mark = self._continued(chain)
        return mark is not None and self._pace(mark, now) > self._slow_s

    def ended(self, chain: bytes, tokens: int, now: float) -> None:
        _remember(self._ended_at, chain, now)
        self._prompts += 1
        self.typical_tokens += (tokens - self.typical_tokens) / min(self._prompts, _SAMPLES)

    def learn(self, refill_s: float) -> None:
        pauses = sorted(pause for _, pause in self._pauses)
        self._usual_s = max(_LEAST_S, pauses[int(_PERCENTILE * len(pauses))])
        self._slow_s = min(self._usual_s, max(_LEAST_S, _SLOW * pauses[len(pauses) // 2]))
        keep_s = min(self._usual_s, _MOST_OF_REFILL * refill_s)
        least = max(_LEAST_SAMPLES, _LEAST_CONTINUED * (self._prompts - self._pauses[0][0]))
        self.keep_s = keep_s if bisect_right(pauses, refill_s) >= least else 0

    def pausing(self, now: float) -> int:
        """Conversations that are between turns, and whose blocks are still being kept."""
        since = now - self.keep_s
        return sum(1 for _ in takewhile(since.__lt__, reversed(self._ended_at.values())))

    def _continued(self, chain: bytes) -> int | None:
        return next(filter(self._ended_at.__contains__, memoryview(chain).cast("Q")[::-1]), None)

    def _pace(self, mark: int, now: float) -> float:
        pause = now - self._ended_at[mark]
        return 0.75 * self._paces.get(mark, pause) + 0.25 * pause


def _remember(values: OrderedDict[int, float], chain: bytes, value: float) -> None:
    # Not the last fingerprint, since the next turn may render the answer's start otherwise.
    values[memoryview(chain[-2 * WIDTH :]).cast("Q")[0]] = value
    if len(values) > _REMEMBERED:
        values.popitem(last=False)
