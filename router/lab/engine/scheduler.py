"""A model of a vLLM engine: continuous batching, chunked prefill and a paged prefix cache.

It has no I/O and no clock: a step says how long it takes, and the caller lets that time pass.
Unlike vLLM it reserves a request's output up front, so it queues where vLLM would preempt.
"""

import heapq
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any


@dataclass(frozen=True)
class EngineSpec:
    """The defaults are assumptions for an 8B model on an H100, not measurements."""

    cache_tokens: int = 460_800
    block_tokens: int = 16
    step_s: float = 0.007
    prefill_tokens_per_s: float = 25_000.0
    kv_read_s_per_token: float = 5e-8
    batch_tokens: int = 8192
    max_num_seqs: int = 1024
    overhead_s: float = 0.0  # outside the engine: HTTP, templating and tokenizing
    caching: bool = True


@dataclass(slots=True, eq=False)
class Request:
    blocks: Sequence[int]  # an id per full block, covering all before it; output may be included
    prompt_tokens: int
    output_tokens: int
    owner: Any = None
    cached: int = 0
    left: int = 0  # prompt tokens still to compute
    pinned: int = 0
    private: int = 0  # blocks that it holds and nobody can match yet
    first_step: int = 0


@dataclass(slots=True)
class Step:
    seconds: float
    admitted: list[Request]
    prefilled: list[Request]
    repeats: int = 1  # how many times this same step could run before anything changes


@dataclass
class BlockCache:
    capacity: int
    pinned: dict[int, int] = field(default_factory=dict)  # reference counts
    idle: OrderedDict[int, None] = field(default_factory=OrderedDict)  # first to be evicted first
    private: int = 0

    @property
    def in_use(self) -> int:
        return len(self.pinned) + self.private

    def match(self, blocks: Sequence[int]) -> int:
        pinned, idle = self.pinned, self.idle
        for depth, block in enumerate(blocks):
            if block not in pinned and block not in idle:
                return depth
        return len(blocks)

    def take(self, blocks: Sequence[int], private: int) -> None:
        pinned, idle = self.pinned, self.idle
        for block in blocks:
            if block in pinned:
                pinned[block] += 1
            else:
                pinned[block] = 1
                idle.pop(block, None)
        self.private += private
        for _ in range(min(len(idle), self.in_use + len(idle) - self.capacity)):
            idle.popitem(last=False)

    def free(self, blocks: Sequence[int]) -> None:
        """Tail first, so that a prompt's head outlives its tail."""
        pinned, idle = self.pinned, self.idle
        for block in reversed(blocks):
            if pinned[block] == 1:
                del pinned[block]
                idle[block] = None
            else:
                pinned[block] -= 1


class Engine:
    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec
        # vLLM keeps one block for itself.
        self.cache = BlockCache(spec.cache_tokens // spec.block_tokens - 1)
        self.waiting: deque[Request] = deque()
        self.prefilling: Request | None = None
        self.decoding: dict[Request, None] = {}
        self.steps = 0
        self._endings: list[tuple[int, int, Request]] = []
        self._order = count()
        self._context_tokens = 0

    @property
    def running(self) -> int:
        return len(self.decoding) + (self.prefilling is not None)

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def abort(self, request: Request) -> None:
        if request in self.decoding:
            self._retire(request, self.steps - request.first_step)
        elif request is self.prefilling:
            self.prefilling = None
            self._release(request, 0)
        elif request in self.waiting:
            self.waiting.remove(request)

    def begin_step(self) -> Step:
        spec = self.spec
        budget = whole_budget = max(0, spec.batch_tokens - len(self.decoding))
        step = Step(spec.step_s, [], [])
        while budget and (request := self.prefilling or self._admit(step)):
            chunk = min(budget, request.left)
            request.left -= chunk
            budget -= chunk
            self.prefilling = request if request.left else None
            if not request.left:
                request.first_step = self.steps
                self.decoding[request] = None
                self._context_tokens += request.prompt_tokens
                ending = self.steps + request.output_tokens
                heapq.heappush(self._endings, (ending, next(self._order), request))
                step.prefilled.append(request)
        step.seconds += self._context_tokens * spec.kv_read_s_per_token
        step.seconds += (whole_budget - budget) / spec.prefill_tokens_per_s
        if budget == whole_budget and self._endings:
            step.repeats = max(1, self._endings[0][0] - self.steps)
        return step

    def end_step(self, repeats: int = 1) -> list[Request]:
        """Every decoding request has gained a token per repeat. Returns those that are done."""
        self.steps += repeats
        finished = []
        while self._endings and self._endings[0][0] <= self.steps:
            request = heapq.heappop(self._endings)[2]
            if request in self.decoding:
                self._retire(request, request.output_tokens)
                finished.append(request)
        return finished

    def hit_blocks(self, blocks: Sequence[int]) -> int:
        return self.cache.match(blocks)

    def _admit(self, step: Step) -> Request | None:
        if not self.waiting or self.running >= self.spec.max_num_seqs:
            return None
        request, cache, size = self.waiting[0], self.cache, self.spec.block_tokens
        own = request.blocks[: request.prompt_tokens // size] if self.spec.caching else ()
        # The last output token is never fed back, so it takes no room.
        private = -(-(request.prompt_tokens + request.output_tokens - 1) // size) - len(own)
        if self.running and cache.in_use + private + len(own) > cache.capacity:
            needed = private + sum(block not in cache.pinned for block in own)
            if cache.in_use + needed > cache.capacity:
                return None
        self.waiting.popleft()
        # The last prompt token is always recomputed.
        request.cached = min(self.hit_blocks(own), (request.prompt_tokens - 1) // size) * size
        request.left = request.prompt_tokens - request.cached
        request.pinned, request.private = len(own), private
        cache.take(own, private)
        step.admitted.append(request)
        return request

    def _retire(self, request: Request, output_tokens: int) -> None:
        del self.decoding[request]
        self._context_tokens -= request.prompt_tokens
        self._release(request, output_tokens)

    def _release(self, request: Request, output_tokens: int) -> None:
        cache = self.cache
        cache.private -= request.private
        if self.spec.caching:
            full = (request.prompt_tokens + max(0, output_tokens - 1)) // self.spec.block_tokens
            blocks = list(request.blocks[:full])
            # Output that the caller has not named still fills the cache.
            blocks += [-1 - next(self._order) for _ in range(full - len(blocks))]
            cache.take(blocks[request.pinned :], 0)
            cache.free(blocks)
