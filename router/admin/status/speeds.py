"""How fast each model prefills, which turns cached tokens into GPU time.

A prefill's time includes a step that the engine would have taken anyway. Where the cache works,
prefills are short and that step is most of their time, so leaving it in would inflate the savings.
"""

from collections import Counter, deque

_SAMPLE_TOKENS, _SAMPLE_GAPS = 4096, 32
_SAMPLES = 256
_LEAST_LEFT = 1 / 3  # of a prefill's time, once the step is taken off


class PrefillSpeed:
    """Sharing a step only ever makes work look slower, so the best samples are the truest."""

    def __init__(self) -> None:
        self._gains: Counter[str] = Counter()
        self._prefills: deque[tuple[int, int, int]] = deque(maxlen=_SAMPLES)
        self._steps_us: deque[float] = deque(maxlen=_SAMPLES)

    def add(self, gains: Counter[str]) -> None:
        sums = self._gains
        for name in ("prefill_tokens", "prefill_us", "prefills", "gaps", "gaps_us"):
            sums[name] += gains[name]
        if sums["prefill_tokens"] >= _SAMPLE_TOKENS and sums["prefill_us"]:
            sample = sums.pop("prefill_tokens"), sums.pop("prefill_us"), sums.pop("prefills")
            self._prefills.append(sample)
        if sums["gaps"] >= _SAMPLE_GAPS:
            self._steps_us.append(sums.pop("gaps_us") / sums.pop("gaps"))

    def tokens_per_s(self) -> float:
        """0 until it has been measured."""
        step_us = min(self._steps_us, default=0)
        speeds = (
            1e6 * tokens / max(_LEAST_LEFT * us, us - prefills * step_us)
            for tokens, us, prefills in self._prefills
        )
        return max(speeds, default=0)
