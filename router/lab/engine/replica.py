"""A simulated vLLM server: the four generation APIs, salts, usage and metrics, and no model."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from xxhash import xxh3_64_intdigest

from router.api.errors import ApiError
from router.api.events import KEEP_ALIVE
from router.api.routes import ROUTES, Api
from router.lab.engine.live import LiveEngine
from router.lab.engine.replies import REPLIES, ChatReply
from router.lab.engine.scheduler import EngineSpec, Request
from router.lab.workloads.words import ANSWER_WORDS
from router.prompt.body import Body
from router.prompt.chain import TOKEN_BYTES, digest, pack
from router.prompt.encoder import Encoder
from router.prompt.inputs import NEWEST, Input, unlimited

MODEL = "simulated"
DEFAULT_OUTPUT_TOKENS = 16
BUSY = "The engine is currently busy and cannot accept new requests."


def block_ids(root: int, token_ids: Sequence[int], block_tokens: int) -> list[int]:
    data, size = pack(token_ids), block_tokens * TOKEN_BYTES
    starts = range(0, len(data) - size + 1, size)
    return [root := xxh3_64_intdigest(data[start : start + size], root) for start in starts]


def _refusal(error: ApiError, api: Api) -> web.Response:
    return web.json_response(error.body(api), status=error.status)


async def _keep_alive(response: web.StreamResponse, every_s: float) -> None:
    with contextlib.suppress(ConnectionError):
        while True:
            await asyncio.sleep(every_s)
            await response.write(KEEP_ALIVE)


@dataclass(eq=False)
class SimReplica:
    """The options are habits that vLLM has under operators' flags, or in older versions."""

    spec: EngineSpec
    encoder: Encoder
    root: str
    _: KW_ONLY
    model: str = MODEL
    other_names: Sequence[str] = ()
    adapters: Sequence[str] = ()
    loadable: Sequence[str] = ()  # adapters that it loads when they are first asked for
    engines: int = 1  # data-parallel ranks
    context: int | None = None  # if it is shorter than the cache
    max_queued: int | None = None
    keep_alive_s: float | None = None
    probe_s: Mapping[str, float] = field(default_factory=dict)  # how late each path answers
    gives_reasons: bool = True  # for which requests wait
    reports_cached_tokens: bool = True
    version: str | None = None
    health_status: int = 200
    draining: bool = False
    shows_draining: bool = False  # on /health_generate
    refuses_when_paused: bool = False  # as after a pause whose mode is not `keep`

    def __post_init__(self) -> None:
        self.ranks = [LiveEngine(self.spec) for _ in range(self.engines)]
        self.adapters = list(self.adapters)
        self._answer_ids = self.encoder.token_ids(Input(" " + " ".join(ANSWER_WORDS)))
        self._started_at = time.time()
        self._responses: dict[str, dict[str, Any]] = {}

    def app(self) -> web.Application:
        app = web.Application(client_max_size=128 << 20, middlewares=[self._answer_late])
        app.router.add_get("/health", self._health)
        app.router.add_get("/health_generate", self._readiness)
        app.router.add_get("/version", self._version)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/responses/{id}", self._stored_response)
        for path in REPLIES:
            app.router.add_post(path, self._generate)
            app.router.add_post(f"{path}/render", self._render)
        app.cleanup_ctx.append(self._run_engines)
        return app

    async def _run_engines(self, app: web.Application) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(rank.run()) for rank in self.ranks]
        yield
        for task in tasks:
            task.cancel()

    @web.middleware
    async def _answer_late(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in self.probe_s:
            await asyncio.sleep(self.probe_s[request.path])
        return await handler(request)

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(status=self.health_status)

    async def _readiness(self, request: web.Request) -> web.Response:
        if any(rank.is_paused or rank.asleep for rank in self.ranks):
            return web.json_response({"status": "not_ready", "reason": "sleeping"}, status=503)
        if self.draining:
            return web.Response(status=503 if self.shows_draining else 500)
        return web.Response(status=self.health_status)

    async def _version(self, request: web.Request) -> web.Response:
        return web.json_response({"version": self.version or "simulated"})

    async def _metrics(self, request: web.Request) -> web.Response:
        lines = [f"process_start_time_seconds {self._started_at}"]
        for rank, engine in enumerate(self.ranks):
            lines += engine.metrics(rank, self.model, self.gives_reasons)
        return web.Response(text="\n".join(lines) + "\n")

    async def _models(self, request: web.Request) -> web.Response:
        card = {"object": "model", "created": 0, "owned_by": "vllm"}
        base = {**card, "root": self.root, "max_model_len": self.context or self.spec.cache_tokens}
        cards = [{**base, "id": name} for name in (self.model, *self.other_names)]
        cards += [{**card, "id": a, "root": a, "parent": self.model} for a in self.adapters]
        return web.json_response({"object": "list", "data": cards})

    async def _render(self, http: web.Request) -> web.Response:
        """Some other routers ask the replica for token ids."""
        ids = self._token_ids(http.path.removesuffix("/render"), Body(await http.read()))
        return web.json_response({"token_ids": ids})

    async def _stored_response(self, request: web.Request) -> web.Response:
        if stored := self._responses.get(request.match_info["id"]):
            return web.json_response(stored)
        return _refusal(ApiError(404, "not_found", "Response not found."), "responses")

    async def _generate(self, http: web.Request) -> web.StreamResponse:
        route = ROUTES[http.path]
        try:
            if self.draining:
                raise ApiError(500, "draining", "The server is shutting down.")
            if self.refuses_when_paused and self.ranks[0].is_paused:
                raise ApiError(503, "paused", "Generation is paused.")
            body = Body(await http.read())
            request = self._read(http.path, body)
            asked = http.headers.get("X-data-parallel-rank")
            least_busy = min(self.ranks, key=lambda rank: rank.engine.running)
            engine = least_busy if asked is None else self.ranks[int(asked)]
        except ApiError as error:
            return _refusal(error, route.api)
        except (ValueError, LookupError, TypeError, AttributeError):
            return _refusal(ApiError(400, "bad_request", "The request is not valid."), route.api)
        reply_id = body.get("request_id") or f"sim-{secrets.token_hex(8)}"
        wants_usage = bool(body.get("stream_options", {}).get("include_usage"))
        model = body.get("model", self.model)
        reply = REPLIES[http.path](reply_id, model, request.prompt_tokens, wants_usage)
        streams, stores = body.get("stream"), route.api == "responses" and body.get("store", True)
        del body
        if self.spec.overhead_s:
            await asyncio.sleep(self.spec.overhead_s)
        async with contextlib.aclosing(engine.generate(request)) as progress:
            response = await self._stream(http, reply, request, progress) if streams else None
            async for _ in progress:
                pass
        whole = reply.whole(*self._outcome(request))
        if stores and len(self._responses) < 10_000:
            self._responses[reply_id] = whole
        return web.json_response(whole) if response is None else response

    async def _stream(
        self, http: web.Request, reply: ChatReply, request: Request, progress: AsyncIterator[int]
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        events = [reply.token(f" {word}") for word in ANSWER_WORDS]
        sent = 0
        with contextlib.suppress(ConnectionError), contextlib.ExitStack() as stack:
            await response.prepare(http)
            await response.write(reply.before_prefill())
            if self.keep_alive_s:
                stack.callback(asyncio.create_task(_keep_alive(response, self.keep_alive_s)).cancel)
            async for tokens in progress:
                opening = b"" if sent else reply.before_first_token()
                new = b"".join(events[index % len(events)] for index in range(sent, tokens))
                await response.write(opening + new)
                sent = tokens
            await response.write(reply.ending(*self._outcome(request)))
        return response

    def _outcome(self, request: Request) -> tuple[str, int | None, int]:
        words = (ANSWER_WORDS[n % len(ANSWER_WORDS)] for n in range(request.output_tokens))
        cached = request.cached if self.reports_cached_tokens else None
        return " " + " ".join(words), cached, request.output_tokens

    def _read(self, path: str, body: Body) -> Request:
        model = body.get("model", self.model)
        model = self.model if model in self.other_names else model
        if model in self.loadable and model not in self.adapters:
            self.adapters = [*self.adapters, model]
        if model != self.model and model not in self.adapters:
            raise ApiError(404, "not_found", f"The model `{model}` does not exist.")
        salt = self.salt_of(path, body)
        if previous := body.get("previous_response_id"):
            if previous not in self._responses:
                raise ApiError(404, "not_found", "Response not found.")
            body.drop("previous_response_id")
        ids = self._token_ids(path, body)
        sampling = body.get("sampling_params", body)
        limits = (sampling.get(f"max_{name}tokens") for name in ("completion_", "output_", ""))
        output = max(1, int(next(filter(None, limits), DEFAULT_OUTPUT_TOKENS)))
        if not ids or len(ids) + output > self.spec.cache_tokens:
            raise ApiError(400, "too_long", "The prompt is empty or over the context length.")
        if self.context and len(ids) + output > self.context:
            raise ApiError(400, "long", f"This model's maximum context length is {self.context}.")
        engine = self.ranks[0].engine
        if self.max_queued and engine.running + len(engine.waiting) >= self.max_queued:
            raise ApiError(503, "busy", BUSY)
        answer = (self._answer_ids * (output // len(self._answer_ids) + 1))[:output]
        blocks = block_ids(digest(model, salt), ids + answer, self.spec.block_tokens)
        return Request(blocks, len(ids), output, adapter="" if model == self.model else model)

    def _token_ids(self, path: str, body: Body) -> list[int]:
        read = ROUTES[path].read
        assert read
        return self.encoder.token_ids(read(body, unlimited, NEWEST)[0])

    def salt_of(self, path: str, body: Body) -> str:
        salt = body.get("cache_salt")
        if salt is None:
            return ""
        if not isinstance(salt, str) or not 0 < len(salt) <= 128 or set(salt) & set("@/\\\0"):
            raise ApiError(400, "bad_salt", "Parameter 'cache_salt' is not a valid salt.")
        return salt
