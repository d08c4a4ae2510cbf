"""Decides whether a request's KV comes from another replica, and when to give that up.

A transfer is a split, in which a prefiller computes the prompt first, or a pull from the replica
that holds its prefix. Either is only a way to do better. Whatever goes wrong, the request keeps its
place on the replica that was to answer it, and is sent there again with no parameters.

A prefiller keeps its blocks for a lease, which the decoder renews once it has the request. A
decoder that reads after the lease gets whatever is in those blocks by then, and cannot tell. No
reply says when a lease began, so the router cannot count it down. It makes sure instead that nothing
stands still: a transfer is dropped as soon as either server, or the router itself, has been silent
for a part of the lease.
"""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from router.api.usage import read_usage
from router.config.settings import Settings
from router.decision.decision import Decision
from router.decision.retries import Cause
from router.fleet.fleet import Fleet
from router.fleet.handover import NO_HANDOVER, handover_in
from router.fleet.metrics_page import MetricsPage
from router.fleet.server import Server
from router.fleet.sources import Kind
from router.routing.occupancy import Match
from router.routing.placement import Lease
from router.routing.replica import Replica
from router.routing.scheduler import Scheduler
from router.routing.splitting import book_prefill, choose_holder, unarrived_tokens
from router.telemetry.metrics import Metrics

Outcome = Literal["done", "source_failed", "receiver_failed", "silent", "refused"]

_PULL_S = 5.0  # on top of twice the time to recompute. vLLM itself would wait for 30 s.
_SWEEP_S = 0.25
_INTAKE_S = 2.0  # a page of metrics that comes sooner may not show the request yet


@dataclass(slots=True, eq=False)
class Transfer:
    kind: Kind
    decision: Decision
    receiver: Lease
    holder: Replica
    source: Server
    own_tokens: int  # what the receiver has cached itself
    patience_s: float  # how long the receiver may be seen waiting for the KV
    prefill: Lease | None = None
    params: bytes = b""  # for the receiver; a split has none until its prefill leg is answered
    abort: Callable[[Cause], None] = lambda cause: None  # ends the attempt under way
    since: float = 0.0  # when the present leg began
    vouched_at: float = 0.0  # every server in the leg has been heard from since then
    unblocked_at: float = 0.0  # when the receiver last showed no request waiting for KV
    page: MetricsPage | None = None
    is_stale: bool = False  # it was dropped for a silence


class Transfers:
    def __init__(
        self, fleet: Fleet, scheduler: Scheduler, settings: Settings, metrics: Metrics
    ) -> None:
        self._fleet, self._sources, self._placer = fleet, fleet.sources, fleet.placer
        self._scheduler = scheduler
        self._settings, self._metrics = settings.kv_transfer, metrics
        self._stalled_after_s = settings.health.stalled_after_s
        self._watched: set[Transfer] = set()
        self._awaited: dict[Replica, list[Transfer]] = {}  # the splits, by their decoders

    def plan(self, decision: Decision) -> Transfer | None:
        """For a decision whose body has `legs`. The caller must `close` what it is given."""
        if not decision.may_transfer:
            return None
        now, lease = time.monotonic(), decision.lease
        holder, held = self._holder(decision, now) if self._settings.pulls else (None, 0)
        transfer = self._split(decision, max(0, held - lease.cached), now)
        if holder and not transfer:
            source = self._server_of(holder)
            patience_s = _PULL_S + 2 * held / lease.replica.prefill_rate
            transfer = Transfer("pull", decision, lease, holder, source, lease.cached, patience_s)
            params = self._sources.pull_params(source, holder)
            transfer.params = json.dumps(params).encode()
            lease.receive(held)
        if transfer:
            self._begin_leg(transfer, now)
            self._watched.add(transfer)
        return transfer

    def prefilled(self, transfer: Transfer, cause: Cause | None, status: int, reply: bytes) -> bool:
        """Judges the prefill leg. True if the decode leg is to be sent, which must be at once."""
        now, source, lease = time.monotonic(), transfer.source, transfer.prefill
        assert lease
        if status != 200:
            transfer.decision.give_back(lease)
            self._prefill_failed(transfer, cause, status, now)
            return False
        transfer.decision.prefill_ended(lease, read_usage(reply))
        if not self.is_fresh(transfer):
            self._give_up(transfer, "silent", source, "silence")
            return False
        if not (params := handover_in(reply)):
            self._sources.note_failure(source, None, NO_HANDOVER, now)
            self._give_up(transfer, "source_failed", source, "no kv_transfer_params")
            return False
        source.note_success(now)
        transfer.decision.request.record.prefill_s = now - transfer.since
        transfer.params = params
        self._begin_leg(transfer, now)
        return True

    def is_fresh(self, transfer: Transfer) -> bool:
        return time.monotonic() - transfer.vouched_at <= self._sources.silence_s

    def arrived(self, transfer: Transfer) -> None:
        """The receiver has begun its answer."""
        decision, record = transfer.decision, transfer.decision.request.record
        record.transfer, record.source = transfer.kind, transfer.holder.name
        # A decoder reports the prefiller's hits as its own.
        record.predicted = (transfer.prefill or decision.lease).cached
        self._metrics.transfers[transfer.kind, "done"] += 1
        self._sources.note_success(transfer.source, decision.server, time.monotonic())
        self.close(transfer)

    def receiver_failed(self, transfer: Transfer, cause: Cause | None, status: int) -> None:
        decision, source, receiver = transfer.decision, transfer.source, transfer.decision.server
        why = cause or f"status {status}"
        if transfer.is_stale:
            quiet_s = time.monotonic() - self._sources.pulse.heard_at(receiver)
            if transfer.prefill and quiet_s > self._sources.silence_s:
                # On waking it may read the blocks late, and cache them for this very prompt.
                self._give_up(transfer, "silent", receiver, "silence", self._others(transfer))
            else:
                self._give_up(transfer, "silent", source, "silence")
            return
        is_fault = bool(cause) or status >= 500
        self._give_up(transfer, "receiver_failed" if is_fault else "refused", receiver, why)

        def blame() -> None:
            """The receiver has served the same request without the transfer."""
            if decision.server is receiver:
                pair = None if transfer.kind == "pull" and cause == "timeout" else receiver
                complaint = f"its {transfer.kind}s fail, the last with {why}"
                self._sources.note_failure(source, pair, complaint, time.monotonic())

        if is_fault and cause != "stale":
            decision.on_accepted = blame

    def close(self, transfer: Transfer) -> None:
        """Calling it again does nothing."""
        self._watched.discard(transfer)
        decoder = transfer.receiver.replica
        if transfer in (splits := self._awaited.get(decoder, [])):
            splits.remove(transfer)
            if not splits:
                del self._awaited[decoder]
            if not transfer.params:
                transfer.decision.give_back(transfer.receiver)

    async def run(self) -> None:
        await self._fleet.transfers_began.wait()
        while True:
            await asyncio.sleep(min(_SWEEP_S, self._sources.silence_s / 8))
            now = time.monotonic()
            for transfer in list(self._watched):
                self._watch(transfer, now)

    def _split(self, decision: Decision, pulled_tokens: int, now: float) -> Transfer | None:
        lease, decoder, legs = decision.lease, decision.server, decision.parsed.legs
        if not (legs and legs.prefill and self._fleet.has_prefillers):
            return None
        # No decoder is up, or nothing says which prefillers serve the model.
        if decoder.endpoint.role == "prefill" or decision.on_unknown_name:
            return None
        awaited = self._awaited.get(lease.replica, ())
        unarrived = unarrived_tokens(lease, [(t.receiver, t.own_tokens) for t in awaited])
        own_tokens, above = (
            lease.cached - unarrived,
            self._settings.split_above_tokens + pulled_tokens,
        )
        if lease.prompt.tokens - own_tokens <= above:
            return None  # the rule says the same, but only after a look at every prefiller
        constraint = decision.job.constraint._replace(rank=None, holder="", prefills=True)
        server_of, is_salted = self._fleet.server_of, bool(decision.caller.space)
        prefillers = [
            replica
            for replica in self._fleet.candidates(constraint)
            if self._sources.may_send("split", server_of[replica], decoder, is_salted, now)
        ]
        prefill = book_prefill(self._placer, lease, prefillers, now, above, unarrived)
        if not prefill:
            return None
        decision.leases.append(prefill)
        source, patience_s = server_of[prefill.replica], self._stalled_after_s
        split = Transfer(
            "split", decision, lease, prefill.replica, source, own_tokens, patience_s, prefill
        )
        self._awaited.setdefault(lease.replica, []).append(split)
        return split

    def _holder(self, decision: Decision, now: float) -> tuple[Replica | None, int]:
        """A prompt's chain begins with its salt, so only a holder in that space can match."""
        receiver = decision.server

        def may_send(replica: Replica) -> bool:
            source = self._fleet.server_of.get(replica) or self._fleet.leaving.get(replica)
            if source is None or not (source.has_left or source.is_live):
                return False
            return self._sources.may_send("pull", source, receiver, True, now)

        return choose_holder(self._placer, decision.lease, may_send)

    def _server_of(self, replica: Replica) -> Server:
        return self._fleet.server_of.get(replica) or self._fleet.leaving[replica]

    def _begin_leg(self, transfer: Transfer, now: float) -> None:
        transfer.since = transfer.vouched_at = transfer.unblocked_at = now

    def _prefill_failed(
        self, transfer: Transfer, cause: Cause | None, status: int, now: float
    ) -> None:
        source, why = transfer.source, cause or f"status {status}"
        if transfer.is_stale:
            self._give_up(transfer, "silent", source, "silence")
        elif cause or status >= 500:
            if cause == "refused":
                source.note_down("it does not accept connections")
            elif status != 503:  # it is only busy
                self._sources.note_failure(
                    source, None, f"its prefills fail, the last with {why}", now
                )
            self._give_up(transfer, "source_failed", source, why)
        else:
            self._give_up(transfer, "refused", source, why)

    def _others(self, transfer: Transfer) -> list[Replica]:
        """The other decoders, or failing those the prefiller, which has the prompt cached."""
        decision, server_of = transfer.decision, self._fleet.server_of
        for prefills in (False, True):
            candidates = self._fleet.candidates(decision.job.constraint._replace(prefills=prefills))
            if others := [r for r in candidates if server_of[r] is not decision.server]:
                return others
        return []

    def _give_up(
        self,
        transfer: Transfer,
        outcome: Outcome,
        culprit: Server,
        why: str,
        instead: Sequence[Replica] = (),
    ) -> None:
        """Books the prompt again, to be computed by the receiver or by one of those `instead`."""
        decision, now = transfer.decision, time.monotonic()
        lease, job, record = decision.lease, decision.job, decision.request.record
        self.close(transfer)
        self._metrics.transfers[transfer.kind, outcome] += 1
        decision.attempt_failed(f"{transfer.kind}: {why}", culprit.name)
        record.prefill_s, decision.may_transfer = None, False
        if instead:
            again = self._scheduler.place(job, instead, now)
            decision.take(again, self._fleet.server_of[again.replica])
        else:
            own = Match({lease.replica: transfer.own_tokens}, 0)
            again = self._scheduler.place(job, [lease.replica], now, own)
            again.reason = lease.reason
            decision.take(again, decision.tried.pop())

    def _watch(self, transfer: Transfer, now: float) -> None:
        pulse, receiver = self._sources.pulse, transfer.decision.server
        servers = [transfer.source]
        if transfer.params and transfer.kind == "split":
            servers.append(receiver)
        # This comes before the news, which may have waited for a router that stood still.
        if not self.is_fresh(transfer):
            transfer.is_stale = True
            self._end(transfer, "frozen")
            return
        if now - transfer.since >= self._sources.silence_s / 8:
            for server in servers:
                pulse.ask_if_quiet(server, now)
        transfer.vouched_at = max(transfer.since, min(map(pulse.heard_at, servers)))
        if transfer.params:
            self._watch_queue(transfer, receiver, now)

    def _watch_queue(self, transfer: Transfer, receiver: Server, now: float) -> None:
        """Only a stream shows when its KV has come. For others, the engine's gauges have to."""
        is_news, transfer.page = receiver.page is not transfer.page, receiver.page
        if is_news and receiver.is_scraped and now - transfer.since > _INTAKE_S:
            if not receiver.page.total("num_requests_waiting"):
                self._watched.discard(transfer)
                return
            if not receiver.page.total("deferred"):
                transfer.unblocked_at = now
        if now - transfer.unblocked_at > transfer.patience_s:
            if receiver.is_scraped and receiver.page.total("deferred"):
                self._end(transfer, "timeout")
            elif not receiver.is_scraped:
                self._watched.discard(transfer)

    def _end(self, transfer: Transfer, cause: Cause) -> None:
        self._watched.discard(transfer)
        transfer.abort(cause)
