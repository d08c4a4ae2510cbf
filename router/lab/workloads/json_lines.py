"""Reads the line-per-record files that users bring."""

import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from router.config.base import ConfigError
from router.config.loading import as_text, read_bytes


def read_any_text(path: Path) -> str:
    """Plain or gzipped."""
    data = read_bytes(path)
    try:
        return as_text(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data, path)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise ConfigError(f"{path}: the gzip data is damaged or cut short") from None


def read_json_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record, after the words that say where it is."""
    lines = read_any_text(path).split("\n")
    found = False
    for number, line in enumerate(lines, 1):
        # Files joined with `cat` have a BOM where each began.
        if line := line.lstrip("\ufeff").strip():
            where, found = f"{path}: line {number}", True
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "too large or too deep")
                raise ConfigError(f"{where}: not one JSON object on a line: {cause}") from None
            if not isinstance(record, dict):
                raise ConfigError(f"{where}: not a JSON object; write one object on each line")
            yield where, record
    if not found:
        raise ConfigError(f"{path}: it holds no records")
