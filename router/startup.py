"""Checks on settings that need more than their schema, for `serve` and `check-config`."""

import os
import socket
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from router.config.base import ConfigError, Section
from router.config.loading import read_text
from router.config.settings import ModelSettings, Settings
from router.fleet.checks.probes import CHECKED_ROUTES
from router.hints.client import Address
from router.prompt.template import ChatTemplate
from router.telemetry.usage_log import is_standard_output
from router.tenancy.roster import Source
from router.tenancy.watcher import ConfigWatcher
from router.tls import ServerTls, UpstreamTls


class _Check(NamedTuple):
    setting: str  # as its error begins; empty if the error names that itself
    run: Callable[[], object]
    needs: tuple[Path, ...] = ()  # which only the machine that serves may have


def check_settings(settings: Settings, file: Path | None, in_pipeline: bool = False) -> list[str]:
    """Raises `ConfigError` with every problem. Gives the files that a pipeline has had to skip."""
    problems, skipped = [], []
    for setting, run, needs in _checks(settings, in_pipeline):
        if in_pipeline and (absent := [str(path) for path in needs if not path.exists()]):
            skipped += absent
            continue
        try:
            run()
        except ConfigError as error:
            problems.append(f"{setting}: {error}" if setting else str(error))
    if problems:
        raise ConfigError("\n".join(f"{file or 'settings'}: {problem}" for problem in problems))
    return skipped


def watch_config(
    settings: Settings,
    file: Path | None,
    flags: Mapping[str, Any],
    env: Mapping[str, str],
    in_pipeline: bool = False,
) -> ConfigWatcher:
    config = file if file and file.is_file() else settings
    return ConfigWatcher(Source(config, flags, dict(env), in_pipeline))


def _checks(settings: Settings, in_pipeline: bool) -> Iterator[_Check]:
    models = {"": ModelSettings(tokenizer=settings.tokenizer, chat_template=settings.chat_template)}
    models |= {f"models.{name}.": model for name, model in settings.models.items()}
    for prefix, model in models.items():
        if model.tokenizer and model.tokenizer.startswith(("/", ".", "~")):
            folder = Path(model.tokenizer).expanduser()
            yield _Check(f"{prefix}tokenizer", partial(_exists, folder, model.tokenizer), (folder,))
        if template := model.chat_template:
            yield _Check(f"{prefix}chat_template", partial(_compiles, template), (template,))
    for route in settings.canary.trust_routes:
        yield _Check("canary.trust_routes", partial(_is_checked, route))
    for name in ("usage_log", "record_trace"):
        path = getattr(settings, name)
        if path and not (name == "usage_log" and is_standard_output(path)):
            yield _Check(name, partial(_can_be_written, path), (path.parent,))
    for name, path in settings.redis_tls:
        if path:
            yield _Check(f"redis_tls.{name}", partial(_exists, path, path), (path,))
    if settings.redis:
        yield _Check("", partial(Address, settings))
    if settings.tls:
        yield _Check("", partial(ServerTls, settings.tls), _files_of(settings.tls))
    if files := _files_of(settings.upstream_tls):
        yield _Check("", partial(UpstreamTls, settings.upstream_tls), files)
    if settings.otlp_endpoint:
        yield _Check("otlp_endpoint", _can_trace)
    if settings.picker.port is not None:
        yield _Check("", partial(_picker_can_start, settings), _files_of(settings.picker))
    for name in () if in_pipeline else ("host", "admin_host"):
        if (host := getattr(settings, name)) and host != "*":
            yield _Check(name, partial(_is_this_machine, host))


def _files_of(section: Section) -> tuple[Path, ...]:
    return tuple(value for _, value in section if isinstance(value, Path))


def _exists(path: Path, as_written: object) -> None:
    if not path.exists():
        raise ConfigError(f"{as_written} does not exist; correct the path")


def _compiles(template: Path) -> None:
    try:
        ChatTemplate(read_text(template), {}, datetime.now)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"line {error.lineno}: {error.message}") from None


def _is_checked(route: str) -> None:
    if route not in CHECKED_ROUTES:
        raise ConfigError(f"{route} is not checked; use one of {', '.join(CHECKED_ROUTES)}")


def _can_be_written(path: Path) -> None:
    """It makes no file, since whoever checks may not be the user that serves."""
    if not os.path.isdir(path.parent):
        raise ConfigError(f"cannot write {path}: the folder {path.parent} does not exist; make it")
    if os.path.isdir(path):
        raise ConfigError(f"cannot write {path}: it is a folder; name a file in it")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise ConfigError(f"cannot write {path}: it is read-only to this user")


def _can_trace() -> None:
    try:
        import_module("router.telemetry.tracing")
    except ImportError:
        raise ConfigError("install warmroute with its `otel` extra") from None


def _picker_can_start(settings: Settings) -> None:
    try:
        from router.picker.server import check_picker
    except ImportError:
        raise ConfigError("picker.port: install warmroute with its `picker` extra") from None
    check_picker(settings)


def _is_this_machine(host: str) -> None:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except (OSError, UnicodeError):
        raise ConfigError(f"{host} is no address of this machine") from None
