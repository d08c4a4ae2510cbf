"""Shares what tenants use of their limits, through a Redis stream that holds the last minute.

A router writes once a second, and at once when a tenant has used enough for the others to need to
know. It then asks them to answer. Each entry says how far its writer has read, and holds all that the
writer had used by then. Only when all have answered may a router take a new share of what is left:
before that, another could still be spending a share that it worked out from older figures.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import msgspec
from redis.asyncio import Redis

from router.config.settings import Settings
from router.hints.client import FAILURES, TIMEOUT_S, Address
from router.hints.format import EntryId, Keys, entry_id
from router.tenancy.ledger import WINDOW_S, Entry, Ledger

log = logging.getLogger(__name__)

HEARTBEAT_S = 1.0
SILENT_FOR_S = 3.0

_RECONNECT_S, _LOADING_S = 0.5, 10.0
_GAP_S, _BURST = 0.01, 50  # between entries on average, and how many may come without it
_BATCH_ENTRIES, _READ_ENTRIES = 500, 8

_Change = Annotated[int, msgspec.Meta(gt=-(1 << 48), lt=1 << 48)]


class Use(msgspec.Struct, gc=False):
    router: str
    clock: Annotated[float, msgspec.Meta(ge=0, lt=1e11)]
    entries: list[tuple[str, _Change, _Change, _Change]]
    read_through: EntryId = (0, 0)
    asks: bool = False  # for an answer now
    is_last: bool = False


class _Peer(NamedTuple):
    wrote_at: float
    read_through: EntryId


_decode = msgspec.msgpack.Decoder(Use).decode


class LimitSharing:
    def __init__(self, settings: Settings, ledger: Ledger, is_needed: Callable[[], bool]) -> None:
        self._address = Address(settings)
        self._key = Keys(settings.pool).limits
        self._ledger, self._is_needed = ledger, is_needed
        self._router = secrets.token_hex(8)
        self._has_news, self._heard_back = asyncio.Event(), asyncio.Event()
        ledger.is_shared, ledger.on_news = True, self._ask
        self.is_up: bool | None = None  # None until the first attempt ends
        self._position: EntryId = (0, 0)
        self._redis_ahead_s = 0.0  # its clock, less ours
        self._peers: dict[str, _Peer] = {}
        self._counted: list[str] = []  # the peers for which a share is left
        self._unanswered: deque[tuple[EntryId, list[Entry]]] = deque()
        self._is_asking = False
        self._renew_at = 0.0
        self._is_leaving = self._has_left = False

    @property
    def is_loading(self) -> bool:
        return self.is_up is None and self._is_needed()

    async def run(self) -> None:
        while True:
            try:
                if self._is_needed():
                    await self._share()
            except* FAILURES as errors:
                if self.is_up is not False:
                    cause = type(errors.exceptions[0]).__name__
                    log.warning(
                        "Redis is away (%s); this router keeps to its share of limits", cause
                    )
                self.is_up, self._ledger.is_cut_off = False, True
            await asyncio.sleep(_RECONNECT_S)

    async def flush(self) -> None:
        """Tells the others of the last use, and that they need leave no share for this router."""
        self._is_leaving = True
        self._has_news.set()
        for _ in range(25):
            if self.is_up and not self._has_left:
                await asyncio.sleep(_GAP_S)

    def _ask(self) -> None:
        self._is_asking = True
        self._has_news.set()

    async def _share(self) -> None:
        redis = await self._address.connect()
        try:
            sent = await self._send(redis, [])
            # A new master's ids can be behind the old one's.
            self._position = min(self._position, (sent[0] - 1, 0))
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._read(redis))
                tasks.create_task(self._write(redis))
        finally:
            with contextlib.suppress(*FAILURES):
                await redis.aclose()

    async def _write(self, redis: Redis) -> None:
        async with asyncio.timeout(_LOADING_S):
            await self._heard_back.wait()  # after the whole of the last minute
        if self.is_up is False:
            log.warning("Redis is back; limits are shared again")
            # The others may take a moment longer to find it again.
            now = self._ledger.now()
            self._peers |= {name: _Peer(now, (0, 0)) for name in self._counted}
        self.is_up, self._ledger.is_cut_off, paid_until = True, False, 0.0
        self._ask()
        while True:
            self._count_routers()
            now = time.monotonic()
            paid_until = max(paid_until, now - _BURST * _GAP_S) + _GAP_S
            if paid_until > now:
                await asyncio.sleep(paid_until - now)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await self._has_news.wait()
            await self._exchange(redis)

    async def _exchange(self, redis: Redis) -> None:
        """An entry that fails is not sent again, since it may have arrived."""
        self._has_news.clear()
        is_last = self._is_leaving
        entries, sent = self._ledger.take_unsent(_BATCH_ENTRIES), (0, 0)
        try:
            sent = await self._send(redis, entries)
        finally:
            self._unanswered.append((sent, entries))
        async with asyncio.timeout(TIMEOUT_S):
            await self._heard_back.wait()
        self._has_left = is_last

    async def _send(self, redis: Redis, entries: list[Entry]) -> EntryId:
        self._heard_back.clear()
        now = self._ledger.now()
        use = Use(self._router, now, entries, self._position, self._is_asking, self._is_leaving)
        if self._ledger.has_unsent:
            use.read_through, use.asks = (0, 0), False  # the rest follows at once
            self._has_news.set()
        else:
            self._is_asking = False
        data = msgspec.msgpack.encode(use)
        oldest = 1000 * int(now + self._redis_ahead_s - WINDOW_S) if self.is_up else 0
        sent = entry_id(await redis.xadd(self._key, {"u": data}, minid=max(0, oldest)))
        self._redis_ahead_s = sent[0] / 1000 - now
        if not self.is_up or now > self._renew_at:
            self._renew_at = now + WINDOW_S / 2
            await redis.expire(self._key, 2 * WINDOW_S)
        return sent

    async def _read(self, redis: Redis) -> None:
        while True:
            after = {self._key: "{}-{}".format(*self._position)}
            streams: Any = await redis.xread(after, count=_READ_ENTRIES, block=200)  # type: ignore[arg-type]
            for raw_id, fields in streams[0][1] if streams else ():
                self._position = entry_id(raw_id)
                with contextlib.suppress(msgspec.MsgspecError, UnicodeError):
                    self._receive(_decode(fields.get(b"u", b"")))

    def _receive(self, use: Use) -> None:
        if use.router == self._router:
            self._heard_back.set()
            return
        written_at = self._position[0] / 1000 - self._redis_ahead_s
        skew_s = written_at - use.clock
        self._ledger.add_from_peer(use.entries, round(skew_s) if abs(skew_s) > 2 else 0)
        self._peers[use.router] = _Peer(0 if use.is_last else written_at, use.read_through)
        if self.is_up:
            self._count_routers()
            if use.asks:
                self._has_news.set()

    def _count_routers(self) -> None:
        """Also tells the ledger what all of them have answered."""
        ledger, since = self._ledger, self._ledger.now() - SILENT_FOR_S
        self._peers = {name: peer for name, peer in self._peers.items() if peer.wrote_at > since}
        self._counted, ledger.routers = list(self._peers), 1 + len(self._peers)
        answered = min((peer.read_through for peer in self._peers.values()), default=None)
        while self._unanswered and (answered is None or self._unanswered[0][0] <= answered):
            ledger.note_heard(self._unanswered.popleft()[1])
