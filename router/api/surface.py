"""What the API port offers beside the route table: probes, CORS and the operator's own routes."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from importlib.metadata import version
from typing import NamedTuple

from router.api.routes import Route
from router.config.settings import Settings

Headers = tuple[tuple[bytes, bytes], ...]

_VARY = (b"Vary", b"Origin")
_TEXT, _JSON = ((b"Content-Type", kind) for kind in (b"text/plain", b"application/json"))


@cache
def own_version() -> str:
    return version("warmroute")


class Answer(NamedTuple):
    status: int
    headers: Headers = ()
    body: bytes = b""


class Surface:
    def __init__(
        self, settings: Settings, why_unready: Callable[[], str], engine_version: Callable[[], str]
    ) -> None:
        self._why_unready, self._engine_version = why_unready, engine_version
        self._version = own_version()
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.origins = frozenset(settings.cors_origins)
        pairs = (route.split() for route in settings.pass_routes)
        self._passed = {(m, path): Route(m, path, is_passed=True) for m, path in pairs}

    def passed_route(self, method: str, raw_path: str) -> Route | None:
        return self._passed.get((method, raw_path))

    def answer(self, method: str, raw_path: str, headers: Mapping[str, str]) -> Answer | None:
        """For the requests that need no credential and no replica. They are not logged or counted."""
        if method == "OPTIONS" and self.origins and "Access-Control-Request-Method" in headers:
            return self._preflight(headers)
        cors = self.cors_headers(headers) if self.origins else ()
        is_read = method in ("GET", "HEAD")
        # SageMaker posts its pings.
        if (is_read and raw_path in ("/health", "/ping")) or (method, raw_path) == (
            "POST",
            "/ping",
        ):
            cause = self._why_unready()
            return (
                Answer(503, (_TEXT, *cors), f"{cause}\n".encode()) if cause else Answer(200, cors)
            )
        if (method, raw_path) == ("POST", "/finish_session"):
            return Answer(200, (_JSON, *cors), b"{}")  # SkyRL tells its router; we keep no sessions
        if is_read and raw_path == "/version":
            versions = {"version": self._engine_version(), "warmroute": self._version}
            return Answer(200, (_JSON, *cors), json.dumps(versions).encode())
        return None

    def cors_headers(self, headers: Mapping[str, str]) -> Headers:
        """With `origins` set, these take the place of a replica's, which allow any origin."""
        origin = headers.get("Origin", "")
        if origin not in self.origins and "*" not in self.origins:
            return (_VARY,)
        allowed = origin.encode() if origin in self.origins else b"*"
        return (
            (b"Access-Control-Allow-Origin", allowed),
            (b"Access-Control-Expose-Headers", b"*"),
            _VARY,
        )

    def _preflight(self, headers: Mapping[str, str]) -> Answer:
        if (cors := self.cors_headers(headers)) == (_VARY,):
            return Answer(403, (_TEXT, _VARY), b"This origin is not in cors_origins.\n")
        # The SDKs send many headers of their own, and `*` would not cover Authorization.
        asked = headers.get("Access-Control-Request-Headers", "").encode("ascii", "ignore")
        allowed = (
            (b"Access-Control-Allow-Methods", b"GET, HEAD, POST, DELETE"),
            (b"Access-Control-Allow-Headers", asked),
            (b"Access-Control-Max-Age", b"600"),
        )
        return Answer(204, cors + allowed)
