"""Says whether a replica has room for a request now.

Holding a request in the router buys two things: an order between tenants, and a later and better
choice of replica. Neither is worth an idle engine, so each engine is kept a little ahead, and a
request is held only on evidence that its engine could not start it. There are two kinds: prompts
that were sent and have had no first token, and slots that the engine reports to be full. The rest
of a sudden burst also waits a moment, for that evidence to come.

Others' requests are no such evidence, since an engine serves whoever is in its queue. A router
that is using less than its part of a busy engine still sends.
"""

from collections.abc import Callable
from typing import NamedTuple

from router.routing.queue import Flow
from router.routing.replica import UNKNOWN_SENDER, Replica

# One engine step's budget. A shorter backlog would leave steps half empty.
_MIN_BACKLOG_TOKENS = 2048
_MIN_SPARE_REQUESTS = 2
_BATCH_DEPTH = 4
# For a batch, two steps of a large GPU: the next one is filled before this one gives a first token.
_MIN_BATCH_TOKENS = 2 * 8192
# With no tenants to order, holding gives our place to those who go round the router. It is worth
# that only until the engine has shown its pace, and while we have this many times their number.
_TIMES_UNKNOWN = 32
# A window of brief requests with tiny prompts could have ended before a report comes. So only a
# quarter of their burst waits for one: enough to spare a small engine, too few to idle a large one.
_BRIEF_SENT_PER_HELD, _TINY_PROMPT_TOKENS = 3, 128


class Need(NamedTuple):
    """All that the gate asks of a request. Requests with equal needs get equal answers."""

    flow: Flow
    # While the queue holds a batch, its longest prefill rounded up to a power of two. Full steps
    # then matter more than a short queue in the engine.
    batch_tokens: int = 0
    is_brief: bool = False  # its answer takes few steps, and it has no rivals


class Gate:
    def __init__(self, backlog_s: float, bounds_wait: bool) -> None:
        self._backlog_s, self._bounds_wait = backlog_s, bounds_wait
        self.ask_for_report: Callable[[Replica], None] = lambda replica: None
        self.queued_each = 0.0  # waiting requests, for each replica that could take one
        # The highest class for which another router has requests waiting, where it has any.
        self.peer_priorities: dict[Replica, int] = {}

    def has_room(self, replica: Replica, need: Need, now: float) -> bool:
        if not replica.requests:
            return True
        flow, batch_tokens, is_brief = need
        if replica.hides_senders and not (flow.has_rivals or self._bounds_wait):
            return True  # holding would order no tenants, and may give our place to others
        # A prompt for an adapter may have been deferred since the last report, leaving steps idle.
        is_backlog_unsure = replica.adapter_requests and not self._bounds_wait
        depth = _BATCH_DEPTH if (batch_tokens or is_backlog_unsure) and not flow.has_rivals else 1
        least_tokens = _MIN_BACKLOG_TOKENS if depth == 1 else _MIN_BATCH_TOKENS / depth
        most_tokens = depth * max(
            least_tokens, batch_tokens, self._backlog_s * replica.prefill_rate
        )
        # Deferred requests wait for something else, such as an adapter, and others pass them.
        has_backlog = replica.backlog - replica.deferred_backlog > most_tokens
        most_requests = self._most_requests(replica, need, depth, now)
        gives_way = self.peer_priorities.get(replica, flow.priority) < flow.priority
        if gives_way:
            # We learn first that a request of ours has ended, so we would win every spare place.
            most_requests = min(most_requests, replica.slots.count)
        is_full = replica.requests >= most_requests
        if not (has_backlog or is_full):
            return True
        may_defer = replica.has_adapters or replica.is_deferring
        if has_backlog and may_defer and not replica.slots.was_full:
            self.ask_for_report(replica)
        if replica.senders == 1 or gives_way:
            return False
        own, unknown = replica.published, replica.other(UNKNOWN_SENDER).requests
        if replica.is_shared:
            if own.requests < unknown * (1 if flow.has_rivals else _TIMES_UNKNOWN):
                return True
            if is_brief or (replica.slots.held_s and not flow.has_rivals):
                return True
        if unknown and not flow.has_rivals:
            self.ask_for_report(replica)  # they may have ended, or be taking our place
        if has_backlog and own.prefill > most_tokens / replica.senders:
            return False
        return not is_full or own.requests < most_requests / replica.senders

    def _most_requests(self, replica: Replica, need: Need, depth: int, now: float) -> float:
        """A request that a higher class may have to pass is sent only on evidence of a slot. Any
        other is sent within the window, unless there is evidence of none."""
        slots = replica.slots
        if not (slots.is_known or slots.has_round_waiting or need.flow.is_outranked):
            return self._window(replica, need, now)
        count = slots.count
        # A whole round is enough even if all its running requests end in one step.
        rounds = 1 if depth > 1 else min(1, self._backlog_s / replica.request_s)
        spare = max(_MIN_SPARE_REQUESTS, rounds * count)
        if replica.requests >= count + spare and not (slots.is_known and slots.was_full):
            self.ask_for_report(replica)
            count = slots.doubt(now)
        elif slots.is_rising:
            self.ask_for_report(replica)  # until then it is priced as the largest
        return count + spare

    def _window(self, replica: Replica, need: Need, now: float) -> float:
        size = 0.0
        if (
            need.is_brief
            and need.batch_tokens <= _TINY_PROMPT_TOKENS
            and not replica.slots.was_full
        ):
            size = _BRIEF_SENT_PER_HELD * self.queued_each
        if replica.requests >= replica.window.size:
            self.ask_for_report(replica)
            if replica.requests >= size:
                replica.window.press(now, has_work=replica.prefill > _MIN_BATCH_TOKENS)
        return max(size, replica.window.size)
