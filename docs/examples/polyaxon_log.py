# /// script
# requires-python = ">=3.11"
# dependencies = ["polyaxon>=2,<3", "traceml"]
# ///
"""Logs a bench run to Polyaxon: `uv run docs/examples/polyaxon_log.py RUN.json`.

With POLYAXON_IS_OFFLINE=true it needs no server.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from polyaxon import tracking


def numbers(figures: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in figures.items():
        if isinstance(value, dict):
            yield from numbers(value, f"{prefix}{name}_")
        elif isinstance(value, int | float):
            yield prefix + name, value


run = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
tracking.init(name="warmroute-bench", track_code=False, track_env=False, collect_resources=False)
tracking.log_inputs(**run["manifest"])
tracking.log_outputs(**dict(numbers({**run["summary"], "engine": run["engines"]})))
tracking.end()
