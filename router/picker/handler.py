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
import logging
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import grpc
from multidict import CIMultiDict

from router.api.errors import ApiError
from router.api.headers import REQUEST_ID, request_id
from router.api.routes import MODELS, Api, Route, find_route
from router.api.surface import Headers, Surface
from router.config.settings import Settings
from router.decision.buffers import BodyBuffer
from router.decision.decider import Decider
from router.decision.decision import Decision
from router.decision.request import Request
from router.decision.retries import Retries
from router.fleet.kubernetes import Discovery
from router.picker import messages
from router.picker.call import Call, OwnReply
from router.picker.destinations import BALANCER, DESTINATION, Destinations, subset_in
from router.picker.headers import upstream_changes
from router.picker.messages import Message
from router.picker.relay import Relay, pass_on
from router.proxy.upload import fill
from router.telemetry.record import Record
from router.telemetry.recorder import TraceRecorder

if TYPE_CHECKING:
    from router.telemetry.tracing import Tracing

log = logging.getLogger(__name__)

_JSON = b"Content-Type", b"application/json"


class Picker:
    def __init__(
        self,
        settings: Settings,
        decider: Decider,
        retries: Retries,
        surface: Surface,
        discoveries: Sequence[Discovery],
        tracing: "Tracing | None",
        recorder: TraceRecorder | None,
    ) -> None:
        self._decider, self._surface, self._discoveries = decider, surface, discoveries
        self._tracing, self._recorder = tracing, recorder
        self.calls: set[asyncio.Task[Any]] = set()
        key, fleet = settings.upstream_api_key, decider.fleet
        self._router_key = key.get_secret_value() if key else ""
        self._upload_timeout_s = settings.timeouts.upload_s
        self._path_prefixes = sorted(settings.picker.path_prefixes, key=len, reverse=True)
        self._destinations = Destinations(
            fleet, decider.admission.dispatcher, settings.retries.attempts
        )
        self._relay = Relay(
            fleet, retries, self._destinations, self._router_key.encode(), settings.decision_headers
        )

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
        path = path.removeprefix(prefix)
        route, response_id = find_route(path)
        surface = self._surface
        if route is None or method != route.method:
            if answer := surface.answer(method, path, headers):
                return [messages.answer(answer.status, answer.headers, answer.body)]
            route = route or surface.passed_route(method, path)
        record = Record(request_id(headers), time.monotonic())
        # Every reply gets these, whoever gives it.
        own: Headers = ((REQUEST_ID.encode(), record.request_id.encode()),)
        if surface.origins:
            own += surface.cors_headers(headers)
        span, traceparent = self._tracing.start(headers) if self._tracing else (None, "")
        try:
            self._check_gateway(opening, headers)
            request = self._request(call, headers, record, route, response_id)
            request.subset = subset_in(opening)
            return await self._serve(call, request, own, traceparent)
        except (ConnectionError, OwnReply):
            raise
        except Exception as fault:  # noqa: BLE001 - it is logged, unless it is a plain refusal
            error = fault if isinstance(fault, ApiError) else _logged(record)
            record.status, record.error = error.status, error.code
            # If the reply has begun, the gateway cuts the client's connection.
            return [_refusal(error, _api_of(route, headers), own)]
        finally:
            record.total_s = time.monotonic() - record.started_at
            self._decider.reporter.finished(record)
            if self._tracing and span:
                self._tracing.finish(span, record)

    def _check_gateway(self, opening: Message, headers: CIMultiDict[str]) -> None:
        modes = opening.protocol_config
        is_duplex = modes.request_body_mode == modes.response_body_mode == messages.FULL_DUPLEX
        if ":path" not in headers or (opening.HasField("protocol_config") and not is_duplex):
            message = "The gateway must send the path, and both bodies as FULL_DUPLEX_STREAMED."
            raise ApiError(500, "gateway_unsupported", message)
        # Going unready instead would be the very failure that opens the gateway.
        if self._decider.tenants.are_configured and any(d.fails_open for d in self._discoveries):
            message = "With tenants, the InferencePool's failureMode must be FailClose."
            raise ApiError(503, "fail_open", message)

    def _request(
        self,
        call: Call,
        headers: CIMultiDict[str],
        record: Record,
        route: Route | None,
        response_id: str,
    ) -> Request:
        if route is None:
            raise ApiError(404, "unknown_route", "The router does not offer this route.")
        record.route = route.path
        if headers.get(":method") not in (
            route.method,
            "HEAD" if route is MODELS else route.method,
        ):
            raise ApiError(405, "wrong_method", f"{route.path} takes {route.method}.", route.method)
        encoding = headers.get("Content-Encoding", "")

        async def upload(buffer: BodyBuffer) -> None:
            await fill(buffer, call.request_body(), encoding, self._upload_timeout_s)

        return Request(route, headers, upload, record, call.gateway_address, response_id)

    async def _serve(
        self, call: Call, request: Request, own: Headers, traceparent: str
    ) -> Iterable[Message]:
        record, sends_body = request.record, call.has_body_to_come
        if (
            request.route is MODELS
            and (cards := await self._decider.list_models(request)) is not None
        ):
            record.status = 200
            listing = b'{"object":"list","data":[%b]}' % b",".join(cards)
            return [messages.answer(200, (_JSON, *own), listing)]
        decision = await self._decider.decide(request)
        try:
            if call.has_body_to_come:
                await fill(None, call.request_body(), "", self._upload_timeout_s)
            await self._hand_over(call, decision, traceparent, sends_body)
            return await self._relay.run(call, decision, own)
        finally:
            decision.settle()
            if self._recorder:
                self._recorder.write(record, decision.parsed.prompt)

    async def _hand_over(
        self, call: Call, decision: Decision, traceparent: str, sends_body: bool
    ) -> None:
        parts = decision.body_parts().copy()
        to_set, to_remove = upstream_changes(
            decision, sum(map(len, parts)), self._router_key, traceparent
        )
        to_set[DESTINATION] = to_try = self._destinations.to_try(decision)
        metadata = {BALANCER: {DESTINATION: to_try}}
        changed = messages.encoded(to_set)
        await call.write(messages.change_headers("request_headers", changed, to_remove, metadata))
        if sends_body:
            for part in parts[:-1]:
                await call.write_body("request_body", part, is_last=False)
            await call.write_body("request_body", parts[-1] if parts else b"", is_last=True)
        decision.body.drop()  # only the gateway can try again now


def _api_of(route: Route | None, headers: CIMultiDict[str]) -> Api:
    if route and route is not MODELS:
        return route.api
    return "messages" if "anthropic-version" in headers else "openai"


def _logged(record: Record) -> ApiError:
    log.exception("request %s met a fault in the router", record.request_id)
    return ApiError(500, "router_fault", "The router failed; its log has the request id.")


def _refusal(error: ApiError, api: Api, own: Headers) -> Message:
    headers = (_JSON, *messages.encoded(error.headers), *own)
    return messages.answer(error.status, headers, json.dumps(error.body(api)).encode(), error.code)
