"""A stub for the ways in which other vLLM versions, and KV stores behind them, lose the salt."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import web

from router.fleet.checks.probes import GENERATION_PROBES

BLOCK, CHUNK = 16, 256


@dataclass
class Engine:
    """A word is a token. Its own cache honours the salt; its store, if it has one, may not."""

    version: str = "0.33.0"
    model: str = "simulated"
    routes: tuple = tuple(GENERATION_PROBES)
    store: str | None = None  # "salted" or "unsalted"
    store_delay_s: float = 0
    counts_on: tuple = tuple(GENERATION_PROBES)  # routes whose replies have cached tokens
    caching: bool = True
    knows_salt: bool = True
    context: int = 4096
    cuts_long_input: bool = False
    has_metrics: bool = True
    others_hits: Counter = field(default_factory=Counter)  # added to the counters at each scrape
    bodies: list = field(default_factory=list)
    clock: Callable = time.monotonic

    async def start(self, stack):
        self._held, self._counters = {}, Counter()
        self._root = str(stack._tokenizer)
        app = web.Application()
        app.router.add_get("/{path:.*}", self._describe)
        for route in self.routes:
            app.router.add_post(route, self._answer)
        self.url = await stack.serve(app)
        self.name = self.url.partition("://")[2]
        return self

    async def _describe(self, request):
        if request.path == "/metrics" and self.has_metrics:
            self._counters.update(self.others_hits)
            names = ["generation_tokens", "prompt_tokens"]
            names += [
                f"{k}prefix_cache_{n}" for k in ("", "external_") for n in ("hits", "queries")
            ]
            lines = [f'vllm:{n}_total{{engine="0"}} {float(self._counters[n])}' for n in names]
            lines += [f'vllm:cache_config_info{{enable_prefix_caching="{self.caching}"}} 1.0']
            return web.Response(text="\n".join(lines))
        card = {
            "id": self.model,
            "root": f"{self._root}/{self.model}",
            "max_model_len": self.context,
        }
        pages = {
            "/health": {},
            "/version": {"version": self.version},
            "/v1/models": {"data": [card]},
        }
        return web.json_response(
            pages.get(request.path), status=200 if request.path in pages else 404
        )

    async def _answer(self, request):
        self.bodies.append(body := await request.json())
        salt = body.get("cache_salt") if self.knows_salt else None
        texts = (body[k] for k in ("messages", "prompt", "input", "query", "text_1") if k in body)
        words = tuple(str(next(texts)).split())
        if body.get("model", self.model) != self.model:
            return web.json_response({}, status=404)
        if not isinstance(salt, str | None):
            return web.json_response({"error": {"param": "cache_salt"}}, status=400)
        if len(words) > self.context and not self.cuts_long_input:
            return web.json_response({"error": {"message": "too long"}}, status=400)
        own = self._look_up(("own", salt), words, BLOCK, 0) if self.caching else 0
        place = ("store", salt if self.store == "salted" else None)
        stored = self._look_up(place, words, CHUNK, self.store_delay_s) if self.store else 0
        self._counters.update(
            prompt_tokens=len(words),
            prefix_cache_queries=len(words) * self.caching,
            prefix_cache_hits=own,
            external_prefix_cache_queries=(len(words) - own) * bool(self.store),
            external_prefix_cache_hits=max(0, stored - own),
        )
        usage = {"prompt_tokens": len(words)}
        if request.path in self.counts_on:
            usage["prompt_tokens_details"] = {"cached_tokens": max(own, stored)}
        return web.json_response({"usage": usage})

    def _look_up(self, place, words, unit, delay_s):
        """Gives the tokens that were held, and holds the whole units from now on."""
        now, length = self.clock(), len(words) // unit * unit
        held_from = self._held.setdefault((place, words[:length]), now + delay_s)
        return length if held_from < now else 0
