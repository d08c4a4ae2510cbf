"""Finds a cut stream another replica, for as long as retries allow."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

import msgspec

from router.decision.retries import Cause, Retries
from router.fleet.fleet import Fleet
from router.prompt.inputs import NEWEST
from router.proxy.attempt import Attempt
from router.proxy.resume.leg import Failed, Leg
from router.proxy.resume.progress import CannotResume
from router.proxy.resume.transcript import Transcript
from router.telemetry.series import Counter

_ODD_INPUT = (LookupError, TypeError, ValueError, AttributeError, msgspec.DecodeError)


@dataclass
class Resumer:
    fleet: Fleet
    retries: Retries
    outcomes: Counter
    is_on: bool
    attempts: set[Attempt] = field(default_factory=set)  # all under way, for the watchdog

    async def rest_of(
        self, cut: Attempt, transcript: Transcript, cause: Cause
    ) -> AsyncGenerator[bytes]:
        """The stream's remaining events, which the caller must keep in the transcript before it asks
        for more. Raises `CannotResume`."""
        decision, failed = cut.decision, Failed(cause)
        record, model = decision.request.record, self.fleet.models.get(decision.parsed.model)
        cached, vllm = decision.lease.cached, model.vllm if model else NEWEST
        self.attempts.discard(cut)
        cut.close()
        try:
            while True:
                await self.fleet.pacer.turn("requests")
                if decision.body.is_dropped:
                    raise CannotResume("a lack of buffers")
                leg, server = Leg(cut, transcript, cached, vllm, self.attempts), decision.server
                if not self.retries.move_on(decision, failed.cause, failed.status, failed.reply):
                    raise CannotResume("no replica or retry left")
                if failed.cause in ("reset", "timeout", "failed"):
                    self.fleet.failed(server, "it cut streams short")
                decision.resumed(cached)
                try:
                    async with contextlib.aclosing(leg.events()) as rest:
                        async for data in rest:
                            yield data
                except Failed as again:
                    failed = again
                else:
                    self.outcomes["resumed",] += 1
                    return
        except (CannotResume, *_ODD_INPUT) as reason:
            record.not_resumed = str(reason) if type(reason) is CannotResume else "an unknown form"
            self.outcomes["failed" if record.resumes else "not_resumable",] += 1
            raise CannotResume from None
