"""Reads settings: flags beat `WARMROUTE_*` variables, which beat the file."""

import difflib
import io
import types
import typing
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from yaml.composer import Composer
from yaml.reader import ReaderError

from router.config.base import ConfigError
from router.config.settings import MIN_SECRET_CHARS, Settings
from router.prompt.chain import digest

ENV_PREFIX = "WARMROUTE_"
STAND_IN_SECRET = "?" * MIN_SECRET_CHARS

_PASTED = {
    "\t": "a tab; indent with spaces",
    "\xa0": "a no-break space here or just above; use a plain one",
    "```": "a Markdown fence; remove it",
}

_Model = TypeVar("_Model", bound=BaseModel)
Reader = Callable[[Path], bytes]
_Path = tuple[str | int, ...]
# By setting: the flag or variable that beats the file, and a digest of what the file has.
Overridden = dict[str, tuple[str, int]]


class _Loader(Composer, yaml.CSafeLoader):
    """libyaml parses, and PyYAML builds the tree, since the C code for that crashes on deep nesting.

    Plain values stay text, so a tenant named `no` or `007` keeps its name, and so its salt. Fields
    convert their own values. Template variables have no field, so they keep YAML's own types.
    """

    def __init__(self, data: bytes) -> None:
        yaml.CSafeLoader.__init__(self, data)
        Composer.__init__(self)
        self._is_typed = False

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        was_typed = self._is_typed
        self._is_typed |= getattr(index, "value", None) == "chat_template_kwargs"
        node = super().compose_node(parent, index)
        self._is_typed = was_typed
        return node

    def resolve(self, kind: type[yaml.Node], value: str, implicit: tuple[bool, bool]) -> str:
        tag: str = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        is_text = kind is yaml.ScalarNode and not tag.endswith((":null", ":merge"))
        return self.DEFAULT_SCALAR_TAG if is_text and not self._is_typed else tag

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """Refuses a repeated key, which YAML would settle by dropping the first in silence."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem="this key appears twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None


def as_text(data: bytes, path: Path) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: it is not UTF-8; save it as UTF-8") from None


def read_text(path: Path) -> str:
    return as_text(read_bytes(path), path)


def read_yaml(path: Path, read: Reader = read_bytes) -> dict[str, Any]:
    raw = read(path)
    try:
        data = _Loader(raw).get_single_data()
    except yaml.MarkedYAMLError as error:
        # The parser's full message quotes the line, which may hold a key.
        lines = raw.splitlines()
        line = min(len(lines), error.problem_mark.line + 1 if error.problem_mark else 1)
        problem = (error.problem or "").partition(" '")[0]
        nearby = b"".join(lines[max(0, line - 2) : line])
        problem = next((fix for mark, fix in _PASTED.items() if mark.encode() in nearby), problem)
        raise ConfigError(f"{path}: line {line}: not valid YAML: {problem}") from None
    except ReaderError as error:
        cause = f"byte {error.position}: {error.reason}; save it as UTF-8"
        raise ConfigError(f"{path}: not valid YAML: {cause}") from None
    except (ValueError, RecursionError):
        raise ConfigError(f"{path}: not valid YAML: a date is wrong, or nesting too deep") from None
    if not isinstance(data, dict | None):
        raise ConfigError(f"{path}: the top level must be `setting: value` lines")
    return data or {}


def load_settings(
    file: Path | None, flags: Mapping[str, Any], env: Mapping[str, str], in_pipeline: bool = False
) -> Settings:
    return load_layers(file, flags, env, in_pipeline)[0]


def load_layers(
    file: Path | None,
    flags: Mapping[str, Any],
    env: Mapping[str, str],
    in_pipeline: bool,
    read: Reader = read_bytes,
) -> tuple[Settings, Overridden]:
    """A pipeline checks a file without the secrets that it will be served with."""
    data = read_yaml(file, read) if file else {}
    if in_pipeline and not data.get("salt_secret"):
        data["salt_secret"] = STAND_IN_SECRET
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
