"""One replica's try at the rest of an answer."""

import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import msgspec

from router.api import events
from router.api.routes import ROUTES
from router.api.usage import is_true
from router.decision.decision import Decision
from router.decision.retries import Cause
from router.prompt.body import Body
from router.prompt.inputs import Version
from router.proxy.attempt import Attempt
from router.proxy.connections import Connections
from router.proxy.reply import Reply
from router.proxy.resume.continuation import Continuation
from router.proxy.resume.endings import cause_of_cut
from router.proxy.resume.original import read_original
from router.proxy.resume.progress import PROGRESS, CannotResume, ChatProgress
from router.proxy.resume.transcript import Event, Transcript, events_in


class Failed(Exception):
    def __init__(self, cause: Cause | None, status: int = 0, reply: bytes = b"") -> None:
        self.cause, self.status, self.reply = cause, status, reply


class _Call(Attempt):
    """To the decision's replica, with a path and a body of its own."""

    __slots__ = ("_body",)
    has_fallback = True

    def __init__(
        self, reply: Reply, decision: Decision, connections: Connections, path: str, body: bytes
    ) -> None:
        super().__init__(reply, decision, connections)
        self.target, self._body = path, body

    async def _read_plain(self) -> bytes:
        return self.first + await self.payload.read()

    def _request(self, header_lines: list[bytes], body: list[bytes] | None = None) -> list[bytes]:
        return super()._request(header_lines, [self._body])


class Leg:
    """One try at the rest of an answer. Making one raises if the stream is of no kind that resumes."""

    def __init__(
        self,
        cut: Attempt,
        transcript: Transcript,
        cached: int,
        vllm: Version,
        attempts: set[Attempt],
    ) -> None:
        self._cut, self._cached, self._attempts = cut, cached, attempts
        self._decision = decision = cut.decision
        route, given_id = decision.request.route, decision.response_id
        self._body = body = Body(b"".join(decision.body_parts()))
        if given_id:
            body.set("request_id", given_id)
            decision.response_id = given_id
        sent = [e for e in transcript.sent_events() if e.get("type") not in ("ping", "keepalive")]
        wants_usage = is_true(body.get("stream_options", {}).get("include_usage"))
        self._progress: ChatProgress = PROGRESS[route.path](sent, wants_usage)
        if decision.parsed.in_background or decision.job.is_pinned:
            raise CannotResume("a response that its replica had stored")
        if self._progress.has_begun:
            self._original = read_original(route, body, vllm)
            if not self._progress.is_plain:
                raise CannotResume("a cut in or after a tool call")
            if not (
                self._progress.text or (self._progress.reasoning and self._progress.may_reason)
            ):
                raise CannotResume("a cut in its reasoning")

    def events(self) -> AsyncGenerator[bytes]:
        decision, progress = self._decision, self._progress
        if not progress.has_begun:
            return self._again()
        prompt, tokens = decision.parsed.prompt, progress.prompt_tokens
        if decision.request.route.api == "responses":
            tokens = prompt.tokens if prompt.exact else -1
        return Continuation(self._original, progress, self).events(tokens, self._cached)

    async def ask(self, path: str, fields: dict[str, Any]) -> dict[str, Any]:
        async with self._call(path, json.dumps(fields).encode()) as call:
            return msgspec.json.decode(call.first, type=dict[str, Any])

    async def stream(self, path: str, fields: dict[str, Any]) -> AsyncGenerator[Event]:
        async with contextlib.aclosing(
            self._whole_events(path, json.dumps(fields).encode())
        ) as all_data:
            async for data in all_data:
                for event in events_in(data):
                    yield event

    async def _again(self) -> AsyncGenerator[bytes]:
        """The client has no part of the answer yet, so any request can simply be made again."""
        path, progress = self._decision.request.route.path, self._progress
        new_id, is_opening = b"", bool(progress.sent)
        async with contextlib.aclosing(self._whole_events(path, self._body.encode())) as all_data:
            async for data in all_data:
                # The opening events are not sent twice.
                while is_opening and data:
                    event, _, rest = data.partition(b"\n\n")
                    if found := events_in(event):
                        seen = type(progress)(found, False)
                        new_id, is_opening = new_id or seen.id.encode(), not seen.has_begun
                    data = rest if is_opening else data
                yield data.replace(new_id, progress.id.encode()) if new_id else data

    async def _whole_events(self, path: str, body: bytes) -> AsyncGenerator[bytes]:
        async with self._call(path, body) as call:
            screen, chunk, last = Transcript(ROUTES[path].api, None), call.first, b""
            while chunk:
                if data := screen.feed(chunk):
                    if not call.is_answering:
                        call.is_answering = True
                        call.lease.prefilled()
                    if status := events.closing_error(data):
                        raise Failed(None, status)
                    yield (last := data)
                chunk = await call.read()
            if cause := await cause_of_cut(call, screen):
                raise Failed(cause)
            if screen.ending:
                raise CannotResume("an abort")
            if not events.has_last_event(last):
                raise Failed("reset")

    @contextlib.asynccontextmanager
    async def _call(self, path: str, body: bytes) -> AsyncIterator[Attempt]:
        cut = self._cut
        call = _Call(cut.reply, self._decision, cut.connections, path, body)
        self._attempts.add(call)
        try:
            if cause := await call.start(cut.header_lines):
                raise Failed(cause)
            if call.status != 200:
                raise Failed(None, call.status, call.first)
            yield call
        finally:
            self._attempts.discard(call)
            call.close()
