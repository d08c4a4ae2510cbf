"""Reads the line-per-record files that users bring."""

import gzip
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from router.config.base import ConfigError
from router.config.loading import as_text, read_bytes

_UNPACK: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    b"\xfd7": lzma.decompress,
}


def read_any_text(path: Path) -> str:
    """Plain, gzip or xz."""
    data = read_bytes(path)
    try:
        return as_text(_UNPACK.get(data[:2], bytes)(data), path)
    except (gzip.BadGzipFile, lzma.LZMAError, EOFError, zlib.error):
        raise ConfigError(f"{path}: the compressed data is damaged or cut short") from None


def json_lines(path: Path, text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record, after the words that say where it is."""
    found = False
    for number, line in enumerate(text.split("\n"), 1):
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
