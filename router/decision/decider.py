"""The life of a request, from its headers to its place on a replica."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from router.api.errors import ApiError
from router.decision import eligibility, naming, standby
from router.decision.background import Background
from router.decision.buffers import BodyBuffer, BodyBuffers
from router.decision.decision import Decision
from router.decision.diagnosis import Diagnoser
from router.decision.helper import Context
from router.decision.inquiries import Inquiries
from router.decision.limits import TenantLimits
from router.decision.offload import Offload
from router.decision.parsing import FollowsResponse, ParsedBody, UnknownModel
from router.decision.request import Request
from router.decision.waiting import Waiting
from router.fleet.fleet import UNLISTED_MODEL, Fleet
from router.prompt.chain import Prompt
from router.prompt.fingerprint import Model
from router.routing.placement import Lease
from router.telemetry.reporter import Reporter
from router.tenancy.directory import LONGEST_NAME, USER_HEADER, Caller
from router.tenancy.tenants import Tenants
from router.tenancy.tokens import UnknownSigner


@dataclass
class Decider:
    fleet: Fleet
    tenants: Tenants
    limits: TenantLimits
    buffers: BodyBuffers
    offload: Offload
    waiting: Waiting
    reporter: Reporter
    diagnoser: Diagnoser
    background: Background
    inquiries: Inquiries = field(default_factory=Inquiries)

    async def decide(self, request: Request) -> Decision:
        """Gives a decision, which the caller must settle, or raises with nothing left held."""
        caller = await self._identify(request)
        decision = Decision(request, caller, BodyBuffer(self.buffers, caller.tenant), self.limits)
        try:
            if has_body := request.has_body:
                await request.read_body(decision.body)
            if (pacer := self.fleet.pacer).is_busy:
                await pacer.turn("requests")
                decision.body.check_kept()
            began = time.monotonic()
            # Parsing resolves the model, seals and fingerprints.
            decision.parsed = await self._parse(decision) if has_body else _no_body(request)
            try:
                decision.job = eligibility.job_for(self.fleet, decision)
            except ApiError as error:
                await self._outlast(decision, error)
            if caller.rate:
                longest_context = max(self.fleet.catalog.context_lengths, default=0)
                self.limits.reserve(caller, request, decision.parsed, longest_context)
            if decision.parsed.in_background and caller.is_metered:
                decision.follow_on = self.background.follow
            began += request.record.queue_s or 0
            answer = self.waiting.submit(decision)
            request.record.routing_s = routing_s = time.monotonic() - began
            pacer.note_request(routing_s)
            if not isinstance(answer, Lease):
                await self.waiting.wait(decision, answer)
            if decision.server.is_paused and request.route.may_run_model:
                await self.waiting.outlast_pause(decision)
            decision.diagnosis = self.diagnoser.begin(decision.parsed, decision.lease)
        except BaseException:
            decision.settle(was_sent=False)
            self._note_work_so_far(request)
            raise
        return decision

    async def list_models(self, request: Request) -> list[bytes] | None:
        """The cards that the caller may see, in JSON; None if only a replica can say."""
        caller = await self._identify(request)
        if UNLISTED_MODEL in self.fleet.models:
            return None
        at_zero = self.fleet.known_models if self.waiting.awaits_replicas else ()
        if not (self.fleet.models or at_zero):
            raise eligibility.unknown_model(self.fleet, caller, "")
        return naming.model_cards(self.fleet, caller, at_zero)

    async def _outlast(self, decision: Decision, error: ApiError) -> None:
        """Waits for a replica if the pool scales from zero, and makes the job again."""
        if self.waiting.awaits_replicas:
            parsed, is_served = decision.parsed, standby.is_served(self.fleet, decision, error)
            await self.waiting.until(decision, parsed.model, is_served, parsed.stream)
        decision.job = eligibility.job_for(self.fleet, decision)

    async def _identify(self, request: Request) -> Caller:
        try:
            caller = self.tenants.identify(request.headers, request.client_address)
        except UnknownSigner:
            await self.tenants.signing_keys.fetched_again()
            caller = self.tenants.identify(request.headers, request.client_address)
        if caller is None:
            message = "No valid credential. Send a key as `Authorization: Bearer` or `x-api-key`."
            raise ApiError(401, "invalid_api_key", message)
        request.record.tenant = caller.tenant
        if request.on_identified:
            request.on_identified()
        if request.route.is_passed and not caller.may("pass_routes"):
            message = f"{request.route.path} is closed to this tenant."
            raise ApiError(403, "route_not_allowed", message)
        if self.reporter.usage_log:
            user = caller.user or request.headers.get(USER_HEADER, "")
            request.record.user = user[:LONGEST_NAME]
        return caller

    async def _parse(self, decision: Decision) -> ParsedBody:
        request = decision.request
        caller = decision.caller
        if caller.aliases and caller.aliases.split_models:
            caller = naming.for_splits(self.fleet, caller, request.headers)
        context: Context = request.route, caller, self.fleet.models
        try:
            parsed = self.offload.inline(decision.body, context)
            parsed = parsed or await self._in_helper(decision, context)
        except (UnknownModel, FollowsResponse) as obstacle:
            parsed = await self._parse_again(decision, caller, obstacle)
        if parsed.fallback:
            self.reporter.fell_back(parsed.model, parsed.fallback)
        record, prompt = request.record, parsed.prompt
        record.model, record.tokens, record.exact = parsed.model, prompt.tokens, prompt.exact
        record.alias, record.is_stream = parsed.alias, parsed.stream
        if parsed.is_opaque:
            parsed.content_type = request.headers.get("Content-Type", "")
        if self.reporter.usage_log:
            record.user = record.user or parsed.user
            if parsed.model == UNLISTED_MODEL:
                record.unlisted_model = parsed.asked_model[:LONGEST_NAME]
        return parsed

    async def _parse_again(
        self, decision: Decision, caller: Caller, obstacle: UnknownModel | FollowsResponse
    ) -> ParsedBody:
        """With what only this process knows."""
        models: Mapping[str, Model] = self.fleet.models
        if isinstance(obstacle, FollowsResponse):
            caller = naming.at_holder(self.fleet, caller, str(obstacle))
        else:
            models = await self._stand_in(decision, obstacle)
        context = decision.request.route, caller, models
        try:
            parsed = self.offload.inline(decision.body, context)
            return parsed or await self._in_helper(decision, context)
        except UnknownModel as unknown:
            raise naming.not_served(self.fleet, caller, unknown.name, unknown.alias) from None

    async def _in_helper(self, decision: Decision, context: Context) -> ParsedBody:
        self._note_work_so_far(decision.request)
        try:
            return await self.offload.in_helper(decision.body, context)
        finally:
            decision.body.check_kept()

    def _note_work_so_far(self, request: Request) -> None:
        """It may count some waiting as work, which only makes one round of the loop shorter."""
        self.fleet.pacer.note_request(time.monotonic() - request.record.started_at)

    async def _stand_in(self, decision: Decision, unknown: UnknownModel) -> Mapping[str, Model]:
        """The replicas' lists are late and incomplete, so a name that none has is tried anyway."""
        caller, models = decision.caller, self.fleet.models
        name, alias = unknown.name, unknown.alias
        is_allowed = alias or not name or caller.models is None or name in caller.models
        if self.waiting.awaits_replicas and is_allowed:
            is_listed = standby.is_listed(self.fleet, unknown)
            await self.waiting.until(decision, name, is_listed, unknown.is_stream)
            if not name or name in models or UNLISTED_MODEL in models:
                return models
        answered = None
        if name and is_allowed:
            answered = await self.inquiries.begin(caller.tenant, name, decision.tried)
        bases = [model for model in models.values() if model.name == model.base]
        if answered is None or not bases:
            raise naming.not_served(self.fleet, caller, name, alias)
        decision.body.check_kept()
        if name not in models:
            decision.on_unknown_name = answered
        stand_in = replace(bases[0], name=UNLISTED_MODEL)
        return {name: models.get(name, stand_in)}


def _no_body(request: Request) -> ParsedBody:
    return ParsedBody("", Prompt(), response_id=request.response_id)
