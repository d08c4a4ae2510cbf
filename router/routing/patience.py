"""How long a turn may be held without timing out a client that would have been served."""

import math
from dataclasses import dataclass

LONGEST_S = 300.0  # half of what the official SDKs wait
# A proxy in front of us often gives up after 60 s of silence.
STREAM_S = 45.0
WHOLE_REPLY_S = 30.0  # less, as its whole answer has to come within the same minute


@dataclass(frozen=True)
class Patience:
    max_hold_s: float | None = None  # the operator's word on what clients and proxies will bear
    max_wait_s: float | None = None  # the longest that the operator wants anything to wait here

    def longest_hold_s(self, client_timeout_s: float | None, *, streams: bool) -> float:
        """Half of any limit is left for the queue and the answer."""
        if self.max_hold_s is not None:
            longest = self.max_hold_s
        elif streams:
            # Comments keep a proxy waiting, but only the client can say how long it will.
            longest = LONGEST_S if client_timeout_s else STREAM_S
        else:
            longest = WHOLE_REPLY_S
        return min(longest, (client_timeout_s or math.inf) / 2, (self.max_wait_s or math.inf) / 2)
