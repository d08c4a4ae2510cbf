"""Writes a JSON line for each request, from a thread, and keeps lines that cannot be written yet."""

import asyncio
import contextlib
import errno
import fcntl
import logging
import os
import select
import stat
import threading
import time
from collections import deque
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import msgspec

from router.config.base import ConfigError
from router.telemetry.record import Record
from router.telemetry.writer import DROPPED_LINES

log = logging.getLogger(__name__)

VERSION = 1
MAX_WAITING_LINES = 200_000  # about 60 MB
CLOSE_WAIT_S = 10.0
BATCH_GAP_S = 0.1  # each wake-up takes the interpreter lock from the event loop
STALLED_AFTER_S = 5.0

_COMPLAIN_EVERY_S = 30.0
_FILE_BATCH_BYTES = 256 << 10
_LABELS = ("usage",)

_Cause = Annotated[str, msgspec.Meta(pattern=r"^\w+\Z")]  # it heads a column of CSV
_Tokens = Annotated[int, msgspec.Meta(ge=0)]


class UsageLine(msgspec.Struct, omit_defaults=True, gc=False):
    """Fields may be added. A change to the meaning of one needs a new VERSION."""

    version: int
    time: datetime
    id: str
    tenant: str
    user: str
    model: str
    route: str
    status: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    estimated: bool
    alias: str = ""
    audio_seconds: int = 0
    missed: dict[_Cause, _Tokens] = {}


_encode = msgspec.json.Encoder().encode


def is_standard_output(path: Path) -> bool:
    return str(path) in ("-", "stdout", "/dev/stdout")


class UsageLog:
    def __init__(self, path: Path) -> None:
        self._path = None if is_standard_output(path) else path
        self._name = self._path or "standard output"
        self._waiting: deque[bytes] = deque()
        # The thread alone writes these.
        self._batch, self._written = b"", 0
        self._error = ""
        self._moved_at = time.monotonic()
        try:
            self._open()
        except OSError as error:
            raise ConfigError(f"usage_log: cannot write {self._name}: {error.strerror}") from None
        self.lost = 0
        DROPPED_LINES[_LABELS] += 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._write_on, name="usage writer", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        return len(self._waiting) + self._batch.count(b"\n", self._written)

    @property
    def problem(self) -> str:
        """Why lines are not being written; empty while they are."""
        is_stalled = time.monotonic() - self._moved_at > STALLED_AFTER_S
        cause = self._error or ("it takes no more data" if is_stalled else "")
        return cause and f"cannot write {self._name}: {cause}"

    def write(self, record: Record) -> None:
        if len(self._waiting) >= MAX_WAITING_LINES:
            self._lose(1)
            return
        line = UsageLine(
            VERSION,
            datetime.now(UTC),
            record.request_id,
            record.tenant,
            record.user,
            record.unlisted_model or record.model,
            record.route,
            record.status,
            *record.bill,
            record.alias,
            record.audio_s,
        )
        for cause, tokens in record.missed:
            if tokens > 0:
                line.missed[cause] = line.missed.get(cause, 0) + tokens
        try:
            self._waiting.append(_encode(line))
        except UnicodeEncodeError:  # a caller can send half of a surrogate pair
            for name in ("tenant", "user", "model"):
                setattr(line, name, getattr(line, name).encode(errors="replace").decode())
            self._waiting.append(_encode(line))

    async def run(self) -> None:
        """Complains for as long as lines cannot be written."""
        complained_at = None
        while True:
            await asyncio.sleep(BATCH_GAP_S * 2)
            problem, now = self.problem, time.monotonic()
            if problem and (complained_at is None or now > complained_at + _COMPLAIN_EVERY_S):
                complained_at = now
                log.error(
                    "usage_log: %s; %d lines wait in memory, and %d are LOST",
                    *(problem, self.waiting, self.lost),
                )
            elif complained_at is not None and not problem:
                complained_at = None
                log.warning("usage_log: it is being written again; %d lines were lost", self.lost)

    def close(self) -> None:
        """Blocks until the last lines are written, or cannot be."""
        self._closing.set()
        self._thread.join(CLOSE_WAIT_S)
        if left := self.waiting:
            self._lose(left)
            cause = self.problem or f"{self._name} is too slow"
            log.error("usage_log: %s; %d lines are LOST at exit", cause, left)

    def _lose(self, lines: int) -> None:
        self.lost += lines
        DROPPED_LINES[_LABELS] += lines

    def _write_on(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(BATCH_GAP_S)
            try:
                self._write_waiting()
            except OSError as error:
                self._error = error.strerror or type(error).__name__
            self._moved_at = time.monotonic()
        with contextlib.suppress(OSError):
            os.fsync(self._descriptor)
        os.close(self._descriptor)

    def _write_waiting(self) -> None:
        while self._batch or self._waiting:
            self._follow_rotation()
            if not self._batch:
                self._batch = self._next_batch()
            try:
                if self._path and self._is_file:
                    self._append_whole_lines()
                else:
                    self._written += os.write(self._descriptor, self._batch[self._written :])
            except BlockingIOError:
                poll = select.poll()
                poll.register(self._descriptor, select.POLLOUT)
                poll.poll()
                continue
            self._error, self._moved_at = "", time.monotonic()
            if self._written == len(self._batch):
                self._batch, self._written = b"", 0

    def _append_whole_lines(self) -> None:
        """Routers may share the file. A line that a full disk tears is taken back, under a lock, or
        another router's would land inside it."""
        descriptor = self._descriptor
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            if self._ends_within_a_line():  # a router has crashed there
                os.write(descriptor, b"\n")
            end = self._written + os.write(descriptor, self._batch[self._written :])
            self._written = self._batch.rfind(b"\n", 0, end) + 1
            if torn := end - self._written:
                os.ftruncate(descriptor, max(0, os.fstat(descriptor).st_size - torn))
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)

    def _ends_within_a_line(self) -> bool:
        assert self._path
        try:
            with self._path.open("rb") as file:
                file.seek(-1, os.SEEK_END)
                return file.read() != b"\n"
        except OSError:  # it is empty
            return False

    def _next_batch(self) -> bytes:
        """Whole lines, and into a pipe no more than it takes at once, so that other writers'
        lines cannot land inside ours."""
        room = _FILE_BATCH_BYTES if self._is_file else select.PIPE_BUF
        lines: list[bytes] = []
        while self._waiting and (not lines or len(self._waiting[0]) < room):
            lines.append(self._waiting.popleft())
            room -= len(lines[-1]) + 1
        return b"\n".join(lines) + b"\n"

    def _follow_rotation(self) -> None:
        if self._path is None:
            return
        ours, is_moved = os.fstat(self._descriptor), True
        with contextlib.suppress(FileNotFoundError):
            is_moved = not os.path.samestat(os.stat(self._path), ours)
        if is_moved:
            old = self._descriptor
            self._open()
            os.close(old)

    def _open(self) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
        self._descriptor = os.open(self._path, flags, 0o666) if self._path else os.dup(1)
        self._is_file = stat.S_ISREG(os.fstat(self._descriptor).st_mode)
