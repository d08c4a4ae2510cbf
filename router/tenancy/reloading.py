"""Keeps the directory of tenants in step with its files."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from subprocess import SubprocessError

from router.config.base import ConfigError
from router.tenancy.directory import ANYONE, Caller, Directory
from router.tenancy.roster import Reading, Source, file_digest, read, read_in_child

log = logging.getLogger(__name__)

POLL_S = 0.5
RETRY_S = 5.0

_FILES_PER_S = 4000  # thousands of key files are polled less often


class Tenants:
    """Every router has one, since the first tenants may be added while it runs."""

    def __init__(self, source: Source) -> None:
        reading = read(source)
        if reading.problem:
            raise ConfigError(reading.problem)
        assert reading.settings
        self._anyone = Caller(is_metered=True) if reading.settings.usage_log else ANYONE
        self.directory = Directory(reading.roster) if reading.roster else None
        self.are_configured = reading.asks_for_keys  # so callers need a credential
        self.problem = ""  # why the files are not in force
        self.on_reload: Callable[[], None] = lambda: None
        self._source = source
        self._files = reading.files

    def identify(self, headers: Mapping[str, str], peer: str | None) -> Caller | None:
        if self.directory:
            return self.directory.identify(headers, peer)
        return None if self.are_configured else self._anyone

    async def run(self) -> None:
        seen = self._files
        while self._files:
            await asyncio.sleep(max(POLL_S, len(self._files) / _FILES_PER_S))
            before, seen = seen, await asyncio.to_thread(self._digests)
            # A file that is still being written could parse, with tenants missing.
            if seen == before and seen != self._files:
                await self.reload()

    async def reload(self) -> None:
        try:
            reading = await asyncio.to_thread(read_in_child, self._source)
        except (OSError, SubprocessError) as error:
            self._report(f"the process that reads them failed with {type(error).__name__}")
            await asyncio.sleep(RETRY_S)
        else:
            self._adopt(reading)
            self.on_reload()

    def _adopt(self, reading: Reading) -> None:
        self._files = reading.files
        if reading.problem:
            # Whoever adds the first tenants means to shut others out, even if the file is wrong.
            self.are_configured |= reading.asks_for_keys
            self._report(reading.problem)
        elif reading.roster:
            self.directory, self.are_configured, self.problem = Directory(reading.roster), True, ""
            log.info("reloaded %d tenants", len(self.directory.tenants))
        elif self.directory:
            cause = "they are gone; only a restart turns isolation off"
            self._report(f"{self._source.config}: tenants: {cause}")
        else:
            self.are_configured, self.problem = False, ""

    def _report(self, problem: str) -> None:
        is_shut = self.are_configured and not self.directory
        outcome = "every caller is refused" if is_shut else "they stay as they were"
        log.error("tenants were not reloaded, and %s: %s", outcome, problem)
        self.problem = problem

    def _digests(self) -> dict[str, bytes]:
        return {path: file_digest(path) for path in self._files}
