"""Loads a tokenizer for each model that appears, off the event loop, retrying on failure."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from router.config.settings import ModelSettings, Settings
from router.fleet.fleet import UNLISTED_MODEL, Fleet
from router.fleet.tokenizer_files import find_tokenizer
from router.prompt.encoder import Encoders, TokenizerSpec

log = logging.getLogger(__name__)

_FIRST_RETRY_S, _LONGEST_RETRY_S = 2.0, 300.0

_T = TypeVar("_T")


class TokenizerLoader:
    def __init__(self, settings: Settings, fleet: Fleet, encoders: Encoders) -> None:
        self._settings, self._fleet, self._encoders = settings, fleet, encoders
        self._tried: dict[str, bool] = {UNLISTED_MODEL: True}  # whether the first try has ended

    @property
    def has_tried_all(self) -> bool:
        return all(self._tried.get(model.base) for model in self._fleet.models.values())

    async def run(self) -> None:
        async with asyncio.TaskGroup() as loads:
            while True:
                for base in {m.base for m in self._fleet.models.values()} - self._tried.keys():
                    self._tried[base] = False
                    loads.create_task(self._load(base))
                await asyncio.sleep(0.1)

    async def _load(self, base: str) -> None:
        delay = _FIRST_RETRY_S
        while True:
            given = self._given(base)
            locations = [given.tokenizer] if given.tokenizer else self._roots(base)
            try:
                spec = await _in_daemon_thread(lambda: self._build(locations, given))  # noqa: B023
                break
            except LookupError as error:
                if not self._tried[base]:
                    log.warning(
                        "no tokenizer for %s (%s); its prompts are fingerprinted as bytes until "
                        "one loads. Set --tokenizer to a folder or a Hugging Face name",
                        base,
                        error,
                    )
            self._tried[base] = True
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_RETRY_S)
        self._tried[base] = True
        self._fleet.set_tokenizer(base, spec)
        log.info("loaded the tokenizer of %s", base)

    def _given(self, base: str) -> ModelSettings:
        own = self._settings.models.get(base, ModelSettings())
        return ModelSettings(
            tokenizer=own.tokenizer or self._settings.tokenizer,
            chat_template=own.chat_template or self._settings.chat_template,
            chat_template_kwargs=own.chat_template_kwargs,
        )

    def _roots(self, base: str) -> list[str]:
        cards = [server.models.cards.get(base) for server in self._fleet.serving(base)]
        roots = [card.root for card in cards if card and card.root]
        # A bare alias such as "llama" could name a stranger's model on the Hub.
        return list(dict.fromkeys([*roots, base] if "/" in base else roots))

    def _build(self, locations: list[str], given: ModelSettings) -> TokenizerSpec:
        causes = []
        for location in locations:
            try:
                spec = find_tokenizer(location, given)
                self._encoders[spec]
            except Exception as error:  # noqa: BLE001 - the Hub, disk and two parsers each have their own
                causes.append(str(error).strip().partition("\n")[0] or type(error).__name__)
            else:
                return spec
        raise LookupError("; ".join(causes) or "its replicas do not say where it is")


async def _in_daemon_thread(work: Callable[[], _T]) -> _T:
    """Unlike `to_thread`, a download that hangs here cannot keep the process from exiting."""
    result: Future[_T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except LookupError as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
