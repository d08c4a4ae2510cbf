"""One bench run: learn the endpoint, warm it up, prime it if asked, and measure."""

import asyncio
import secrets
import time
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from itertools import cycle
from pathlib import Path

import aiohttp

from router.config.base import ConfigError
from router.config.settings import ModelSettings
from router.fleet.tokenizers.files import TokenizerMissing, find_tokenizer
from router.lab.bench import client, schedule
from router.lab.bench.agents import play_agents, sdk_turns
from router.lab.bench.counters import Counters
from router.lab.bench.endpoint import (
    fleet_view,
    get_json,
    replicas_serving,
    why_refused,
    with_counters,
)
from router.lab.bench.run_file import FORMAT, Manifest, Run
from router.lab.bench.summary import Summary, summarise
from router.lab.display import progress
from router.lab.traces.reading import label_of, read_trace
from router.lab.traces.reshaping import by_model, cautions
from router.lab.workloads.agent_tasks import AGENT_KINDS, WARM_UP, ClosedLoop, recorded_task
from router.lab.workloads.generators import Planned, Size, at_rate, plan

DEFAULT_RATE = 4.0

_UNMEASURED_AT_ONCE = 4


@dataclass
class Options:
    url: str
    case: schedule.Case = "cold"
    workload: str = "documents"
    trace: Path | None = None
    own_requests: Path | None = None
    requests: int = 200
    rate: float | None = None
    seed: int = 1
    prompt_tokens: int = 2000
    output_tokens: int = 32
    working_set: float = Size.working_set
    fleet_cache_tokens: int | None = None
    warm_up: int = 8
    model: str | None = None
    keys: tuple[str, ...] = ()
    salted: bool = True
    replicas: tuple[str, ...] = ()
    admin_url: str | None = None
    admin_token: str | None = None
    chat_template: Path | None = None
    label: str | None = None
    timeout_s: float = 300
    agents: int = 0
    seconds: float = 300
    think_s: float = ClosedLoop.think_s
    agent_kind: str = "quick"
    group: int = 0


async def run_bench(options: Options) -> Run:
    async with client.session(options.timeout_s) as http:
        headers = client.bearer(options.keys[0] if options.keys else None)
        model = options.model or await client.chat_model(http, options.url, headers)
        view = (
            await fleet_view(http, options.admin_url, options.admin_token)
            if options.admin_url
            else {}
        )
        replicas = await replicas_serving(http, model, options.replicas, view) or [options.url]
        manifest = await _describe(http, options, model, replicas, headers)
        manifest.policy = view.get("policy")
        manifest.label = options.label or " ".join(filter(None, (manifest.policy, options.case)))

        # A fresh salt starts each run cold, with the same text and no reset of the replicas.
        salt = secrets.token_hex(8) if options.salted else ""
        primers: list[client.ScheduledRequest] = []
        if options.agents:
            loop = _closed_loop(options, manifest)
        elif path := options.own_requests:
            rate = options.rate or DEFAULT_RATE
            measured = schedule.own_schedule(path, rate, options.seed, model, salt, options.keys)
            manifest.workload, primers = label_of(path), measured
        else:
            planned = schedule.for_case(_plan(options, manifest), options.case, options.seed)
            keys = dict(zip(sorted({r.tenant for r in planned}), cycle(options.keys)))
            measured = schedule.schedule_of(planned, model, salt, keys)
            primers = schedule.schedule_of(schedule.priming(planned), model, salt, keys)
        if not options.agents:
            manifest.requests, manifest.window_s = len(measured), round(measured[-1].at, 3)

        unrelated = schedule.schedule_of(schedule.warm_up(options.warm_up), model, salt)
        unrelated = [replace(request, headers=headers) for request in unrelated]
        warm_up = await _unmeasured(http, options.url, "warming up", unrelated)
        if warm_up and sum(warm_up.failures.values()) == warm_up.requests:
            causes = ", ".join(warm_up.failures)
            if any(cause.startswith("http") for cause in warm_up.failures):
                causes += f". {await why_refused(http, options.url, unrelated[0], options.keys)}"
            raise ConfigError(f"{options.url} failed every warm-up request: {causes}")
        is_warm = options.case == "warm"
        priming = await _unmeasured(http, options.url, "priming", primers if is_warm else [])
        prefillers = {r["url"] for r in view.get("replicas", ()) if r.get("role") == "prefill"}
        counters = Counters(http, await with_counters(http, replicas), prefillers)
        agents, urls = None, [options.url]
        with progress("measuring", manifest.requests or None) as advance:
            async with counters.counting():
                if options.agents:
                    turn = sdk_turns(model, salt, options.timeout_s, options.keys)
                    results, agents = await play_agents(http, urls, loop, turn, advance)
                else:
                    results = await client.play(http, urls, measured, advance)
    if not results:
        raise ConfigError("No turn ended in the judged part of the run; give more --seconds.")
    judged_s = (agents.batch_s or options.seconds * (1 - WARM_UP)) if agents else None
    summary = summarise(results, judged_s)
    return Run(FORMAT, manifest, summary, counters.figures(), priming, results, agents)


def _closed_loop(options: Options, manifest: Manifest) -> ClosedLoop:
    manifest.agents, manifest.think_s = options.agents, options.think_s
    manifest.window_s = options.seconds
    if options.trace:
        manifest.workload = label_of(options.trace)
        task = recorded_task(_rows_for(manifest.model, options.trace, is_closed_loop=True))
    else:
        size = Size(0, options.prompt_tokens, options.output_tokens)
        manifest.size, task = asdict(size), AGENT_KINDS[options.agent_kind](size)
        manifest.workload = (
            "coding tasks" if options.agent_kind == "quick" else "paced coding tasks"
        )
    if group := options.group:
        manifest.workload += f", as one batch in groups of {group}"
    return ClosedLoop(options.agents, task, options.seconds, options.think_s, options.seed, group)


def _plan(options: Options, manifest: Manifest) -> list[Planned]:
    if options.trace:
        manifest.workload = label_of(options.trace)
        planned = _rows_for(manifest.model, options.trace)[: options.requests]
        return at_rate(planned, options.rate) if options.rate else planned
    cache_tokens = options.fleet_cache_tokens or manifest.fleet_cache_tokens
    if not cache_tokens:
        raise ConfigError(
            "The workload is sized against the fleet's cache, and its size is not known here. "
            "Give --admin-url, --replica or --fleet-cache-tokens."
        )
    size = Size(cache_tokens, options.prompt_tokens, options.output_tokens, options.working_set)
    manifest.size = asdict(size)
    return plan(
        options.workload, size, options.requests, options.rate or DEFAULT_RATE, options.seed
    )


def _rows_for(model: str, trace: Path, is_closed_loop: bool = False) -> list[Planned]:
    """Of a trace with several models, this one's requests, or else those of the busiest."""
    models = by_model(read_trace(trace))
    rows = models.get(model) or next(iter(models.values()))
    for caution in cautions(rows, is_closed_loop):
        print(caution)
    return rows if len(models) == 1 else [replace(row, at=row.at - rows[0].at) for row in rows]


async def _unmeasured(
    http: aiohttp.ClientSession, url: str, purpose: str, queue: list[client.ScheduledRequest]
) -> Summary | None:
    if not queue:
        return None
    results: list[client.Result] = []
    start, remaining = time.monotonic(), iter(queue)

    async def send_in_turn() -> None:
        for request in remaining:
            at = time.monotonic() - start
            (result,) = await client.play(http, [url], [replace(request, at=0)], advance)
            result.at = at
            results.append(result)

    with progress(purpose, len(queue)) as advance:
        await asyncio.gather(*(send_in_turn() for _ in range(_UNMEASURED_AT_ONCE)))
    return summarise(results)


async def _describe(
    http: aiohttp.ClientSession,
    options: Options,
    model: str,
    replicas: list[str],
    headers: dict[str, str],
) -> Manifest:
    manifest = Manifest(
        label="",
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        engine_version=(await get_json(http, f"{replicas[0]}/version")).get("version"),
        model=model,
        case=options.case,
        workload=options.workload,
        seed=options.seed,
        warm_up_requests=options.warm_up,
        requests=0,
        window_s=0,
    )
    counters = Counters(http, await with_counters(http, replicas))
    await counters.poll()
    engines = [engine for page in counters.pages.values() for engine in page.engines.values()]
    if len(counters.pages) == len(replicas):
        manifest.replicas = len(engines)
        manifest.prefix_caching, manifest.block_tokens = engines[0].caching, engines[0].block_tokens
        if all(engine.cache_tokens for engine in engines):
            manifest.fleet_cache_tokens = sum(engine.cache_tokens or 0 for engine in engines)
    # Some routers leave `root` out of their list of models.
    lists = (
        await get_json(http, f"{replicas[0]}/v1/models"),
        await get_json(http, f"{options.url}/v1/models", headers),
    )
    cards = [card for found in lists for card in found.get("data", ()) if card.get("id") == model]
    if root := next((card["root"] for card in cards if card.get("root")), None):
        given = ModelSettings(chat_template=options.chat_template)
        try:
            spec = await asyncio.to_thread(find_tokenizer, root, given)
        except (TokenizerMissing, OSError, ValueError):
            return manifest
        manifest.tokenizer_digest, manifest.template_digest = spec.scheme[:16], spec.scheme[16:]
    return manifest
