"""An open-loop client: requests leave on time whether or not earlier ones have been answered."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from router.config.base import ConfigError

CHAT = "/v1/chat/completions"
NO_CHAT = (400, 404, 405, 501)  # what servers answer for a pooling model
MODELS_TRIED = 8


@dataclass(slots=True)
class ScheduledRequest:
    at: float
    body: Callable[[], dict[str, Any]]  # made just in time, so a long run need not fit in memory
    tenant: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    expected: str | None = None


class Result(msgspec.Struct):
    """One request's measurements, with none of its text. Times count from when it was due."""

    at: float
    tenant: str = ""
    error: str = ""
    first_token_s: float | None = None
    total_s: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    correct: bool | None = None
    sent_late_s: float = 0  # by the bench's own doing


class StreamReading:
    """Follows a chat stream, line by line."""

    def __init__(self, result: Result) -> None:
        self._result = result
        self._is_finished = False
        self.text: list[str] = []

    def feed(self, line: bytes, elapsed_s: float) -> None:
        result = self._result
        if not line.startswith(b"data:") or b"{" not in line:
            return
        chunk = msgspec.json.decode(line[5:])
        if chunk.get("error"):
            result.error = "error event"
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            if result.first_token_s is None and any(v for k, v in delta.items() if k != "role"):
                result.first_token_s = elapsed_s
            self.text.append(delta.get("content") or "")
            self._is_finished |= choice.get("finish_reason") not in (None, "abort", "error")
        if usage := chunk.get("usage"):
            result.prompt_tokens = usage.get("prompt_tokens")
            result.output_tokens = usage.get("completion_tokens")
            result.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")

    def end(self, elapsed_s: float) -> None:
        self._result.total_s = elapsed_s
        if not self._is_finished:
            self._result.error = self._result.error or "incomplete stream"


def streaming(body: dict[str, Any]) -> dict[str, Any]:
    return {**body, "stream": True, "stream_options": {"include_usage": True}}


def bearer(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def session(timeout_s: float = 300) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)  # vLLM closes idle ones at 5 s
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(timeout_s))


async def first_model(http: aiohttp.ClientSession, url: str, headers: dict[str, str]) -> str:
    return (await _listed_models(http, url, headers))[0]


async def chat_model(http: aiohttp.ClientSession, url: str, headers: dict[str, str]) -> str:
    """The first listed model that takes a chat, since an embedder may be listed before it."""
    names = await _listed_models(http, url, headers)
    for name in names[:MODELS_TRIED] if len(names) > 1 else ():
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with http.post(url + CHAT, json=greeting(name), headers=headers) as reply:
                if reply.status not in NO_CHAT:
                    return name
    return names[0]


def greeting(model: str) -> dict[str, Any]:
    return {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


async def _listed_models(
    http: aiohttp.ClientSession, url: str, headers: dict[str, str]
) -> list[str]:
    try:
        async with http.get(f"{url}/v1/models", headers=headers) as reply:
            if reply.status != 200:
                fix = "check the key" if reply.status in (401, 403) else "give --model"
                raise ConfigError(f"{url}/v1/models answered {reply.status}; {fix}")
            first, *others = json.loads(await reply.read())["data"]
            return [str(first["id"]), *(str(card["id"]) for card in others if "id" in card)]
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ConfigError(f"{url} cannot be reached: {error or 'it timed out'}") from None
    except (ValueError, LookupError, TypeError):
        raise ConfigError(f"{url}/v1/models lists no model; give --model") from None


async def play(
    http: aiohttp.ClientSession,
    urls: Sequence[str],
    schedule: Sequence[ScheduledRequest],
    on_result: Callable[[Result], object] = lambda result: None,
) -> list[Result]:
    """Sends each request at its time, to the URLs in turn. Failures are results too."""
    start = time.monotonic()
    tasks = []
    async with asyncio.TaskGroup() as group:
        for index, scheduled in enumerate(schedule):
            body = msgspec.json.encode(streaming(scheduled.body()))
            await asyncio.sleep(start + scheduled.at - time.monotonic())
            url = urls[index % len(urls)]
            tasks.append(
                group.create_task(
                    _send(http, url, scheduled, body, start + scheduled.at, on_result)
                )
            )
    return [task.result() for task in tasks]


async def _send(
    http: aiohttp.ClientSession,
    url: str,
    scheduled: ScheduledRequest,
    body: bytes,
    due: float,
    on_result: Callable[[Result], object],
) -> Result:
    result = Result(scheduled.at, scheduled.tenant, sent_late_s=max(0.0, time.monotonic() - due))
    reading = StreamReading(result)
    headers = {"Content-Type": "application/json", **scheduled.headers}
    try:
        async with http.post(url + CHAT, data=body, headers=headers) as reply:
            if reply.status == 200:
                async for line in reply.content:
                    reading.feed(line, max(0.0, time.monotonic() - due))
            else:
                result.error = f"http {reply.status}"
    except (aiohttp.ClientError, TimeoutError) as error:
        result.error = type(error).__name__
    except (msgspec.DecodeError, AttributeError, TypeError, ValueError):
        result.error = "malformed stream"
    reading.end(time.monotonic() - due)
    if scheduled.expected is not None:
        result.correct = not result.error and _plain(scheduled.expected) in _plain(
            "".join(reading.text)
        )
    on_result(result)
    return result


def _plain(text: str) -> str:
    """Padded with spaces, so that "4" is not found in "42"."""
    words = "".join(c if c.isalnum() else f" {c} " for c in text.casefold()).split()
    return f" {' '.join(words)} "
