"""Simulated replicas that act as vLLM's KV connectors do, hazards included.

They are for faults at exact moments, and for leaks that vLLM does not have. What they do is what
tests/real_vllm/test_transfers.py sees of the real connectors.
"""

import asyncio
import json
import secrets
from dataclasses import replace

from aiohttp import web

from router.lab.engine.replies import REPLIES
from router.prompt.body import Body
from tests.rig.stack import FAST, Replica, open_stream

ERROR_EVENT = b'data: {"error":{"message":"Internal server error","code":500}}\n\n'
_PROMPT_FIELDS = ("messages", "prompt", "input", "cache_salt")


def _once_each(pairs):
    assert len(dict(pairs)) == len(pairs), "vLLM's Rust frontend refuses a repeated key"
    return dict(pairs)


class Cluster:
    def __init__(self, stack, tokenizer, encoder):
        self._stack, self._tokenizer, self._encoder = stack, tokenizer, encoder
        self.leases = {}  # the prompt behind each set of parameters that nobody has read
        self.holders = {}  # by port
        self.wrong_answers = 0

    async def replica(self, role="both", **spec):
        replica = Connected(replace(FAST, **spec), self._encoder, str(self._tokenizer))
        replica.cluster, replica.role = self, role
        self._stack.push_async_callback((await replica.start()).stop)
        self._stack.callback(replica.thawed.set)
        self.holders[replica.port] = replica
        return replica

    async def router(self, replicas, config=None, **kv_transfer):
        listed = [{"url": r.url, "role": r.role, "pull_address": r.name} for r in replicas]
        kv_transfer = {"split_above_tokens": 300, **kv_transfer}
        router = await self._stack.router(listed, kv_transfer=kv_transfer, **config or {})
        for replica in replicas:
            replica.bodies.clear()
        return router


class Connected(Replica):
    has_connector = True
    fails_to_load = False
    keeps_blocks = False  # as with `bidirectional_kv_xfer`
    transfers_ignore_salt = False
    side_channel_is_silent = False
    template = 1

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.bodies, self.thawed = [], asyncio.Event()
        self.thawed.set()
        self.after_prefill = lambda: None
        self._computed, self._deferred = [], 0

    @property
    def params(self):
        return [body.get("kv_transfer_params") for body in self.bodies]

    def app(self):
        app = super().app()
        app.router.add_post("/tokenize", self._tokenize)
        app.middlewares.insert(0, self._unless_frozen)
        return app

    @web.middleware
    async def _unless_frozen(self, request, handler):
        await self.thawed.wait()
        response = await handler(request)
        await self.thawed.wait()
        return response

    async def _tokenize(self, request):
        chat = await request.json()
        ids = self._token_ids("/v1/chat/completions", Body(json.dumps(chat).encode()))
        return web.json_response({"tokens": ids * self.template, "count": len(ids)})

    async def _metrics(self, request):
        page = (await super()._metrics(request)).text
        if self._deferred:
            page += "vllm:num_requests_waiting 1\n"
            page += 'vllm:num_requests_waiting_by_reason{reason="deferred"} 1\n'
        return web.Response(text=page)

    async def _generate(self, http):
        body = json.loads(await http.read(), object_pairs_hook=_once_each)
        if "tools" in body and "X-Request-Id" not in http.headers:
            return await super()._generate(http)  # the router's self-check
        self.bodies.append(body)
        params = (self.has_connector and body.get("kv_transfer_params")) or {}
        prompt = [body.get(name) for name in _PROMPT_FIELDS]
        if params.get("do_remote_prefill"):
            leased = self.cluster.leases.pop(params["remote_request_id"], None)
            source = self.cluster.holders[params["remote_port"]]
            await self._wait_for(source)
            if self.fails_to_load:
                return await self._fail(http, body)
            self.cluster.wrong_answers += leased != prompt
            if source.transfers_ignore_salt and source.holds(prompt, times=2):
                await self._load(http)
        elif pull := params.get("remote_kv_source"):
            source = self.cluster.holders.get(pull["remote_port"])
            if source:
                await self._wait_for(source)
                if source.holds(prompt):
                    await self._load(http)
        response = await super()._generate(http)
        self._computed.append(prompt)
        if isinstance(response, web.Response) and response.status == 200:
            if params.get("do_remote_decode") or (params and self.keeps_blocks):
                reply = json.loads(response.body) | {"kv_transfer_params": self._lease(prompt)}
                response = web.json_response(reply)
            if params.get("do_remote_decode"):
                self.after_prefill()
        return response

    def holds(self, prompt, times=1):
        size = -1 if self.transfers_ignore_salt else None
        return sum(known[:size] == prompt[:size] for known in self._computed) >= times

    def _lease(self, prompt):
        self.cluster.leases[name := secrets.token_hex(4)] = prompt
        return {
            "do_remote_prefill": True,
            "remote_block_ids": [[1, 2]],
            "remote_engine_id": self.name,
            "remote_request_id": name,
            "remote_host": "127.0.0.1",
            "remote_port": self.port,
        }

    async def _wait_for(self, source):
        self._deferred += 1
        try:
            await source.thawed.wait()
            if source.side_channel_is_silent:
                await asyncio.sleep(100)
        finally:
            self._deferred -= 1

    async def _load(self, http):
        async for _ in self.ranks[0].generate(self._read(http.path, Body(await http.read()))):
            pass

    async def _fail(self, http, body):
        """In a stream, some events come before the failure shows."""
        if not body.get("stream"):
            return web.json_response({"error": body["kv_transfer_params"]}, status=500)
        stream, reply = await open_stream(http), REPLIES[http.path]("id", self.model, 1, False)
        opening = reply.before_prefill() * 2 or reply.before_first_token()
        await stream.write(
            opening if reply.before_prefill() else b"".join(opening.partition(b"\n\n")[:2])
        )
        await asyncio.sleep(0.05)
        if http.path == "/v1/responses":
            http.transport.abort()
        else:
            await stream.write(ERROR_EVENT)
        return stream

    async def _stream(self, http, reply, request, progress):
        stream = await super()._stream(http, reply, request, progress)
        if self.keeps_blocks:
            event = b"data: %b\n\n" % json.dumps({"kv_transfer_params": self._lease(0)}).encode()
            for part in (event, event[:40], event[40:]):
                await asyncio.sleep(0.01)
                await stream.write(part)
        return stream
