"""A replica that does no work, so that what is measured is the router.

A body that starts or ends with `stream_fields` is answered with a stream, and any other with plain JSON.
"""

import asyncio
import contextlib
import json
import re
import sys
from collections.abc import Iterator

import uvloop
from aiohttp import web

from router.lab import processes
from router.lab.engine.fleet import listen
from router.lab.engine.replies import ChatReply
from tests.rig.vllm import MODEL

_REPLY = ChatReply("chatcmpl-0123456789abcdef", MODEL, 256, wants_usage=True)
_WHOLE = json.dumps(_REPLY.whole(" one", 0, 1)).encode()
_STREAMS = re.compile(rb'"stream": ?true')
_TOKEN, _ENDING = _REPLY.token(" one"), _REPLY.ending("", 0, 1)
_MODELS = {
    "object": "list",
    "data": [{"id": MODEL, "object": "model", "owned_by": "vllm", "root": MODEL}],
}
_METRICS = web.AppKey("metrics", str)
_forwarded_on: set[web.RequestHandler] = set()  # health checks and the canary send no request id


async def _answer(request: web.Request) -> web.StreamResponse:
    if "X-Request-Id" in request.headers:
        _forwarded_on.add(request.protocol)
    body = await request.read()
    if b'"cache_salt": [1]' in body[-64:]:
        return web.json_response({"error": {"param": "cache_salt"}}, status=400)
    if not _STREAMS.search(body[:200] + body[-200:]):
        return web.Response(body=_WHOLE, content_type="application/json")
    asked = json.loads(body)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        for _ in range(asked["max_tokens"]):
            await response.write(_TOKEN)
            await asyncio.sleep(asked["seed"] / 1000)
        await response.write(_ENDING)
    return response


async def _get(request: web.Request) -> web.Response:
    if request.path == "/open-sockets":
        return web.json_response(sum(client.connected for client in _forwarded_on))
    if request.path == "/v1/models":
        return web.json_response(_MODELS)
    if request.path == "/metrics":
        return web.Response(text=request.app[_METRICS])
    return web.Response(status=200 if request.path == "/health" else 404)


async def _serve(cache_tokens: int, *ports: int) -> None:
    size = f'vllm:cache_config_info{{block_size="16",num_gpu_blocks="{cache_tokens // 16}"}} 1\n'
    for port in ports:
        app = web.Application(client_max_size=128 << 20)
        app[_METRICS] = size if cache_tokens else ""
        app.router.add_post("/v1/chat/completions", _answer)
        app.router.add_get("/{path:.*}", _get)
        await listen(app, port)
    await asyncio.Future()


def stream_fields(chunks: int, gap_ms: int) -> dict[str, object]:
    return {"stream": True, "max_tokens": chunks, "seed": gap_ms}


@contextlib.contextmanager
def stub_replicas(count: int, cache_tokens: int = 0) -> Iterator[list[str]]:
    """With no `cache_tokens`, they report no size."""
    ports = processes.free_ports(count)
    with processes.child(
        [sys.executable, "-m", "loadtests.benchmarks.stub_replica", cache_tokens, *ports]
    ) as process:
        processes.wait_until_ok(f"{processes.local_url(ports[-1])}/health", process)
        yield [processes.local_url(port) for port in ports]


if __name__ == "__main__":
    uvloop.run(_serve(*map(int, sys.argv[1:])))
