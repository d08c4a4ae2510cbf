"""The API port's handler: who is calling, what for, and on to a replica."""

import logging
import time
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from aiohttp import web

from router.fleet.fleet import UNLISTED_MODEL, Fleet
from router.gateway import eligibility, headers
from router.gateway.admission import Admission
from router.gateway.call import Call
from router.gateway.errors import ApiError
from router.gateway.forwarding import Forwarder
from router.gateway.intake import Intake, Order, UnknownModel
from router.gateway.offload import Offload
from router.gateway.relay import Relay
from router.gateway.routes import MODELS, Api, Route, find_route
from router.gateway.upload import Upload, Uploads
from router.prompt.chain import Prompt
from router.routing.placement import Lease
from router.routing.queue import Job
from router.telemetry.record import CLIENT_GONE, Record
from router.telemetry.recorder import TraceRecorder
from router.telemetry.reporter import Reporter
from router.tenancy.directory import ANYONE, Caller
from router.tenancy.reloading import Tenants

if TYPE_CHECKING:
    from router.telemetry.tracing import Tracing

log = logging.getLogger(__name__)


@dataclass
class Proxy:
    fleet: Fleet
    tenants: Tenants | None
    uploads: Uploads
    offload: Offload
    admission: Admission
    forwarder: Forwarder
    relay: Relay
    reporter: Reporter
    router_key: bytes
    tracing: "Tracing | None" = None
    recorder: TraceRecorder | None = None

    def __post_init__(self) -> None:
        self.in_flight: Counter[str] = Counter()  # by tenant

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        record = Record(headers.request_id(request), time.monotonic())
        self.uploads.heard.add(request.protocol)
        span, traceparent = self.tracing.start(request.headers) if self.tracing else (None, "")
        route, response_id = find_route(request.rel_url.raw_path)
        try:
            response = await self._serve(request, record, route, response_id, traceparent)
        except ApiError as error:
            response = _refusal(request, record, route, error)
        except ConnectionError:
            response = web.Response(status=CLIENT_GONE)
        except Exception:
            log.exception("request %s met a fault in the router", record.request_id)
            fault = ApiError(500, "router_fault", "The router failed; its log has the request id.")
            response = _refusal(request, record, route, fault)
        finally:
            record.total_s = time.monotonic() - record.started_at
            self.reporter.finished(record)
            if self.tracing and span:
                self.tracing.finish(span, record)
        if self.relay.draining and not response.prepared:
            response.force_close()
        return response

    async def _serve(
        self,
        request: web.BaseRequest,
        record: Record,
        route: Route | None,
        response_id: str,
        traceparent: str,
    ) -> web.StreamResponse:
        if route is None:
            raise ApiError(404, "unknown_route", "The router does not offer this route.")
        record.route = route.path
        if request.method != route.method:
            raise ApiError(405, "wrong_method", f"{route.path} takes {route.method}.")
        caller = self._identify(request)
        record.tenant = caller.tenant
        if route is MODELS and UNLISTED_MODEL not in self.fleet.models:
            return self._list_models(caller, record)
        if caller.max_in_flight and self.in_flight[caller.tenant] >= caller.max_in_flight:
            message = f"This tenant already has its {caller.max_in_flight} requests in flight."
            raise ApiError(429, "tenant_limit", message)
        upload = Upload(self.uploads)
        self.in_flight[caller.tenant] += 1
        try:
            has_body = route.method == "POST" and not response_id
            if has_body:
                await upload.read(request)
            began = time.monotonic()
            if has_body:
                order = Order(route, caller, self.fleet.models)
                intake = self.offload.inline(upload, order)
                intake = intake or await self.offload.in_helper(upload, order)
                if intake.fallback:
                    self.reporter.fell_back(intake.model, intake.fallback)
            else:
                intake = Intake("", Prompt(), response_id=response_id)
            lines = headers.upstream_headers(request, caller, self.router_key, traceparent)
            job = Job(intake.prompt, eligibility.pool_for(self.fleet, route, caller, intake))
            call = Call(request, record, route, caller, upload, intake, job, lines)
            lease = self._place(call)
            placed = time.monotonic()
            record.routing_s = placed - began
            while lease is None or lease.replica not in self.fleet.seats:
                lease = await self._wait(call, lease)
                record.queue_s = time.monotonic() - placed
            response = await self.forwarder.forward(call, lease)
            if self.recorder:
                self.recorder.write(record, intake.prompt.chain)
            return response
        except UnknownModel as error:
            raise eligibility.unknown_model(self.fleet, caller, str(error)) from None
        finally:
            self.in_flight[caller.tenant] -= 1
            upload.release()

    def _identify(self, request: web.BaseRequest) -> Caller:
        if self.tenants is None:
            return ANYONE
        caller = self.tenants.directory.identify(request.headers, request.remote)
        if caller is None:
            message = "No valid credential. Send a key as `Authorization: Bearer` or `x-api-key`."
            raise ApiError(401, "invalid_api_key", message)
        return caller

    def _place(self, call: Call) -> Lease | None:
        """None if the request has to wait in the queue."""
        job, intake, caller, record = call.job, call.intake, call.caller, call.record
        record.model, record.tokens, record.exact = (
            intake.model,
            job.prompt.tokens,
            job.prompt.exact,
        )
        job.flow, job.shows_first_token = caller.flow, intake.stream
        job.indexed = not caller.space or caller.space.scope != "request"
        dispatcher, now = self.admission.dispatcher, time.monotonic()
        rank = call.request.headers.get(headers.RANK)
        if intake.response_id:
            holder = eligibility.holder_of(self.fleet, job.pool, caller, intake.response_id)
            job.pool, call.searching = holder or job.pool, holder is None
            job.is_pinned = True
        elif rank is not None and caller.may("data_parallel_rank"):
            job.pool = eligibility.at_rank(self.fleet, job.pool, rank)
        if call.route.read is None:
            return dispatcher.place(job, job.pool.replicas, now)  # it adds nothing to a backlog
        return dispatcher.submit(job, now)

    async def _wait(self, call: Call, stale: Lease | None) -> Lease:
        """`stale` is a lease on a replica that left the fleet before the request could go."""
        if stale:
            stale.close(arrived=False)
            pool = call.job.pool
            pool.replicas = [replica for replica in pool.replicas if replica in self.fleet.seats]
            if not pool.replicas:
                raise ApiError(503, "no_replica", "The request's replica has left the fleet.")
        return await self.admission.wait(call.job)

    def _list_models(self, caller: Caller, record: Record) -> web.Response:
        if not self.fleet.models:
            raise eligibility.unknown_model(self.fleet, caller, "")
        cards = {
            name: card
            for server in self.fleet.servers.values()
            for name, card in server.models.items()
            if caller.models is None or name in caller.models
        }
        record.status = 200
        listing = {"object": "list", "data": list(cards.values())}
        return web.json_response(listing, headers={headers.REQUEST_ID: record.request_id})


def _refusal(
    request: web.BaseRequest, record: Record, route: Route | None, error: ApiError
) -> web.Response:
    record.status, record.error = error.status, error.code
    api: Api = "messages" if "anthropic-version" in request.headers else "openai"
    response = error.response(route.api if route and route is not MODELS else api)
    response.headers[headers.REQUEST_ID] = record.request_id
    if route and error.status == 405:
        response.headers["Allow"] = route.method
    if not request.content.is_eof():
        response.force_close()
    return response
