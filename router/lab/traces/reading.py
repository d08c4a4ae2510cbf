"""Reads a trace in whichever format it has."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from router.config.base import ConfigError
from router.lab.traces import bailian, mooncake, sessions, tables
from router.lab.workloads.generators import Planned
from router.lab.workloads.json_lines import json_lines, read_any_text

_COARSEST_CLOCK_S = 5.0


def read_trace(path: Path) -> list[Planned]:
    """In order of time, from 0. Requests with no prompt, which are failures, are left out."""
    planned = [request for request in _read(path) if request.prompt_tokens]
    if not planned:
        raise ConfigError(f"{path}: it holds no records")
    planned.sort(key=lambda request: request.at)
    # Requests that share a tick of a coarse clock did not arrive together, so they are spread.
    gaps = [b - a for a, b in pairwise(sorted({request.at for request in planned}))]
    tick_s = min(*gaps, _COARSEST_CLOCK_S) if gaps else 0
    spread = []
    for at, group in groupby(planned, lambda request: request.at):
        batch = list(group)
        for index, request in enumerate(batch):
            after_s = round(at - planned[0].at + tick_s * index / len(batch), 6)
            spread.append(replace(request, at=after_s, output_tokens=request.output_tokens or 1))
    return spread


def label_of(path: Path) -> str:
    """The same for any copy of the file or folder, and it gives none of the content away."""
    digest = xxh3_64()
    for file in _files(path):
        digest.update(read_any_text(file).encode())
    return f"file {digest.hexdigest()}"


def _read(path: Path) -> list[Planned]:
    if path.is_dir():
        return sessions.read(_document(file, read_any_text(file)) for file in _files(path))
    text = read_any_text(path)
    opening = text.lstrip("\ufeff \t\n").partition("\n")[0].strip()
    if opening == "{" and '"requests"' in text:  # one session, indented
        return sessions.read([_document(path, text)])
    if opening and opening[0] not in "{[":
        return tables.read(path, text)
    rest = json_lines(path, text)
    first = next(rest)
    records: Iterator[tuple[str, dict[str, Any]]] = chain([first], rest)
    if "requests" in first[1]:
        return sessions.read(records)
    return bailian.read(records) if "parent_chat_id" in first[1] else mooncake.read(records)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := sorted(path.glob("[!.]*.json*")):
        return files
    raise ConfigError(
        f"{path}: this folder has no .json files; it should have one for each session"
    )


def _document(path: Path, text: str) -> tuple[str, Any]:
    try:
        return str(path), json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: not one session in JSON: {error}") from None
