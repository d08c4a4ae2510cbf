"""Applies what other routers have written to this router's own view."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from router.hints.format import BEGAN, EMPTIED, ENDED, TAKEN_BACK, Batch, Hint
from router.routing.peer_lines import LineNews
from router.routing.replica import NO_LOAD, Load, Replica
from router.routing.scheduler import Scheduler
from router.telemetry.miss_causes import History

log = logging.getLogger(__name__)

SILENT_FOR_S = 3.0  # three heartbeats
MAX_PEERS = 1024


@dataclass
class _Peer:
    heard_at: float = 0.0
    sequence: int = 0
    loaded: set[Replica] = field(default_factory=set)
    differing_models: set[str] = field(default_factory=set)


class Peers:
    def __init__(self, scheduler: Scheduler, history: History | None = None) -> None:
        self._history = history
        self._lines, self._placer = scheduler.peer_lines, scheduler.placer
        self._peers: dict[str, _Peer] = {}

    def __len__(self) -> int:
        return len(self._peers)

    @property
    def differing(self) -> int:
        return sum(bool(peer.differing_models) for peer in self._peers.values())

    @property
    def differing_models(self) -> list[str]:
        return sorted({model for peer in self._peers.values() for model in peer.differing_models})

    def apply_hints(self, hints: Iterable[Hint], now: float) -> set[Replica]:
        """Returns the replicas that they were about."""
        touched = set()
        for hint in hints:
            if replica := self._placer.replicas.get(hint.replica):
                self._apply(replica, hint, now)
                touched.add(replica)
        return touched

    def apply_load(self, batch: Batch, schemes: Mapping[str, str], now: float) -> bool:
        """Says whether batches from this peer were missed."""
        if batch.router not in self._peers and (len(self) >= MAX_PEERS or not batch.router):
            return False
        peer = self._peers.setdefault(batch.router, _Peer(sequence=batch.sequence))
        missed = batch.sequence > peer.sequence + 1
        peer.heard_at, peer.sequence = now, batch.sequence
        if batch.heartbeat:
            self._unload(batch.router, peer)
            self._compare(peer, batch, schemes)
        for name, load in batch.loads.items():
            if replica := self._placer.replicas.get(name):
                replica.set_other(batch.router, Load(*load))
                peer.loaded.add(replica)
        self._lines.hear(batch.router, batch.line)
        if self._history:
            for key, sent in batch.named:
                self._history.named.put(key, sent)
        self._placer.on_change()
        return missed

    def expire(self, now: float) -> None:
        for router, peer in list(self._peers.items()):
            if now - peer.heard_at > SILENT_FOR_S:
                self._unload(router, self._peers.pop(router))
                self._lines.hear(router, LineNews())

    def _apply(self, replica: Replica, hint: Hint, now: float) -> None:
        protection = self._placer.protection
        if not same_life(replica, hint.incarnation):
            return
        if hint.kind == BEGAN and hint.chain:
            self._placer.begin(replica, hint.chain, now - hint.amount / 1000)
            if self._history and hint.outline:
                self._history.begin(replica, hint.chain, hint.outline)
        elif hint.kind == ENDED:
            protection.end(replica, hint.chain, hint.amount, now)
        elif hint.kind == TAKEN_BACK:
            protection.take_back(replica, hint.chain)
        elif hint.kind == EMPTIED:
            self._placer.occupancy.clear(replica, hint.amount, hint.amount)

    def _unload(self, router: str, peer: _Peer) -> None:
        for replica in peer.loaded:
            replica.set_other(router, NO_LOAD)
        peer.loaded.clear()

    def _compare(self, peer: _Peer, batch: Batch, ours: Mapping[str, str]) -> None:
        differing = {m for m, scheme in ours.items() if batch.schemes.get(m, scheme) != scheme}
        for model in differing - peer.differing_models:
            log.warning(
                "another router fingerprints %s by a different scheme, so we cannot use each "
                "other's hints; give all routers the same tokenizer and chat template",
                model,
            )
        peer.differing_models = differing


def same_life(replica: Replica, incarnation: str) -> bool:
    """A router that cannot read a replica's metrics does not know its incarnation."""
    return incarnation == replica.incarnation or not incarnation or not replica.incarnation
