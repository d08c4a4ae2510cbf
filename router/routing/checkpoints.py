"""Where a hybrid model's cache can resume a prompt.

Mamba and sliding-window layers do not keep every token. A hit needs a checkpoint of their state at
exactly its end, and vLLM keeps one in two places: at the end of each prompt, and where a prompt has
parted from a cached one. So a next turn hits, while at a fork the second request recomputes and only
the third hits.
"""

from collections import OrderedDict
from typing import NamedTuple

from router.prompt.chain import WIDTH


class Spacing(NamedTuple):
    """Checkpoints lie on multiples of these, in tokens."""

    at_ends: int
    at_forks: int
    regular: int = 0  # with --prefix-cache-retention-interval there is one at each multiple


class Checkpoints:
    """Of one replica. Lengths are in tokens, and stamps are the occupancy's."""

    def __init__(self, spacing: Spacing, stride: int) -> None:
        self.spacing, self._stride = spacing, stride
        # The length and last use of each, by the first fingerprint that covers it. Oldest first.
        self._kept: OrderedDict[int, tuple[int, int]] = OrderedDict()

    def hit(self, chain: bytes, shared: int) -> int:
        """How much of a prompt is reused, when its first `shared` tokens are a cached prompt's."""
        fingerprints = memoryview(chain).cast("Q")[: -(-shared // self._stride)]
        deepest = next(filter(self._kept.__contains__, fingerprints[::-1]), None)
        regular = shared - shared % self.spacing.regular if self.spacing.regular else 0
        return max(regular, 0 if deepest is None else self._kept[deepest][0])

    def begin(self, chain: bytes, shared: int, stamp: int) -> int:
        """Gives the hit of a request that starts now."""
        hit = self.hit(chain, shared)
        self._keep(chain, hit, stamp)
        if (fork := shared - shared % self.spacing.at_forks) > hit:
            self._keep(chain, fork, stamp)
        return hit

    def keep_end(self, chain: bytes, stamp: int) -> None:
        tokens = len(chain) // WIDTH * self._stride
        self._keep(chain, tokens - tokens % self.spacing.at_ends, stamp)

    def drop_before(self, stamp: float) -> None:
        while self._kept and next(iter(self._kept.values()))[1] < stamp:
            self._kept.popitem(last=False)

    def _keep(self, chain: bytes, tokens: int, stamp: int) -> None:
        if tokens:
            fingerprint = memoryview(chain).cast("Q")[(tokens - 1) // self._stride]
            self._kept[fingerprint] = tokens, stamp
            self._kept.move_to_end(fingerprint)
