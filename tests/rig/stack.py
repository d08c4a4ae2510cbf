"""Routers and replicas inside the test's own event loop, on loopback."""

import asyncio
import contextlib
import inspect
import json
import time
from dataclasses import replace

import aiohttp
import yaml
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from router.app import Router
from router.config.loading import load_settings
from router.lab.engine.fleet import listen
from router.lab.engine.replica import MODEL, SimReplica
from router.lab.engine.scheduler import EngineSpec
from router.lab.processes import local_url
from router.lab.workloads.words import text_of
from router.startup import watch_config

CHAT = "/v1/chat/completions"
SECRET = "0123456789abcdef0123456789abcdef"
TENANTS = [{"name": "acme", "api_keys": ["acme-key"]}, {"name": "bolt", "api_keys": ["bolt-key"]}]
FAST = EngineSpec(cache_tokens=65_536, step_s=0.001, prefill_tokens_per_s=1e6)
TOKEN = b'data: {"choices":[{"index":0,"delta":{"content":"x"}}]}\n\n'


def chat(*texts, **fields):
    """A system prompt, then turns; a number stands for that seed's 200 words."""
    roles = ["system", *["user", "assistant"] * len(texts)] if len(texts) > 1 else ["user"]
    texts = [text if isinstance(text, str) else text_of(text, 200) for text in texts]
    messages = [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]
    return {"model": MODEL, "messages": messages, "max_tokens": 1, **fields}


def key(name):
    return {"Authorization": f"Bearer {name}-key"}


async def until(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while True:
        result = condition()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.01)


async def open_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response


class Replica(SimReplica):
    """A simulated replica that notes its requests. A `fault` answers in the engine's place."""

    fault = None
    metrics_fault = None
    ignores_salt_on = ()

    async def start(self, port=0, host="127.0.0.1"):
        self.seen = []
        self.open_requests = 0
        app = self.app()
        app.middlewares.append(self._intercept)
        self._runner = await listen(app, port, host)
        self.port = self._runner.addresses[0][1]
        self.url, self.name = local_url(self.port), f"127.0.0.1:{self.port}"
        return self

    async def stop(self):
        for connection in self._runner.server.connections if self._runner.server else ():
            if connection.transport:
                connection.transport.abort()
        await self._runner.cleanup()

    def salt_of(self, path, body):
        return "" if path in self.ignores_salt_on else super().salt_of(path, body)

    @web.middleware
    async def _intercept(self, request, handler):
        if request.path == "/metrics" and self.metrics_fault:
            return await self.metrics_fault(request)
        if request.path in ("/health", "/health_generate", "/metrics", "/v1/models", "/version"):
            return await handler(request)
        if request.path == "/tokenize" and "X-Request-Id" not in request.headers:
            return await handler(request)  # the router's self-check
        self.seen.append((request.raw_path, request.headers, await request.read()))
        self.open_requests += 1
        try:
            return await (self.fault or handler)(request)
        finally:
            self.open_requests -= 1


class Reply:
    def __init__(self, response, body):
        self.status, self.headers, self.body = response.status, response.headers, body
        self.replica = self.headers.get("X-Warmroute-Replica")
        self.reason = self.headers.get("X-Warmroute-Reason")
        self.predicted = int(self.headers.get("X-Warmroute-Predicted-Cached-Tokens", -1))

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def cached(self):
        return self.json["usage"]["prompt_tokens_details"]["cached_tokens"]


class Running:
    def __init__(self, router, http, config_file, stop):
        self.app, self.http, self.config_file, self.stop = router, http, config_file, stop
        self.url, self.admin_url = local_url(router.port), local_url(router.admin_port)

    async def post(self, body, path=CHAT, headers=None, method="POST"):
        payload = {"json": body} if isinstance(body, dict) else {"data": body}
        async with self.http.request(method, self.url + path, headers=headers, **payload) as reply:
            return Reply(reply, await reply.read())

    async def get(self, path, headers=None):
        return await self.post(None, path, headers, "GET")

    async def admin(self, path, headers=None):
        async with self.http.get(self.admin_url + path, headers=headers) as reply:
            return Reply(reply, await reply.read())

    async def metric(self, name, **labels):
        families = text_string_to_metric_families((await self.admin("/metrics")).body.decode())
        samples = [
            s for family in families for s in family.samples if s.name == f"warmroute_{name}"
        ]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    async def reload(self):
        self.app.edits.apply(await self.app.watcher.reload())

    def waiting(self, reason):
        return self.app.scheduler.queue.waiting_for(reason)

    def state(self, replica):
        return self.app.fleet.servers[replica.name].state

    def load(self):
        replicas = self.app.placer.replicas.values()
        return tuple(sum(numbers) for numbers in zip(*(r.own for r in replicas), strict=True))

    async def settled(self):
        await until(lambda: self.load() == (0, 0, 0) and not self.app.decider.limits.in_flight)
        assert self.app.decider.buffers.bytes == 0


class Stack(contextlib.AsyncExitStack):
    def __init__(self, folder, tokenizer, encoder):
        super().__init__()
        self._folder, self._tokenizer, self._encoder = folder, tokenizer, encoder
        self._routers = 0
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            timeout=aiohttp.ClientTimeout(900),
        )
        self.push_async_callback(self.http.close)

    async def replica(self, port=0, root=None, host="127.0.0.1", **options):
        spec = {name: options.pop(name) for name in list(options) if hasattr(FAST, name)}
        root = root or str(self._tokenizer)
        replica = Replica(replace(FAST, **spec), self._encoder, root, **options)
        self.push_async_callback((await replica.start(port, host)).stop)
        return replica

    async def replicas(self, count, **options):
        return [await self.replica(**options) for _ in range(count)]

    async def serve(self, app):
        runner = await listen(app)
        self.push_async_callback(runner.cleanup)
        return local_url(runner.addresses[0][1])

    async def router(self, replicas, ready=True, **config):
        self._routers += 1
        file = self._folder / f"router{self._routers}.yaml"
        config = {
            "replicas": [getattr(replica, "url", replica) for replica in replicas],
            "port": 0,
            "admin_port": 0,
            "decision_headers": True,
            **config,
            "health": {"interval_s": 0.05, **config.get("health", {})},
        }
        file.write_text(yaml.safe_dump(config))
        env = {"WARMROUTE_SALT_SECRET": SECRET}
        settings = load_settings(file, {}, env)
        router = Router(settings, watch_config(settings, file, {}, env), env)
        life = await self.enter_async_context(contextlib.AsyncExitStack())
        await life.enter_async_context(router.running())
        self.callback(self._check_health, router)
        if ready:
            await until(lambda: not router.why_unready(), seconds=60)
        return Running(router, self.http, file, life.aclose)

    @staticmethod
    def _check_health(router):
        assert not router.fault.done(), "the router's background work failed"
        assert ("router_fault",) not in router.metrics.errors, "a request met a fault in the router"
