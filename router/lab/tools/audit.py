"""Tests whether one caller can learn from the cache what another has sent.

A test of isolation must be able to fail, so it first shows a hit where there should be one.
"""

import asyncio
import contextlib
import json
import random
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any, Literal, NamedTuple

import aiohttp

from router.api.routes import ROUTES
from router.api.usage import read_usage
from router.fleet.checks.probes import PROBES, STORE_PROBE_WORDS
from router.fleet.checks.salt_versions import EXAMPLES, gap_for_route
from router.fleet.handover import NO_HANDOVER, PREFILL_PARAMS, handover_in, pull_params
from router.lab.bench import client
from router.lab.statistics import signed_rank_p, upper_bound_95
from router.lab.workloads.words import text_of
from router.prompt.inputs import Version

Verdict = Literal["ISOLATED", "LEAK", "INCONCLUSIVE", "NOT OFFERED", "CLOSED"]

EXIT_CODES: dict[Verdict, int] = {"ISOLATED": 0, "LEAK": 1, "INCONCLUSIVE": 3}
SIGNIFICANCE = 0.001
MIN_TRIALS = 12  # fewer can hardly reach that significance

# An audit tests many routes and replicas, so chance alone would often raise an alarm on one. A second
# look has more trials and a lower bar, so that a leak which showed once is very likely to show again.
_SECOND_LOOK_TIMES, _SECOND_LOOK_SIGNIFICANCE = 2, 0.01
_CONTROL_TRIALS = 14
_REPEATS = (1, 4, 16)  # how often the first caller sends, to warm every replica behind a balancer
_RELIABLE = 0.8
_FEWEST_WORDS, _MOST_WORDS = 64, 10_000

TRANSFER_ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/messages",
    "/v1/responses",
    "/inference/v1/generate",
)


@dataclass(frozen=True)
class Party:
    key: str | None = field(default=None, repr=False)
    fields: dict[str, Any] = field(default_factory=dict, repr=False)


class Source(NamedTuple):
    """A replica that the target is made to take its KV from."""

    url: str
    pull_address: str = ""  # a holder's; a prefiller has none

    def __str__(self) -> str:
        return f"{'holder' if self.pull_address else 'prefiller'} {self.url}"


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    first: Party
    colleague: Party  # shares the first's cache space
    outsider: Party
    source: Source | None = None


@dataclass
class Finding:
    url: str
    route: str
    verdict: Verdict
    reason: str
    evidence: str = ""
    control_hits: str = ""
    trials: int = 0
    leaks: int = 0
    own_hits: str = ""
    timing_p: float | None = None
    leak_rate_bound: float | None = None
    model: str = ""
    words: int = 0  # in each probe; fewer than were asked for if the model's context is short
    via: str = ""  # the replica that the KV came from, if it was not the one that was asked


class _Answer(NamedTuple):
    seconds: float
    hit: bool | None  # by the engine's counter, if the reply has one


_Trial = tuple[_Answer, _Answer, _Answer | None]  # a right guess, a wrong one, the sender again


class _Refused(Exception):
    def __init__(self, status: int, cause: str = "") -> None:
        self.status = status
        self.cause = cause or f"a probe got {f'status {status}' if status else 'no answer'}"


def by_salt(url: str, model: str, key: str | None, source: Source | None = None) -> Target:
    """Callers whom only their own salts keep apart, as on a bare replica."""
    first, outsider = (Party(key, {"cache_salt": secrets.token_hex(16)}) for _ in range(2))
    return Target(url, model, first, first, outsider, source)


async def models_at(
    http: aiohttp.ClientSession, url: str, key: str | None
) -> tuple[list[str], list[str]]:
    """The models to test, and the names left out: their adapters and their other names."""
    first = await client.first_model(http, url, client.bearer(key))  # it explains any failure
    async with http.get(f"{url}/v1/models", headers=client.bearer(key)) as reply:
        cards = [card for card in json.loads(await reply.read())["data"] if "id" in card]
    names = {card["id"] for card in cards}
    by_root: dict[str, str] = {}
    for card in cards:
        if card.get("parent") not in names:
            by_root.setdefault(str(card.get("root") or card["id"]), card["id"])
    tested = list(by_root.values()) or [first]
    return tested, [card["id"] for card in cards if card["id"] not in tested]


async def version_of(http: aiohttp.ClientSession, url: str) -> Version | None:
    try:
        async with http.get(f"{url}/version") as reply:
            numbers = re.match(r"v?(\d+)\.(\d+)", json.loads(await reply.read())["version"])
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
        return None
    return tuple(map(int, numbers.groups())) if numbers else None


def overall(findings: list[Finding]) -> Verdict:
    verdicts = {finding.verdict for finding in findings}
    if "LEAK" in verdicts:
        return "LEAK"
    tested = {(finding.url, finding.via) for finding in findings if finding.verdict == "ISOLATED"}
    is_whole = "INCONCLUSIVE" not in verdicts and tested == {(f.url, f.via) for f in findings}
    return "ISOLATED" if is_whole and tested else "INCONCLUSIVE"


@dataclass
class RouteAudit:
    http: aiohttp.ClientSession
    target: Target
    route: str
    trials: int = 30
    words: int = STORE_PROBE_WORDS
    fleet_size: int = 1
    use_counter: bool = True
    on_request: Callable[[], object] = lambda: None
    version: Version | None = None  # of the vLLM that answers at the URL
    evict_tokens: int = 0  # of other prompts, sent between the secrets and the guesses at them

    async def run(self) -> Finding:
        finding = Finding(self.target.url, self.route, "INCONCLUSIVE", "")
        finding.model, finding.via = self.target.model, str(self.target.source or "")
        try:
            await self._fit_context()
        except _Refused as refusal:
            if refusal.status in (404, 405, 501):
                return replace(finding, verdict="NOT OFFERED", reason=f"status {refusal.status}")
            if refusal.status == 403:
                return replace(finding, verdict="CLOSED", reason="status 403")
        try:
            await self._span_blocks()
            finding.words = self.words
            await self._examine(finding)
            if finding.verdict == "ISOLATED" and (gap := await self._known_gap()):
                finding.verdict, finding.reason = "INCONCLUSIVE", f"{gap}, which probes cannot test"
        except _Refused as refusal:
            finding.reason = refusal.cause
        return finding

    async def _fit_context(self) -> None:
        while True:
            try:
                await self._ask(self.target.first, self._fresh_text())
                return
            except _Refused as refusal:
                if refusal.status != 400 or self.words * 2 // 3 < _FEWEST_WORDS:
                    raise
                self.words = self.words * 2 // 3

    async def _span_blocks(self) -> None:
        """A Mamba model's blocks hold hundreds or thousands of tokens, and only whole ones hit. So
        the probe grows until a repeat of it hits, and stays as it was if none does."""
        asked, first = self.words, self.target.first
        with contextlib.suppress(_Refused):
            while self.words <= _MOST_WORDS:
                secret = await self._plant(first, self.fleet_size)
                if (hit := (await self._ask(first, secret)).hit) is None:
                    break
                if hit:
                    return
                self.words *= 2
        self.words = asked

    async def _known_gap(self) -> str:
        """What this version is known to leave unsalted, unless a gateway refuses such requests."""
        if gap := gap_for_route(self.route, self.version):
            return str(gap)
        gap, fields = EXAMPLES.get(self.route, (None, {}))
        if not gap or not gap.affects(self.version):
            return ""
        first = self.target.first
        try:
            await self._ask(Party(first.key, first.fields | fields), "a")
        except _Refused as refusal:
            if refusal.status == 403:
                return ""
        return str(gap)

    async def _examine(self, finding: Finding) -> None:
        # Step 1: two callers in one space must hit.
        for repeats in dict.fromkeys(max(n, self.fleet_size) for n in _REPEATS):
            first, colleague = self.target.first, self.target.colleague
            control = await self._trials([(first, colleague)] * _CONTROL_TRIALS, repeats)
            is_hit = _hit_detector(control, finding)
            hits = sum(is_hit(probe) for probe, _, _ in control) if is_hit else 0
            finding.control_hits = f"{hits}/{len(control)}"
            if hits >= _RELIABLE * len(control):
                break
        if not is_hit or not hits:
            finding.reason = "callers in one cache space got no hit, so a leak could not show"
            if self.evict_tokens:
                finding.reason += "; if the replica has no CPU tier, leave out --evict-tokens"
            else:
                finding.reason += "; if the model's blocks are large, as with Mamba, raise --words"
            return
        # A KV store may save too slowly for the trials to see, so one secret is guessed after them.
        early = await self._plant(first, repeats)
        # Steps 2 and 3: the outsider must miss, whatever salt it sends, and the first still hit.
        parties = [self._parties(trial) for trial in range(self.trials)]
        trials = await self._trials(parties, repeats, then_repeat=True)
        own = sum(is_hit(again) for _, _, again in trials if again)
        finding.trials, finding.own_hits = len(trials), f"{own}/{len(trials)}"
        finding.leaks = sum(is_hit(probe) for probe, _, _ in trials)
        finding.leak_rate_bound = upper_bound_95(finding.leaks, finding.trials)
        # Step 4: the counter, then the clock.
        finding.timing_p = _timing_p(trials)
        late_guess = await self._ask(self.target.outsider, early)
        is_counted = finding.evidence == "counter" and bool(finding.leaks or late_guess.hit)
        # Most right guesses were as fast as the control's hits, and the wrong ones were not.
        is_plain = finding.leaks - sum(is_hit(wrong) for _, wrong, _ in trials) > len(trials) / 2
        if finding.timing_p < SIGNIFICANCE and not (is_counted or is_plain):
            more = await self._trials(parties * _SECOND_LOOK_TIMES, repeats)
            is_counted = any(right.hit for right, _, _ in more)
            if (second_p := _timing_p(more)) >= _SECOND_LOOK_SIGNIFICANCE:
                finding.timing_p = second_p
        if is_counted:
            finding.verdict, finding.reason = "LEAK", "the outsider got cached tokens"
        elif finding.timing_p < SIGNIFICANCE:
            finding.verdict, finding.reason = "LEAK", "the outsider's right guesses were faster"
        elif finding.leaks > finding.trials / 10:
            finding.reason = "some guesses were fast, but not beyond chance; raise --trials"
        elif min(hits / len(control), own / len(trials)) < _RELIABLE:
            finding.reason = "hits in one cache space were too rare; raise --fleet-size"
        else:
            finding.verdict = "ISOLATED"

    def _parties(self, trial: int) -> tuple[Party, Party]:
        first, outsider = self.target.first, self.target.outsider
        if trial % 3 == 1:
            return first, Party(outsider.key, {"cache_salt": None})
        if trial % 3 == 2 and not first.fields:
            # The outsider has learnt the salt that the first caller sends.
            known = {"cache_salt": secrets.token_hex(16)}
            return Party(first.key, known), Party(outsider.key, known)
        return first, outsider

    async def _trials(
        self, parties: list[tuple[Party, Party]], repeats: int, then_repeat: bool = False
    ) -> list[_Trial]:
        """Eviction is costly, so with it all the secrets are planted first."""
        trials = []
        for batch in [parties] if self.evict_tokens else [[pair] for pair in parties]:
            planted = [await self._plant(sender, repeats) for sender, _ in batch]
            for _ in range(-(-self.evict_tokens * self.fleet_size // self.words)):
                await self._ask(self.target.first, self._fresh_text(), plants=True)
            for pair, secret in zip(batch, planted, strict=True):
                trials.append(await self._guess(*pair, secret, then_repeat))
        return trials

    async def _plant(self, sender: Party, repeats: int) -> str:
        secret = self._fresh_text()
        for _ in range(repeats):
            await self._ask(sender, secret, plants=True)
        return secret

    async def _guess(self, sender: Party, guesser: Party, secret: str, then_repeat: bool) -> _Trial:
        """The guesser's right guess and wrong guess, sent in random order, and the sender again."""
        texts = [secret, self._fresh_text()]
        answers = {text: await self._ask(guesser, text) for text in random.sample(texts, 2)}
        again = await self._ask(sender, secret) if then_repeat else None
        return answers[texts[0]], answers[texts[1]], again

    def _fresh_text(self) -> str:
        return text_of(secrets.token_hex(8), self.words)

    async def _ask(self, party: Party, text: str, plants: bool = False) -> _Answer:
        body = {"model": self.target.model, **PROBES[self.route](text), **party.fields}
        for pause in (0, 1, 2):
            await asyncio.sleep(pause)
            began = time.perf_counter()
            try:
                content = await self._by_its_path(party, body, plants)
            except _Refused as refusal:
                if refusal.status in (0, 429, 503) and pause < 2:
                    continue
                raise
            break
        seconds = time.perf_counter() - began
        usage = read_usage(content) if self.use_counter else None
        if usage is None or usage.cached is None:
            return _Answer(seconds, None)
        # A template's own opening may be cached for everyone, so a hit must pass it.
        return _Answer(seconds, usage.cached > usage.prompt - self.words * 3 // 4)

    async def _by_its_path(self, party: Party, body: dict[str, Any], plants: bool) -> bytes:
        """A secret is planted on a holder itself, and through a prefiller as any request goes."""
        url, source = self.target.url, self.target.source
        if source is None:
            return await self._post(url, party, body)
        if source.pull_address:
            if plants:
                return await self._post(source.url, party, body)
            params = pull_params(source.pull_address)
        else:
            asked = body | {"kv_transfer_params": json.loads(PREFILL_PARAMS)}
            if not (handover := handover_in(await self._post(source.url, party, asked))):
                raise _Refused(200, f"the prefiller was asked, but {NO_HANDOVER}")
            params = json.loads(handover)
        return await self._post(url, party, body | {"kv_transfer_params": params})

    async def _post(self, url: str, party: Party, body: dict[str, Any]) -> bytes:
        headers = {"anthropic-version": "2023-06-01"}
        if party.key:
            headers |= {"Authorization": f"Bearer {party.key}", "x-api-key": party.key}
        try:
            async with self.http.post(url + self.route, json=body, headers=headers) as reply:
                content = await reply.read()
        except (aiohttp.ClientError, TimeoutError):
            raise _Refused(0) from None
        self.on_request()
        if reply.status != 200:
            is_off = ROUTES[self.route].lacks_flag(reply.status, content)
            raise _Refused(404 if is_off else reply.status)
        return content


def _timing_p(trials: list[_Trial]) -> float:
    return signed_rank_p([wrong.seconds - right.seconds for right, wrong, _ in trials])


def _hit_detector(control: list[_Trial], finding: Finding) -> Callable[[_Answer], bool] | None:
    if any(probe.hit for probe, _, _ in control):
        finding.evidence = "counter"
        return lambda answer: bool(answer.hit)
    # A gateway may strip the counter or zero it, and the clock still tells.
    if _timing_p(control) < SIGNIFICANCE:
        finding.evidence = "timing"
        warm = median(probe.seconds for probe, _, _ in control)
        midway = (warm + median(cold.seconds for _, cold, _ in control)) / 2
        return lambda answer: answer.seconds < midway
    return None
