"""Why each tenant's prompts missed the cache, in order of the GPU time that it cost."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from router.admin.status.problem import Problem
from router.admin.status.traffic import Traffic
from router.fleet.fleet import Fleet
from router.routing.replica import DEFAULT_PREFILL_TOKENS_PER_S

_MOST_ROWS = 30
# A change that spoils this much of a tenant's prompts is a problem.
_LEAST_SHARE, _LEAST_TOKENS = 0.25, 10_000

_WORDS = {
    "model_changed": ("The model changed", "Change the prompt: keep a conversation on one model."),
    "tools_changed": (
        "The tools changed",
        "Change the prompt: send the same tools in the same order.",
    ),
    "system_changed": (
        "The system prompt changed",
        "Change the prompt: move dates, ids and names to the last message.",
    ),
    "messages_changed": (
        "An earlier message changed",
        "Change the prompt: only add to a history, and put what varies last.",
    ),
    "evicted": ("It was evicted", "Add cache: more replicas, or a CPU tier."),
    "moved": (
        "The router moved the request",
        "Tune the router: raise `routing.miss_cost`, or add replicas.",
    ),
    "replica_restarted": (
        "Its replica restarted or left",
        "Restart replicas less often, or use `kv_transfer.pulls`.",
    ),
}


def miss_rows(traffic: Traffic, fleet: Fleet) -> list[dict[str, Any]]:
    """New text is left out, since nothing can be done about it."""
    rates = {replica.model: replica.prefill_rate for replica in fleet.server_of}
    tokens, uncached = Counter[tuple[str, str]](), Counter[str]()
    seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
    for (tenant, model, cause), count in traffic.missed.totals.items():
        uncached[tenant] += count
        if cause != "new":
            base = fleet.models[model].base if model in fleet.models else model
            tokens[tenant, cause] += count
            seconds[tenant, cause] += count / rates.get(base, DEFAULT_PREFILL_TOKENS_PER_S)
    return [
        {
            "tenant": tenant,
            "cause": cause,
            "text": _WORDS[cause][0],
            "fix": _WORDS[cause][1],
            "tokens": tokens[tenant, cause],
            "share": round(tokens[tenant, cause] / uncached[tenant], 4),
            "gpu_s": round(seconds[tenant, cause], 2),
            "changed_at": traffic.changed_at.get((tenant, cause)),
        }
        for tenant, cause in sorted(seconds, key=seconds.__getitem__, reverse=True)[:_MOST_ROWS]
    ]


def miss_problems(rows: list[dict[str, Any]]) -> Iterator[Problem]:
    for row in rows:
        if (
            row["changed_at"] is not None
            and row["share"] > _LEAST_SHARE
            and row["tokens"] > _LEAST_TOKENS
        ):
            text = (
                f"{row['text']} near token {row['changed_at']:,}, which caused {row['share']:.0%} "
                "of its uncached tokens."
            )
            subject = f"Tenant {row['tenant']}" if row["tenant"] else "Prompts"
            yield Problem("warn", subject, text, row["fix"])
