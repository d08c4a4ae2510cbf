"""Tells other routers of conversations' turns, and applies what they tell of theirs."""

import time
from collections.abc import Callable
from typing import Annotated

import msgspec

from router.prompt.chain import WIDTH
from router.routing.bookings import MOST_WEIGHT
from router.routing.conversations import Conversation, State
from router.routing.hold import Hold
from router.routing.placement import Placer
from router.routing.rooms import MAX_LANDMARKS

_MAX_UNSENT = 4096
_PER_BATCH = 128

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 40)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class TurnReport(msgspec.Struct, array_like=True, gc=False):
    """All that is known of a conversation, so that one lost report is made good by the next.

    Times are ages, as routers' clocks differ.
    """

    id: int
    tip: int
    family: int
    model: str
    tenant: int
    weight: Annotated[float, msgspec.Meta(ge=1 / MOST_WEIGHT, le=MOST_WEIGHT)]
    priority: int
    turns: _Count
    evidence: _Count
    think_s: _Seconds
    gave_up_after_s: _Seconds | None
    tokens: _Count
    own_tokens: _Count
    state: State
    queued_s: _Seconds
    placed_s: _Seconds | None
    steered_turns: _Count
    replica: str
    landmarks: Annotated[bytes, msgspec.Meta(max_length=MAX_LANDMARKS * WIDTH)]
    lost_tokens: _Count


class TurnSharing:
    def __init__(self, hold: Hold, placer: Placer, wake: Callable[[], None]) -> None:
        """`wake` is called when there is something to `take`."""
        self._hold, self._placer, self._wake = hold, placer, wake
        self._unsent: dict[Conversation, int] = {}  # each with the tokens that it has recomputed
        hold.bookings.report = self._note

    def take(self) -> list[TurnReport]:
        now, reports = time.monotonic(), []
        for c in list(self._unsent)[:_PER_BATCH]:
            reports.append(
                TurnReport(
                    *(c.id, c.tip, c.family, c.model, c.tenant, c.weight, c.priority, c.turns),
                    *(c.evidence, c.think_s, c.gave_up_after_s, c.tokens, c.own_tokens, c.state),
                    now - c.queued_at,
                    None if c.placed_at is None else now - c.placed_at,
                    c.steered_turns,
                    c.replica.name if c.replica else "",
                    c.landmarks,
                    self._unsent.pop(c),
                )
            )
        if self._unsent:
            self._wake()
        return reports

    def apply(self, router: str, reports: list[TurnReport]) -> None:
        now, replicas = time.monotonic(), self._placer.replicas
        for r in reports:
            if len(r.landmarks) % WIDTH or not router:
                continue
            conversation = Conversation(
                *(r.id, r.tip, r.family, r.model, r.tenant, r.weight, r.priority, r.turns),
                *(r.evidence, r.think_s, r.gave_up_after_s, r.tokens, r.own_tokens, r.state),
                since=now,
                queued_at=now - r.queued_s,
                placed_at=None if r.placed_s is None else now - r.placed_s,
                steered_turns=r.steered_turns,
                replica=replicas.get(r.replica),
                landmarks=r.landmarks,
                router=router,
            )
            self._hold.hear(conversation, r.lost_tokens, now)

    def peer_left(self, router: str) -> None:
        self._hold.forget_peer(router, time.monotonic())

    def _note(self, conversation: Conversation, lost_tokens: int) -> None:
        if len(self._unsent) < _MAX_UNSENT or conversation in self._unsent:
            self._unsent[conversation] = self._unsent.get(conversation, 0) + lost_tokens
            self._wake()
