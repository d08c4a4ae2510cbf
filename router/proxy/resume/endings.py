"""Tells an answer that was cut short from one that a trainer or an operator has aborted."""

import asyncio
import time

from router.decision.retries import Cause
from router.proxy.attempt import Attempt
from router.proxy.resume.transcript import Transcript

_STOPS_WITHIN_S = 10.0  # a server that aborts its requests in order to stop is down by then
_LOOK_GAP_S = 0.1


async def has_stopped(attempt: Attempt) -> bool:
    """For a server that has aborted a request. If its engine lives on, someone asked for that.

    /health proves nothing at first, since it stays 200 until a stopping engine has exited.
    """
    server, aborted_at = attempt.server, time.monotonic()
    while server.health != "down" and server.readiness != "unready":
        if server.engine_alive_at > aborted_at:
            return False
        if time.monotonic() > aborted_at + _STOPS_WITHIN_S:
            return server.has_left
        server.ask_for_health()
        await asyncio.sleep(_LOOK_GAP_S)
    return True


async def cause_of_cut(attempt: Attempt, transcript: Transcript) -> Cause | None:
    """For a stream that has ended. None if what the transcript holds back is to be sent."""
    if transcript.ending == "failed":
        return "failed"
    if transcript.ending == "aborted":
        return "stopped" if await has_stopped(attempt) else None
    return attempt.aborted
