"""Finds the replicas behind an endpoint that serve the model of a run."""

import asyncio
from collections.abc import Sequence
from typing import Any

import aiohttp

from router.config.base import ConfigError
from router.lab.bench.client import CHAT, ScheduledRequest, bearer
from router.lab.bench.reasons import reason_in


async def fleet_view(
    http: aiohttp.ClientSession, admin_url: str, token: str | None
) -> dict[str, Any]:
    view = await get_json(http, f"{admin_url}/fleet", bearer(token))
    if not isinstance(view.get("replicas"), list):
        raise ConfigError(
            f"--admin-url: {admin_url}/fleet does not answer as warmroute's does; "
            "check the address, and WARMROUTE_ADMIN_TOKEN"
        )
    return view


async def replicas_serving(
    http: aiohttp.ClientSession, model: str, named: Sequence[str], view: dict[str, Any]
) -> list[str]:
    """Another model's replicas would count as idle ones, and their caches as part of the fleet's."""
    served = {r["url"]: set(r["models"]) for r in view.get("replicas", ()) if r["healthy"]}
    for url in named:
        if url not in served:
            cards = (await get_json(http, f"{url}/v1/models")).get("data") or ()
            served[url] = {card.get("id") for card in cards if isinstance(card, dict)}
    urls = list(dict.fromkeys(named or served))
    # A replica that wants a key lists nothing, and gets the benefit of the doubt.
    if any(model in served[url] for url in urls):
        return [url for url in urls if model in served[url] or not served[url]]
    # The name is one that a gateway maps, or an adapter that is not loaded yet.
    lists = [served[url] for url in urls if served[url]]
    if lists and not set.intersection(*lists):
        raise ConfigError(
            f"No replica lists `{model}`, and they serve several models. "
            "Name the replicas that serve it with --replica."
        )
    return urls


async def with_counters(http: aiohttp.ClientSession, urls: Sequence[str]) -> list[str]:
    """A router's API port has no `/metrics`, and would count each poll as a failed request."""
    versions = await asyncio.gather(*(get_json(http, f"{url}/version") for url in urls))
    return [url for url, found in zip(urls, versions, strict=True) if "warmroute" not in found]


async def why_refused(
    http: aiohttp.ClientSession, url: str, request: ScheduledRequest, keys: Sequence[str]
) -> str:
    """Sends the request again for the server's reason, since results keep no text."""
    body = request.body()
    try:
        async with http.post(url + CHAT, json=body, headers=request.headers) as reply:
            refusal = await reply.read() if reply.status != 200 else b""
    except (aiohttp.ClientError, TimeoutError):
        return ""
    return reason_in(refusal, (*keys, body.get("cache_salt", "")))


async def get_json(
    http: aiohttp.ClientSession, url: str, headers: dict[str, str] | None = None
) -> dict[str, Any]:
    """Empty where the endpoint does not offer it."""
    try:
        async with asyncio.timeout(10), http.get(url, headers=headers) as reply:
            found = await reply.json() if reply.status == 200 else {}
    except (aiohttp.ClientError, TimeoutError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}
