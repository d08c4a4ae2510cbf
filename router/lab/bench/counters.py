"""What the replicas' own counters say of a run, even if one restarts during it."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from statistics import fmean

import aiohttp
import msgspec

from router.fleet.metrics_page import MetricsPage, has_restarted, parse_metrics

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


class Counters:
    def __init__(self, http: aiohttp.ClientSession, replicas: Sequence[str]) -> None:
        self._http = http
        self.pages: dict[str, MetricsPage] = {}
        self._gains: dict[str, defaultdict[str, float]] = {r: defaultdict(float) for r in replicas}
        self._restarts = 0

    @contextlib.asynccontextmanager
    async def counting(self) -> AsyncIterator[None]:
        async def keep_polling() -> None:
            while True:
                await asyncio.sleep(_POLL_S)
                await self.poll()

        await self.poll()
        polling = asyncio.create_task(keep_polling())
        try:
            yield
        finally:
            polling.cancel()
        await self.poll()

    async def poll(self) -> None:
        await asyncio.gather(*map(self._poll, self._gains))

    def figures(self) -> EngineFigures:
        def total(series: str) -> float | None:
            """A sum over some of the replicas would pass for one over all."""
            gains = list(self._gains.values())
            return (
                sum(g[series] for g in gains) if gains and all(series in g for g in gains) else None
            )

        def ratio(above: str, below: str, scale: float = 1) -> float | None:
            a, b = total(above), total(below)
            return scale * a / b if a is not None and b else None

        def mean_ms(phase: str) -> float | None:
            name = f"request_{phase}_time_seconds"
            return ratio(f"{name}_sum", f"{name}_count", 1000)

        figures = EngineFigures(mean_ms("queue"), mean_ms("prefill"), mean_ms("decode"))
        figures.token_reuse = ratio("prefix_cache_hits_total", "prefix_cache_queries_total")
        preemptions = total("num_preemptions_total")
        figures.preemptions = None if preemptions is None else round(preemptions)
        figures.restarts = self._restarts
        if served := total("request_success_total"):
            shares = [gains["request_success_total"] / served for gains in self._gains.values()]
            figures.request_shares, figures.balance = shares, max(shares) / fmean(shares)
        return figures

    async def _poll(self, url: str) -> None:
        try:
            async with asyncio.timeout(5), self._http.get(f"{url}/metrics") as reply:
                page = parse_metrics(await reply.text(errors="replace"))
        except (aiohttp.ClientError, TimeoutError):
            return
        if not page.engines:
            return
        before, self.pages[url] = self.pages.get(url, page), page
        if has_restarted(before, page):
            before, self._restarts = MetricsPage(), self._restarts + 1
        for series in {name for engine in page.engines.values() for name in engine.values}:
            self._gains[url][series] += page.total(series) - before.total(series)
