"""The life of a request, from its headers to its place on a replica."""

import time
from dataclasses import dataclass
from typing import Any

from router.api.errors import ApiError
from router.decision import eligibility
from router.decision.admission import Admission
from router.decision.buffers import BodyBuffer, BodyBuffers
from router.decision.decision import Decision
from router.decision.limits import TenantLimits
from router.decision.offload import Offload
from router.decision.parsing import ParsedBody, UnknownModel
from router.decision.request import Request
from router.fleet.fleet import UNLISTED_MODEL, Fleet
from router.prompt.chain import Prompt
from router.telemetry.reporter import Reporter
from router.tenancy.directory import Caller
from router.tenancy.reloading import Tenants


@dataclass
class Decider:
    fleet: Fleet
    tenants: Tenants
    limits: TenantLimits
    buffers: BodyBuffers
    offload: Offload
    admission: Admission
    reporter: Reporter

    async def decide(self, request: Request) -> Decision:
        """Gives a decision, which the caller must settle, or raises with nothing left held."""
        caller = self._identify(request)
        decision = Decision(request, caller, BodyBuffer(self.buffers), self.limits)
        try:
            if request.has_body:
                await request.read_body(decision.body)
            began = time.monotonic()
            decision.parsed = await self._parse(decision)  # resolves the model, seals, fingerprints
            decision.job = eligibility.job_for(self.fleet, decision)
            is_placed = self.admission.place_now(decision)
            request.record.routing_s = time.monotonic() - began
            if not is_placed:
                await self.admission.wait_for_place(decision)
        except BaseException:
            decision.settle(was_sent=False)
            raise
        return decision

    def list_models(self, request: Request) -> list[dict[str, Any]] | None:
        """The cards that the caller may see; None if only a replica can say."""
        caller = self._identify(request)
        if UNLISTED_MODEL in self.fleet.models:
            return None
        if not self.fleet.models:
            raise eligibility.unknown_model(self.fleet, caller, "")
        cards = {
            name: card
            for server in self.fleet.servers.values()
            for name, card in server.models.items()
            if caller.models is None or name in caller.models
        }
        return list(cards.values())

    def _identify(self, request: Request) -> Caller:
        caller = self.tenants.identify(request.headers, request.client_address)
        if caller is None:
            message = "No valid credential. Send a key as `Authorization: Bearer` or `x-api-key`."
            raise ApiError(401, "invalid_api_key", message)
        request.record.tenant = caller.tenant
        return caller

    async def _parse(self, decision: Decision) -> ParsedBody:
        request, body = decision.request, decision.body
        if not request.has_body:
            return ParsedBody("", Prompt(), response_id=request.response_id)
        context = request.route, decision.caller, self.fleet.models
        try:
            parsed = self.offload.inline(body, context)
            parsed = parsed or await self.offload.in_helper(body, context)
        except UnknownModel as error:
            raise eligibility.unknown_model(self.fleet, decision.caller, str(error)) from None
        if parsed.fallback:
            self.reporter.fell_back(parsed.model, parsed.fallback)
        record, prompt = request.record, parsed.prompt
        record.model, record.tokens, record.exact = parsed.model, prompt.tokens, prompt.exact
        return parsed
