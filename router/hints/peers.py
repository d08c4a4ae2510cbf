"""Applies what other routers have written to this router's own view."""

import logging
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice

from router.hints.format import EMPTIED, RECORDED, TAKEN_BACK, VOIDED, Batch, Hint
from router.routing.constraint import Constraint
from router.routing.dispatch import Dispatcher
from router.routing.replica import NO_LOAD, Load, Replica

log = logging.getLogger(__name__)

SILENT_FOR_S = 3.0  # three heartbeats
MAX_PEERS = 1024
MAX_WAITING_MODELS = 16


@dataclass
class _Peer:
    heard_at: float = 0.0
    sequence: int = 0
    loaded: set[Replica] = field(default_factory=set)
    differing_models: set[str] = field(default_factory=set)
    waiting: dict[str, int] = field(default_factory=dict)


class Peers:
    def __init__(self, dispatcher: Dispatcher, models: Container[str]) -> None:
        self._models = models
        self._dispatcher, self._placer = dispatcher, dispatcher.placer
        self._peers: dict[str, _Peer] = {}
        self.on_leave: Callable[[str], None] = lambda router: None

    def __len__(self) -> int:
        return len(self._peers)

    @property
    def differing(self) -> int:
        return sum(bool(peer.differing_models) for peer in self._peers.values())

    def apply_hints(self, hints: Iterable[Hint]) -> set[Replica]:
        """Returns the replicas that they were about."""
        touched = set()
        for hint in hints:
            if replica := self._placer.replicas.get(hint.replica):
                self._apply(replica, hint)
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
        if batch.waiting != peer.waiting or (batch.heartbeat and batch.waiting):
            peer.waiting = batch.waiting
            self._merge_waiting()
        self._placer.on_room()
        return missed

    def expire(self, now: float) -> None:
        for router, peer in list(self._peers.items()):
            if now - peer.heard_at > SILENT_FOR_S:
                self._unload(router, self._peers.pop(router))
                self._merge_waiting()
                self.on_leave(router)

    def _merge_waiting(self) -> None:
        """Tells the gate where a higher class waits in another router, so that ours give way."""
        highest: dict[Replica, int] = {}
        for peer in self._peers.values():
            for model, priority in islice(peer.waiting.items(), MAX_WAITING_MODELS):
                if model in self._models:
                    for replica in self._dispatcher.candidates(Constraint(model)):
                        highest[replica] = min(priority, highest.get(replica, priority))
        self._dispatcher.gate.peer_priorities = highest

    def _apply(self, replica: Replica, hint: Hint) -> None:
        occupancy = self._placer.occupancy
        if not same_life(replica, hint.incarnation):
            return
        if hint.kind == RECORDED:
            occupancy.record(replica, hint.chain, hint.unnamed_tokens, is_request=bool(hint.chain))
        elif hint.kind == TAKEN_BACK:
            occupancy.take_back(replica, hint.chain)
        elif hint.kind == VOIDED:
            occupancy.clear(replica)
        elif hint.kind == EMPTIED:
            occupancy.clear(replica, hint.unnamed_tokens, hint.unnamed_tokens)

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
