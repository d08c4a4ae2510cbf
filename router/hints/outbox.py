"""Collects this router's changes into batches. It never waits, and never grows past a bound."""

import asyncio
import secrets
import time
from collections import deque

from router.hints.format import BEGAN, EMPTIED, ENDED, TAKEN_BACK, VERSION, Batch, Hint
from router.prompt.chain import Prompt
from router.routing.peer_lines import LineNews
from router.routing.replica import Replica
from router.telemetry.miss_causes import Sent
from router.telemetry.series import Counter

MAX_BYTES = 8 << 20
_BATCH_BYTES = 128 << 10
_HINT_OVERHEAD_BYTES, _PIECE_BYTES = 150, 40
_MOST_NAMED = 1024


class Outbox:
    def __init__(self, counter: Counter) -> None:
        self.router = secrets.token_hex(8)
        self.has_news = asyncio.Event()
        self.changed_caches: set[Replica] = set()
        self.bytes = 0
        self._counter = counter
        self._hints: deque[Hint] = deque()
        self._named: deque[tuple[int, Sent]] = deque(maxlen=_MOST_NAMED)
        self._loads: set[Replica] = set()
        self._since = 0.0
        self._sequence = 0

    def began(self, replica: Replica, prompt: Prompt, waited_s: float) -> None:
        about, waited_ms = (replica.name, replica.incarnation), int(1000 * waited_s)
        self._add(replica, Hint(BEGAN, *about, prompt.chain, waited_ms, prompt.outline))

    def named(self, key: int, sent: Sent) -> None:
        self._named.append((key, sent))
        self.has_news.set()

    def ended(self, replica: Replica, tip: bytes, unnamed_tokens: int) -> None:
        self._add(replica, Hint(ENDED, replica.name, replica.incarnation, tip, unnamed_tokens))

    def taken_back(self, replica: Replica, tip: bytes) -> None:
        self._add(replica, Hint(TAKEN_BACK, replica.name, replica.incarnation, tip))

    def emptied(self, replica: Replica, kept_tokens: int) -> None:
        self._add(replica, Hint(EMPTIED, replica.name, replica.incarnation, b"", kept_tokens))

    def load_changed(self, replica: Replica) -> None:
        self._loads.add(replica)
        self.has_news.set()

    def forget_except(self, replicas: set[Replica]) -> None:
        self._loads &= replicas
        self.changed_caches &= replicas

    def take(self, line: LineNews) -> Batch:
        self._sequence += 1
        batch = Batch(VERSION, self.router, self._sequence, self._since or time.time(), line=line)
        floor = self.bytes - _BATCH_BYTES
        while self._hints and self.bytes > floor:
            batch.hints.append(self._pop())
        batch.loads = {replica.name: replica.published for replica in self._loads}
        self._loads.clear()
        batch.named = list(self._named)
        self._named.clear()
        if not self._hints:
            self._since = 0.0
            self.has_news.clear()
        return batch

    def put_back(self, batch: Batch) -> None:
        self._hints.extendleft(reversed(batch.hints))
        self.bytes += sum(map(_size, batch.hints))

    def _add(self, replica: Replica, hint: Hint) -> None:
        self._hints.append(hint)
        self.bytes += _size(hint)
        self._since = self._since or time.time()
        self.changed_caches.add(replica)
        while self.bytes > MAX_BYTES:
            self._pop()
            self._counter["dropped",] += 1
        self.has_news.set()

    def _pop(self) -> Hint:
        hint = self._hints.popleft()
        self.bytes -= _size(hint)
        return hint


def _size(hint: Hint) -> int:
    pieces = sum(len(hashes) for _, hashes in hint.outline.opening) if hint.outline else 0
    return len(hint.chain) + _HINT_OVERHEAD_BYTES + _PIECE_BYTES * pieces
