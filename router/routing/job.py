"""A request as the scheduler sees it."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import msgspec

from router.prompt.chain import Prompt
from router.routing.constraint import Constraint

Wait = Literal["no_replica", "no_room", "saturated"]


class Flow(NamedTuple):
    """A tenant's place in the line."""

    key: int = 0  # a digest of its name
    weight: float = 1.0
    priority: int = 0  # lower goes first
    has_rivals: bool = False  # other tenants are configured


class Job(msgspec.Struct, eq=False):
    prompt: Prompt
    constraint: Constraint = Constraint()
    flow: Flow = Flow()
    indexed: bool = True
    shows_first_token: bool = True
    is_pinned: bool = False  # it refers to a response that one replica has stored
    max_hold_s: float = 0.0  # the longest that it may wait for cache room
    max_wait_s: float | None = None  # in place of the queue's
    # A trainer's. It queues in the router, so that it can go to whichever replica is free first.
    is_rollout: bool = False
    waited_s: float = 0.0  # by earlier tries, whose place in the line it takes
    # For a request that cannot be read until its model has a replica. It is answered with "ready".
    is_ready: Callable[[], bool] | None = None
    deliver: Callable[[Any], None] | None = None  # takes its answer, if it has waited
    # The scheduler writes these.
    waits_for: Wait | None = None
    arrived_at: float = 0.0
    since: float = 0.0  # when it began to wait for this reason
    due_at: float = 0.0  # its position among its tenant's jobs
    expires_at: float = math.inf
    work: int = 0  # uncached tokens; at least 1 once it has waited
    model: str = ""  # the base model, if it has a replica
    held_s: float | None = None  # how long it has waited for cache room
    queued_s: float | None = None  # and for the other reasons
