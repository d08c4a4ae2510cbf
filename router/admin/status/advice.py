"""Whatever needs a person, in words, with what mends it. Settings are set in backticks."""

import math
from collections.abc import Iterator, Mapping

from router.admin.status.conditions import LEVELS, Condition, Level
from router.admin.status.engines import Engines
from router.admin.status.failures import of_failures
from router.admin.status.parts import Parts
from router.admin.status.problem import Problem, some_of
from router.admin.status.traffic import Traffic
from router.admin.status.under_way import Census
from router.admin.status.waits import of_waits
from router.admin.status.words import explain_connection, explain_error
from router.fleet.fleet import UNLISTED_MODEL
from router.fleet.server import Server

_TOO_FEW = 1.25  # what is needed includes headroom, and this much more uses it up
_MOST_PROBLEMS = 40
_LONGEST_CAUSE = 600


def problems(
    parts: Parts,
    conditions: Mapping[Server, list[Condition]],
    traffic: Traffic,
    engines: Engines,
    census: Census,
) -> list[Problem]:
    found = [
        *_of_router(parts),
        *_of_replicas(conditions),
        *of_waits(parts, census, traffic, engines),
        *_of_size(parts),
        *of_failures(parts, traffic),
        *_of_redis(parts),
        *_of_models(parts),
    ]
    return sorted(found, key=lambda problem: LEVELS.index(problem.level))[:_MOST_PROBLEMS]


def _of_router(parts: Parts) -> Iterator[Problem]:
    tenants, config = parts.decider.tenants, parts.edits.snapshot
    if not parts.fleet.servers:
        level: Level = "note" if parts.decider.waiting.awaits_replicas else "bad"
        fix = "Check `replicas`, `dns` or `kubernetes`."
        yield Problem(level, "Discovery", "No replica has been found.", fix)
    elif all(server.is_drained for server in parts.fleet.servers.values()):
        names = some_of(parts.fleet.servers)
        yield Problem("bad", names, "Every replica is drained.", "Take one off `drain`.")
    for watch in parts.watches:
        if watch.problem:
            yield Problem(
                "bad", watch.name, watch.problem, "Check the settings under `kubernetes`."
            )
        if watch.fails_open and parts.decider.tenants.are_configured:
            yield Problem("bad", watch.name, *explain_error(503, "fail_open"))
        if not watch.is_connected:
            text = f"{watch.name} cannot be watched, so its last known pods are kept."
            fix = "The router's log has the cause. Check its RBAC role and `kubernetes.namespace`."
            yield Problem("warn", "Kubernetes", text, fix)
    if problem := parts.edits.problem:
        text = f"The last edit is not in force: {problem[:_LONGEST_CAUSE]}."
        fix = "Mend the file; it is read again when it changes." if config.problem else ""
        yield Problem("bad" if config.problem else "warn", "Config", text, fix)
    if config.warning:
        text = config.warning.rpartition(". `")[0] or config.warning
        fix = "Make new ones with `warmroute key`."
        yield Problem("note", "Keys", f"{text[0].upper()}{text[1:]}.", fix)
    if problem := tenants.signing_keys.problem:
        text = f"Only keys that were fetched earlier are in use, as {problem}."
        yield Problem("bad", "Sign-in", text, "Check the provider, and the settings under `oidc`.")
    if parts.usage_log and parts.usage_log.problem:
        text = f"It cannot be written: {parts.usage_log.problem}."
        yield Problem("bad", "Usage log", text, "Make room for `usage_log`, or mend its path.")


def _of_size(parts: Parts) -> Iterator[Problem]:
    for model, (up, needed) in parts.scaling.by_model().items():
        if up and needed > _TOO_FEW * up:
            text = f"Its traffic needs {math.ceil(needed):,} replicas, and has {up:,}."
            yield Problem("warn", model, text, "Add replicas, or check the autoscaler's maximum.")


def _of_replicas(conditions: Mapping[Server, list[Condition]]) -> Iterator[Problem]:
    alike: dict[Condition, list[str]] = {}
    for server, found in conditions.items():
        for condition in found:
            if condition.level != "note":
                alike.setdefault(condition, []).append(server.name)
    for (level, _, text, fix), names in alike.items():
        yield Problem(level, some_of(names), text, fix)


def _of_redis(parts: Parts) -> Iterator[Problem]:
    sharing = parts.sharing
    if sharing and sharing.is_up is False:
        text = (
            f"It is away ({explain_connection(sharing.problem)}). Requests are served, but routers "
            "do not share what is cached, and each keeps to its last share of tenants' limits."
        )
        yield Problem("warn", "Redis", text, "Start it, or check `redis` and `redis_password`.")
    elif sharing and (differing := sharing.peers.differing):
        models = some_of(sharing.peers.differing_models)
        text = f"{differing} of them fingerprint {models} in another way, so hints are not shared."
        fix = "Give all routers the same `tokenizer` and `chat_template`."
        yield Problem("warn", "Other routers", text, fix)


def _of_models(parts: Parts) -> Iterator[Problem]:
    fleet, drifting = parts.fleet, parts.decider.reporter.drifting
    for name in sorted(
        {server.models.base for server in fleet.servers.values()} - {UNLISTED_MODEL}
    ):
        if (model := fleet.models.get(name)) is None:
            continue
        result, advice = model.tokenizer.finding if model.tokenizer else ("", "")
        if not model.tokenizer:
            text = "Its tokenizer is not loaded, so prompts are matched as bytes and counts are guesses."
            yield Problem("warn", name, text, "Set `tokenizer` to a folder or a Hugging Face name.")
        elif result == "differs":
            text = (
                f"A replica renders its prompts differently, so hits may be mispredicted: {advice}."
            )
            yield Problem("warn", name, text, "Give the router the replicas' `chat_template`.")
        elif result == "adopted":
            text = f"A replica renders its prompts differently, and the router now does the same: {advice}."
            yield Problem("note", name, text)
        if drifting.get(name):
            fix = "Match `tokenizer` and `chat_template` to the replicas', and share one `redis`."
            yield Problem("warn", name, "Predicted and actual reuse disagree.", fix)
