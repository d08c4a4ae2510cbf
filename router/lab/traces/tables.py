"""Azure's and BurstGPT's CSV traces. They have times and lengths, and no prefixes."""

import csv
import io
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from router.config.base import ConfigError
from router.lab.traces.blocks import Time, Tokens, checked
from router.lab.workloads.generators import Part, Planned

# The names of the time, the prompt's tokens and the answer's.
_AZURE = "TIMESTAMP", "ContextTokens", "GeneratedTokens"
_BURST_GPT = "Timestamp", "Request tokens", "Response tokens"


class _Row(msgspec.Struct):
    time: Time
    prompt_tokens: Tokens
    answer_tokens: Tokens


def read(path: Path, text: str) -> list[Planned]:
    table = csv.DictReader(io.StringIO(text.lstrip()), skipinitialspace=True, restval="")
    try:
        header = set(table.fieldnames or ())
        rows = [(f"{path}: line {table.line_num}", row) for row in table]
    except csv.Error as error:
        raise ConfigError(f"{path}: line {table.line_num + 1}: {error}") from None
    columns = next((names for names in (_AZURE, _BURST_GPT) if header >= set(names)), None)
    if not columns:
        raise ConfigError(
            f"{path}: line 1: not a trace. Write one JSON object on each line, or CSV with commas and the "
            f"columns {', '.join(_AZURE)} or {', '.join(_BURST_GPT)}"
        )
    planned = []
    for key, (where, cells) in enumerate(rows):
        time, prompt, answer = (cells[name].strip() for name in columns)
        if time or prompt or answer:
            at = _seconds(where, time) if columns == _AZURE else time
            row = checked(
                where, {"time": at, "prompt_tokens": prompt, "answer_tokens": answer}, _Row
            )
            parts = (Part("user", key, row.prompt_tokens),)
            planned.append(Planned(parts, row.answer_tokens, user=f"user{key}", at=row.time))
    return planned


def _seconds(where: str, text: str) -> float:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise ConfigError(f"{where}: TIMESTAMP is not like 2024-05-10 00:00:00.5") from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
