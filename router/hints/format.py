"""What routers write to Redis. docs/redis.md gives the layout; a break needs a new VERSION."""

from typing import Annotated

import msgspec

from router.prompt.chain import WIDTH
from router.prompt.outline import Outline
from router.routing.occupancy import Snapshot
from router.routing.peer_lines import LineNews
from router.telemetry.miss_causes import Sent

VERSION = 3
EXPIRY_S = 3600  # of every key; running routers keep renewing it

BEGAN, ENDED, TAKEN_BACK, EMPTIED = range(4)

EntryId = tuple[int, int]

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 40)]
_MAX_REPLAYED_BYTES = 256 << 20


class Keys:
    def __init__(self, pool: str) -> None:
        # The braces keep a pool's keys in one Cluster slot.
        self._prefix = f"warmroute:{{{pool}}}:v{VERSION}"
        self.log = f"{self._prefix}:log"
        self.limits = f"warmroute:{{{pool}}}:v1:limits"  # its layout has a version of its own

    def snapshot(self, replica: str) -> str:
        return f"{self._prefix}:cache:{replica}"

    def turn(self, replica: str) -> str:
        return f"{self._prefix}:turn:{replica}"


class Hint(msgspec.Struct, array_like=True, gc=False):
    kind: int
    replica: str
    incarnation: str
    chain: bytes = b""  # whole if it BEGAN, and afterwards only its last fingerprint
    # BEGAN: the milliseconds that it had waited. ENDED: the tokens that it left and that have no
    # fingerprint. EMPTIED: how many of the newest tokens are still there.
    amount: _Count = 0
    outline: Outline | None = None  # if it BEGAN


class Batch(msgspec.Struct, omit_defaults=True):
    version: int
    router: str
    sequence: _Count
    decided_at: float  # Unix time of its oldest hint
    hints: list[Hint] = []
    loads: dict[str, tuple[_Count, _Count, _Count]] = {}
    named: list[tuple[int, Sent]] = []  # the requests that replies' ids stand for, by their digests
    line: LineNews = msgspec.field(default_factory=LineNews)
    # A heartbeat lists all of its router's load, and its fingerprint schemes.
    heartbeat: bool = False
    schemes: dict[str, str] = {}


class Saved(msgspec.Struct):
    version: int
    incarnation: str
    through: EntryId  # the last log entry that it includes
    gpu: Snapshot
    tier: Snapshot


encode = msgspec.msgpack.Encoder().encode
_decode_batch = msgspec.msgpack.Decoder(Batch).decode
_decode_saved = msgspec.msgpack.Decoder(Saved).decode
_MALFORMED = (msgspec.MsgspecError, ValueError, RecursionError)


def entry_id(raw: bytes | str) -> EntryId:
    milliseconds, _, sequence = (raw.decode() if isinstance(raw, bytes) else raw).partition("-")
    return int(milliseconds), int(sequence)


def read_batch(data: bytes) -> Batch | None:
    """None if it is malformed or of another version."""
    try:
        batch = _decode_batch(data)
    except _MALFORMED:
        return None
    whole = all(len(hint.chain) % WIDTH == 0 for hint in batch.hints)
    return batch if batch.version == VERSION and whole and 0 <= batch.decided_at < 1e12 else None


def read_saved(data: bytes) -> Saved | None:
    try:
        saved = _decode_saved(data)
    except _MALFORMED:
        return None
    is_whole = _is_whole(saved.gpu) and _is_whole(saved.tier)
    return saved if saved.version == VERSION and is_whole and min(saved.through) >= 0 else None


def _is_whole(snapshot: Snapshot) -> bool:
    ends: list[int] = []
    for parent, run in snapshot.runs:
        if not -1 <= parent < len(ends) or not run or len(run) % WIDTH:
            return False
        ends.append(len(run) + (ends[parent] if parent >= 0 else 0))
    return sum(ends) < _MAX_REPLAYED_BYTES and all(use < len(ends) for use in snapshot.uses)
