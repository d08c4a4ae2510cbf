"""The background work with Redis: write our batches and read the others'.

A short log carries changes. A snapshot per replica lets a new router start warm, so the log can be
trimmed to a size that depends on the fleet's caches and not on its traffic.
"""

import asyncio
import contextlib
import logging
import time
from typing import Any

from redis.asyncio import Redis

from router.config.settings import Settings
from router.fleet.fleet import Fleet
from router.hints.client import FAILURES, Address
from router.hints.format import EXPIRY_S, EntryId, Keys, encode, entry_id, read_batch
from router.hints.outbox import Outbox
from router.hints.peers import SILENT_FOR_S, Peers
from router.hints.snapshots import Snapshots
from router.prompt.chain import STRIDE, WIDTH
from router.routing.policies import Warm
from router.routing.scheduler import Scheduler
from router.telemetry.metrics import Metrics
from router.telemetry.miss_causes import History

log = logging.getLogger(__name__)

BATCH_GAP_S = 0.01
HEARTBEAT_S = 1.0
MIN_LOG_BYTES = 1 << 20

_RECONNECT_S = 0.5
_READ_ENTRIES = 16
_ENTRY_OVERHEAD_BYTES = 32


class Sharing:
    def __init__(
        self,
        settings: Settings,
        fleet: Fleet,
        scheduler: Scheduler,
        outbox: Outbox,
        metrics: Metrics,
        history: History,
    ) -> None:
        self._address, self._keys = Address(settings), Keys(settings.pool)
        self._fleet, self._placer, self._metrics = fleet, scheduler.placer, metrics
        self.outbox, self.peers, self._lines = (
            outbox,
            Peers(scheduler, history),
            scheduler.peer_lines,
        )
        self.is_up: bool | None = None  # None until the first attempt ends
        self.problem = ""  # why it was last away
        self._snapshots = Snapshots(
            self._keys, self._placer, self.peers, self.outbox, metrics.hints
        )
        self._position: EntryId = (0, 0)
        self._mean_entry_bytes = 1024.0
        self._log_bytes = MIN_LOG_BYTES

    @property
    def has_loaded(self) -> bool:
        return self._snapshots.is_current

    async def run(self) -> None:
        while True:
            try:
                await self._share()
            except* FAILURES as errors:
                self._set_up(False, errors.exceptions[0])
            self.peers.expire(time.monotonic())
            self.outbox.forget_except(set(self._fleet.server_of))
            await asyncio.sleep(_RECONNECT_S)

    async def flush(self) -> None:
        """Gives the last hints a moment to leave, before the router exits."""
        for _ in range(20):
            if self.is_up and self.outbox.has_news.is_set():
                await asyncio.sleep(BATCH_GAP_S)
        await asyncio.sleep(BATCH_GAP_S)

    async def _share(self) -> None:
        redis = await self._address.connect()
        try:
            sent = await self._send(redis, heartbeat=True)
            if self._position == (0, 0):
                self._position = sent
            # An ACL may allow writing and not reading.
            await redis.xread({self._keys.log: "$"}, count=1)
            self._set_up(True)
            async with asyncio.TaskGroup() as tasks:
                for work in (self._write, self._read, self._save):
                    tasks.create_task(work(redis))
        finally:
            with contextlib.suppress(*FAILURES):
                await redis.aclose()

    def _set_up(self, is_up: bool, error: BaseException | None = None) -> None:
        if is_up and self.is_up is False:
            log.warning("Redis at %s is back", self._address)
        elif not is_up and self.is_up is not False:
            # redis-py's messages can end in a client's repr, with its settings.
            self.problem = f"{type(error).__name__}: {str(error).partition('<')[0][:120]}"
            log.warning(
                "Redis at %s is away (%s); routing by the ring and what this router knows",
                *(self._address, self.problem),
            )
        self.is_up = is_up
        if isinstance(self._placer.policy, Warm):
            self._placer.policy.peers_unheard = not is_up

    async def _write(self, redis: Redis) -> None:
        heartbeat_at = time.monotonic() + HEARTBEAT_S
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(heartbeat_at - time.monotonic()):
                    await self.outbox.has_news.wait()
            is_due = time.monotonic() >= heartbeat_at - BATCH_GAP_S
            await self._send(redis, heartbeat=is_due)
            if is_due:
                heartbeat_at = time.monotonic() + HEARTBEAT_S
                self.peers.expire(time.monotonic())
            await asyncio.sleep(0 if self.outbox.bytes > MIN_LOG_BYTES // 8 else BATCH_GAP_S)

    async def _send(self, redis: Redis, heartbeat: bool) -> EntryId:
        batch = self.outbox.take(self._lines.news())
        if heartbeat:
            replicas = self._fleet.server_of
            batch.heartbeat, batch.schemes = True, self._schemes()
            batch.loads = {r.name: load for r in replicas if (load := r.published).requests}
            cache_bytes = sum(r.cache_tokens for r in replicas) // STRIDE * WIDTH
            self._log_bytes = max(MIN_LOG_BYTES, 2 * cache_bytes)
        data = encode(batch)
        size = len(data) + _ENTRY_OVERHEAD_BYTES
        # Rises quickly and falls slowly, so that large entries cannot overrun the budget.
        step = 0.5 if size > self._mean_entry_bytes else 0.05
        self._mean_entry_bytes += step * (size - self._mean_entry_bytes)
        entries = max(2 * _READ_ENTRIES, int(self._log_bytes / self._mean_entry_bytes))
        try:
            raw_id = await redis.xadd(self._keys.log, {"b": data}, maxlen=entries)
        except BaseException:
            self.outbox.put_back(batch)
            raise
        self._metrics.hints["sent",] += len(batch.hints)
        if heartbeat:
            await redis.expire(self._keys.log, EXPIRY_S)
        return entry_id(raw_id)

    async def _read(self, redis: Redis) -> None:
        heard_at = time.monotonic()
        while True:
            await self._snapshots.restore_missing(redis, self._position)
            after = {self._keys.log: "{}-{}".format(*self._position)}
            streams: Any = await redis.xread(after, count=_READ_ENTRIES, block=100)  # type: ignore[arg-type]
            for raw_id, fields in streams[0][1] if streams else ():
                self._position, heard_at = entry_id(raw_id), time.monotonic()
                self._receive(fields.get(b"b", b""))
            if time.monotonic() - heard_at > SILENT_FOR_S:
                # Not even our own heartbeats: a new master's ids are behind the old one's.
                self._position, heard_at = (0, 0), time.monotonic()

    def _receive(self, data: bytes) -> None:
        batch = read_batch(data)
        if batch is None:
            self._metrics.hints["skipped",] += 1
        elif batch.router != self.outbox.router:
            now = time.monotonic()
            self.outbox.changed_caches.update(self.peers.apply_hints(batch.hints, now))
            schemes = self._schemes() if batch.heartbeat else {}
            if self.peers.apply_load(batch, schemes, now):
                self._snapshots.restore_again()
            if batch.hints:
                self._metrics.hints["received",] += len(batch.hints)
                self._metrics.hint_lag.observe(max(0.0, time.time() - batch.decided_at))

    async def _save(self, redis: Redis) -> None:
        while True:
            await asyncio.sleep(self._snapshots.interval_s)
            await self._snapshots.save_changed(redis, lambda: self._position)

    def _schemes(self) -> dict[str, str]:
        """An adapter has the scheme of its base model."""
        return {name: m.scheme for name, m in self._fleet.models.items() if m.name == m.base}
