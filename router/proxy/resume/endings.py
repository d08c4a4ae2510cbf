"""Tells an answer that was cut short from one that a trainer or an operator has aborted."""

import asyncio

from router.decision.retries import Cause
from router.proxy.attempt import Attempt
from router.proxy.resume.transcript import Transcript

_STOPS_WITHIN_S = 1.0  # a server that aborts its requests in order to stop shows it by then
_LOOKS = 10


async def has_stopped(attempt: Attempt) -> bool:
    """For a server that has aborted a request. If it stays healthy, someone asked for that."""
    server = attempt.server
    for _ in range(_LOOKS):
        if server.is_paused or server.health == "down" or server.readiness == "unready":
            break
        server.ask_for_health()
        await asyncio.sleep(_STOPS_WITHIN_S / _LOOKS)
    return server.health == "down" or server.readiness == "unready" or server.has_left


async def cause_of_cut(attempt: Attempt, transcript: Transcript) -> Cause | None:
    """For a stream that has ended. None if what the transcript holds back is to be sent."""
    if transcript.ending == "failed":
        return "failed"
    if transcript.ending == "aborted":
        return "stopped" if await has_stopped(attempt) else None
    return attempt.aborted
