"""One helper process: the router's handle on it, and the program that it runs."""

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
from pathlib import Path
from typing import Any

from router.api.errors import ApiError
from router.api.routes import Route
from router.decision.helper_queue import cut_out
from router.decision.parsing import FollowsResponse, ParsedBody, UnknownModel, parse_body
from router.prompt.encoder import Encoder, Encoders, TokenizerSpec
from router.prompt.fingerprint import Fingerprinter, Model
from router.prompt.inputs import OutOfTime, Tick
from router.tenancy.directory import Caller

RENDER_S = 5.0
ANSWER_S = 60.0
# What one body may take, beside six times its size. Millions of tiny values take 20 times their
# size, which could cost the pod its life.
PARSING_BYTES = 512 << 20

_FRAME = struct.Struct("<QQ")  # bytes of pickle, then bytes of body
_CHUNK_BYTES = 1 << 20
# By default glibc returns a body's memory to the kernel, and faults it in again for the next.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(8 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
}
_PROBE = slice(1024, 1280)  # of a changed body, to find where it runs as the client's does

Context = tuple[Route, Caller, Mapping[str, Model]]  # what `parse_body` needs beside the body


def allow(seconds: float) -> Tick:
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


def data_bytes(pid: int) -> int:
    """What counts toward a process's limit on data; 0 where the system does not say."""
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[5]) * resource.getpagesize()
    except OSError:
        return 0


class Helper:
    """Starts its process on first use, and again after that has died. One body at a time."""

    def __init__(self, window_tokens: int) -> None:
        self._window_tokens = window_tokens
        self.process: asyncio.subprocess.Process | None = None
        self._models: dict[str, Model] | None = None  # those that the process has been sent

    async def parse(self, context: Context, chunks: list[bytes]) -> tuple[Any, list[bytes]]:
        """The parsed body or the error to raise, and the body to send on if that has changed."""
        for _ in range(2):
            try:
                async with asyncio.timeout(ANSWER_S):
                    return await self._exchange(context, chunks)
            except (OSError, EOFError):
                await self.close()
        return ApiError(503, "intake_failed", "The router could not read this large request."), []

    async def close(self) -> None:
        if process := self.process:
            self.process = self._models = None
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _start(self) -> asyncio.subprocess.Process:
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", __name__),
            *map(str, (self._window_tokens, PARSING_BYTES, RENDER_S)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            limit=_CHUNK_BYTES,
            env=_KEEP_FREED_MEMORY | os.environ,
        )

    async def _exchange(self, context: Context, chunks: list[bytes]) -> tuple[Any, list[bytes]]:
        self.process = process = self.process or await self._start()
        assert process.stdin and process.stdout
        route, caller, models = context
        # A fleet may have thousands of adapters, so the models are sent only when they change.
        is_news = models != self._models
        self._models = dict(models) if is_news else self._models
        head = pickle.dumps((route, caller, self._models if is_news else None))
        batch, batch_bytes = [_FRAME.pack(len(head), sum(map(len, chunks))), head], 0
        for chunk in (*chunks, None):
            if chunk is None or batch_bytes >= _CHUNK_BYTES:
                if process.stdin.is_closing():
                    raise EOFError
                process.stdin.writelines(batch)
                await process.stdin.drain()
                await asyncio.sleep(0)
                batch, batch_bytes = [], 0
            if chunk:
                batch.append(chunk)
                batch_bytes += len(chunk)
        head_size, left = _FRAME.unpack(await process.stdout.readexactly(_FRAME.size))
        answer, start, kept = pickle.loads(await process.stdout.readexactly(head_size))
        body = [start, *cut_out(chunks, kept)] if kept else []
        while left:
            body.append(await process.stdout.readexactly(min(left, _CHUNK_BYTES)))
            left -= len(body[-1])
        return answer, body


class _LimitedEncoders(Encoders):
    """Keeps the process's memory limit above what its tokenizers take."""

    def __init__(self, parsing_bytes: int) -> None:
        self._parsing_bytes = parsing_bytes
        self._held_bytes, self._body_bytes = data_bytes(os.getpid()), 0
        self._first_limits = resource.getrlimit(resource.RLIMIT_DATA)

    def limit_memory(self, body_bytes: int) -> None:
        self._body_bytes = body_bytes
        limit = self._held_bytes + self._parsing_bytes + 6 * body_bytes
        if self._held_bytes:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_DATA, (limit, self._first_limits[1]))

    def __missing__(self, spec: TokenizerSpec) -> Encoder:
        resource.setrlimit(resource.RLIMIT_DATA, self._first_limits)
        before = data_bytes(os.getpid())
        try:
            return super().__missing__(spec)
        finally:
            gc.collect()
            self._held_bytes += max(0, data_bytes(os.getpid()) - before)
            self.limit_memory(self._body_bytes)


def _unchanged(raw: bytes, body: bytes) -> range:
    """The part of `raw` that `body` goes on with after its start, which need not be sent back."""
    at = raw.find(body[_PROBE], 0, 4 * _PROBE.stop) if len(body) > _PROBE.stop else -1
    if at < 0:
        return range(0)
    view, size, step = memoryview(body)[_PROBE.start :], 0, 16 << 10
    while size < len(view) and raw.startswith(view[size : size + step], at + size):
        size = min(size + step, len(view))
    return range(at, at + size)


def _serve_parent(window_tokens: int, parsing_bytes: int, render_s: float) -> None:
    """Ends when the router closes the pipe, not on the signal that starts its drain."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    os.nice(5)
    gc.disable()  # JSON has no cycles, and collecting would make a huge parse quadratic
    encoders = _LimitedEncoders(parsing_bytes)
    fingerprint = Fingerprinter(encoders, window_tokens)
    models: Mapping[str, Model] = {}
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    while frame := source.read(_FRAME.size):
        head_size, body_size = _FRAME.unpack(frame)
        route, caller, news = pickle.loads(source.read(head_size))
        models = models if news is None else news
        encoders.limit_memory(body_size)
        answer: ParsedBody | Exception
        body, start, kept = b"", b"", range(0)
        try:
            raw = source.read(body_size)
            answer = parse_body(raw, route, caller, models, fingerprint, allow(render_s), True)
            body, answer.body = answer.body or b"", None
            if kept := _unchanged(raw, body):
                start, body = body[: _PROBE.start], body[_PROBE.start + len(kept) :]
        except (ApiError, UnknownModel, FollowsResponse) as error:
            answer = error
        except MemoryError:
            answer = ApiError(413, "body_too_large", "The request body has too many parts to read.")
        head = pickle.dumps((answer, start, kept))
        sink.writelines((_FRAME.pack(len(head), len(body)), head, body))
        sink.flush()
        raw = body = b""
        del answer
        gc.collect(1)


if __name__ == "__main__":
    _serve_parent(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
