"""Reads settings: flags beat `WARMROUTE_*` variables, which beat the file."""

import contextlib
import difflib
import types
import typing
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from yaml.parser import ParserError
from yaml.reader import ReaderError
from yaml.scanner import ScannerError

from router.config.base import ConfigError
from router.config.settings import Settings
from router.prompt.chain import digest

ENV_PREFIX = "WARMROUTE_"

_PASTED = {
    "\t": "a tab; indent with spaces",
    "\xa0": "a no-break space here or just above; use a plain one",
    "```": "a Markdown fence; remove it",
}

_Model = TypeVar("_Model", bound=BaseModel)
_Path = tuple[str | int, ...]
# By setting: the flag or variable that beats the file, and a digest of what the file has.
Overridden = dict[str, tuple[str, int]]


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which YAML would settle by dropping the first in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem="this key appears twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# A tenant named `no` or `007` keeps its name, and so its salt. Fields convert their own values.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def _parse(text: str, loader_class: type[yaml.SafeLoader]) -> Any:
    """Takes events from libyaml, which is five times as fast as PyYAML's own parser.

    PyYAML still builds the tree, since the C code for that would crash on deep nesting. It also has
    the last word on text that libyaml refuses: it accepts a little more, and explains better.
    """
    if yaml.__with_libyaml__:
        loader, parser = loader_class(""), yaml.CSafeLoader(text)
        for method in ("check_event", "peek_event", "get_event"):
            setattr(loader, method, getattr(parser, method))
        with contextlib.suppress(ScannerError, ParserError, ReaderError):
            return loader.get_single_data()
    return yaml.load(text, loader_class)


def read_text(path: Path) -> str:
    """A file as any editor saves it: UTF-8 with or without a BOM, or UTF-16 with one."""
    try:
        data = path.read_bytes()
        utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        return data.decode("utf-16" if utf16 else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: byte {error.start} is not UTF-8; save it as UTF-8") from None


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        data = _parse(text, _Loader)
        has_models = isinstance(data, dict) and isinstance(data.get("models"), dict)
        if has_models and "chat_template_kwargs" in text:
            # Template variables have no field to convert them, so they keep YAML's own types.
            data["models"] = _parse(text, yaml.SafeLoader)["models"]
    except yaml.MarkedYAMLError as error:
        # The parser's full message quotes the line, which may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = (error.problem or "").partition(" '")[0]
        nearby = "".join(text.split("\n")[max(0, line - 2) : line])
        problem = next((fix for mark, fix in _PASTED.items() if mark in nearby), problem)
        raise ConfigError(f"{path}: line {line}: not valid YAML: {problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ConfigError(
            f"{path}: not valid YAML: it holds a character or date that YAML refuses"
        ) from None
    if not isinstance(data, dict | None):
        raise ConfigError(f"{path}: the top level must be `setting: value` lines")
    return data or {}


def load_settings(file: Path | None, flags: Mapping[str, Any], env: Mapping[str, str]) -> Settings:
    return load_layers(file, flags, env)[0]


def load_layers(
    file: Path | None, flags: Mapping[str, Any], env: Mapping[str, str]
) -> tuple[Settings, Overridden]:
    data = read_yaml(file) if file else {}
    sources: dict[_Path, str] = {(): str(file) if file else "settings"}
    overridden: Overridden = {}

    def override(path: tuple[str, ...], value: Any, source: str) -> None:
        name, replaced = ".".join(path), digest(repr(_put(data, path, value)))
        overridden[name] = source, overridden[name][1] if name in overridden else replaced
        sources[path] = source

    for name, value in env.items():
        path = tuple(name.removeprefix(ENV_PREFIX).lower().split("__"))
        # Kubernetes sets WARMROUTE_PORT=tcp://... in pods beside a Service of that name.
        ours = name.startswith(ENV_PREFIX) and path[0] in Settings.model_fields
        if ours and value and not value.startswith("tcp://"):
            override(path, value, name)
    for name, value in flags.items():
        if value is not None:
            override(tuple(name.split(".")), value, "command line")
    return validate(Settings, data, sources), overridden


def validate(model: type[_Model], data: Any, sources: Mapping[_Path, str]) -> _Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        lines = []
        for problem in error.errors(include_input=False):
            path = problem["loc"]
            source = next(
                sources[path[:n]] for n in range(len(path), -1, -1) if path[:n] in sources
            )
            field = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path).lstrip(".")
            for line in _advice(model, problem).splitlines():
                lines.append(f"{source}: {field}: {line}" if field else f"{source}: {line}")
        raise ConfigError("\n".join(lines)) from None


def _put(data: dict[str, Any], path: tuple[str, ...], value: Any) -> Any:
    """Gives what was there."""
    for name in path[:-1]:
        if not isinstance(data.get(name), dict):
            data[name] = {}
        data = data[name]
    replaced, data[path[-1]] = data.get(path[-1]), value
    return replaced


def _advice(model: type[BaseModel], problem: ErrorDetails) -> str:
    match problem["type"]:
        case "extra_forbidden":
            known = _fields_at(model, problem["loc"][:-1])
            if close := difflib.get_close_matches(str(problem["loc"][-1]), known, n=1):
                return f"no such setting; did you mean `{close[0]}`?"
            return f"no such setting; use one of {', '.join(known)}"
        case "missing":
            return "it is required; add it"
        case "model_type" | "dict_type":
            return "write it as indented `setting: value` lines"
    return problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")


def _fields_at(model: type[BaseModel], path: _Path) -> list[str]:
    for name in path:
        if name in model.model_fields:
            model = _section_in(model.model_fields[str(name)].annotation) or model
    return list(model.model_fields)


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and not isinstance(annotation, types.GenericAlias):
        return annotation if issubclass(annotation, BaseModel) else None
    return next(filter(None, map(_section_in, typing.get_args(annotation))), None)
