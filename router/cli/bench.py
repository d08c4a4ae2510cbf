"""`warmroute bench` and `warmroute bench compare`."""

import asyncio
import time
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import typer
from typer import Argument, Option

from router.cli.options import AgentKind, Group, Rollouts, closed_loop, one_of, url_of
from router.config.base import ConfigError

app = typer.Typer(
    help="Measure an endpoint (`bench URL`), or compare runs (`bench compare`).",
    no_args_is_help=True,
)


@app.command()
def run(
    url: Annotated[str, Argument(help="Any OpenAI-compatible endpoint.")],
    case: Annotated[Literal["cold", "warm", "unique", "mixed-tenant"], Option()] = "cold",
    workload: Annotated[str, Option(help="See docs/measuring.md.")] = "documents",
    trace: Annotated[Path | None, Option(help="A trace, or a folder of sessions.")] = None,
    own_requests: Annotated[Path | None, Option(help="Your requests and their answers.")] = None,
    requests: Annotated[int, Option(min=1, help="Measured requests.")] = 200,
    rate: Annotated[float | None, Option(min=0.001, help="A second: 4, or a trace's own.")] = None,
    agents: Annotated[int | None, Option(min=1, help="Run this many in a closed loop.")] = None,
    rollouts: Rollouts = None,
    group: Group = 8,
    seconds: Annotated[float, Option(min=0.1, max=1e6, help="Of a closed loop.")] = 300,
    think_s: Annotated[float, Option(min=0, max=1e6, help="An agent's mean, between turns.")] = 2,
    agent_kind: Annotated[AgentKind, Option(help="paced: with recorded pauses.")] = "quick",
    seed: int = 1,
    prompt_tokens: Annotated[int, Option(min=16, help="A typical prompt.")] = 2000,
    output_tokens: Annotated[int, Option(min=1, help="A typical answer.")] = 32,
    working_set: Annotated[float, Option(min=0.001, help="Live prefixes over the cache.")] = 0.7,
    fleet_cache_tokens: Annotated[int | None, Option(min=1, help="Default: from metrics.")] = None,
    warm_up: Annotated[int, Option(min=0, help="Unrelated requests sent first.")] = 8,
    model: Annotated[str | None, Option(help="Default: the first chat model listed.")] = None,
    api_key: Annotated[
        list[str] | None, Option(envvar="WARMROUTE_BENCH_KEYS", help="Repeat it for tenants.")
    ] = None,
    salt: Annotated[bool, Option(help="Start cold by sending a fresh cache_salt.")] = True,
    replica: Annotated[list[str] | None, Option(help="For its counters. Repeat it.")] = None,
    admin_url: Annotated[str | None, Option(help="warmroute's, for policy and replicas.")] = None,
    admin_token: Annotated[
        str | None, Option(envvar="WARMROUTE_ADMIN_TOKEN", help="For --admin-url.")
    ] = None,
    chat_template: Annotated[Path | None, Option(help="The replicas', for the manifest.")] = None,
    label: Annotated[str | None, Option(help="Runs with one label are repeats.")] = None,
    timeout: Annotated[float, Option(min=0.1, help="Seconds for each request.")] = 300,
    out: Annotated[Path | None, Option(help="Default: bench-TIME.json.")] = None,
) -> None:
    """Send a seeded workload at a fixed rate or from agents, and save what was measured."""
    from router.lab.bench.figures import print_run
    from router.lab.bench.runner import Options, run_bench
    from router.lab.workloads.generators import WORKLOADS

    agents, group = closed_loop(agents, rollouts, group)
    if own_requests and (trace or case not in ("cold", "warm")):
        raise ConfigError("--own-requests goes with --case cold or warm, and without --trace.")
    if agents and (own_requests or rate or case != "cold"):
        raise ConfigError(
            "--agents is a closed loop, and goes without --rate, --case and --own-requests."
        )
    out = out or Path(time.strftime("bench-%Y%m%d-%H%M%S.json"))
    if not out.parent.is_dir() or out.is_dir():
        raise ConfigError(f"--out: {out} cannot be written; name a file in a folder that exists")
    options = Options(
        url=url_of(url),
        case=case,
        workload=one_of("--workload", workload, list(WORKLOADS)),
        trace=trace,
        own_requests=own_requests,
        requests=requests,
        rate=rate,
        seed=seed,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        working_set=working_set,
        fleet_cache_tokens=fleet_cache_tokens,
        warm_up=warm_up,
        model=model,
        keys=tuple(api_key or ()),
        salted=salt,
        replicas=tuple(map(url_of, replica or ())),
        admin_url=url_of(admin_url) if admin_url else None,
        admin_token=admin_token,
        chat_template=chat_template,
        label=label,
        timeout_s=timeout,
        agents=agents,
        group=group,
        seconds=seconds,
        think_s=think_s,
        agent_kind=agent_kind,
    )
    result = asyncio.run(run_bench(options))
    print_run(result)
    out.write_bytes(msgspec.json.encode(result))
    print(f"Saved as {out}")


@app.command()
def compare(
    files: Annotated[list[Path], Argument(help="Bench runs. The first is the baseline's.")],
    html: Annotated[Path | None, Option(help="Write a report with plots here.")] = None,
    min_gain: Annotated[
        float, Option(help="In p90 first token, or agents' turns, as a share.")
    ] = 0.1,
) -> None:
    """Set runs side by side. Exits with 0 if accepted, 1 if rejected, 3 if incomparable."""
    from router.lab.bench.compare import Comparison
    from router.lab.bench.run_file import read_runs
    from router.lab.display import print_table

    comparison = Comparison(read_runs(files), min_gain)
    if not comparison.judgements:
        raise ConfigError("All these runs have one label. Bench each side with its own --label.")
    print_table(comparison.headings(), comparison.rows())
    for caution in comparison.cautions():
        print(caution)
    print(f"The rule: {comparison.rule}")
    for judgement in comparison.judgements:
        print(f"{judgement.verdict} {judgement.label}: {'; '.join(judgement.reasons)}")
    if html:
        try:
            from router.lab.bench.report import render_report

            html.write_text(render_report(comparison), encoding="utf-8")
        except ImportError:
            raise ConfigError("--html: install warmroute with its `plots` extra") from None
        except OSError as error:
            raise ConfigError(f"--html: cannot write {html}: {error.strerror}") from None
    verdicts = {judgement.verdict for judgement in comparison.judgements}
    raise typer.Exit(3 if "INCOMPARABLE" in verdicts else int("REJECTED" in verdicts))
