"""What the replicas' own counters say of a run, even if one restarts during it."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Container, Sequence
from statistics import fmean

import aiohttp
import msgspec

from router.fleet.metrics_page import EnginePage, MetricsPage, has_restarted, parse_metrics
from router.fleet.reuse import count_tokens, prompt_and_cached

_POLL_S = 2.0


class EngineFigures(msgspec.Struct):
    queue_ms: float | None = None  # means per request
    prefill_ms: float | None = None
    decode_ms: float | None = None
    token_reuse: float | None = None
    preemptions: int | None = None
    request_shares: list[float] | None = None
    balance: float | None = None  # the busiest replica's requests, over the mean
    restarts: int = 0
    requests: int | None = None  # from every sender


class Counters:
    def __init__(
        self, http: aiohttp.ClientSession, replicas: Sequence[str], prefillers: Container[str] = ()
    ) -> None:
        self._http, self._prefillers = http, prefillers
        self.pages: dict[str, MetricsPage] = {}
        self._urls = list(dict.fromkeys(replicas))
        # By URL and data-parallel rank.
        self._gains: defaultdict[tuple[str, int], Counter[str]] = defaultdict(Counter)
        self._is_whole = False  # every replica answered at both ends of the run
        self._restarts = 0

    @contextlib.asynccontextmanager
    async def counting(self) -> AsyncIterator[None]:
        async def keep_polling() -> None:
            while True:
                await asyncio.sleep(_POLL_S)
                await self.poll()

        began_whole = await self.poll()
        polling = asyncio.create_task(keep_polling())
        try:
            yield
        finally:
            polling.cancel()
        self._is_whole = await self.poll() and began_whole

    async def poll(self) -> bool:
        """Says whether every replica answered."""
        return all(await asyncio.gather(*map(self._poll, self._urls)))

    def figures(self) -> EngineFigures:
        def total(series: str) -> float | None:
            """A sum over some of the replicas, or some of the run, would pass for the whole."""
            gains = self._gains.values()
            is_known = self._is_whole and gains and all(series in g for g in gains)
            return sum(g[series] for g in gains) if is_known else None

        def ratio(above: str, below: str, scale: float = 1) -> float | None:
            a, b = total(above), total(below)
            return scale * a / b if a is not None and b else None

        def mean_ms(phase: str) -> float | None:
            name = f"request_{phase}_time_seconds"
            return ratio(f"{name}_sum", f"{name}_count", 1000)

        figures = EngineFigures(mean_ms("queue"), mean_ms("prefill"), mean_ms("decode"))
        prompt, cached = prompt_and_cached(sum(self._gains.values(), Counter[str]()))
        if prompt and total("prefix_cache_queries_total") is not None:
            figures.token_reuse = cached / prompt
        preemptions = total("num_preemptions_total")
        figures.preemptions = None if preemptions is None else round(preemptions)
        figures.restarts = self._restarts
        # A prefill replica does part of other replicas' requests, and answers none.
        answering = [g for (url, _), g in self._gains.items() if url not in self._prefillers]
        served = sum(gains["request_success_total"] for gains in answering)
        if served and total("request_success_total"):
            shares = [gains["request_success_total"] / served for gains in answering]
            figures.requests = round(served)
            figures.request_shares, figures.balance = shares, max(shares) / fmean(shares)
        return figures

    async def _poll(self, url: str) -> bool:
        try:
            async with asyncio.timeout(5), self._http.get(f"{url}/metrics") as reply:
                page = parse_metrics(await reply.text(errors="replace"))
        except (aiohttp.ClientError, TimeoutError):
            return False
        if not page.engines:
            return False
        before, self.pages[url] = self.pages.get(url, page), page
        if has_restarted(before, page):
            before, self._restarts = MetricsPage(), self._restarts + 1
        for rank, engine in page.engines.items():
            self._gains[url, rank].update(self._read(url, engine))
            self._gains[url, rank].subtract(self._read(url, before.engines.get(rank, EnginePage())))
        return True

    def _read(self, url: str, engine: EnginePage) -> dict[str, int]:
        return {**engine.values, **count_tokens(engine, is_prefiller=url in self._prefillers)}
