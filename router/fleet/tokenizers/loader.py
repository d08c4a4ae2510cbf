"""Loads a tokenizer for each model that appears, and checks its rendering against a replica's.

Both happen beside the requests, and are tried again after a failure.
"""

import asyncio
import logging
import random
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TypeVar

import aiohttp

from router.config.settings import ModelSettings, Settings
from router.fleet.checks.agent_check import check_agents, rendering_of
from router.fleet.checks.prompt_check import Prober, Unanswered, agrees, explain_difference
from router.fleet.fleet import UNLISTED_MODEL, Fleet
from router.fleet.server import Server
from router.fleet.tokenizers.files import find_tokenizer
from router.prompt.encoder import Encoders, Finding, TokenizerSpec
from router.prompt.fingerprint import Model

log = logging.getLogger(__name__)

_FIRST_RETRY_S, _LONGEST_RETRY_S = 2.0, 300.0

_POLL_S = 0.1
_OUTCOMES = {
    "adopted": "and the router now does the same",
    "differs": "so hits may be mispredicted",
}

_T = TypeVar("_T")


class TokenizerLoader:
    def __init__(self, settings: Settings, fleet: Fleet, encoders: Encoders) -> None:
        self._settings, self._fleet, self._encoders = settings, fleet, encoders
        self._tried: dict[str, bool] = {UNLISTED_MODEL: True}  # whether the first try has ended
        self._loaded: dict[str, TokenizerSpec] = {}  # as the files and settings have it
        self._findings: dict[str, Finding] = {}  # once the first try at a check has ended

    @property
    def has_tried_all(self) -> bool:
        return all(map(self._has_tried, {model.base for model in self._fleet.models.values()}))

    async def run(self, http: aiohttp.ClientSession) -> None:
        seen: dict[str, Model] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(_POLL_S)
                if seen == self._fleet.models:
                    continue
                seen = dict(self._fleet.models)
                for base in {model.base for model in seen.values()} - self._tried.keys():
                    self._tried[base] = False
                    tasks.create_task(self._load(base))
                    tasks.create_task(self._keep_checked(base, http))

    def _has_tried(self, base: str) -> bool:
        if not self._tried.get(base):
            return False
        return base in self._findings or base not in self._loaded or not self._live_server(base)

    async def _load(self, base: str) -> None:
        delay = _FIRST_RETRY_S
        while True:
            given = self._given(base)
            locations = [given.tokenizer] if given.tokenizer else self._roots(base)
            try:
                spec = await _in_daemon_thread(partial(self._build, locations, given))
            except LookupError as error:
                if not self._tried[base]:
                    log.warning(
                        "no tokenizer for %s (%s); its prompts are fingerprinted as bytes until "
                        "one loads. Set --tokenizer to a folder or a Hugging Face name",
                        *(base, error),
                    )
            else:
                is_news = spec != self._loaded.get(base)
                if is_news:
                    self._loaded[base] = spec
                    self._fleet.set_tokenizer(base, spec)
                if not spec.unanswered:
                    self._tried[base] = True
                    log.info("loaded the tokenizer of %s", base)
                    return
                if is_news:
                    log.warning(
                        "the Hub gave no answer on %s of %s; the router goes on with the files "
                        "that it has, and asks again. With no Hub, set HF_HUB_OFFLINE=1",
                        *(spec.unanswered, base),
                    )
            self._tried[base] = True
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_RETRY_S)

    async def _keep_checked(self, base: str, http: aiohttp.ClientSession) -> None:
        """Checks once, and again if the replica that answered is replaced, as in a rollout."""
        delay = _FIRST_RETRY_S
        while True:
            spec = self._loaded.get(base)
            if not spec or not (server := self._live_server(base)):
                await asyncio.sleep(10 * _POLL_S if base in self._findings else _POLL_S / 5)
                continue
            life = server.life
            try:
                await self._check(base, spec, server, Prober(http, server.endpoint.url, base))
            except Unanswered as cause:
                log.debug("could not check the prompts of %s: %s", base, cause)
                self._findings.setdefault(base, Finding("unchecked"))
                await asyncio.sleep(delay)
                delay = min(2 * delay, _LONGEST_RETRY_S)
                continue
            while spec is self._loaded[base] and server.life == life and not server.has_left:
                await asyncio.sleep(10 * _POLL_S)

    async def _check(self, base: str, spec: TokenizerSpec, server: Server, prober: Prober) -> None:
        vllm = rendering_of(server.version)
        samples, ours = await prober.samples(vllm), self._encoders[spec]
        finding = Finding("equal" if samples else "unchecked")
        in_use = own = replace(spec, vllm=vllm, finding=finding)
        if not agrees(ours, samples):
            search = partial(explain_difference, base, own, ours, samples, *await prober.settings())
            in_use = await _in_daemon_thread(search)
        encoder = await _in_daemon_thread(lambda: self._encoders[in_use])
        if samples and encoder.renders_exactly and not encoder.prints_time:
            in_use = await check_agents(in_use, encoder, prober)
            await _in_daemon_thread(lambda: self._encoders[in_use])
        if spec is not self._loaded[base]:
            return
        result, advice = in_use.finding
        if advice and in_use.finding != self._findings.get(base):
            message = "replica %s renders the prompts of %s differently, %s: %s"
            log.warning(message, server.name, base, _OUTCOMES[result], advice)
        self._findings[base] = in_use.finding
        self._fleet.set_tokenizer(base, in_use)

    def _live_server(self, base: str) -> Server | None:
        """Any of them, so that one which does not answer cannot hold up the check for ever."""
        live = [s for s in self._fleet.serving(base) if s.is_live and base in s.models.cards]
        return random.choice(live) if live else None

    def _given(self, base: str) -> ModelSettings:
        """The settings may be under any of the model's served names."""
        known, models = self._fleet.models, self._settings.models
        others = (models[name] for name in models if name in known and known[name].name == base)
        own = models.get(base) or next(others, ModelSettings())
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
        except Exception as error:  # noqa: BLE001 - the caller raises it
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
