"""The admin port: probes, metrics, `/fleet` and the status page. All of it is read-only."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping
from importlib.resources import files

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from router.admin.access import refusal_for
from router.admin.status.page import StatusPage
from router.proxy.wire.listener import is_strangers, vouch_for

_JSON = "application/json; charset=utf-8"
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_ASSET_HEADERS = {"Content-Security-Policy": "default-src 'self'", "Cache-Control": "no-cache"}


class Admin:
    def __init__(
        self,
        token: str,
        why_unready: Callable[[], str],
        metrics_page: Callable[[], Iterator[bytes]],
        fleet_view: Callable[[], Iterator[bytes]],
        page: StatusPage,
    ) -> None:
        self._token, self._why_unready, self._metrics_page = token, why_unready, metrics_page
        self._guarded: dict[str, Callable[[Mapping[str, str]], Iterator[bytes]]] = {
            "/fleet": lambda query: fleet_view(),
            "/status": page.status,
            "/requests": page.requests,
        }
        # The page's own files hold no figures, and it needs them to ask for the token.
        self._assets = {
            "/" + file.name.removeprefix("index.html"): (file.read_text(encoding="utf-8"), kind)
            for file in (files("router.admin.status") / "static").iterdir()
            if (kind := _TYPES.get(file.name.rpartition(".")[2]))
        }

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.path
        if request.method not in ("GET", "HEAD"):
            raise web.HTTPMethodNotAllowed(request.method, ["GET", "HEAD"])
        if path == "/healthz":
            return web.Response(text="ok\n")
        if path == "/readyz":
            cause = self._why_unready()
            return web.Response(status=503 if cause else 200, text=f"{cause or 'ready'}\n")
        if path == "/metrics":
            return await _in_turns(request, CONTENT_TYPE_PLAIN_0_0_4, self._metrics_page())
        if asset := self._assets.get(path):
            return web.Response(text=asset[0], content_type=asset[1], headers=_ASSET_HEADERS)
        if path not in self._guarded:
            raise web.HTTPNotFound
        if (refusal := refusal_for(self._token, request.headers, request.remote)) is not None:
            return refusal
        vouch_for(request)
        return await _in_turns(request, _JSON, self._guarded[path](request.query))


async def _in_turns(
    request: web.BaseRequest, content_type: str, parts: Iterator[bytes]
) -> web.StreamResponse:
    """A large fleet's page takes long to make, so requests are served between its parts."""
    made = []
    for part in parts:
        made.append(part)
        await asyncio.sleep(0)
    response = web.StreamResponse(headers={"Content-Type": content_type})
    if is_strangers(request):
        response.force_close()  # its headers go out before the listener can say so
    response.content_length = sum(map(len, made))
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        for part in filter(None, made) if request.method != "HEAD" else ():
            await response.write(part)
            await asyncio.sleep(0)
    return response
