"""Reads the few series that we need from vLLM's 100 KB metrics page."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field

from router.routing.checkpoints import Spacing
from router.routing.engine_stats import EngineReport

MAX_RANKS = 1024

_SERIES = re.compile(
    r"\n(?:vllm:(num_requests_(?:running|waiting|waiting_by_reason)|kv_cache_usage_perc|engine_sleep_state"
    r"|(?:cache|kv_offload)_config_info|simple_kv_offload_info|num_preemptions_total"
    r"|prefix_cache_(?:hits|queries)_total"
    r"|prompt_tokens_cached_by_source_total|external_prefix_cache_hits_total"
    r"|kv_offload_(?:load_time|total_bytes)_total|mooncake_store_operation_total"
    r"|(?:nixl|mooncake)_xfer_time_seconds_count"
    r"|(?:prompt|generation)_tokens_total|request_success_total|iteration_tokens_total_count"
    r"|inter_token_latency_seconds_(?:sum|count)|time_to_first_token_seconds_count"
    r"|request_(?:(?:prefill|queue|decode)_time_seconds|prefill_kv_computed_tokens)_(?:sum|count))"
    r"|(process_start_time_seconds))(?:\{([^\n]*)\})? +(\S+)"
)
_LABEL = re.compile(r'(\w{1,64})="([^"\\]*(?:\\.[^"\\]*)*)"')
# Where hits come from, in vLLM's words and in ours.
_SOURCES = {"device": "gpu", "host": "cpu", "disk": "disk", "p2p": "peer"}
SOURCES = (*_SOURCES.values(), "other")
_SAVES = ("kv_offload_total_bytes_total", "mooncake_store_operation_total")
_TRANSFERS = ("nixl_xfer_time_seconds_count", "mooncake_xfer_time_seconds_count")


@dataclass
class EnginePage:
    values: Counter[str] = field(default_factory=Counter)  # absent series read as 0
    cache_tokens: int | None = None
    is_sized_by_blocks: bool = False  # the size is blocks times their tokens, and was not given
    block_tokens: int | None = None
    match_tokens: int | None = None  # a hit is a whole number of these
    checkpoints: Spacing | None = None  # if the model is a hybrid
    blocks: int | None = None
    caching: bool | None = None
    asleep: bool = False
    offloads: bool = False  # its settings say so
    cpu_tokens: int | None = None
    has_storage_tier: bool = False  # below the CPU's. vLLM gives no size for these.
    has_peer_tier: bool = False

    @property
    def has_unsized_tier(self) -> bool:
        values = self.values
        if self.has_storage_tier or values["from_disk"]:
            return True
        if self.cpu_tokens:
            return False
        if self.offloads or values["from_cpu"] or any(values[name] for name in _SAVES):
            return True
        # Hits of unknown origin are from some store, unless a prefill replica has sent them.
        return bool(self.cached_by_source()["other"]) and not any(values[n] for n in _TRANSFERS)

    def cached_by_source(self) -> dict[str, float]:
        """Prompt tokens that were hits, since the engine started."""
        found: dict[str, float] = {source: self.values[f"from_{source}"] for source in SOURCES}
        if "from_gpu" not in self.values:  # older versions tell only the GPU from the rest
            found["gpu"] = self.values["prefix_cache_hits_total"]
            found["other"] = self.values["external_prefix_cache_hits_total"]
        return found

    def report(self, has_adapters: bool) -> EngineReport:
        values, waiting = self.values, self.values["num_requests_waiting"]
        # An older vLLM does not say which of its requests wait only for an adapter.
        deferred = values.get("deferred", waiting * has_adapters)
        hits = sum(self.cached_by_source().values())
        return EngineReport(
            running=values["num_requests_running"],
            waiting=max(0, waiting - deferred),
            deferred=deferred,
            prefill_tokens=values["request_prefill_kv_computed_tokens_sum"],
            prefill_seconds=values["request_prefill_time_seconds_sum"],
            prefills=values["request_prefill_time_seconds_count"],
            generated_tokens=values["generation_tokens_total"],
            cache_usage=min(1, values["kv_cache_usage_perc"]),
            loaded_tokens=sum(values[name] for name in ("from_cpu", "from_disk", "from_peer")),
            load_seconds=values["kv_offload_load_time_total"],
            hit_tokens=hits if "prefix_cache_hits_total" in values else None,
        )


@dataclass
class MetricsPage:
    started: str = ""  # the process's start time, if the page has one
    model_name: str = ""
    engines: dict[int, EnginePage] = field(default_factory=dict)  # by data-parallel rank

    def total(self, series: str) -> float:
        return sum(engine.values[series] for engine in self.engines.values())


def parse_metrics(text: str) -> MetricsPage:
    """Skips whatever it cannot read: a replica with odd metrics can still serve."""
    page = MetricsPage()
    for name, process_start, label_text, number in _SERIES.findall("\n" + text):
        try:
            value = float(number)
        except ValueError:
            continue
        if not math.isfinite(value) or not 0 <= value < 1e18:
            continue
        if process_start:
            page.started = f"{value:.2f}"
            continue
        labels = dict(_LABEL.findall(label_text))
        rank = _whole(labels.get("engine", "0"))
        if rank is None or rank >= MAX_RANKS:
            continue
        engine = page.engines.setdefault(rank, EnginePage())
        page.model_name = labels.get("model_name", page.model_name)
        if name == "cache_config_info":
            _read_geometry(engine, labels)
        elif name == "kv_offload_config_info":
            _read_tier(engine, labels)
        elif name == "simple_kv_offload_info":
            engine.values["cpu_blocks"] = _whole(labels.get("capacity_blocks", "")) or 0
        elif name == "prompt_tokens_cached_by_source_total":
            source = _SOURCES.get(labels.get("source", ""), "other")
            engine.values[f"from_{source}"] += value  # type: ignore[assignment]
        elif name == "engine_sleep_state":
            engine.asleep |= labels.get("sleep_state") == "awake" and not value
        elif name == "num_requests_waiting_by_reason":
            is_deferred = labels.get("reason") != "capacity"
            engine.values["deferred"] += value * is_deferred  # type: ignore[assignment]
        else:
            engine.values[name] += value  # type: ignore[assignment]
    has_lmcache = "\nlmcache:" in text
    for engine in page.engines.values():
        engine.offloads |= has_lmcache
        if (cpu_blocks := engine.values["cpu_blocks"]) and engine.blocks and engine.cache_tokens:
            engine.cpu_tokens = engine.cache_tokens * cpu_blocks // engine.blocks
    return page


def has_restarted(before: MetricsPage, page: MetricsPage) -> bool:
    if before.started and page.started:
        return before.started != page.started
    counter = "prompt_tokens_total"
    return bool(page.engines) and page.total(counter) < before.total(counter)


def _read_geometry(engine: EnginePage, labels: dict[str, str]) -> None:
    engine.caching = labels.get("enable_prefix_caching") != "False"
    engine.block_tokens = _whole(labels.get("block_size", ""))
    engine.match_tokens = _whole(labels.get("prefix_match_unit", "")) or engine.block_tokens
    engine.blocks = blocks = _whole(labels.get("num_gpu_blocks", ""))
    engine.cache_tokens = _whole(labels.get("kv_cache_size_tokens", ""))
    if engine.cache_tokens is None and blocks and engine.block_tokens:
        engine.cache_tokens = blocks * engine.block_tokens
        engine.is_sized_by_blocks = True
    engine.offloads |= labels.get("kv_offloading_size", "None") != "None"
    if cpu_blocks := _whole(labels.get("simple_cpu_offload_num_blocks", "")):
        engine.values["cpu_blocks"] = cpu_blocks
    # An interval of None keeps a checkpoint in every block, which is as good as full attention.
    interval = _whole(labels.get("prefix_cache_retention_interval", "0"))
    if interval is not None and (block := engine.block_tokens) and _is_hybrid(engine, labels):
        unit = engine.match_tokens or block
        forks_are_fine = labels.get("enable_mamba_shared_prefix_checkpoint") == "True"
        engine.checkpoints = Spacing(unit, unit if forks_are_fine else block, interval)


def _is_hybrid(engine: EnginePage, labels: dict[str, str]) -> bool:
    """No label names mixed layers. But the reported size is the context length times the requests
    of that length that fit, and with full attention alone each wastes less than a block."""
    if engine.is_sized_by_blocks or not (engine.cache_tokens and engine.blocks):
        return False  # these versions keep every checkpoint
    if any(_whole(labels.get(name, "")) for name in ("mamba_block_size", "sliding_window")):
        return True
    requests = _whole(labels.get("kv_cache_max_concurrency", "").partition(".")[0]) or 1
    return engine.blocks - engine.cache_tokens / (engine.block_tokens or 1) > requests + 1


def _read_tier(engine: EnginePage, labels: dict[str, str]) -> None:
    """There is a series for each tier, from the engine's first step on."""
    kind = labels.get("tier", "").partition(":")[2]
    if kind == "p2p":
        engine.has_peer_tier = True
    elif kind in ("", "primary"):
        engine.offloads = True
        engine.cpu_tokens = _whole(labels.get("cpu_kv_cache_size_tokens", ""))
    else:
        engine.has_storage_tier = True


def _whole(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 13 else None
