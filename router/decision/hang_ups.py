"""Remembers clients that left while they waited, so that the next wait ends in time.

One hang-up may be a person's choice, so it limits only that conversation. Two that come after the
same wait are a timer's, and limit all of that tenant's requests from the same address and program.
"""

from collections import OrderedDict
from typing import NamedTuple

from router.decision.decision import Decision
from router.decision.patience import Limits
from router.prompt.chain import WIDTH

NOTHING_LEARNT = Limits()

_REMEMBERED, _REMEMBERED_FOR_S = 20_000, 3600.0
_SAME_WAIT_S = 0.25
_SHORTEST_S = 1.0  # nobody's timeout is shorter
_RETRY_WITHIN_S = 60.0


class _HangUp(NamedTuple):
    at: float
    after_s: float
    was_silent: bool  # no keep-alive had been sent
    mark_at: int  # a fingerprint near its prompt's end, which later turns contain
    mark: bytes
    waited_s: float  # with its earlier tries


class HangUps:
    def __init__(self) -> None:
        # Under digests: the latest of each request, conversation and client, and each client's timer.
        self._known: OrderedDict[tuple[str, int], _HangUp] = OrderedDict()

    def note(self, decision: Decision, now: float) -> None:
        after_s = now - decision.request.record.started_at
        if after_s < _SHORTEST_S:
            return
        chain, waited_s = decision.parsed.prompt.chain, decision.job.waited_s + after_s
        mark_at = max(0, len(chain) - 2 * WIDTH)
        mark = chain[mark_at : mark_at + WIDTH]
        hang_up = _HangUp(now, after_s, not decision.is_committed, mark_at, mark, waited_s)
        client = _client(decision)
        last = self._recent("client", client, now)
        # Requests that end together may just be a job that was stopped.
        if last and abs(last.after_s - after_s) < _SAME_WAIT_S and now - last.at > 4 * _SAME_WAIT_S:
            self._keep("timer", client, hang_up)
        self._keep("client", client, hang_up)
        self._keep("request", _request(decision), hang_up)
        self._keep("conversation", _conversation(decision), hang_up)

    def recall(self, decision: Decision, now: float) -> tuple[Limits, float]:
        """The client's limits, and how long this very request has waited before, if it is a retry."""
        if not self._known:
            return NOTHING_LEARNT, 0
        limits, waited_s = NOTHING_LEARNT, 0.0
        if timer := self._recent("timer", _client(decision), now):
            limits = Limits(timer.after_s) if timer.was_silent else Limits(total_s=timer.after_s)
        if own := self._recent("request", _request(decision), now):
            waited_s = own.waited_s if now - own.at < _RETRY_WITHIN_S else 0
        else:
            own = self._recent("conversation", _conversation(decision), now)
        if own and decision.parsed.prompt.chain.startswith(own.mark, own.mark_at):
            limits = limits._replace(total_s=min(limits.total_s, own.after_s))
        return limits, waited_s

    def _recent(self, kind: str, key: int, now: float) -> _HangUp | None:
        found = self._known.get((kind, key))
        return found if found and now - found.at < _REMEMBERED_FOR_S else None

    def _keep(self, kind: str, key: int, hang_up: _HangUp) -> None:
        self._known[kind, key] = hang_up
        self._known.move_to_end((kind, key))
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)


def _client(decision: Decision) -> int:
    request = decision.request
    return hash((decision.caller.tenant, request.client_address, request.headers.get("user-agent")))


def _conversation(decision: Decision) -> int:
    return hash((decision.caller.tenant, decision.parsed.prompt.opening))


def _request(decision: Decision) -> int:
    prompt = decision.parsed.prompt
    return hash((decision.caller.tenant, prompt.chain, prompt.tokens))
