"""Runs the simulated engine on the real clock, and keeps vLLM's metrics for it."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from router.lab.engine.hybrid import engine_for
from router.lab.engine.scheduler import EngineSpec, Request


@dataclass
class _Progress:
    queued_at: float
    admitted_at: float = 0.0
    first_token_at: float = 0.0
    tokens: int = 0
    moved: asyncio.Event = field(default_factory=asyncio.Event)


class LiveEngine:
    def __init__(self, spec: EngineSpec) -> None:
        self.engine = engine_for(spec)
        self.asleep = self.is_paused = False
        self._counters: defaultdict[str, float] = defaultdict(float)
        self._has_work = asyncio.Event()
        # As in vLLM, the gauges change only when a step ends, and leave out what came during it.
        self.shown_running = 0
        self.shown_waiting: list[Request] = []

    async def generate(self, request: Request) -> AsyncGenerator[int]:
        """Yields the number of tokens so far, whenever it grows."""
        progress = request.owner = _Progress(time.monotonic())
        if load_s := self.engine.load_s(request):
            self._counters["kv_offload_load_time_total"] += load_s
            await asyncio.sleep(load_s)
        self.engine.add(request)
        self._has_work.set()
        seen = 0
        try:
            while seen < request.output_tokens:
                await progress.moved.wait()
                progress.moved.clear()
                yield (seen := progress.tokens)
        finally:
            self.engine.abort(request)

    def resume(self) -> None:
        self.asleep = self.is_paused = False
        self._has_work.set()

    async def run(self) -> None:
        engine, counters = self.engine, self._counters
        due = 0.0
        while True:
            if self.asleep or self.is_paused or not engine.has_work:
                self.shown_running, self.shown_waiting = engine.running, list(engine.waiting)
                self._has_work.clear()
                await self._has_work.wait()
                due = time.monotonic()
                continue
            step = engine.begin_step()
            passed_over = list(engine.waiting)
            for request in step.admitted:
                request.owner.admitted_at = time.monotonic()
                counters["prefix_cache_queries_total"] += request.prompt_tokens
                counters["prefix_cache_hits_total"] += request.cached - request.loaded
                counters["external_prefix_cache_hits_total"] += request.loaded
            # A sleep that overran is made up for, so that a busy machine keeps the engine's speed.
            due = max(due, time.monotonic() - 0.05) + step.seconds
            await asyncio.sleep(max(0.0, due - time.monotonic()))
            for request in step.prefilled:
                request.owner.first_token_at = time.monotonic()
                counters["time_to_first_token_seconds_count"] += 1
                counters["prompt_tokens_total"] += request.prompt_tokens
            counters["generation_tokens_total"] += len(engine.decoding)
            counters["iteration_tokens_total_count"] += bool(engine.decoding)
            gaps = len(engine.decoding) - len(step.prefilled)
            counters["inter_token_latency_seconds_count"] += max(0, gaps)
            counters["inter_token_latency_seconds_sum"] += max(0, gaps) * step.seconds
            for request in engine.decoding:
                request.owner.tokens += 1
                request.owner.moved.set()
            for request in engine.end_step():
                self._count_finished(request, request.owner)
            self.shown_running, self.shown_waiting = engine.running, passed_over

    def metrics(self, rank: int, model: str, gives_reasons: bool) -> list[str]:
        engine, spec = self.engine, self.engine.spec
        labels = f'engine="{rank}",model_name={json.dumps(model)}'
        values = {
            "num_requests_running": self.shown_running,
            "num_requests_waiting": len(self.shown_waiting),
            "kv_cache_usage_perc": engine.cache.in_use / engine.cache.capacity,
            **dict.fromkeys(_COUNTERS, 0.0),
            **self._counters,
            "num_preemptions_total": engine.preemptions,
        }
        hits = {"device": "prefix_cache_hits_total", "host": "external_prefix_cache_hits_total"}
        size = f'cpu_kv_cache_size_tokens="{spec.offload_tokens}"'
        deferred = sum(request.is_deferred for request in self.shown_waiting)
        reasons = {"capacity": len(self.shown_waiting) - deferred, "deferred": deferred}
        return [
            *(
                f'vllm:num_requests_waiting_by_reason{{{labels},reason="{reason}"}} {count}'
                for reason, count in reasons.items()
                if gives_reasons
            ),
            *(
                f'vllm:prompt_tokens_cached_by_source_total{{{labels},source="{source}"}} {values[name]}'
                for source, name in hits.items()
            ),
            *(
                [f"vllm:kv_offload_config_info{{{size},{labels}}} 1.0"]
                if spec.offload_tokens
                else []
            ),
            *(f"vllm:{name}{{{labels}}} {float(value)}" for name, value in values.items()),
            f'vllm:engine_sleep_state{{{labels},sleep_state="awake"}} {float(not self.asleep)}',
            f'vllm:cache_config_info{{block_size="{spec.block_tokens}",engine="{rank}",'
            f'enable_prefix_caching="{spec.caching}",kv_cache_size_tokens="{spec.cache_tokens}",'
            f'num_gpu_blocks="{spec.blocks}"}} 1.0',
        ]

    def _count_finished(self, request: Request, progress: _Progress) -> None:
        self._counters["request_success_total"] += 1
        for histogram, value in {
            "queue_time_seconds": progress.admitted_at - progress.queued_at,
            "prefill_time_seconds": progress.first_token_at - progress.admitted_at,
            "decode_time_seconds": time.monotonic() - progress.first_token_at,
            "prefill_kv_computed_tokens": request.prompt_tokens - request.cached,
        }.items():
            self._counters[f"request_{histogram}_sum"] += value
            self._counters[f"request_{histogram}_count"] += 1


_COUNTERS = (
    "prefix_cache_queries_total",
    "prefix_cache_hits_total",
    "external_prefix_cache_hits_total",
    "prompt_tokens_total",
    "generation_tokens_total",
    "request_success_total",
)
