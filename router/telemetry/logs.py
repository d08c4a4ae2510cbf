"""Log lines, as text or JSON. Neither form can be broken by a value, or show an error's text."""

import atexit
import json
import logging
import os
import re
import sys
import traceback
from datetime import UTC, datetime
from typing import Any

from router.telemetry.writer import BackgroundWriter

_PLAIN = re.compile(r"[\w./:#@+-]+", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = dict(getattr(record, "fields", {}))
        if record.exc_info and record.exc_info[0]:
            # An exception's message may quote a request, so only its type and place are shown.
            frames = traceback.extract_tb(record.exc_info[2])[-6:]
            fields["exception"] = record.exc_info[0].__name__
            fields["at"] = " < ".join(f"{f.filename}:{f.lineno}" for f in reversed(frames))
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        if self._as_json:
            return json.dumps({"time": time, "level": level, "message": message, **fields})
        message = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], message)
        return " ".join([time, level, message, *(f"{k}={_text(v)}" for k, v in fields.items())])


def _text(value: Any) -> str:
    text = str(value)
    return text if _PLAIN.fullmatch(text) else json.dumps(text)


def configure_logging(level: str, log_format: str) -> None:
    if sys.stderr:  # it is None in a process that was started without one
        # Warnings, tracebacks and libraries write to it as well, and none may wait for its reader.
        sys.stderr = BackgroundWriter(os.dup(sys.stderr.fileno()), "log")
        atexit.register(sys.stderr.close)
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(as_json=log_format == "json"))
    # Libraries log URLs and payloads at their lower levels.
    logging.basicConfig(level=logging.ERROR, handlers=[handler], force=True)
    logging.getLogger("router").setLevel(level.upper())
