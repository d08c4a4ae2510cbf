"""Fetches an OpenID Connect provider's signing keys, in the background."""

import asyncio
import contextlib
import json
import logging
from typing import Any

import aiohttp

from router.config.tenants import OidcSettings
from router.tenancy.tokens import SigningKeys

log = logging.getLogger(__name__)

REFRESH_S = 60.0
SHORTEST_GAP_S = 1.0  # anyone can send a token that names an unknown key

_RETRY_S = 2.0
_TIMEOUT_S = 10.0
_LONGEST_BYTES = 1 << 20


async def follow_provider(keys: SigningKeys) -> None:
    while True:
        ended = keys.begin_fetch()
        if settings := keys.settings:
            await _refresh(keys, settings)
            ended.set()
            await asyncio.sleep(SHORTEST_GAP_S)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RETRY_S if keys.problem else REFRESH_S):
                await keys.wanted.wait()


async def _refresh(keys: SigningKeys, settings: OidcSettings) -> None:
    had_problem, had_keys = bool(keys.problem), keys.are_usable or keys.is_loading
    try:
        published = await _fetch(settings)
        if keys.settings == settings:
            keys.note_keys(published)
    except (aiohttp.ClientError, TimeoutError, ValueError, RecursionError) as error:
        cause = str(error) or type(error).__name__
        problem = f"the keys of {settings.issuer} cannot be fetched: {cause[:300]}"
        if problem != keys.problem:
            log.error("oidc: %s; the last ones, if any, stay in use", problem)
        keys.note_failure(problem)
    else:
        if had_problem:
            log.warning("oidc: the keys of %s have been fetched", settings.issuer)
        if (had_keys or had_problem) and not keys.are_usable:
            algorithms = " or ".join(settings.algorithms)
            log.error("oidc: %s has no key for %s, so no token passes", settings.issuer, algorithms)


async def _fetch(settings: OidcSettings) -> list[Any]:
    is_https = (settings.jwks_url or settings.issuer).startswith("https:")
    # Not the replicas' session, which carries their key. A provider outside may need HTTPS_PROXY.
    async with asyncio.timeout(_TIMEOUT_S), aiohttp.ClientSession(trust_env=is_https) as http:
        if not (url := settings.jwks_url):
            root = settings.issuer.rstrip("/")
            described = await _get(http, f"{root}/.well-known/openid-configuration", is_https)
            if (issuer := described.get("issuer")) != settings.issuer:
                raise ValueError(f"it calls itself {issuer}; write oidc.issuer exactly so")
            url = str(described.get("jwks_uri"))
        published = (await _get(http, url, is_https)).get("keys")
    if not isinstance(published, list):
        raise ValueError(f"{url} has no list of keys")
    return published


async def _get(http: aiohttp.ClientSession, url: str, needs_https: bool) -> dict[str, Any]:
    async with http.get(url) as reply:
        if needs_https and any(step.url.scheme != "https" for step in (*reply.history, reply)):
            raise ValueError(f"{url} is not served over HTTPS")
        if reply.status != 200:
            raise ValueError(f"{url} answers {reply.status}")
        page = b""
        while len(page) <= _LONGEST_BYTES and (chunk := await reply.content.readany()):
            page += chunk
    with contextlib.suppress(ValueError):
        if isinstance(found := json.loads(page), dict):
            return found
    raise ValueError(f"{url} does not answer with a JSON object")
