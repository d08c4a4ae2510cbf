"""The admin port: probes, metrics, `/fleet` and the status page. All of it is read-only."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

_ASSETS = {
    "/": ("index.html", "text/html"),
    "/status.js": ("status.js", "text/javascript"),
    "/status.css": ("status.css", "text/css"),
}


def admin_app(
    why_unready: Callable[[], str],
    metrics_page: Callable[[], Iterator[bytes]],
    fleet_view: Callable[[], Iterator[bytes]],
) -> web.Application:
    async def healthz(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(request: web.Request) -> web.Response:
        cause = why_unready()
        return web.Response(status=503 if cause else 200, text=f"{cause or 'ready'}\n")

    async def metrics(request: web.Request) -> web.StreamResponse:
        return await _in_turns(request, CONTENT_TYPE_PLAIN_0_0_4, metrics_page())

    async def fleet(request: web.Request) -> web.StreamResponse:
        return await _in_turns(request, "application/json; charset=utf-8", fleet_view())

    app = web.Application()
    for handler in (healthz, readyz, metrics, fleet):
        app.router.add_get(f"/{handler.__name__}", handler)
    for path, (name, content_type) in _ASSETS.items():
        app.router.add_get(path, _asset(name, content_type))
    return app


async def _in_turns(
    request: web.Request, content_type: str, parts: Iterator[bytes]
) -> web.StreamResponse:
    """A large fleet's page takes long to make, so requests are served between its parts."""
    made = []
    for part in parts:
        made.append(part)
        await asyncio.sleep(0)
    response = web.StreamResponse(headers={"Content-Type": content_type})
    response.content_length = sum(map(len, made))
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        for part in made if request.method != "HEAD" else ():
            await response.write(part)
            await asyncio.sleep(0)
    return response


def _asset(name: str, content_type: str) -> Handler:
    text = (files("router.admin") / "status" / name).read_text(encoding="utf-8")
    headers = {"Content-Security-Policy": "default-src 'self'; img-src data:"}

    async def serve(request: web.Request) -> web.Response:
        return web.Response(text=text, content_type=content_type, headers=headers)

    return serve
