"""Learns the price of load from how much a request in flight slows an engine's decoding.

A step takes a fixed time, plus a time for each token of context that it reads. Where prompts are
short, one more request hardly shows, and it pays to put up with load for the sake of a cache hit.
Where they are long, a few requests double the step, and load has to be kept even. The price is the
share by which a typical request lengthens a step that would otherwise be empty.

On a quiet engine the fit runs high, as the few requests in flight have only just been prefilled.
"""

from collections import deque
from statistics import fmean

from router.routing.regression import lower_line

LEAST_PRICE, MOST_PRICE = 0.15, 0.6

_SAMPLES = 128
_FIT_EVERY = 32  # samples
_LEAST_FIXED_SHARE = 1 / 8  # of a mean step. A fit that says less has mistaken stalls for reading.


class StepTimes:
    def __init__(self) -> None:
        self.price: float | None = None
        self._samples: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)  # tokens, seconds
        self._request_tokens: deque[float] = deque(maxlen=_SAMPLES)
        self._unfitted = 0
        self._last = (0.0, 0.0, 0)

    def observe(self, gaps_s: float, gaps: float, tokens: int, requests: int) -> None:
        """Takes the engine's sum and count of times between tokens, and the load that it has now."""
        (last_s, last_gaps, last_tokens), self._last = self._last, (gaps_s, gaps, tokens)
        if not (requests and last_tokens and gaps > last_gaps and gaps_s > last_s):
            return
        self._samples.append(((tokens + last_tokens) / 2, (gaps_s - last_s) / (gaps - last_gaps)))
        self._request_tokens.append(tokens / requests)
        self._unfitted = (self._unfitted + 1) % _FIT_EVERY
        if not self._unfitted and len({tokens for tokens, _ in self._samples}) > 1:
            # Steps that carried someone's prefill lie above the line that we are after.
            token_s, fixed_s = lower_line(self._samples, rounds=3)
            fixed_s = max(fixed_s, _LEAST_FIXED_SHARE * fmean(s for _, s in self._samples))
            price = token_s * fmean(self._request_tokens) / fixed_s
            self.price = min(MOST_PRICE, max(LEAST_PRICE, price))
