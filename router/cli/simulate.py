"""`warmroute simulate`."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from router.cli.options import one_of
from router.config.base import ConfigError
from router.config.loading import read_yaml, validate
from router.config.settings import Settings
from router.prompt.chain import STRIDE
from router.telemetry.recorder import TRACE_BLOCK_TOKENS


def simulate(
    trace: Annotated[Path | None, Option(help="A Mooncake-format trace.")] = None,
    workload: Annotated[str, Option(help="Used without --trace.")] = "chat",
    replicas: Annotated[int | None, Option(min=1, help="Default: 8, or the fitted run's.")] = None,
    policy: Annotated[str | None, Option(help="A policy, a peer's rule, or pooled.")] = None,
    scope: Annotated[Literal["organisation", "user", "request"], Option()] = "organisation",
    rate: Annotated[float | None, Option(min=0.001, help="Requests a second.")] = None,
    requests: Annotated[int | None, Option(min=1, help="Default: by fleet, or a trace.")] = None,
    agents: Annotated[int | None, Option(min=1, help="Run this many in a closed loop.")] = None,
    seconds: Annotated[float, Option(min=1, max=1e6, help="Of a closed loop.")] = 1800,
    think_s: Annotated[float, Option(min=0, max=1e6, help="An agent's mean, between turns.")] = 2,
    max_hold_s: Annotated[
        float | None, Option(min=0, help="Default: queue.max_hold_s, or 45.")
    ] = None,
    seed: int = 1,
    prompt_tokens: Annotated[int, Option(min=16, help="A typical prompt.")] = 8000,
    output_tokens: Annotated[int, Option(min=1, help="A typical answer.")] = 150,
    working_set: Annotated[float, Option(min=0.001, help="Live prefixes over the cache.")] = 0.7,
    fit: Annotated[Path | None, Option(help="Fit the engine to this bench run.")] = None,
    cache_tokens: Annotated[int | None, Option(min=1024, help="Of each replica.")] = None,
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
    sweep: Annotated[list[str] | None, Option(help="NAME=A,B,C. Repeat it.")] = None,
    config: Annotated[Path | None, Option(help="Take policy, routing and queue from it.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Run the router's own routing code on simulated engines, in virtual time."""
    from router.lab.bench.run_file import read_run
    from router.lab.display import progress
    from router.lab.engine.scheduler import DEFAULT_ENGINE
    from router.lab.simulation import questions
    from router.lab.simulation.capacity import Slo
    from router.lab.simulation.fit import fit_engine
    from router.lab.simulation.world import POLICIES, Setup
    from router.lab.workloads import agent_tasks, generators
    from router.lab.workloads.trace import read_trace

    file = read_yaml(config) if config else {}
    taken = {name: file[name] for name in ("policy", "routing", "queue") if name in file}
    settings = validate(Settings, taken, {(): str(config)})
    if max_hold_s is not None:
        settings = questions.changed(settings, {"max_hold_s": max_hold_s}, "--max-hold-s")
    run = read_run(fit) if fit else None
    replicas = replicas or (run and run.manifest.replicas) or Setup.replicas
    given: dict[str, Any] = {
        "cache_tokens": cache_tokens,
        "offload_tokens": offload_tokens,
        "prefill_tokens_per_s": prefill_rate,
        "step_s": step_ms and step_ms / 1000,
        "batch_tokens": batch_tokens,
        "max_num_seqs": max_num_seqs,
        # A trace knows nothing finer than its blocks. Long prompts need no more, and run faster.
        "block_tokens": TRACE_BLOCK_TOKENS if trace or prompt_tokens >= 8000 else STRIDE,
    }
    engine = fit_engine(run) if run else DEFAULT_ENGINE
    engine = replace(engine, **{name: value for name, value in given.items() if value})
    size = generators.Size(
        replicas * engine.cache_tokens, prompt_tokens, output_tokens, working_set
    )
    planned, loop = [], None
    if agents:
        if capacity or replicas_needed or rate or requests:
            raise ConfigError(
                "--agents is a closed loop, which has --seconds in place of --rate, --requests, "
                "--capacity and --replicas-needed."
            )
        task = (
            agent_tasks.recorded_task(read_trace(trace)) if trace else agent_tasks.coding_task(size)
        )
        loop = agent_tasks.ClosedLoop(agents, task, seconds, think_s, seed)
    elif trace:
        planned = read_trace(trace)[:requests]
        planned = generators.at_rate(planned, rate) if rate else planned
    else:
        name = one_of("--workload", workload, list(generators.WORKLOADS))
        requests = requests or size.steady_requests
        planned = generators.plan(name, size, requests, rate or 1.5 * replicas, seed)
    if (capacity or replicas_needed) and not planned[-1].at:
        raise ConfigError("Every request has the same timestamp, so there is no rate to scale.")

    setup = Setup(
        replicas=replicas,
        policy=one_of("--policy", policy or settings.policy, POLICIES),
        engine=engine,
        routers=routers,
        hint_delay_s=hint_delay_ms / 1000 if hints else None,
        seed=seed,
    )
    slo = Slo(slo_first_token_s, slo_token_ms / 1000, slo_share)
    study = questions.Study(planned, setup, settings, scope, slo, capacity, replicas_needed, loop)
    variants, answers = list(questions.variants(sweep or [])), []
    with progress("simulating", len(variants)) as advance:
        for variant in variants:
            answers.append(study.answer(variant))
            advance()
    best = study.best(answers)
    if as_json:
        swept = {"sweep": answers, "config": study.snippet(best)} if sweep else {}
        print(json.dumps({**best, "simulated": True, "engine": asdict(engine), **swept}, indent=2))
        return
    (_print_agents if agents else _print)(answers)
    if snippet := study.snippet(best):
        print(f"# The best of these, for your config file:\n{snippet}")


def _name(answer: dict[str, Any]) -> str:
    return " ".join(f"{k}={v}" for k, v in answer["variant"].items()) or str(answer["policy"])


def _print_agents(answers: list[dict[str, Any]]) -> None:
    from router.lab.display import number, percent, print_table

    first = answers[0]
    print_table(
        [
            *("", "Turns a second", "Token reuse", "First token p50, ms", "p90", "p99"),
            *("Longest hold, s", "Task p50, s", "p90", "p99", "Refused"),
        ],
        [
            [
                _name(answer),
                number(answer["turns_per_s"], 2),
                percent(answer["token_reuse"]),
                *map(number, answer["first_token_ms"].values()),
                number(answer["longest_hold_s"]),
                *map(number, answer["task_s"].values()),
                answer["refused"],
            ]
            for answer in answers
        ],
        f"Simulated: {first['agents']:,} agents for {first['seconds']:g} s, "
        f"on {first['replicas']} replicas",
    )


def _print(answers: list[dict[str, Any]]) -> None:
    from router.lab.display import number, percent, print_table

    searches = {"capacity": "Capacity, per s", "replicas_needed": "Replicas needed"}
    searches = {name: heading for name, heading in searches.items() if name in answers[0]}
    first = answers[0]
    print_table(
        [
            "",
            "Token reuse",
            "Request reuse",
            "First token p50, ms",
            "p90",
            "p99",
            "In SLO",
            "Refused",
            *searches.values(),
        ],
        [
            [
                _name(answer),
                *(percent(answer[name]) for name in ("token_reuse", "request_reuse")),
                *map(number, answer["first_token_ms"].values()),
                percent(answer["slo_met"]),
                answer["refused"],
                *("not found" if answer[name] is None else answer[name] for name in searches),
            ]
            for answer in answers
        ],
        f"Simulated: {first['requests']:,} requests at {first['rate']:g} a second, "
        f"on {first['replicas']} replicas",
    )
