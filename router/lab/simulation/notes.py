"""Says in words what a simulated answer rests on, and where it could mislead."""

import math
from collections.abc import Collection, Iterator
from typing import Any

from router.lab.engine.profiles import SOURCE
from router.lab.engine.scheduler import EngineSpec
from router.lab.simulation.capacity import WARM_UP, Slo
from router.lab.simulation.sizing import MAX_REPLICAS
from router.lab.simulation.traffic import Traffic
from router.lab.simulation.world import Outcome
from router.lab.traces.reshaping import has_prefixes
from router.lab.workloads.generators import Planned, Size

_WINDOWS = 20
_BUSIER = 1.25
_TURNOVER = 2  # prompts of this many times the caches' size warm them, however many were hits


def assumed(
    engine: EngineSpec, known: Collection[str], has_tier: bool, splits: bool
) -> dict[str, str]:
    """The engine's constants that bear on the answer and were neither given nor fitted."""
    words = {
        "prefill_tokens_per_s": f"{engine.prefill_tokens_per_s:,.0f} tokens of prefill a second",
        "step_s": f"{1000 * engine.step_s:g} ms a step",
        "kv_read_s_per_token": "what long contexts add to prefill and to a step",
        "cache_tokens": f"{engine.cache_tokens:,} tokens of cache",
    }
    if has_tier:
        words["load_tokens_per_s"] = f"{engine.load_tokens_per_s:,.0f} tokens a second from the CPU"
    if splits:
        speed = engine.transfer_tokens_per_s
        words["transfer_tokens_per_s"] = f"{speed:,.0f} tokens a second between replicas"
    return {name: text for name, text in words.items() if name not in known}


def on_assumptions(words: dict[str, str], gpu: str) -> Iterator[str]:
    if words:
        fix = " Measure yours with `bench`, and pass that run to --fit."
        yield (
            f"This rests on figures for {gpu} that are estimated from {SOURCE}, not measured: "
            f"{'; '.join(words.values())}.{fix if 'kv_read_s_per_token' in words else ''}"
        )


def on_models(names: list[str], is_closed_loop: bool) -> Iterator[str]:
    if len(names) > 1 and is_closed_loop:
        yield f"The agents replay only the requests for {names[0]}; --model picks another."
    elif len(names) > 1:
        yield (
            "Each model has replicas of its own here, and the same engine. Use --model to give one "
            "its own speeds and fleet."
        )


def on_workload(size: Size, replicas: int) -> Iterator[str]:
    yield (
        f"Live prefixes stay at up to {size.working_set * size.fleet_cache_tokens:,.0f} tokens "
        f"whatever the fleet: --working-set {size.working_set:g} of the caches of {replicas} replicas."
    )


def on_slo(slo: Slo) -> Iterator[str]:
    yield (
        f"The SLO: a first token within {slo.first_token_s:g} s and later ones within "
        f"{1000 * slo.per_token_s:g} ms on average, for {100 * slo.share:g}% of requests, with none "
        "refused and no growing backlog. The --slo- options change it."
    )


def requests_to_warm(outcomes: list[Outcome], cache_tokens: int) -> int:
    """The length of a run whose warm-up would fill the caches; 0 if this run's did."""
    warm_up = outcomes[: int(len(outcomes) * WARM_UP)]
    prompts = sum(outcome.arrival.prompt.tokens for outcome in warm_up)
    computed = prompts - sum(outcome.cached for outcome in warm_up)
    if computed >= cache_tokens or prompts >= _TURNOVER * cache_tokens:
        return 0
    each = max(1, sum(outcome.arrival.prompt.tokens for outcome in outcomes)) / len(outcomes)
    enough = max(len(outcomes), _TURNOVER * cache_tokens / each / WARM_UP)
    return 100 * math.ceil(1.25 * enough / 100)  # the first prompts may be the shortest


def on_method(answer: dict[str, Any], load: object) -> Iterator[str]:
    if not isinstance(load, Traffic):
        return
    if enough := answer["requests_to_warm"]:
        fix = f"a trace of {enough:,} requests" if load.trace else f"--requests {enough}"
        yield (
            "The run is too short to warm the caches: they were still filling when judging began, "
            f"so reuse and evictions are not those of a fleet in service. Give {fix}."
        )
    if answer["recorded_token_reuse"] is not None:
        yield f"When the trace was recorded, token reuse was {answer['recorded_token_reuse']:.1%}."
    if load.trace and load.longest > len(load.trace):
        yield (
            f"The trace's {len(load.trace):,} requests are too few to judge by, so it was repeated "
            "in new words. Only openings that are in a tenth of its requests stayed the same."
        )
    if seeds := answer.get("seeds"):
        varied = " A trace's seed varies only the routing." if load.trace else ""
        if len(seeds) > 1:
            yield f"Searched on {len(seeds)} seeds. Plan by the worst, which the figures are from.{varied}"
        else:
            yield "This is one seed's answer; --seeds gives a range."


def on_trace(trace: list[Planned], engine: EngineSpec) -> Iterator[str]:
    tokens = [request.prompt_tokens for request in trace]
    sizes = zip(tokens, trace, strict=True)
    if too_long := sum(n + r.output_tokens > engine.cache_tokens for n, r in sizes):
        yield (
            f"{too_long:,} requests are longer than a replica's cache. They are served here, and "
            "vLLM would refuse them."
        )
    unseen = sum(min(n, 512) for n, r in zip(tokens, trace, strict=True) if r.parts[0].tokens > 64)
    if unseen > 0.25 * sum(tokens) and has_prefixes(trace):
        yield (
            "This trace shows sharing only in blocks of 512 tokens, and its prompts are short, so "
            "true reuse may be higher. `serve --record-trace` records finer ones."
        )
    if len(trace) >= 50 * _WINDOWS and trace[-1].at:
        skipped, work = int(len(trace) * WARM_UP), [[0] * (_WINDOWS + 1) for _ in range(2)]
        for index, request in enumerate(trace):
            work[index >= skipped][int(_WINDOWS * request.at / trace[-1].at)] += tokens[index]
        if max(work[0]) > _BUSIER * max(work[1]):
            yield (
                "The trace is busiest in its first fifth, which warms the caches and is not judged. "
                "Record it from earlier on to size for that peak."
            )


def on_answer(answer: dict[str, Any], least_s: float) -> Iterator[str]:
    """`least_s` is how long a run has to last."""
    seconds = answer["requests"] / answer["rate"] if answer["rate"] else 0
    if answer["prefill_floor"] > answer["replicas"]:
        yield f"Prefill alone needs {answer['prefill_floor']:,} replicas at this rate."
    elif not answer["keeps_up"]:
        yield "Waits were still growing at the end, so a longer run would do worse."
    elif seconds < 0.99 * least_s:
        yield f"The run lasts {seconds:.1f} s, too short to show a backlog. --capacity runs longer."
    if answer.get("capacity") == 0:
        yield "The SLO is missed at any rate: these requests take too long even on an idle engine."
    elif answer.get("capacity", 0) is None:
        yield "The capacity is higher than a run of this length can judge; raise --requests."
    elif answer.get("replicas_needed", 0) is None:
        yield f"No fleet of up to {MAX_REPLICAS:,} replicas meets the SLO."
    if answer["prefill_replicas"] and not answer["split_requests"]:
        yield "No request was split: none had more than kv_transfer.split_above_tokens uncached."


def on_split(split: dict[str, Any]) -> Iterator[str]:
    yield {
        True: "Splitting prefill from decode beats not splitting.",
        False: "Not splitting is better, for this traffic and this SLO.",
        None: "Splitting makes no clear difference, for this traffic and this SLO.",
    }[split["beats_unsplit"]]


def on_agents(answer: dict[str, Any]) -> Iterator[str]:
    if answer["tasks"] < answer["agents"]:
        yield (
            "Agents finished less than a task each. Histories may still have been growing, and "
            "task times are those of the quickest; raise --seconds."
        )
