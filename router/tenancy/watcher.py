"""Watches the config's files, and gives a snapshot of them after each edit."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field, replace
from subprocess import SubprocessError

from router.config.base import ConfigError
from router.config.half_written import is_open_for_writing, why_cut_short
from router.config.loading import Overridden
from router.config.settings import Settings
from router.tenancy.roster import Contents, Reading, Roster, Source, content_of, read, read_in_child

log = logging.getLogger(__name__)

POLL_S = 0.5
RETRY_S = 5.0
WRITER_PATIENCE_S = 30.0  # a program that keeps a file open must not hold an edit up for ever

_FILES_PER_S = 4000  # thousands of key files are polled less often


@dataclass(frozen=True)
class Snapshot:
    """With a `problem`, the settings and tenants are those that were last read without one."""

    settings: Settings  # less the tenants
    roster: Roster | None
    asks_for_keys: bool
    overridden: Overridden = field(default_factory=dict)
    warning: str = ""
    problem: str = ""


class ConfigWatcher:
    def __init__(self, source: Source) -> None:
        reading = read(source)
        if reading.problem:
            raise ConfigError(reading.problem)
        self.snapshot, self.skipped = _snapshot_of(reading), reading.skipped
        self._source = source
        self._files = self._in_force = reading.files  # as last read, and as last taken over
        self._is_asked = asyncio.Event()

    def ask_for_reload(self) -> None:
        """Without the wait for the files to stay the same."""
        if self._files:
            self._is_asked.set()
        else:
            log.warning("there is nothing to reload, as no file was given with --config")

    async def snapshots(self) -> AsyncIterator[Snapshot]:
        seen, changed_at = self._files, 0.0
        while self._files:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(POLL_S, len(self._files) / _FILES_PER_S)):
                    await self._is_asked.wait()
            before, seen = seen, await asyncio.to_thread(_contents, self._files)
            if seen != before:
                changed_at = time.monotonic()
            # A file that is still being written could parse, with tenants missing.
            is_due = seen == before != self._files
            if is_due and time.monotonic() < changed_at + WRITER_PATIENCE_S:
                is_due = not await asyncio.to_thread(_has_writer, seen)
            if is_due or self._is_asked.is_set():
                self._is_asked.clear()
                yield await self.reload()

    async def reload(self) -> Snapshot:
        try:
            reading = await asyncio.to_thread(read_in_child, self._source)
        except (OSError, SubprocessError) as error:
            self._report(f"the process that reads them failed with {type(error).__name__}")
            await asyncio.sleep(RETRY_S)
            return self.snapshot
        # If they have changed again, the next poll sees that.
        if reading.files == await asyncio.to_thread(_contents, reading.files):
            self._adopt(reading)
        return self.snapshot

    def _adopt(self, reading: Reading) -> None:
        self._files = reading.files
        if cut := self._cut_short(reading.files):
            self._report(cut)
        elif reading.settings is None:
            # Whoever adds the first tenants means to shut others out, even if the file is wrong.
            if reading.asks_for_keys:
                self.snapshot = replace(self.snapshot, asks_for_keys=True)
            self._report(reading.problem)
        elif self.snapshot.roster and not reading.roster:
            cause = "they are gone; only a restart turns isolation off"
            self._report(f"{self._source.config}: tenants: {cause}")
        else:
            if reading.roster:
                log.info("reloaded %d tenants", len(reading.roster.tenants))
            if reading.warning and reading.warning != self.snapshot.warning:
                log.warning("%s", reading.warning)
            self._in_force, self.snapshot = reading.files, _snapshot_of(reading)

    def _report(self, problem: str) -> None:
        is_shut = self.snapshot.asks_for_keys and not self.snapshot.roster
        outcome = "every caller is refused" if is_shut else "the settings stay as they were"
        log.error("the config was not reloaded, and %s: %s", outcome, problem)
        self.snapshot = replace(self.snapshot, problem=problem)

    def _cut_short(self, files: Contents) -> str:
        for path, content in files.items():
            before = self._in_force.get(path) or b""
            if content not in (None, before) and (cause := why_cut_short(before, content or b"")):
                return f"{path}: {cause}"
        return ""


def _snapshot_of(reading: Reading) -> Snapshot:
    assert reading.settings
    has_tenants = reading.roster is not None
    return Snapshot(
        reading.settings, reading.roster, has_tenants, reading.overridden, reading.warning
    )


def _contents(paths: Iterable[str]) -> Contents:
    return {path: content_of(path) for path in paths}


def _has_writer(paths: Iterable[str]) -> bool:
    return any(map(is_open_for_writing, paths))
