"""A simulated replica with the habits that vLLM has under operators' flags."""

import asyncio
import json
from collections import deque

from aiohttp import web

from router.api.errors import ApiError
from router.api.events import KEEP_ALIVE
from router.lab.engine.live import LiveEngine
from router.lab.engine.replica import SimReplica
from router.lab.engine.scheduler import Engine

BUSY = "The engine is currently busy and cannot accept new requests."


class _AdapterEngine(Engine):
    """Passes over the requests whose adapter has no room among those running."""

    def __init__(self, spec, max_loras):
        super().__init__(spec)
        self.max_loras, self.adapters, self.deferred = max_loras, {}, set()

    def _admit(self, step):
        if not self.adapters or self.running >= self.spec.max_num_seqs:
            return super()._admit(step)
        running, passed = {self.adapters.get(r) for r in self.decoding} - {None}, deque()
        while (
            self.waiting
            and len(running | {self.adapters.get(self.waiting[0])} - {None}) > self.max_loras
        ):
            passed.append(self.waiting.popleft())
        admitted = super()._admit(step)
        self.deferred.update(passed)
        self.waiting.extendleft(reversed(passed))
        return admitted


class _Rank(LiveEngine):
    gives_reasons = True

    def metrics(self, rank, model):
        lines, waiting = super().metrics(rank, model), self.shown_waiting
        deferred = len(self.engine.deferred.intersection(waiting))
        by_reason = {"capacity": len(waiting) - deferred, "deferred": deferred}
        return lines + [
            f'vllm:num_requests_waiting_by_reason{{engine="{rank}",reason="{reason}"}} {count}'
            for reason, count in by_reason.items()
            if self.gives_reasons
        ]


class QuirkyReplica(SimReplica):
    def __init__(
        self, spec, *arguments, max_loras=1, gives_reasons=True, context=None, other_names=(),
        loadable=(), probe_s=None, keep_alive_s=None, max_queued=None, **options,
    ):  # fmt: skip
        super().__init__(spec, *arguments, **options)
        self.ranks = [_Rank(spec) for _ in self.ranks]
        for rank in self.ranks:
            rank.engine, rank.gives_reasons = _AdapterEngine(spec, max_loras), gives_reasons
        self._adapters = list(self._adapters)
        self.context, self.other_names, self.loadable = context, other_names, loadable
        self.probe_s, self.keep_alive_s, self.max_queued = probe_s or {}, keep_alive_s, max_queued
        self.health_status, self.version = 200, None

    def app(self):
        app = super().app()
        app.middlewares.append(self._slow_probes)
        return app

    @web.middleware
    async def _slow_probes(self, request, handler):
        if request.path in self.probe_s:
            await asyncio.sleep(self.probe_s[request.path])
        return await handler(request)

    async def _health(self, request):
        return web.Response(status=self.health_status)

    async def _version(self, request):
        return web.json_response({"version": self.version or "simulated"})

    async def _models(self, request):
        base, *adapters = json.loads((await super()._models(request)).body)["data"]
        base["max_model_len"] = self.context or base["max_model_len"]
        others = [{**base, "id": name} for name in self.other_names]
        return web.json_response({"object": "list", "data": [base, *others, *adapters]})

    def _read(self, path, body):
        model = body.get("model")
        if model in self.other_names:
            body.set("model", self.model)
        elif model in self.loadable and model not in self._adapters:
            self._adapters.append(model)
        request, engine = super()._read(path, body), self.ranks[0].engine
        if self.context and request.prompt_tokens + request.output_tokens > self.context:
            raise ApiError(400, "long", f"This model's maximum context length is {self.context}.")
        if self.max_queued and engine.running + len(engine.waiting) >= self.max_queued:
            raise ApiError(503, "busy", BUSY)
        if model in self._adapters:
            engine.adapters[request] = model
        return request

    async def _stream(self, http, reply, request, progress):
        async def keep_alive():
            while self.keep_alive_s:
                await asyncio.sleep(self.keep_alive_s)
                if http.transport:
                    http.transport.write(b"%x\r\n%b\r\n" % (len(KEEP_ALIVE), KEEP_ALIVE))

        if not self.keep_alive_s:
            return await super()._stream(http, reply, request, progress)
        commenting = asyncio.create_task(keep_alive())
        try:
            return await super()._stream(http, reply, request, progress)
        finally:
            commenting.cancel()
