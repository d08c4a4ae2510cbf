"""Parses a body on the event loop while it is quick, and in a helper process when it is not.

A thread would not do: parsing holds the interpreter's lock from start to end.
"""

import asyncio
import contextlib
import gc
import os
import pickle
import resource
import signal
import struct
import sys
import time
from collections.abc import Mapping
from typing import Any

from router.api.errors import ApiError
from router.api.routes import Route
from router.decision.buffers import BodyBuffer
from router.decision.parsing import ParsedBody, UnknownModel, parse_body
from router.prompt.encoder import Encoders
from router.prompt.fingerprint import Fingerprinter, Model
from router.prompt.inputs import OutOfTime, Tick
from router.tenancy.directory import Caller

INLINE_BYTES = 288 << 10
INLINE_S = 0.008
HELPER_RENDER_S = 5.0  # its first request also loads a tokenizer
HELPER_ANSWER_S = 60.0

_FRAME = struct.Struct("<QQ")  # bytes of pickle, then bytes of body
_HELPER_BYTES = 768 << 20
_CHUNK_BYTES = 256 << 10

Context = tuple[Route, Caller, Mapping[str, Model]]  # what `parse_body` needs beside the body


def _allow(seconds: float) -> Tick:
    """Half by the wall clock, which is cheap to read, and then half in CPU time, which a busy
    node cannot inflate."""
    halfway, deadline = time.perf_counter() + seconds / 2, 0.0

    def tick(next_step_s: float = 0) -> None:
        nonlocal deadline
        if next_step_s > seconds:
            raise OutOfTime
        if time.perf_counter() > halfway:
            spent = time.thread_time()
            deadline = deadline or spent + seconds / 2
            if spent > deadline:
                raise OutOfTime

    return tick


class Offload:
    def __init__(self, encoders: Encoders, window_tokens: int) -> None:
        self._fingerprint = Fingerprinter(encoders, window_tokens)
        self._window_tokens = window_tokens
        self._helper: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()

    def inline(self, buffer: BodyBuffer, context: Context) -> ParsedBody | None:
        """None if the body is too large or too slow for the loop. Leaves the bytes to send on in
        `buffer`."""
        if buffer.size > INLINE_BYTES:
            return None
        gc.disable()  # a body of many small values would set off collections that free nothing
        try:
            parsed = parse_body(
                b"".join(buffer.chunks), *context, self._fingerprint, _allow(INLINE_S)
            )
        except OutOfTime:
            return None
        finally:
            gc.enable()
        if parsed.body is not None:
            buffer.chunks[:], parsed.body = [parsed.body], None
        return parsed

    async def in_helper(self, buffer: BodyBuffer, context: Context) -> ParsedBody:
        # A hang-up must not cut an exchange short, or the next would read this one's answer.
        answer, body = await asyncio.shield(self._ask(context, buffer.chunks))
        if isinstance(answer, Exception):
            raise answer
        assert isinstance(answer, ParsedBody)
        if body:
            buffer.chunks[:] = body
        return answer

    async def close(self) -> None:
        if helper := self._helper:
            self._helper = None
            with contextlib.suppress(ProcessLookupError):
                helper.kill()
            await helper.wait()

    async def _ask(self, context: Context, chunks: list[bytes]) -> tuple[Any, list[bytes]]:
        async with self._turn:
            for _ in range(2):
                if not chunks:
                    break  # the client has gone
                try:
                    async with asyncio.timeout(HELPER_ANSWER_S):
                        return await self._exchange(context, list(chunks))
                except (OSError, EOFError):
                    await self.close()
        return ApiError(503, "intake_failed", "The router could not read this large request."), []

    async def _exchange(self, context: Context, chunks: list[bytes]) -> tuple[Any, list[bytes]]:
        pipe = asyncio.subprocess.PIPE
        self._helper = helper = self._helper or await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", __name__, str(self._window_tokens)),
            stdin=pipe,
            stdout=pipe,
            limit=_CHUNK_BYTES,
        )
        assert helper.stdin and helper.stdout
        if helper.stdin.is_closing():
            raise EOFError
        head = pickle.dumps(context)
        helper.stdin.write(_FRAME.pack(len(head), sum(map(len, chunks))) + head)
        for chunk in chunks:
            helper.stdin.write(chunk)
            await helper.stdin.drain()
            await asyncio.sleep(0)
        head_size, left = _FRAME.unpack(await helper.stdout.readexactly(_FRAME.size))
        answer = pickle.loads(await helper.stdout.readexactly(head_size))
        body = []
        while left:
            body.append(await helper.stdout.readexactly(min(left, _CHUNK_BYTES)))
            left -= len(body[-1])
        return answer, body


def _limit_memory(body_bytes: int) -> None:
    """Millions of tiny values take 20 times their size, which could cost the pod its life."""
    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (_HELPER_BYTES + 6 * body_bytes, hard))


def _serve_parent(window_tokens: int) -> None:
    """Ends when the router closes the pipe, not on the signal that starts its drain."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.nice(5)
    gc.disable()  # JSON has no cycles, and collecting would make a huge parse quadratic
    fingerprint = Fingerprinter(Encoders(), window_tokens)
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    while frame := source.read(_FRAME.size):
        head_size, body_size = _FRAME.unpack(frame)
        context: Context = pickle.loads(source.read(head_size))
        _limit_memory(body_size)
        answer: ParsedBody | Exception
        body = b""
        try:
            answer = parse_body(
                source.read(body_size), *context, fingerprint, _allow(HELPER_RENDER_S), True
            )
            body, answer.body = answer.body or b"", None
        except (ApiError, UnknownModel) as error:
            answer = error
        except MemoryError:
            answer = ApiError(413, "body_too_large", "The request body has too many parts to read.")
        head = pickle.dumps(answer)
        sink.writelines((_FRAME.pack(len(head), len(body)), head, body))
        sink.flush()
        del answer, body
        gc.collect(1)


if __name__ == "__main__":
    _serve_parent(int(sys.argv[1]))
