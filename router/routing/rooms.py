"""Counts the room that conversations take in one replica's cache, with shared text counted once.

The cache is the replica's largest tier: a history that has left the GPU is loaded, not recomputed.

A conversation is booked by its landmarks: a few of its fingerprints, each a sixteenth further into
the prompt than the last. Conversations that have a landmark in common share everything before it.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import itemgetter

from router.prompt.chain import WIDTH
from router.routing.conversations import Conversation, State
from router.routing.replica import Replica

_TYPICAL_OVER_TURNS = 256
# Places may take this share of a cache while every agent has a turn running: the engine is then
# busy, and more of them would add little. The more of them are thinking, the more they may take.
_BUSY_FILL, _THINKING_FILL, _LEAST_FILL = 0.7, 1.15, 0.5
# Recomputing takes room too, so the share falls by the part of the engine's time that goes on it.
# That counts in full for conversations that had a place, and less for those that were held.
_HELD_LOSS = 0.3
_LOSS_OVER_REFILLS = 4


def _depths() -> Iterator[int]:
    depth = 2
    while depth < 1 << 16:
        yield depth
        depth += max(2, depth // 16)


_DEPTHS = [0, *_depths()]  # the strides that the first 0, 1, 2... landmarks cover
_SLICES = [slice((depth - 1) * WIDTH, depth * WIDTH) for depth in _DEPTHS[1:]]
# The two empty slices make every picker return a tuple.
_PICKERS = [itemgetter(slice(0), slice(0), *_SLICES[:count]) for count in range(len(_DEPTHS))]
MAX_LANDMARKS = len(_SLICES)


def landmarks_of(chain: bytes) -> bytes:
    return b"".join(_PICKERS[bisect_right(_DEPTHS, len(chain) // WIDTH) - 1](chain))


class Room:
    def __init__(self, replica: Replica, stride: int) -> None:
        self.replica = replica
        self.booked: dict[Conversation, int] = {}  # each with its tokens past its last landmark
        self.tokens = 0
        self.typical_tokens = 0.0  # that an agent's turn here has to itself
        self.contended_from = self.contended_until = -math.inf
        self._stride = stride
        self._users: dict[int, int] = {}  # of each landmark
        self._turns = 0
        self._lost_share = self._shortfall = self._thinking = self._noted_at = 0.0

    @property
    def refill_s(self) -> float:
        """How long it takes to compute a whole cache, which sets the scale of every other time."""
        return max(1, self.replica.capacity_tokens) / self.replica.prefill_rate

    @property
    def free_tokens(self) -> int:
        return self.replica.capacity_tokens - self.tokens

    @property
    def fill(self) -> float:
        """The share of the cache that places may take."""
        fill = _BUSY_FILL + (_THINKING_FILL - _BUSY_FILL) * self._thinking
        return max(_LEAST_FILL, min(1, fill) - self._shortfall)

    def needed_by(self, conversation: Conversation) -> int:
        """The tokens that booking it would add."""
        marks, users = memoryview(conversation.landmarks).cast("Q"), self._users
        shared = bisect_left(marks, True, key=lambda mark: mark not in users)
        return max(0, conversation.tokens - _DEPTHS[shared] * self._stride)

    def book(self, conversation: Conversation) -> None:
        marks, users = memoryview(conversation.landmarks).cast("Q"), self._users
        known = len(users)
        for mark in marks:
            users[mark] = users.get(mark, 0) + 1
        tail = max(0, conversation.tokens - _DEPTHS[len(marks)] * self._stride)
        self.booked[conversation], conversation.replica = tail, self.replica
        conversation.own_tokens = self._covered(len(marks), len(users) - known) + tail
        self.tokens += conversation.own_tokens

    def unbook(self, conversation: Conversation) -> None:
        marks, users = memoryview(conversation.landmarks).cast("Q"), self._users
        known = len(users)
        for mark in marks:
            if left := users.pop(mark) - 1:
                users[mark] = left
        self.tokens -= self._covered(len(marks), known - len(users)) + self.booked.pop(conversation)
        if not self.booked:
            self.tokens = 0  # whatever a peer's faulty landmarks have made of the count

    def note_turn(self, conversation: Conversation, lost_tokens: int, now: float) -> None:
        """An agent's turn has ended, having recomputed `lost_tokens` of its history."""
        if conversation.placed_at is not None:
            self._turns = min(self._turns + 1, _TYPICAL_OVER_TURNS)
            self.typical_tokens += (conversation.own_tokens - self.typical_tokens) / self._turns
            thinking = sum(other.state is State.ENDED for other in self.booked)
            self._thinking += (thinking / max(1, len(self.booked)) - self._thinking) / self._turns
        lost = lost_tokens / max(1, self.replica.capacity_tokens)
        counted = (0, _HELD_LOSS, 1)[min(2, conversation.steered_turns)] * lost
        self._shortfall *= math.exp((self._noted_at - now) / self.refill_s / _LOSS_OVER_REFILLS)
        self._shortfall += counted / _LOSS_OVER_REFILLS
        self._lost_share, self._noted_at = self.lost_share(now) + lost, now

    def lost_share(self, now: float) -> float:
        """The share of the replica's time that has lately gone on recomputing agents' histories."""
        return self._lost_share * math.exp((self._noted_at - now) / self.refill_s)

    def _covered(self, landmarks: int, last: int) -> int:
        """The tokens that the `last` of these landmarks stand for."""
        return (_DEPTHS[landmarks] - _DEPTHS[landmarks - last]) * self._stride
