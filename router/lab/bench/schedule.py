"""The requests of a bench run: measured, priming and warm-up."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from router.config.base import ConfigError
from router.lab.bench.client import ScheduledRequest, bearer
from router.lab.workloads.generators import Part, Planned
from router.lab.workloads.json_lines import json_lines, read_any_text
from router.prompt.chain import digest

Case = Literal["cold", "warm", "unique", "mixed-tenant"]

MIXED_TENANTS = 4


def for_case(planned: list[Planned], case: Case, seed: int) -> list[Planned]:
    """Every case keeps the arrival times and the lengths of prompts and outputs."""
    rng = random.Random(f"{case} {seed}")
    if case == "unique":
        return [
            replace(r, parts=tuple(part._replace(key=rng.getrandbits(48)) for part in r.parts))
            for r in planned
        ]
    if case == "mixed-tenant" and not any(request.tenant for request in planned):
        users = {r.user: f"tenant{rng.randrange(MIXED_TENANTS)}" for r in planned}
        return [replace(request, tenant=users[request.user]) for request in planned]
    return planned


def priming(planned: list[Planned]) -> list[Planned]:
    """One short request for each opening that the run uses more than once."""
    openings = Counter((request.tenant, _opening(request.parts)) for request in planned)
    return [
        Planned((*opening, Part("user", 0, 1)), 1, tenant)
        for (tenant, opening), uses in openings.items()
        if uses > 1
    ]


def warm_up(count: int) -> list[Planned]:
    """Prompts that share nothing with any run, to get the engine past its slow first steps."""
    return [Planned((Part("user", random.getrandbits(60), 256),), 8) for _ in range(count)]


def schedule_of(
    planned: Sequence[Planned], model: str, salt: str = "", keys: Mapping[str, str] | None = None
) -> list[ScheduledRequest]:
    """Each tenant gets a salt of its own under `salt`, and its key from `keys`."""

    def body(request: Planned) -> dict[str, Any]:
        salted = {"cache_salt": f"{salt}-{digest(request.tenant):x}"} if salt else {}
        return {"model": model, **request.body(), **salted}

    return [
        ScheduledRequest(r.at, partial(body, r), r.tenant, bearer((keys or {}).get(r.tenant)))
        for r in planned
    ]


def own_schedule(
    path: Path, rate: float, seed: int, model: str, salt: str, keys: Sequence[str]
) -> list[ScheduledRequest]:
    """From lines of {"request": a chat request, "expected": words that its answer must hold}."""
    arrivals, at, schedule = random.Random(seed), 0.0, []
    for where, record in json_lines(path, read_any_text(path)):
        request, expected = record.get("request"), record.get("expected")
        if not isinstance(request, dict) or not isinstance(request.get("messages"), list):
            raise ConfigError(f"{where}: `request` must be a chat request, with `messages`")
        if unknown := record.keys() - {"request", "expected"}:
            raise ConfigError(f"{where}: `{min(unknown)}` is not known; use request and expected")
        if expected is not None and (
            isinstance(expected, list | dict) or not str(expected).strip()
        ):
            raise ConfigError(f"{where}: `expected` must be the text that the answer has to hold")
        body = {"model": model, "temperature": 0, **request}
        if salt:
            body["cache_salt"] = f"{salt}{request.get('cache_salt') or ''}"[:128]
        at += arrivals.expovariate(rate)
        headers = bearer(keys[0] if keys else None)
        schedule.append(
            ScheduledRequest(
                at, body.copy, "", headers, None if expected is None else str(expected)
            )
        )
    return schedule


def _opening(parts: tuple[Part, ...]) -> tuple[Part, ...]:
    return tuple(part for part in parts if part.role in ("tools", "system")) or parts[:1]
