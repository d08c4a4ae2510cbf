"""One round of the canary on one server: does a prompt under one salt hit under another?

A prompt is planted under one salt and then guessed under a fresh one. Replies that count cached
tokens show whether the guess hit. Where they do not, the engine's counters are read before and
after it. Both include a KV store behind the engine, which may know nothing of salts.
"""

import asyncio
import random
import re
import secrets
from collections import Counter
from typing import Any, NamedTuple

import aiohttp

from router.api.routes import ROUTES
from router.api.usage import Usage, read_usage
from router.fleet.checks.probes import COHERE_EMBED, PROBES, STORE_PROBE_WORDS, UNSALTED_ROUTES
from router.fleet.checks.salt_versions import CHUNKED_EMBEDDINGS, gap_for_route
from router.fleet.server import Server, Verdict

STORE_WRITE_S = 1.0  # stores save in the background

_BLOCKS = 4
_FEWEST_WORDS = 32
_COUNTER_TRIES = 4
_COUNTER_LAG_S = 0.05
_TIMEOUT_S = 120.0  # the probe may wait in a busy engine's queue
_SCRAPE_TIMEOUT_S = 5.0
_WORDS = "and but for not you all can her was one our out day get has him his how man new".split()  # noqa: SIM905
_COUNTER = re.compile(
    rb"\nvllm:((?:external_)?prefix_cache_(?:hits|queries)|prompt_tokens)_total"
    rb"(?:\{[^\n]*\})? +(\d+(?:\.\d+)?(?:e\+\d\d?)?)"
)
_HITS, _STORE_HITS = b"prefix_cache_hits", b"external_prefix_cache_hits"
_STORE_QUERIES = b"external_prefix_cache_queries"
_ARRIVALS = (b"prefix_cache_queries", _STORE_QUERIES, b"prompt_tokens")


class Undecided(Exception):
    """The server is busy or answered oddly, which proves nothing either way."""


class Finding(NamedTuple):
    verdict: Verdict
    cause: str = ""  # why the route is closed, if it is
    is_measured: bool = False


class Planted(NamedTuple):
    route: str
    text: str
    tokens: int


_KNOWS_FIELD = Finding("isolated")
_ISOLATED = Finding("isolated", is_measured=True)
_LEAKS = Finding("leaks", "it, or a KV store behind it, gives cache hits across salts", True)


class SaltCheck:
    def __init__(
        self, server: Server, http: aiohttp.ClientSession, last_rank: bool = False
    ) -> None:
        self._server, self._http, self._replica = server, http, -1 if last_rank else 0

    async def by_replies(self, route: str) -> Finding | Planted:
        """Gives the planted prompt if replies cannot tell, for `by_counters` to go on with."""
        status, refusal = await self.send(route, "a", [1])
        if status in (404, 405, 501):
            return Finding("absent")
        engines = self._server.page.engines.values()
        is_caching = not engines or any(engine.caching is not False for engine in engines)
        if route in UNSALTED_ROUTES:
            return Finding("unsalted" if is_caching else "isolated")
        gap = gap_for_route(route, self._server.version, is_caching)
        if gap and (gap is not CHUNKED_EMBEDDINGS or await self._may_chunk(route)):
            return Finding("ignores_salt", str(gap))
        salt = secrets.token_hex(16)
        planted = await self.plant(route, salt)
        again = planted and await self.usage(planted, salt)
        if planted and again and again.cached:
            await self._let_store_save()
            guess = await self.usage(planted, secrets.token_hex(16))
            return _LEAKS if guess and guess.cached else _ISOLATED
        if status == 200 and is_caching and route == COHERE_EMBED:
            return Finding("unsalted")  # as before vLLM 0.36, which is no cause for an alert
        if status == 200 and is_caching:
            return Finding("ignores_salt", "it ignores cache_salt")
        if planted:
            return planted
        if b"cache_salt" in refusal:
            return _KNOWS_FIELD  # it takes none of our prompts
        raise Undecided(f"it answers the canary with {status}, whatever the salt")

    async def by_counters(self, planted: Planted, by_replies: list[Finding]) -> Finding:
        """Run one at a time. `by_replies` is what replies have shown on the server's other routes.

        Other callers move the counters too. So a guess has missed if there were few hits in all,
        and has hit if there were more than the others' tokens can account for.
        """
        await self._let_store_save()
        counters = await self._counters()
        # A store serves every route alike, so another route's replies can speak for it.
        if _STORE_HITS not in counters and _LEAKS in by_replies:
            return _LEAKS
        if _HITS not in counters and _STORE_HITS not in counters:
            return _KNOWS_FIELD  # nothing more can be seen
        enough, proofs, store_missed = planted.tokens // 4, 0, _ISOLATED in by_replies
        for _ in range(_COUNTER_TRIES):
            counters, rise = await self._rise_over_guess(planted, counters)
            hits = rise[_HITS] + rise[_STORE_HITS]
            if hits < enough:
                return _ISOLATED
            store_missed |= rise[_STORE_HITS] < enough
            proofs += hits - max(0, _arrived(rise) - planted.tokens) >= enough
            if proofs > 1:
                return _LEAKS
        if store_missed and not proofs:
            return _ISOLATED
        raise Undecided(
            "other traffic hides whether the canary hit its KV store; start vLLM with "
            "--enable-prompt-tokens-details"
        )

    async def plant(self, route: str, salt: str) -> Planted | None:
        """The prompt spans several blocks and two of a store's chunks, or as much as fits."""
        engines = self._server.page.engines.values()
        words = max([STORE_PROBE_WORDS, *(_BLOCKS * (e.block_tokens or 0) for e in engines)])
        while words >= _FEWEST_WORDS:
            text = " ".join(random.choices(_WORDS, k=words))
            status, reply = await self.send(route, text, salt)
            if status == 200:
                usage = read_usage(reply)
                return Planted(route, text, usage.prompt if usage else words)
            words = words * 2 // 3
        return None

    async def _may_chunk(self, route: str) -> bool:
        """Only an embedder that cuts its input into chunks takes more than its context."""
        context = self._server.models.context_tokens
        too_long = [1] * (context + 1)
        return not context or (await self.send(route, too_long, secrets.token_hex(16)))[0] != 400

    async def _let_store_save(self) -> None:
        if self._server.is_scraped and (await self._counters())[_STORE_QUERIES]:
            await asyncio.sleep(STORE_WRITE_S)

    async def _rise_over_guess(
        self, planted: Planted, before: Counter[bytes]
    ) -> tuple[Counter[bytes], Counter[bytes]]:
        """The counters after a guess, and how far they rose. They can trail its reply."""
        await self.usage(planted, secrets.token_hex(16))
        after = await self._counters()
        if _arrived(after - before) < planted.tokens:
            await asyncio.sleep(_COUNTER_LAG_S)
            after = await self._counters()
        if before.keys() - after.keys():
            raise Undecided("its metrics could not be read")
        return after, after - before

    async def usage(self, planted: Planted, salt: str, **fields: Any) -> Usage | None:
        status, reply = await self.send(planted.route, planted.text, salt, **fields)
        if status != 200:
            raise Undecided(f"it answers {status} to a prompt that it took before")
        return read_usage(reply)

    async def _counters(self) -> Counter[bytes]:
        """Summed over its engines. Empty for a server whose metrics the router cannot read."""
        try:
            status, page = await self._fetch("GET", "/metrics", _SCRAPE_TIMEOUT_S)
        except Undecided:
            status, page = 0, b""
        if status != 200 and self._server.is_scraped:
            raise Undecided("its metrics could not be read")
        counters: Counter[bytes] = Counter()
        for name, value in _COUNTER.findall(b"\n" + page):
            counters[name] += int(float(value))
        return counters

    async def post(self, route: str, body: dict[str, Any]) -> tuple[int, bytes]:
        body = {"model": self._server.models.base or None, **body}
        rank = self._server.replicas[self._replica].rank
        headers = {} if rank is None else {"X-data-parallel-rank": str(rank)}
        return await self._fetch("POST", route, _TIMEOUT_S, json=body, headers=headers)

    async def send(self, route: str, text: Any, salt: Any, **fields: Any) -> tuple[int, bytes]:
        probe = PROBES[route](text) if route in PROBES else {}
        body = {**probe, "cache_salt": salt, **fields}
        status, content = await self.post(route, body)
        if ROUTES[route].lacks_flag(status, content):
            return 404, content
        if status in (401, 403):
            raise Undecided("it refuses the router's key; set WARMROUTE_UPSTREAM_API_KEY")
        if status not in (200, 400, 404, 405, 422, 501):
            raise Undecided(f"it answers {status}; the canary keeps trying")
        return status, content

    async def _fetch(
        self, method: str, path: str, timeout_s: float, **options: Any
    ) -> tuple[int, bytes]:
        url = self._server.endpoint.url + path
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._http.request(method, url, allow_redirects=False, **options) as reply,
            ):
                return reply.status, await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Undecided(f"the canary failed with {type(error).__name__}") from None


def _arrived(rise: Counter[bytes]) -> int:
    """Prompt tokens from all callers. Which counter has them depends on what caches are on."""
    return max(rise[name] for name in _ARRIVALS)
