"""`warmroute simulate`."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from router.cli.options import AgentKind, Group, Rollouts, closed_loop, one_of
from router.config.base import ConfigError
from router.config.loading import read_yaml, validate
from router.config.settings import Settings
from router.prompt.chain import STRIDE
from router.telemetry.recorder import TRACE_BLOCK_TOKENS

if TYPE_CHECKING:
    from router.lab.simulation.questions import Study
    from router.lab.workloads.generators import Planned

_LONG_PROMPT_TOKENS = 8000


def simulate(
    trace: Annotated[Path | None, Option(help="A trace, or a folder of sessions.")] = None,
    model: Annotated[str | None, Option(help="Of a trace. Default: each by itself.")] = None,
    workload: Annotated[str, Option(help="Used without --trace.")] = "chat",
    replicas: Annotated[int | None, Option(min=1, help="Default: 8, or the fitted run's.")] = None,
    prefillers: Annotated[int, Option(min=0, help="Of the replicas; the rest decode.")] = 0,
    policy: Annotated[str | None, Option(help="A policy, a peer's rule, or pooled.")] = None,
    scope: Annotated[Literal["organisation", "user", "request"], Option()] = "organisation",
    rate: Annotated[float | None, Option(min=0.001, help="Requests a second.")] = None,
    requests: Annotated[int | None, Option(min=1, help="Default: by fleet, or a trace.")] = None,
    agents: Annotated[int | None, Option(min=1, help="Run this many in a closed loop.")] = None,
    rollouts: Rollouts = None,
    group: Group = 8,
    seconds: Annotated[float, Option(min=1, max=1e6, help="Of a closed loop.")] = 1800,
    think_s: Annotated[float, Option(min=0, max=1e6, help="An agent's mean, between turns.")] = 2,
    agent_kind: Annotated[AgentKind, Option(help="paced: with recorded pauses.")] = "quick",
    max_hold_s: Annotated[
        float | None, Option(min=0, help="Default: queue.max_hold_s, or 300.")
    ] = None,
    seed: int = 1,
    seeds: Annotated[int, Option(min=1, max=100, help="How many a search is run on.")] = 3,
    prompt_tokens: Annotated[int, Option(min=16, help="A typical prompt.")] = 8000,
    output_tokens: Annotated[int, Option(min=1, help="A typical answer.")] = 150,
    working_set: Annotated[float, Option(min=0.001, help="Live prefixes over the cache.")] = 0.7,
    gpu: Annotated[str | None, Option(help="h100-8b (the default), h100-32b or h100-70b.")] = None,
    fit: Annotated[Path | None, Option(help="Fit the engine to this bench run.")] = None,
    cache_tokens: Annotated[int | None, Option(min=1024, help="Of each replica.")] = None,
    layout: Annotated[str, Option(help="Of its cache: full, gemma, gpt-oss or qwen.")] = "full",
    offload_tokens: Annotated[int, Option(min=0, help="A CPU tier for each replica.")] = 0,
    prefill_rate: Annotated[float | None, Option(min=1, help="Tokens a second.")] = None,
    step_ms: Annotated[float | None, Option(min=0.01, help="An engine step's fixed cost.")] = None,
    batch_tokens: Annotated[int | None, Option(min=64, help="max-num-batched-tokens.")] = None,
    max_num_seqs: Annotated[int | None, Option(min=1, help="Running at once on each.")] = None,
    routers: Annotated[int, Option(min=1, help="Requests are dealt to them at random.")] = 1,
    hint_delay_ms: Annotated[float, Option(min=0)] = 20,
    hints: Annotated[bool, Option(help="Whether the routers share hints.")] = True,
    slo_first_token_s: Annotated[float, Option(min=0.001)] = 2.0,
    slo_token_ms: Annotated[float, Option(min=0.001)] = 50,
    slo_share: Annotated[float, Option(min=0.01, max=1, help="That must meet the SLO.")] = 0.9,
    capacity: Annotated[bool, Option(help="Find the highest rate within the SLO.")] = False,
    replicas_needed: Annotated[bool, Option(help="Find the fewest that meet the SLO.")] = False,
    split: Annotated[bool, Option(help="Search with prefillers and decoders too.")] = False,
    sweep: Annotated[list[str] | None, Option(help="NAME=A,B,C. Repeat it.")] = None,
    config: Annotated[Path | None, Option(help="Take the routing settings from it.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Run the router's own routing code on simulated engines, in virtual time."""
    from router.lab.bench.run_file import read_run
    from router.lab.engine.hybrid import LAYOUTS
    from router.lab.engine.profiles import DEFAULT_GPU, PROFILES
    from router.lab.simulation import notes, questions
    from router.lab.simulation.capacity import Slo
    from router.lab.simulation.fit import fit_engine
    from router.lab.simulation.setup import POLICIES, Setup
    from router.lab.simulation.traffic import Traffic
    from router.lab.traces.reshaping import cautions
    from router.lab.workloads import agent_tasks, generators

    agents, group = closed_loop(agents, rollouts, group)
    file = read_yaml(config) if config else {}
    taken = {name: file[name] for name in questions.SETTINGS if name in file}
    settings = validate(Settings, taken, {(): str(config)})
    if max_hold_s is not None:
        settings = questions.changed(settings, {"max_hold_s": max_hold_s}, "--max-hold-s")
    if agents and (capacity or replicas_needed or rate or requests or split):
        raise ConfigError(
            "--agents is a closed loop, which has --seconds in place of --rate, --requests, "
            "--capacity and --replicas-needed, and --sweep prefillers=0,2 in place of --split."
        )
    if gpu and fit:
        raise ConfigError("--gpu and --fit each give the engine's speeds, so give only one.")
    if model and not trace:
        raise ConfigError("--model picks a model's requests from a trace, so give --trace.")
    capacity = capacity or (split and not replicas_needed)
    asked = questions.Asked(capacity, replicas_needed, split, seeds, bool(replicas) or capacity)
    run = read_run(fit) if fit else None
    replicas = replicas or (run and run.manifest.replicas) or Setup.replicas
    given: dict[str, Any] = {
        "cache_tokens": cache_tokens,
        "offload_tokens": offload_tokens,
        "prefill_tokens_per_s": prefill_rate,
        "step_s": step_ms and step_ms / 1000,
        "batch_tokens": batch_tokens,
        "max_num_seqs": max_num_seqs,
        "layout": LAYOUTS[one_of("--layout", layout, list(LAYOUTS))],
    }
    given = {name: value for name, value in given.items() if value}
    gpu = one_of("--gpu", gpu or DEFAULT_GPU, list(PROFILES))
    engine = replace(fit_engine(run) if run else PROFILES[gpu], **given)
    known = [*given, *(("prefill_tokens_per_s", "step_s", "kv_read_s_per_token") if run else ())]
    known += ["cache_tokens"] if run and run.manifest.fleet_cache_tokens else []
    setup = Setup(
        replicas=replicas,
        policy=one_of("--policy", policy or settings.policy, POLICIES),
        prefillers=prefillers,
        routers=routers,
        hint_delay_s=hint_delay_ms / 1000 if hints else None,
        seed=seed,
    )
    size = generators.Size(
        replicas * engine.cache_tokens, prompt_tokens, output_tokens, working_set
    )
    slo = Slo(slo_first_token_s, slo_token_ms / 1000, slo_share)
    needs_rate = bool(capacity or replicas_needed or rate)
    traces = _traces(trace, model, requests, rate, needs_rate) if trace else {"": []}
    studies = []
    # Agents are one model's.
    for name, planned in list(traces.items())[: 1 if agents else None]:
        load: Traffic | agent_tasks.ClosedLoop
        if agents:
            built_in = agent_tasks.AGENT_KINDS[agent_kind]
            task = agent_tasks.recorded_task(planned) if planned else built_in(size)
            load = agent_tasks.ClosedLoop(agents, task, seconds, think_s, seed, group)
        elif planned:
            load = Traffic.recorded(planned, requests or 0)
        else:
            # A tier takes longer to fill, if there is anything to fill it with.
            filled = min(working_set * size.fleet_cache_tokens, replicas * offload_tokens)
            longer = replace(size, fleet_cache_tokens=max(size.fleet_cache_tokens, int(filled)))
            chosen = one_of("--workload", workload, list(generators.WORKLOADS))
            count = requests or longer.steady_requests
            load = Traffic.generated(chosen, size, count, rate or 1.5 * replicas)
        least = engine.layout.least_block_tokens if engine.layout else 0
        grain = max(least, _grain(planned, prompt_tokens))
        own = replace(setup, engine=replace(engine, block_tokens=grain))
        studies.append(study := questions.Study(load, own, settings, scope, slo, asked, name))
        if planned:
            study.notes += [*cautions(planned, bool(agents)), *notes.on_trace(planned, engine)]
        elif replicas_needed:
            study.notes += notes.on_workload(size, replicas)
    variants = list(questions.variants(sweep or []))
    setups = [studies[0].setup_for(variant) for variant in variants]
    has_tier = any(each.engine.offload_tokens for each in setups)
    assumed = notes.assumed(engine, known, has_tier, split or any(s.prefillers for s in setups))
    last_notes = [*notes.on_models(list(traces), bool(agents)), *notes.on_assumptions(assumed, gpu)]
    _answer(
        studies,
        variants,
        {"assumed": list(assumed), "gpu": None if run else gpu},
        last_notes,
        as_json,
    )


def _traces(
    path: Path, model: str | None, requests: int | None, rate: float | None, needs_rate: bool
) -> dict[str, list["Planned"]]:
    """Each model's requests. `rate` is that of all that are simulated."""
    from router.lab.traces.reading import read_trace
    from router.lab.traces.reshaping import by_model
    from router.lab.workloads.generators import at_rate

    planned = read_trace(path)
    if model:
        models = by_model(planned)
        if model not in models:
            names = ", ".join(filter(None, models)) or "its rows name none"
            raise ConfigError(f"--model: {path} has no requests for {model}; its models: {names}")
        planned = models[model]
    planned = planned[:requests]
    models = by_model(at_rate(planned, rate) if rate else planned)
    for name, own in models.items():
        if needs_rate and not own[-1].at:
            whose = f" for {name}" if name else ""
            raise ConfigError(
                f"Every request{whose} has the same timestamp, so there is no rate to scale."
            )
    return models


def _grain(trace: list["Planned"], prompt_tokens: int) -> int:
    """Long prompts need no finer blocks than a trace's, and run faster with those."""
    if trace:
        prompt_tokens = sum(request.prompt_tokens for request in trace) // len(trace)
        if not any(len(r.parts) > 1 and r.parts[0].tokens == STRIDE for r in trace):
            return STRIDE if prompt_tokens < 4 * TRACE_BLOCK_TOKENS else TRACE_BLOCK_TOKENS
    return TRACE_BLOCK_TOKENS if prompt_tokens >= _LONG_PROMPT_TOKENS else STRIDE


def _answer(
    studies: list["Study"],
    variants: list[dict[str, str]],
    facts: dict[str, Any],
    last_notes: list[str],
    as_json: bool,
) -> None:
    from router.lab.display import progress
    from router.lab.simulation import notes, report

    answers: list[list[dict[str, Any]]] = [[] for _ in studies]
    with progress("simulating", len(studies) * len(variants)) as advance:
        for study, own in zip(studies, answers, strict=True):
            for variant in variants:
                own.append(study.answer(variant))
                advance()
    results = []
    for study, own in zip(studies, answers, strict=True):
        best = study.best(own)
        said = [*study.notes, *notes.on_method(best, study.load)]
        snippet = study.snippet(best)
        swept = {"sweep": own, "config": snippet} if variants[0] else {}
        engine = asdict(study.setup_for(best["variant"]).engine)
        results.append({**best, "simulated": True, "engine": engine, **facts, **swept})
        results[-1]["notes"] = [*said, *last_notes]
        if not as_json:
            (report.print_agents if "agents" in best else report.print_rates)(own)
            report.print_notes(said + last_notes * (study is studies[-1]))
            if snippet:
                print(f"# The best of these, for your config file:\n{snippet}")
    if as_json:
        print(json.dumps(results[0] | ({"models": results} if results[1:] else {}), indent=2))
