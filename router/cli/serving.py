"""`warmroute serve` and `warmroute check-config`."""

import asyncio
import contextlib
import os
import resource
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
import uvloop
from typer import Option

from router.app import Router
from router.config.base import ConfigError
from router.config.loading import load_settings
from router.config.settings import Settings
from router.pacing import collect_garbage
from router.startup import check_settings, watch_config
from router.telemetry.logs import configure_logging
from router.tenancy.watcher import ConfigWatcher

ConfigFile = Annotated[Path | None, Option("--config", help="A YAML file of settings.")]


def serve(
    replica: Annotated[list[str] | None, Option(help="A vLLM server's URL. Repeat it.")] = None,
    dns: Annotated[list[str] | None, Option(help="HOST:PORT, each address a replica.")] = None,
    service: Annotated[list[str] | None, Option(help="A Kubernetes Service to follow.")] = None,
    host: Annotated[str | None, Option(help="Binds both ports.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, Option(help="The API's port.", show_default="8000")] = None,
    admin_port: Annotated[int | None, Option(help="Probes, metrics.", show_default="9000")] = None,
    admin_host: Annotated[
        str | None, Option(help="Binds the admin port apart.", show_default="--host")
    ] = None,
    redis: Annotated[str | None, Option(help="A Redis URL, to share hints through.")] = None,
    tokenizer: Annotated[str | None, Option(help="A folder or a Hugging Face name.")] = None,
    chat_template: Annotated[Path | None, Option(help="The replicas' custom template.")] = None,
    policy: Annotated[
        str | None,
        Option(help="warm, prefix-hash, least-load or round-robin.", show_default="warm"),
    ] = None,
    decision_headers: Annotated[
        bool | None, Option(help="Add replica, reason and predicted cached tokens to replies.")
    ] = None,
    record_trace: Annotated[Path | None, Option(help="Append a trace for `simulate`.")] = None,
    usage_log: Annotated[
        Path | None, Option(help="Append a JSON line for each request; - is standard output.")
    ] = None,
    log_level: Annotated[str | None, Option(help="debug, info, warning or error.")] = None,
    log_format: Annotated[str | None, Option(help="text or json.")] = None,
    config: ConfigFile = None,
) -> None:
    """Route requests to the replicas that are warm for them."""
    flags: dict[str, Any] = {
        "replicas": replica or None,
        "dns": dns or None,
        "kubernetes.services": service or None,
        "host": host,
        "port": port,
        "admin_host": admin_host,
        "admin_port": admin_port,
        "redis": redis,
        "tokenizer": tokenizer,
        "chat_template": chat_template,
        "policy": policy,
        "decision_headers": decision_headers,
        "record_trace": record_trace,
        "usage_log": usage_log,
        "log_level": log_level,
        "log_format": log_format,
    }
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is a router to reload
    settings = load_settings(config, flags, os.environ)
    if not settings.may_start:
        raise ConfigError("There is nothing to route to: give --replica, --dns or --service.")
    check_settings(settings, config)
    watcher = watch_config(settings, config, flags, os.environ)
    configure_logging(settings.log_level, settings.log_format)
    # Each stream takes two sockets, and the usual soft limit is 1,024.
    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        wanted = 1 << 20 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    raise typer.Exit(uvloop.run(_serve(settings, watcher, os.environ)))


async def _serve(settings: Settings, watcher: ConfigWatcher, env: Mapping[str, str]) -> int:
    router, loop = Router(settings, watcher, env), asyncio.get_running_loop()
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.put_nowait, None)
    loop.add_signal_handler(signal.SIGHUP, watcher.ask_for_reload)
    async with router.running():
        collecting = asyncio.create_task(collect_garbage(router.fleet.pacer))
        await _first_of(asyncio.create_task(signals.get()), router.fault)
        # A second signal skips the drain.
        await _first_of(asyncio.create_task(router.drain()), asyncio.create_task(signals.get()))
        collecting.cancel()
    return 1 if router.fault.done() or (router.usage_log and router.usage_log.lost) else 0


async def _first_of(*awaited: "asyncio.Future[None]") -> None:
    _, pending = await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
    for future in pending:
        if isinstance(future, asyncio.Task):
            future.cancel()


def check_config(
    file: Annotated[Path | None, typer.Argument(help="The file to check.")] = None,
    config: ConfigFile = None,
    show: Annotated[bool, Option(help="Print the settings in force, secrets hidden.")] = False,
    in_pipeline: Annotated[
        bool,
        Option(
            "--no-secrets", help="For a pipeline: skip the secrets and files that are not here."
        ),
    ] = False,
) -> None:
    """Check a config file and the WARMROUTE_* variables, without starting anything."""
    file = file or config
    settings = load_settings(file, {}, os.environ, in_pipeline)
    skipped = check_settings(settings, file, in_pipeline)
    watcher = watch_config(settings, file, {}, os.environ, in_pipeline)
    if skipped := [*skipped, *watcher.skipped]:
        print(f"Not here, so not checked: {', '.join(dict.fromkeys(skipped))}.", file=sys.stderr)
    if warning := watcher.snapshot.warning:
        print(f"Warning: {warning}.", file=sys.stderr)
    if show:
        print(settings.model_dump_json(indent=2))
        return
    sources = len(settings.replicas) + len(settings.dns) + len(settings.kubernetes.sources)
    roster = watcher.snapshot.roster
    callers = f"{len(roster.tenants)} tenant(s)" if roster else "callers not isolated"
    print(f"OK: {sources} source(s) of replicas, policy {settings.policy}, {callers}")
    kubernetes = settings.kubernetes
    if not settings.may_start:
        print("It names no replicas, so `serve` also needs --replica, --dns or --service.")
    elif kubernetes.sources and not (kubernetes.api_url or "KUBERNETES_SERVICE_HOST" in os.environ):
        print("It has no kubernetes.api_url, so `serve` starts only in a pod.")
