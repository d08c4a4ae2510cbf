"""Parses a body on the event loop while it is quick, and in a helper process when it is not.

A thread would not do: parsing holds the interpreter's lock from start to end.
"""

import asyncio
import gc
import os
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from router.decision.buffers import BodyBuffer
from router.decision.helper import PARSING_BYTES, Context, Helper, allow, data_bytes
from router.decision.helper_queue import HelperQueue, conversation_keys
from router.decision.parsing import ParsedBody, parse_body
from router.fleet.fleet import UNLISTED_MODEL
from router.prompt.calibration import Calibration
from router.prompt.encoder import Encoders
from router.prompt.fingerprint import Fingerprinter
from router.prompt.inputs import OutOfTime

INLINE_BYTES = 288 << 10
INLINE_S = 0.008
MAX_HELPERS = 4

# A container's memory limit, under cgroups 2 and 1.
_MEMORY_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class _Job(NamedTuple):
    context: Context
    chunks: list[bytes]
    answer: asyncio.Future[tuple[Any, list[bytes]]]


class Offload:
    def __init__(self, encoders: Encoders, window_tokens: int) -> None:
        self._fingerprint = Fingerprinter(encoders, window_tokens)
        self._window_tokens = window_tokens
        self._calibration = Calibration()
        self.helpers = [Helper(window_tokens)]
        self._is_growing = False
        self._queue: HelperQueue[_Job] = HelperQueue()
        self._working: dict[int, asyncio.Task[None]] = {}  # by the helper's number
        self._memory_limit = _memory_limit()

    def inline(self, buffer: BodyBuffer, context: Context) -> ParsedBody | None:
        """None if the body is too large or too slow for the loop. Leaves the bytes to send on in
        `buffer`."""
        if buffer.size > INLINE_BYTES:
            return None
        gc.disable()  # a body of many small values would set off collections that free nothing
        try:
            parsed = parse_body(
                b"".join(buffer.chunks), *context, self._fingerprint, allow(INLINE_S)
            )
        except OutOfTime:
            return None
        finally:
            gc.enable()
        if parsed.body is not None:
            buffer.chunks[:], parsed.body = [parsed.body], None
        return self._calibrated(parsed) if parsed.prompt.ingredients else parsed

    async def in_helper(self, buffer: BodyBuffer, context: Context) -> ParsedBody:
        caller = context[1]
        job = _Job(context, buffer.chunks, asyncio.get_running_loop().create_future())
        keys = conversation_keys(caller.tenant, buffer.chunks)
        self._queue.add(job, caller.flow, buffer.size, keys)
        self._wake_helpers(job)
        answer, body = await job.answer
        if isinstance(answer, Exception):
            raise answer
        assert isinstance(answer, ParsedBody)
        if body:
            buffer.chunks[:] = body
        return self._calibrated(answer) if answer.prompt.ingredients else answer

    async def close(self) -> None:
        for task in (tasks := list(self._working.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for helper in self.helpers:
            await helper.close()

    def _calibrated(self, parsed: ParsedBody) -> ParsedBody:
        """Done here and not in a helper, since only this process hears the replies."""
        if parsed.model != UNLISTED_MODEL:
            self._calibration.correct(parsed.prompt)
            parsed.on_usage = partial(self._calibration.learn, parsed.prompt)
        return parsed

    def _wake_helpers(self, new: _Job) -> None:
        idle = [number for number in range(len(self.helpers)) if number not in self._working]
        for number in idle:
            if self._queue.has_work_for(number):
                self._start(number, self._queue.take(number))
        if not idle and self._may_grow():
            # Starting takes a second or more, and no request should wait for that. So the new
            # helper loads its tokenizer by reading a copy of this body, which stays in the queue.
            self.helpers.append(Helper(self._window_tokens))
            self._is_growing = True
            copy = _Job(new.context, list(new.chunks), asyncio.get_running_loop().create_future())
            copy.answer.add_done_callback(self._has_grown)
            self._start(len(self.helpers) - 1, copy)

    def _has_grown(self, _: object) -> None:
        self._is_growing = False

    def _may_grow(self) -> bool:
        helpers = len(self.helpers) + 1
        if self._is_growing or helpers > min(MAX_HELPERS, _cores()):
            return False
        # Each helper may load the tokenizers that we have, and all may meet a costly body at once.
        ours = data_bytes(os.getpid())
        return (
            not self._memory_limit or ours + helpers * (ours + PARSING_BYTES) < self._memory_limit
        )

    def _start(self, number: int, job: _Job) -> None:
        """Runs apart from the requests, since a hang-up must not cut an exchange short."""
        self._working[number] = asyncio.create_task(self._work(number, job))

    async def _work(self, number: int, job: _Job) -> None:
        try:
            await _answer(self.helpers[number], job)
            while self._queue.has_work_for(number):
                await _answer(self.helpers[number], self._queue.take(number))
        finally:
            del self._working[number]


async def _answer(helper: Helper, job: _Job) -> None:
    if job.answer.cancelled():
        return
    answer: tuple[Any, list[bytes]]
    try:
        answer = await helper.parse(job.context, list(job.chunks))
    except Exception as error:  # noqa: BLE001 - it is for the request to raise
        await helper.close()
        answer = error, []
    if not job.answer.cancelled():
        job.answer.set_result(answer)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _memory_limit() -> int | None:
    for file in map(Path, _MEMORY_LIMIT_FILES):
        if file.exists() and (text := file.read_text().strip()).isdigit():
            return int(text)
    return None
