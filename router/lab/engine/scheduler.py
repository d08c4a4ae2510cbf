"""A model of a vLLM engine: continuous batching, chunked prefill and a paged prefix cache.

It has no I/O and no clock: a step says how long it takes, and the caller lets that time pass.
As in vLLM, a request starts once its prompt fits and takes more blocks as its answer grows. When
none is left, the newest running request is preempted: it loses its blocks and waits at the front.
"""

import heapq
import sys
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

_CONTEXT_TOKENS = 131_072  # assumed of a hybrid model, whose reported cache size depends on it


@dataclass(frozen=True)
class Layout:
    """A hybrid model's layers; see hybrid.py."""

    groups: int  # such layers for each one with full attention
    window_tokens: int = 0  # 0 for Mamba
    least_block_tokens: int = 0  # a Mamba state fills one block, which makes blocks large


@dataclass(frozen=True)
class EngineSpec:
    """profiles.py has the constants of real GPUs."""

    cache_tokens: int = 460_800  # as vLLM reports it
    block_tokens: int = 16
    step_s: float = 0.007
    prefill_tokens_per_s: float = 25_000.0
    # Attention makes a token's prefill take twice as long after this much context. 0 for never.
    prefill_doubling_tokens: int = 0
    decode_s_per_request: float = 0.0
    kv_read_s_per_token: float = 5e-8
    batch_tokens: int = 8192
    max_num_seqs: int = 1024
    max_loras: int = 1
    overhead_s: float = 0.0  # outside the engine: HTTP, templating and tokenizing
    caching: bool = True
    offload_tokens: int = 0  # a CPU tier
    load_tokens_per_s: float = 150_000.0  # from there to the GPU: 128 KB a token at 20 GB/s
    transfer_tokens_per_s: float = 150_000.0  # from a prefiller, over a link of 200 Gbit/s
    layout: Layout | None = None

    @property
    def blocks(self) -> int:
        """vLLM reports what would fit if every request filled the context."""
        other_tokens = 0
        if layout := self.layout:
            each = layout.window_tokens + (self.batch_tokens if layout.window_tokens else 0)
            other_tokens = layout.groups * (each + 2 * self.block_tokens)
        return int(self.cache_tokens * (1 + other_tokens / _CONTEXT_TOKENS)) // self.block_tokens

    def prefill_s(self, tokens: int, after: int) -> float:
        doubling = self.prefill_doubling_tokens
        slowdown = 1 + (after + tokens / 2) / doubling if doubling else 1
        return tokens * slowdown / self.prefill_tokens_per_s


@dataclass(slots=True, eq=False)
class Request:
    blocks: Sequence[int]  # an id per full block, covering all before it; output may be included
    prompt_tokens: int
    output_tokens: int
    owner: Any = None
    is_received: bool = False  # a prefiller has computed its prompt
    recorded_hit: int = 0  # what a real engine found, which may end within one of our blocks
    adapter: str = ""
    is_deferred: bool = False  # it has been passed over, as its adapter had no room
    cached: int = 0
    loaded: int = 0  # of those, from the CPU tier
    left: int = 0  # tokens still to compute before it decodes
    pinned: int = 0
    private: int = 0  # blocks that it holds and nobody can match yet
    working: int = 0  # blocks that a hybrid model's other layers use while it runs
    first_step: int = 0
    generated: int = 0  # output from before it was last preempted
    preemptions: int = 0

    @property
    def context(self) -> int:
        """The tokens that it needs in the cache before it can decode."""
        return self.prompt_tokens + self.generated


@dataclass(slots=True)
class Step:
    seconds: float
    admitted: list[Request]  # for the first time
    prefilled: list[Request]  # those that get their first token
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

    def discard(self, blocks: Sequence[int]) -> None:
        """Frees blocks that were never computed, so that nothing can match them."""
        self.free(blocks)
        for block in blocks:
            self.idle.pop(block, None)


class BlockStore:
    """A cache that only keeps copies, so nothing in it is ever in use."""

    def __init__(self, blocks: int) -> None:
        self._capacity = blocks
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def match(self, blocks: Sequence[int]) -> int:
        return next((n for n, block in enumerate(blocks) if block not in self._blocks), len(blocks))

    def use(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)


class Engine:
    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec
        # vLLM keeps one block for itself.
        self.cache = BlockCache(spec.blocks - 1)
        self.tier = BlockStore(spec.offload_tokens // spec.block_tokens)
        self.waiting: deque[Request] = deque()
        self.prefilling: Request | None = None
        self.decoding: dict[Request, int] = {}  # oldest first, each with the number of this run
        self.steps = 0
        self.preemptions = 0
        # Heaps of the step at which a run ends, and at which it needs its next block.
        self._endings: list[tuple[int, int, Request]] = []
        self._growth: list[tuple[int, int, Request]] = []
        self._order = count()
        self._context_tokens = 0  # of those that decode, less the steps before each began

    @property
    def running(self) -> int:
        return len(self.decoding) + (self.prefilling is not None)

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def abort(self, request: Request) -> None:
        if request in self.decoding or request is self.prefilling:
            self._stop(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def begin_step(self) -> Step:
        spec, preemptions = self.spec, self.preemptions
        self._grow(self.steps)
        admits = preemptions == self.preemptions  # vLLM starts nothing in a step that preempts
        budget = whole_budget = max(0, spec.batch_tokens - len(self.decoding))
        step = Step(spec.step_s, [], [])
        while budget and (request := self.prefilling or (self._admit(step) if admits else None)):
            chunk = min(budget, request.left)
            step.seconds += spec.prefill_s(chunk, after=request.context - request.left)
            request.left -= chunk
            budget -= chunk
            self.prefilling = request if request.left else None
            if not request.left:
                self._start_decoding(request, step)
        step.seconds += len(self.decoding) * spec.decode_s_per_request
        read_tokens = self._context_tokens + len(self.decoding) * self.steps
        step.seconds += read_tokens * spec.kv_read_s_per_token
        if admits and budget == whole_budget and self._endings:
            step.repeats = max(1, min(self._endings[0][0] - self.steps, self._steps_with_room()))
        return step

    def end_step(self, repeats: int = 1) -> list[Request]:
        """Every decoding request has gained a token per repeat. Returns those that are done."""
        self.steps += repeats
        self._grow(self.steps - 1)
        finished = []
        while self._endings and self._endings[0][0] <= self.steps:
            _, run, request = heapq.heappop(self._endings)
            if self.decoding.get(request) == run:
                self._stop(request)
                finished.append(request)
        return finished

    def hit_blocks(self, blocks: Sequence[int]) -> int:
        return self.cache.match(blocks)

    def load_s(self, request: Request) -> float:
        """How long its prompt takes to load from a prefiller, or its hit from the CPU tier. Other
        requests run meanwhile, so the caller lets that time pass before it adds this one."""
        spec = self.spec
        if not (spec.offload_tokens or request.is_received):
            return 0
        blocks = request.blocks[: request.prompt_tokens // spec.block_tokens]
        hit = self.cache.match(blocks)
        if request.is_received:
            return (request.prompt_tokens - hit * spec.block_tokens) / spec.transfer_tokens_per_s
        return self.tier.match(blocks[hit:]) * spec.block_tokens / spec.load_tokens_per_s

    def _admit(self, step: Step) -> Request | None:
        if not self.waiting or self.running >= self.spec.max_num_seqs:
            return None
        if not (request := self._next_waiting()):
            return None
        cache, size = self.cache, self.spec.block_tokens
        own = request.blocks[: request.context // size] if self.spec.caching else ()
        private = -(-request.context // size) - len(own)
        working = self._working_blocks(request, own)
        if self.running and cache.in_use + private + working + len(own) > cache.capacity:
            needed = private + working + sum(block not in cache.pinned for block in own)
            if cache.in_use + needed > cache.capacity:
                return None
        self.waiting.remove(request)
        # The last token is always recomputed.
        most = (request.context - 1) // size
        hit = self.hit_blocks(own[:most])
        loaded = self.tier.match(request.blocks[hit:most]) if self.spec.offload_tokens else 0
        cached = (hit + loaded) * size
        if request.is_received and not request.preemptions:
            cached, loaded = request.context - 1, 0
        elif cached < request.recorded_hit < cached + size and self.spec.caching:
            cached = min(request.recorded_hit, request.context - 1)
        request.left = request.context - cached
        request.pinned, request.private, request.working = len(own), private, working
        self._take(request, own, hit)
        if not request.preemptions:
            request.cached, request.loaded = cached, loaded * size
            step.admitted.append(request)
        return request

    def _working_blocks(self, request: Request, own: Sequence[int]) -> int:
        return 0

    def _take(self, request: Request, own: Sequence[int], hit: int) -> None:
        self.cache.take(own, request.private)

    def _next_waiting(self) -> Request | None:
        """Passes over the requests whose adapter has no room among those that are running."""
        if not self.waiting[0].adapter:
            return self.waiting[0]
        loaded = {request.adapter for request in self.decoding}
        for request in self.waiting:
            if len((loaded | {request.adapter}) - {""}) <= self.spec.max_loras:
                return request
            request.is_deferred = True
        return None

    def _start_decoding(self, request: Request, step: Step) -> None:
        request.first_step = self.steps
        self.decoding[request] = run = next(self._order)
        self._context_tokens += request.context - self.steps
        ending = self.steps + request.output_tokens - request.generated
        heapq.heappush(self._endings, (ending, run, request))
        self._plan_growth(request, run)
        if not request.generated:
            step.prefilled.append(request)

    def _plan_growth(self, request: Request, run: int) -> None:
        spare = (request.pinned + request.private) * self.spec.block_tokens - request.context
        # The last output token is never fed back, so it takes no room.
        if spare < request.output_tokens - request.generated - 1:
            heapq.heappush(self._growth, (request.first_step + spare + 1, run, request))

    def _grow(self, through_step: int) -> None:
        """Gives a block to each answer that has outgrown its own, and preempts to find one."""
        cache, decoding = self.cache, self.decoding
        while self._growth and self._growth[0][0] <= through_step:
            _, run, request = heapq.heappop(self._growth)
            while (
                decoding.get(request) == run and cache.in_use >= cache.capacity and self.running > 1
            ):
                self._preempt(self.prefilling or next(reversed(decoding)))
            if decoding.get(request) == run:
                request.private += 1
                cache.take((), 1)
                self._plan_growth(request, run)

    def _steps_with_room(self) -> int:
        """How many steps can pass before an answer may find no block."""
        if not self._growth or not self.decoding:
            return sys.maxsize
        blocks_each = max(0, self.cache.capacity - self.cache.in_use) // len(self.decoding)
        return self._growth[0][0] - self.steps + blocks_each * self.spec.block_tokens

    def _preempt(self, request: Request) -> None:
        self._stop(request)
        request.preemptions += 1
        self.preemptions += 1
        self.waiting.appendleft(request)

    def _stop(self, request: Request) -> None:
        """Takes a request out of the batch. What it has computed stays cached until evicted."""
        if request is self.prefilling:
            self.prefilling, computed = None, request.context - request.left
        else:
            del self.decoding[request]
            self._context_tokens -= request.context - request.first_step
            made = self.steps - request.first_step
            computed = request.context + max(0, made - 1)
            request.generated += made
        cache = self.cache
        cache.private -= request.private + request.working
        if self.spec.offload_tokens:
            stored = min(computed, request.prompt_tokens)  # vLLM offloads no output
            self.tier.use(request.blocks[: stored // self.spec.block_tokens])
        if self.spec.caching:
            full = computed // self.spec.block_tokens
            cache.discard(request.blocks[full : request.pinned])
            blocks = list(request.blocks[:full])
            # Output that the caller has not named still fills the cache.
            blocks += [-1 - next(self._order) for _ in range(full - len(blocks))]
            cache.take(blocks[request.pinned :], 0)
            cache.free(blocks)
