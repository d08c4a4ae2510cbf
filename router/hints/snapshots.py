"""Saves each replica's occupancy in Redis, and restores it for a router that lacks it."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from redis.asyncio import Redis

from router.hints.format import (
    EXPIRY_S,
    VERSION,
    EntryId,
    Keys,
    Saved,
    encode,
    entry_id,
    read_batch,
    read_saved,
)
from router.hints.outbox import Outbox
from router.hints.peers import Peers, same_life
from router.routing.placement import Placer
from router.routing.replica import Replica
from router.telemetry.series import Counter

INTERVAL_S = 2.0
SAVES_PER_S = 50  # over the whole fleet; a large one is saved less often

_PAGE_ENTRIES = 16
_TIER_TOKENS_PER_INTERVAL = 500_000  # a larger tier is saved less often, in proportion
_USES_PER_STEP = 256


class Snapshots:
    def __init__(
        self, keys: Keys, placer: Placer, peers: Peers, outbox: Outbox, counter: Counter
    ) -> None:
        self._keys, self._placer, self._peers = keys, placer, peers
        self._outbox, self._counter = outbox, counter
        self._restored: set[Replica] = set()
        self._members: dict[str, Replica] | None = None  # as they stood at the last restore

    @property
    def interval_s(self) -> float:
        return max(INTERVAL_S, len(self._placer.replicas) / SAVES_PER_S)

    @property
    def is_current(self) -> bool:
        return self._members is self._placer.replicas

    def restore_again(self) -> None:
        """For when the log was trimmed past entries that we had not read."""
        self._restored, self._members = set(), None

    async def restore_missing(self, redis: Redis, position: EntryId) -> None:
        """Loads each new replica's snapshot, then the log from there up to `position`."""
        if self.is_current:
            return
        members = self._placer.replicas
        replay_after: dict[str, EntryId] = {}
        for replica in set(members.values()) - self._restored:
            saved = await self._load(redis, replica)
            for count, (chain, _) in enumerate(saved.tier.replay() if saved else (), 1):
                self._placer.occupancy.record_offloaded(replica, chain)
                if not count % _USES_PER_STEP:
                    await asyncio.sleep(0)
            # Unnamed tokens cannot be told apart, so a cache that we know would count them twice.
            is_new = not self._placer.occupancy.tokens_held(replica)
            for chain, unnamed_tokens in saved.gpu.replay() if saved else ():
                if chain or is_new:
                    self._placer.occupancy.record(replica, chain, unnamed_tokens)
            if is_new:
                replay_after[replica.name] = saved.through if saved else (0, 0)
        await self._replay(redis, replay_after, position)
        self._restored, self._members = set(members.values()), members

    async def save_changed(self, redis: Redis, position: Callable[[], EntryId]) -> None:
        """Routers take turns by a lock, so each replica is saved once per interval."""
        changed = self._outbox.changed_caches
        changed &= self._restored
        occupancy = self._placer.occupancy
        for replica in list(self._restored):
            key = self._keys.snapshot(replica.name)
            if await redis.expire(key, EXPIRY_S) and replica not in changed:
                continue
            size = max(1, occupancy.tokens_offloaded(replica) / _TIER_TOKENS_PER_INTERVAL)
            turn_ms = int(900 * self.interval_s * size)
            is_ours = await redis.set(self._keys.turn(replica.name), b"", nx=True, px=turn_ms)
            if is_ours and self._placer.replicas.get(replica.name) is replica:
                changed.discard(replica)
                caches = occupancy.snapshot(replica), occupancy.snapshot_offloaded(replica)
                saved = Saved(VERSION, replica.incarnation, position(), *caches)
                await redis.set(key, encode(saved), ex=EXPIRY_S)

    async def _load(self, redis: Redis, replica: Replica) -> Saved | None:
        data: Any = await redis.get(self._keys.snapshot(replica.name))
        saved = read_saved(data) if data else None
        if data and not saved:
            self._counter["skipped",] += 1
        return saved if saved and same_life(replica, saved.incarnation) else None

    async def _replay(self, redis: Redis, after: dict[str, EntryId], position: EntryId) -> None:
        entry = min(after.values(), default=position)
        while entry < position:
            bounds = "({}-{}".format(*entry), "{}-{}".format(*position)
            page: Any = await redis.xrange(self._keys.log, *bounds, count=_PAGE_ENTRIES)
            if not page:
                return
            for raw_id, fields in page:
                entry = entry_id(raw_id)
                if batch := read_batch(fields.get(b"b", b"")):
                    hints = [h for h in batch.hints if entry > after.get(h.replica, position)]
                    age_s = max(0.0, time.time() - batch.decided_at)
                    self._peers.apply_hints(hints, time.monotonic() - age_s)
