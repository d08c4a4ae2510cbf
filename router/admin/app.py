"""The admin port: probes, metrics, `/fleet` and the status page. All of it is read-only."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from router.admin.status.page import StatusPage

_JSON = "application/json; charset=utf-8"
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}


def admin_app(
    why_unready: Callable[[], str],
    metrics_page: Callable[[], Iterator[bytes]],
    fleet_view: Callable[[], Iterator[bytes]],
    page: StatusPage,
) -> web.Application:
    async def healthz(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(request: web.Request) -> web.Response:
        cause = why_unready()
        return web.Response(status=503 if cause else 200, text=f"{cause or 'ready'}\n")

    async def metrics(request: web.Request) -> web.StreamResponse:
        return await _in_turns(request, CONTENT_TYPE_PLAIN_0_0_4, metrics_page())

    async def fleet(request: web.Request) -> web.StreamResponse:
        return await _in_turns(request, _JSON, fleet_view())

    async def status(request: web.Request) -> web.StreamResponse:
        return await _in_turns(request, _JSON, page.status(request.query))

    async def requests(request: web.Request) -> web.StreamResponse:
        return await _in_turns(request, _JSON, page.requests(request.query))

    app = web.Application()
    for handler in (healthz, readyz, metrics, fleet, status, requests):
        app.router.add_get(f"/{handler.__name__}", handler)
    for file in (files("router.admin.status") / "static").iterdir():
        if content_type := _TYPES.get(file.name.rpartition(".")[2]):
            path = "/" + file.name.removeprefix("index.html")
            app.router.add_get(path, _asset(file.read_text(encoding="utf-8"), content_type))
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
        for part in filter(None, made) if request.method != "HEAD" else ():
            await response.write(part)
            await asyncio.sleep(0)
    return response


def _asset(text: str, content_type: str) -> Handler:
    headers = {"Content-Security-Policy": "default-src 'self'", "Cache-Control": "no-cache"}

    async def serve(request: web.Request) -> web.Response:
        return web.Response(text=text, content_type=content_type, headers=headers)

    return serve
