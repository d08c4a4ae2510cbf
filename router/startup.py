"""Checks on settings that need more than their schema, for `serve` and `check-config`."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2

from router.config.base import ConfigError
from router.config.loading import read_text
from router.config.settings import ModelSettings, Settings
from router.fleet.probes import CHECKED_ROUTES
from router.hints.client import Address
from router.prompt.template import ChatTemplate
from router.tenancy.reloading import Tenants
from router.tenancy.roster import Source


def check_settings(settings: Settings, file: Path | None) -> None:
    problems = []
    models = {"": ModelSettings(tokenizer=settings.tokenizer, chat_template=settings.chat_template)}
    models |= {f"models.{name}.": model for name, model in settings.models.items()}
    for prefix, model in models.items():
        location = model.tokenizer or ""
        if location.startswith(("/", ".", "~")) and not Path(location).expanduser().exists():
            problems.append(f"{prefix}tokenizer: {location} does not exist; correct the path")
        try:
            if model.chat_template:
                ChatTemplate(read_text(model.chat_template), {}, datetime.now)
        except ConfigError as error:
            problems.append(f"{prefix}chat_template: {error}")
        except jinja2.TemplateSyntaxError as error:
            problems.append(f"{prefix}chat_template: line {error.lineno}: {error.message}")
    problems += [
        f"canary.trust_routes: {route} is not checked; use one of {', '.join(CHECKED_ROUTES)}"
        for route in settings.canary.trust_routes
        if route not in CHECKED_ROUTES
    ]
    problems += [
        f"redis_tls.{name}: {path} does not exist; correct the path"
        for name, path in settings.redis_tls
        if path and not path.exists()
    ]
    try:
        if settings.redis:
            Address(settings)
    except ConfigError as error:
        problems.append(str(error))
    try:
        if settings.picker.port is not None:
            from router.picker.server import check_picker

            check_picker(settings)
    except ImportError:
        problems.append("picker.port: install warmroute with its `picker` extra")
    except ConfigError as error:
        problems.append(str(error))
    if problems:
        raise ConfigError("\n".join(f"{file or 'settings'}: {problem}" for problem in problems))


def load_tenants(
    settings: Settings, file: Path | None, flags: Mapping[str, Any], env: Mapping[str, str]
) -> Tenants:
    config = file if file and file.is_file() else settings
    return Tenants(Source(config, flags, dict(env)))
