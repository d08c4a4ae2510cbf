"""Where a request is to go, and everything that it holds until it is settled."""

import time
from collections.abc import Callable

from router.api.usage import Usage, read_audio_seconds, read_usage
from router.decision.billing import bill_for
from router.decision.buffers import BodyBuffer
from router.decision.diagnosis import Diagnosis, with_diagnostics
from router.decision.limits import TenantLimits
from router.decision.parsing import ParsedBody
from router.decision.request import Request
from router.fleet.server import Server
from router.routing.job import Job
from router.routing.placement import Lease
from router.telemetry.record import CLIENT_GONE
from router.tenancy import response_ids
from router.tenancy.directory import Caller

SDK_RETRIES = 2


class Decision:
    """A front end sends `body_parts()` to `server`, tells the decision what it observes, and calls
    `settle` on every ending. Nothing else releases a lease, a body or a place in a limit."""

    __slots__ = (
        "_is_settled",
        "_limits",
        "body",
        "caller",
        "diagnosis",
        "failures",
        "follow_on",
        "is_committed",
        "job",
        "lease",
        "leases",
        "may_transfer",
        "on_accepted",
        "on_unknown_name",
        "on_wait_over",
        "parsed",
        "request",
        "response_id",
        "server",
        "spare_tries",
        "tried",
    )  # fmt: skip

    # Set by the phases, in this order.
    parsed: ParsedBody
    job: Job
    lease: Lease  # of the current attempt
    server: Server

    def __init__(
        self, request: Request, caller: Caller, body: BodyBuffer, limits: TenantLimits
    ) -> None:
        limits.enter(caller, request.route)
        self._limits, self._is_settled = limits, False
        self.request, self.caller, self.body = request, caller, body
        self.diagnosis: Diagnosis | None = None
        self.leases: list[Lease] = []
        self.tried: list[Server] = []
        self.failures: list[tuple[Server, str]] = []  # not yet known to be the servers' fault
        # Set if the replicas do not list the model, and told whether one of them served it.
        self.on_unknown_name: Callable[[bool], None] | None = None
        self.may_transfer = True  # until a transfer of its KV has failed
        self.on_accepted: Callable[[], None] | None = None  # to blame that on its source
        # Takes over a request that runs on in the background, and closes its account when it ends.
        self.follow_on: Callable[[Decision], None] | None = None
        self.response_id = ""  # of the current attempt's response
        # Set once it has waited, and called when its answer begins or it ends.
        self.on_wait_over: Callable[[], None] | None = None
        # After our keep-alive, the client has status 200 and will not retry, so we do it instead.
        self.is_committed, self.spare_tries = False, SDK_RETRIES

    def take(self, lease: Lease, server: Server) -> None:
        """Makes this the place for the next attempt."""
        self.leases.append(lease)
        self.tried.append(server)
        self.lease, self.server = lease, server
        record = self.request.record
        record.replica, record.reason = lease.replica.name, lease.reason
        record.predicted, record.passed_over = lease.cached, lease.passed_over
        record.scores, record.popular = lease.choice.scores, lease.choice.popular
        record.attempts += 1

    def body_parts(self, transfer_params: bytes = b"") -> list[bytes]:
        """A new response gets an id that names its replica, so the body differs by attempt."""
        chunks, parsed = self.body.for_sending(), self.parsed
        self.response_id = parsed.given_id
        if not (parsed.needs_id or parsed.legs):
            return chunks
        members = [parsed.legs.answer] if parsed.legs else []
        if parsed.needs_id:
            caller = self.caller
            minted = response_ids.mint(caller.secret, self.lease.replica.name, caller.owner)
            self.response_id = minted
            members.append(b'"request_id":"%b"' % minted.encode())
        if transfer_params:
            members.append(b'"kv_transfer_params":' + transfer_params)
        return [*chunks, b",".join(members) + b"}"]

    def prefill_parts(self, transfer_params: bytes) -> list[bytes]:
        """The body does not count as sent, since the request still needs it."""
        assert self.parsed.legs
        self.body.check_kept()
        ending = b'%b,"kv_transfer_params":%b}' % (self.parsed.legs.prefill, transfer_params)
        return [*self.body.chunks, ending]

    def attempt_failed(self, why: str, culprit: str = "") -> None:
        record = self.request.record
        failure = culprit or record.replica, why, time.monotonic() - record.started_at
        record.failed_attempts += (failure,)
        self.give_back(self.lease)

    def give_back(self, lease: Lease) -> None:
        """The replica did not take the request, so it has not cached the prompt either."""
        lease.close(arrived=False)

    def prefill_ended(self, lease: Lease, usage: Usage | None) -> None:
        lease.close(now=time.monotonic(), cached_tokens=usage.cached if usage else None)

    def answer_began(self, may_resume: bool = False) -> None:
        """No retry is possible now, so only a resume could need the body."""
        if self.on_wait_over:
            self.on_wait_over()
        if self.response_id and self.diagnosis:
            self.diagnosis.name(self.caller.tenant, self.response_id)
        if may_resume:
            self.body.make_spare()
        else:
            self.body.drop()

    def resumed(self, first_hit: int) -> None:
        """The current attempt goes on with a cut answer. The bill is that of the first attempt's
        prompt, whose hit was never reported, and of the whole answer."""
        record = self.request.record
        record.resumes, record.predicted, record.is_estimate = record.resumes + 1, first_hit, True
        self.lease.stamp = 0

    def diagnosed(self, data: bytes, is_stream: bool) -> bytes:
        """A reply, or whole events of it, with the diagnostics that the caller has asked for."""
        if self.parsed.compared_id is None:
            return data
        record = self.request.record
        return with_diagnostics(data, is_stream, self.parsed, record, self.lease, self.diagnosis)

    def saw_first_token(self) -> None:
        record = self.request.record
        record.first_token_s = time.monotonic() - record.started_at
        self.lease.prefilled()

    def saw_reply(self, whole: bytes) -> None:
        """For a reply that is no stream."""
        self.saw_usage(read_usage(whole))
        if self.request.route.takes_form:
            self.request.record.audio_s = read_audio_seconds(whole)

    def saw_usage(self, usage: Usage | None) -> None:
        if usage:
            record = self.request.record
            record.reported_tokens, record.cached, record.output = usage
            if self.parsed.on_usage and record.reported_tokens:
                self.parsed.on_usage(record.reported_tokens)

    def settle(self, *, was_sent: bool = True) -> None:
        """Releases all that the request holds. Calling it again does nothing."""
        if self._is_settled:
            return
        self._is_settled = True
        if self.on_wait_over:
            self.on_wait_over()
        record, now = self.request.record, time.monotonic()
        may_run_on = self.response_id and record.status in (200, 502, CLIENT_GONE)
        if self.follow_on and may_run_on and record.reported_tokens is None:
            record.is_running = True
            self.follow_on(self)
        else:
            self.close_account()
        self.body.release()
        for lease in self.leases:
            lease.close(
                arrived=was_sent, output_tokens=record.output, now=now, cached_tokens=record.cached
            )

    def close_account(self) -> None:
        """Bills the request, and gives up its place in its tenant's limits."""
        request = self.request
        request.record.is_running = False
        if self.leases and self.body.is_sent:
            sizes = self.server.models.context_tokens, self.lease.replica.block_tokens
            record = request.record
            record.bill = bill = bill_for(request, self.parsed, *sizes)
            if self.diagnosis:
                self.diagnosis.explain(record, self.leases[0] if record.resumes else self.lease)
            elif bill.prompt > bill.cached:
                record.missed = (("new", bill.prompt - bill.cached),)
        self._limits.leave(self.caller, request)
