"""Finds the usage lines in a log, as a router wrote it or as Kubernetes hands it over."""

import contextlib
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from datetime import UTC
from pathlib import Path

import msgspec

from router.config.base import ConfigError
from router.telemetry.usage_log import VERSION, UsageLine

_TIME = r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d)"
# What `kubectl logs` adds under --prefix and --timestamps, and a node in its own files.
_POD_PREFIX = re.compile(rf"(?:\[pod/\S+\] )?(?:{_TIME} (?:std(?:out|err) F ?)?)?")
# A pod's log has standard error too.
_OWN_LOG = re.compile(
    rf'\{{"time": "{_TIME}", "level": |(?:{_TIME} )?(?:debug|info|warning|error|critical) '
)
_LINE_START = re.compile(r'(?=\{"version":)')  # no string can hold this, as its quotes are escaped
_TRACE_OF_USAGE = re.compile(r'^\{|"version"|_tokens"|"estimated"|\}$')
_MOST_TORN = 100


class _Versioned(msgspec.Struct):
    version: int


_decode = msgspec.json.Decoder(UsageLine, strict=False).decode
_decode_version = msgspec.json.Decoder(_Versioned, strict=False).decode


def usage_lines(path: Path, problems: list[str]) -> Iterator[UsageLine]:
    """Adds a problem for each line that may have been a request's, and cannot be read."""
    torn: dict[str, str] = {}  # by problem, the text
    strays: list[str] = []  # problems, unless the file turns out to be a pod's
    is_pods = False
    for number, text in enumerate(_text_lines(path), 1):
        if not text.startswith('{"version"'):
            prefix = _POD_PREFIX.match(text)
            text = text[prefix.end() if prefix else 0 :]
            is_own_log = bool(_OWN_LOG.match(text))
            is_pods = is_pods or is_own_log or bool(prefix and prefix[0])
            if is_own_log:
                continue
        # When a disk fills, a writer with no lock can leave a line's halves around another's lines.
        for part in filter(None, _LINE_START.split(text.strip())):
            try:
                yield _read(part)
            except ValueError as error:
                problem = f"{path}: line {number}: {error}"
                if mended := _mended(torn, part):
                    yield mended
                elif not _TRACE_OF_USAGE.search(part):
                    strays.append(problem)
                elif len(torn) < _MOST_TORN and problem not in torn:
                    torn[problem] = part
                else:
                    problems.append(problem)
    problems += [*torn, *([] if is_pods else strays)]


def _read(text: str) -> UsageLine:
    try:
        if "\0" in text:
            raise UnicodeError
        if (version := _decode_version(text).version) != VERSION:
            raise ValueError(f"it is of version {version}; upgrade warmroute")
        line = _decode(text)
        line.time = line.time.astimezone(UTC) if line.time.tzinfo else line.time.replace(tzinfo=UTC)
    except UnicodeError:
        raise ValueError("it is not UTF-8 text; unpack the file, or save it as UTF-8") from None
    except (RecursionError, OverflowError):
        raise ValueError("it is nested too deeply, or its time is out of range") from None
    if min(line.prompt_tokens, line.cached_tokens, line.output_tokens, line.audio_seconds) < 0:
        raise ValueError("a count is negative")
    return line


def _mended(torn: dict[str, str], second_half: str) -> UsageLine | None:
    """Only if one first half fits, since a wrong match would bill another tenant."""
    fits = []
    for problem, first_half in torn.items():
        with contextlib.suppress(ValueError):
            fits.append((problem, _read(first_half + second_half)))
    if len(fits) != 1:
        return None
    del torn[fits[0][0]]
    return fits[0][1]


def _text_lines(path: Path) -> Iterator[str]:
    """logrotate compresses old logs, so those are read too."""
    try:
        with open(sys.stdin.fileno() if str(path) == "-" else path, "rb") as file:
            is_packed = file.peek(2).startswith(b"\x1f\x8b")
            yield from io.TextIOWrapper(
                gzip.GzipFile(fileobj=file) if is_packed else file, "utf-8-sig", "surrogateescape"
            )
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"{path}: cannot be read: {cause}") from None
