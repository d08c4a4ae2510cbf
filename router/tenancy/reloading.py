"""Keeps the directory of tenants in step with its files."""

import asyncio
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

from router.config.base import ConfigError
from router.tenancy.directory import Directory

log = logging.getLogger(__name__)

POLL_S = 0.5


class Tenants:
    def __init__(self, load: Callable[[], Directory], config_file: Path | None) -> None:
        self._load = load
        self._config_files = [config_file] if config_file else []
        self.directory = load()
        self.problem = ""
        self._loaded = self._contents()

    async def run(self) -> None:
        # Contents are compared, since Kubernetes swaps a mounted file by renaming a link.
        seen = self._loaded
        while True:
            await asyncio.sleep(POLL_S)
            before, seen = seen, await asyncio.to_thread(self._contents)
            # A file that is still being written could parse, with tenants missing.
            if seen == before and (seen != self._loaded or self.problem):
                self._loaded = seen
                await self._reload()

    async def _reload(self) -> None:
        try:
            self.directory = await asyncio.to_thread(self._load)
        except ConfigError as error:
            if str(error) != self.problem:
                log.error("tenants were not reloaded and stay as they were: %s", error)
            self.problem = str(error)
        else:
            self.problem = ""
            log.info("reloaded %d tenants", len(self.directory.tenants))

    def _contents(self) -> list[bytes]:
        digests = []
        for path in self._config_files + self.directory.files:
            try:
                digests.append(hashlib.sha256(path.read_bytes()).digest())
            except OSError:
                digests.append(b"")
        return digests
