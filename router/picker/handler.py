"""Takes one call from a gateway: asks for a decision, hands it over, and reports the request.

The gateway sends a request's headers, then its body, and waits. The picker answers both only once
it has decided, so a request that is queued or held is one whose answer has not been written yet.
The call stays open while the reply passes through it, and whatever ends the call settles the
decision. A call that ends cleanly with no answer would let the request through unsalted, so every
failure is either a refusal or an error.

Once the gateway has the end of a reply, the client may send its next request or read the metrics.
So the messages that end a reply are written last, when the request is settled and reported.
"""

import asyncio
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import grpc
from multidict import CIMultiDict

from router.api.errors import ApiError
from router.api.headers import REQUEST_ID
from router.api.routes import Api, Route
from router.api.surface import Answer, Headers
from router.config.settings import Settings
from router.decision.buffers import BodyBuffer
from router.decision.decision import Decision
from router.decision.request import Request
from router.decision.shell import Shell
from router.picker import messages
from router.picker.call import Call, OwnReply
from router.picker.destinations import BALANCER, DESTINATION, Destinations, subset_in
from router.picker.headers import upstream_changes
from router.picker.messages import Message
from router.picker.relay import Relay, pass_on
from router.proxy.upload import fill
from router.telemetry.record import Record

_JSON = b"Content-Type", b"application/json"


class Picker:
    def __init__(
        self,
        settings: Settings,
        shell: Shell,
        relay: Relay,
        destinations: Destinations,
        fails_open: Callable[[], bool],
    ) -> None:
        """`fails_open` says whether the gateway would send tenants' requests on without us."""
        self._shell, self.relay, self.destinations = shell, relay, destinations
        self.fails_open = fails_open
        self.calls: set[asyncio.Task[Any]] = set()
        key = settings.upstream_api_key
        self.router_key = key.get_secret_value() if key else ""
        self.upload_timeout_s = settings.timeouts.upload_s
        self._path_prefixes = sorted(settings.picker.path_prefixes, key=len, reverse=True)

    async def process(self, unused_messages: object, context: Any) -> None:
        call, task = Call(context), asyncio.current_task()
        assert task
        self.calls.add(task)
        try:
            try:
                ending = await self._handle(call, await call.read_headers("request_headers"))
                await call.write_all(ending)
            except OwnReply as own:
                await pass_on(call, own.message)
            except ApiError as error:
                await call.write(_refusal(error, "openai", ()))
        except ConnectionError:
            context.set_code(grpc.StatusCode.ABORTED)
        finally:
            self.calls.discard(task)

    async def _handle(self, call: Call, opening: Message) -> Iterable[Message]:
        """Gives the messages that end the reply."""
        headers = CIMultiDict(messages.headers_in(opening.request_headers))
        method, path = headers.get(":method", ""), headers.get(":path", "").partition("?")[0]
        # The gateway takes its own prefix off only after it has asked.
        prefix = next((p for p in self._path_prefixes if path.startswith(f"{p}/")), "")
        exchange = _Exchange(self, call, opening, headers)
        return await self._shell.serve(exchange, method, path.removeprefix(prefix), headers)


@dataclass
class _Exchange:
    picker: Picker
    call: Call
    opening: Message
    headers: CIMultiDict[str]

    def answer(self, answer: Answer) -> Iterable[Message]:
        return [messages.answer(*answer)]

    def begin(self, record: Record, cors: Headers) -> None:
        self._record, self._sends_body = record, self.call.has_body_to_come
        self._own: Headers = ((REQUEST_ID.encode(), record.request_id.encode()), *cors)
        modes = self.opening.protocol_config
        is_duplex = modes.request_body_mode == modes.response_body_mode == messages.FULL_DUPLEX
        if ":path" not in self.headers or (
            self.opening.HasField("protocol_config") and not is_duplex
        ):
            message = "The gateway must send the path, and both bodies as FULL_DUPLEX_STREAMED."
            raise ApiError(500, "gateway_unsupported", message)
        # Going unready instead would be the very failure that opens the gateway.
        if self.picker.fails_open():
            message = "With tenants, the InferencePool's failureMode must be FailClose."
            raise ApiError(503, "fail_open", message)

    def request(self, route: Route, response_id: str) -> Request:
        call, encoding = self.call, self.headers.get("Content-Encoding", "")

        async def upload(buffer: BodyBuffer) -> None:
            await fill(buffer, call.request_body(), encoding, self.picker.upload_timeout_s)

        request = Request(
            route, self.headers, upload, self._record, call.gateway_address, response_id
        )
        request.subset = subset_in(self.opening)
        return request

    async def carry(self, decision: Decision, traceparent: str) -> Iterable[Message]:
        call, picker = self.call, self.picker
        if call.has_body_to_come:
            await fill(None, call.request_body(), "", picker.upload_timeout_s)
        parts = decision.body_parts().copy()
        to_set, to_remove = upstream_changes(
            decision, sum(map(len, parts)), picker.router_key, traceparent
        )
        to_set[DESTINATION] = to_try = picker.destinations.to_try(decision)
        metadata = {BALANCER: {DESTINATION: to_try}}
        changed = messages.encoded(to_set)
        await call.write(messages.change_headers("request_headers", changed, to_remove, metadata))
        if self._sends_body:
            for part in parts[:-1]:
                await call.write_body("request_body", part, is_last=False)
            await call.write_body("request_body", parts[-1] if parts else b"", is_last=True)
        del parts
        decision.body.drop()  # only the gateway can try again now
        return await picker.relay.run(call, decision, self._own)

    async def refuse(self, error: ApiError, api: Api) -> Iterable[Message]:
        """If the reply has begun, the gateway cuts the client's connection."""
        return [_refusal(error, api, self._own)]


def _refusal(error: ApiError, api: Api, own: Headers) -> Message:
    headers = (_JSON, *messages.encoded(error.headers), *own)
    return messages.answer(error.status, headers, json.dumps(error.body(api)).encode(), error.code)
