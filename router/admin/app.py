"""The admin port: probes, metrics, `/fleet` and the status page. All of it is read-only."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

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
    metrics_page: Callable[[], bytes],
    fleet_view: Callable[[], dict[str, Any]],
) -> web.Application:
    async def healthz(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(request: web.Request) -> web.Response:
        cause = why_unready()
        return web.Response(status=503 if cause else 200, text=f"{cause or 'ready'}\n")

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(body=metrics_page(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def fleet(request: web.Request) -> web.Response:
        return web.json_response(fleet_view())

    app = web.Application()
    for handler in (healthz, readyz, metrics, fleet):
        app.router.add_get(f"/{handler.__name__}", handler)
    for path, (name, content_type) in _ASSETS.items():
        app.router.add_get(path, _asset(name, content_type))
    return app


def _asset(name: str, content_type: str) -> Handler:
    text = (files("router.admin") / "status" / name).read_text(encoding="utf-8")
    headers = {"Content-Security-Policy": "default-src 'self'; img-src data:"}

    async def serve(request: web.Request) -> web.Response:
        return web.Response(text=text, content_type=content_type, headers=headers)

    return serve
