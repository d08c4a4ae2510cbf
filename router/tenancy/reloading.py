"""Keeps the tenants and aliases in step with the config's files."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from subprocess import SubprocessError

from router.api.aliases import Aliases
from router.config.base import ConfigError
from router.config.half_written import is_open_for_writing, why_cut_short
from router.config.settings import Settings
from router.tenancy.directory import ANYONE, Caller, Directory
from router.tenancy.roster import Contents, Reading, Roster, Source, content_of, read, read_in_child
from router.tenancy.tokens import SigningKeys

log = logging.getLogger(__name__)

POLL_S = 0.5
RETRY_S = 5.0
WRITER_PATIENCE_S = 30.0  # a program that keeps a file open must not hold an edit up for ever

_FILES_PER_S = 4000  # thousands of key files are polled less often


class Tenants:
    """Every router has one, since the first tenants may be added while it runs."""

    def __init__(self, source: Source) -> None:
        reading = read(source)
        if reading.problem:
            raise ConfigError(reading.problem)
        assert reading.settings
        self._is_logged = reading.settings.usage_log is not None
        self.signing_keys = SigningKeys()
        self.warning, self.skipped = reading.warning, reading.skipped
        self.directory: Directory | None = None
        self._take(reading.settings, reading.roster)
        self.are_configured = reading.asks_for_keys  # so callers need a credential
        self.problem = ""  # why the files are not in force
        self.on_reload: Callable[[], None] = lambda: None
        self._source = source
        self._files = self._in_force = reading.files  # as last read, and as last taken over
        self.overridden = reading.overridden
        self._is_asked = asyncio.Event()

    @property
    def have_rates(self) -> bool:
        return self.directory is not None and self.directory.has_rates

    def identify(self, headers: Mapping[str, str], peer: str | None) -> Caller | None:
        if self.directory:
            return self.directory.identify(headers, peer)
        return None if self.are_configured else self._anyone

    def ask_for_reload(self) -> None:
        """Without the wait for the files to stay the same."""
        if self._files:
            self._is_asked.set()
        else:
            log.warning("there is nothing to reload, as no file was given with --config")

    async def run(self) -> None:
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
                await self.reload()

    async def reload(self) -> None:
        try:
            reading = await asyncio.to_thread(read_in_child, self._source)
        except (OSError, SubprocessError) as error:
            self._report(f"the process that reads them failed with {type(error).__name__}")
            await asyncio.sleep(RETRY_S)
            return
        # If they have changed again, the next poll sees that.
        if reading.files == await asyncio.to_thread(_contents, reading.files):
            self._adopt(reading)
            self.on_reload()

    def _adopt(self, reading: Reading) -> None:
        self._files = reading.files
        if cut := self._cut_short(reading.files):
            self._report(cut)
        elif reading.settings is None:
            # Whoever adds the first tenants means to shut others out, even if the file is wrong.
            self.are_configured |= reading.asks_for_keys
            self._report(reading.problem)
        elif self.directory and not reading.roster:
            cause = "they are gone; only a restart turns isolation off"
            self._report(f"{self._source.config}: tenants: {cause}")
        else:
            self._take(reading.settings, reading.roster)
            self._in_force, self.overridden = reading.files, reading.overridden
            self.are_configured, self.problem = self.directory is not None, ""
            if self.directory:
                log.info("reloaded %d tenants", len(self.directory.tenants))
            if reading.warning and reading.warning != self.warning:
                log.warning("%s", reading.warning)
            self.warning = reading.warning

    def _take(self, settings: Settings, roster: Roster | None) -> None:
        self.settings = settings  # as they were last read without a mistake
        self.aliases = aliases = Aliases.of(settings.aliases)
        self.directory = Directory(roster, aliases, self.signing_keys) if roster else None
        self.signing_keys.configure(settings.oidc)
        is_plain = not (aliases or self._is_logged)
        self._anyone = ANYONE if is_plain else Caller(is_metered=self._is_logged, aliases=aliases)

    def _report(self, problem: str) -> None:
        is_shut = self.are_configured and not self.directory
        outcome = "every caller is refused" if is_shut else "the settings stay as they were"
        log.error("the config was not reloaded, and %s: %s", outcome, problem)
        self.problem = problem

    def _cut_short(self, files: Contents) -> str:
        for path, content in files.items():
            before = self._in_force.get(path) or b""
            if content not in (None, before) and (cause := why_cut_short(before, content or b"")):
                return f"{path}: {cause}"
        return ""


def _contents(paths: Iterable[str]) -> Contents:
    return {path: content_of(path) for path in paths}


def _has_writer(paths: Iterable[str]) -> bool:
    return any(map(is_open_for_writing, paths))
