"""Warnings about requests that failed, with whose they were and where they failed."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from router.admin.status.parts import Parts
from router.admin.status.problem import Problem, named, plural, some_of
from router.admin.status.traffic import Failure, Traffic
from router.admin.status.trailing import MINUTE_S, NOW_S
from router.admin.status.words import explain_error
from router.fleet.fleet import UNLISTED_MODEL
from router.tenancy.directory import Caller

# Shares of requests that need a person: for the callers' own mistakes, and for other failures.
_MANY, _FEW = 0.1, 0.01
# A small tenant is lost in those shares, so it counts if this many failed, and half of its own.
_LEAST_OF_A_TENANT = 3
_TENANTS_APART = 3  # more than this at their limits share one entry

_LIMITS = {
    "requests_per_minute": ("request", "a minute"),
    "tokens_per_minute": ("token", "a minute"),
    "max_in_flight": ("request", "in flight"),
}


def of_failures(parts: Parts, traffic: Traffic) -> Iterator[Problem]:
    alike: defaultdict[tuple[int, str], Counter[Failure]] = defaultdict(Counter)
    for failure, count in traffic.failed.totals.most_common():
        if not failure.limit:
            alike[failure.status, failure.error][failure] = count
    requests, newest = traffic.outcomes[MINUTE_S].totals.total(), traffic.outcomes[NOW_S].totals
    sent = traffic.by_tenant["requests"].totals
    for (status, code), failures in alike.items():
        count, tenants = failures.total(), _by("tenant", failures)
        is_many = count >= _MANY * requests or newest[status, code] > _MANY * newest.total()
        is_ours = (status >= 500 or status == 429) and count >= _FEW * requests
        hits_one = any(t and n >= max(_LEAST_OF_A_TENANT, sent[t] / 2) for t, n in tenants.items())
        if is_many or is_ours or hits_one or code == "router_fault":
            outcome = f"{status} {code}".rstrip()
            subject = f"{count:,} of {plural(requests, 'request')} in the last minute got {outcome}"
            text, fix = explain_error(status, code)
            text += f" This affects {_affected(failures)}."
            if code == "model_not_found":
                text += f" Served here: {some_of(parts.fleet.catalog.names()) or 'none'}."
            yield Problem(
                "bad" if is_many and status >= 500 else "warn", subject, text, fix, outcome
            )
    yield from _of_limits(parts, traffic)
    if strays := traffic.strays.totals:
        paths = some_of(path for path, _ in strays.most_common())
        text = (
            f"{plural(strays.total(), 'request')} in the last minute asked the API port for a path "
            "that it does not offer. They do not count as errors."
        )
        fix = "`/metrics` is on the admin port. A client's base URL ends in `/v1`."
        yield Problem("note", paths, text, fix, "unknown_route")


def _by(name: str, failures: Counter[Failure]) -> Counter[str]:
    counts = Counter[str]()
    for failure, count in failures.items():
        counts[getattr(failure, name)] += count
    return counts


def _affected(failures: Counter[Failure]) -> str:
    counts = {noun: _by(noun, failures) for noun in ("tenant", "model", "replica", "route")}
    if counts["model"].pop(UNLISTED_MODEL, 0) and next(iter(failures)).status == 404:
        counts["replica"].clear()  # they were only asked whether they know the name
    return "; ".join(filter(None, (named(noun, each) for noun, each in counts.items())))


def _of_limits(parts: Parts, traffic: Traffic) -> Iterator[Problem]:
    refused, sent = traffic.limited.totals.most_common(), traffic.by_tenant["requests"].totals
    for (tenant, limit), count in refused[:_TENANTS_APART]:
        text = (
            f"{count:,} of its {plural(sent[tenant], 'request')} in the last minute got 429, for "
            f"its limit of {_in_words(parts, tenant, limit)}."
        )
        fix = f"Raise its `{limit}`, or have it send less."
        yield Problem("warn", f"Tenant {tenant}", text, fix, f"{tenant} 429")
    if rest := refused[_TENANTS_APART:]:
        subject = "Tenants " + some_of(dict.fromkeys(tenant for (tenant, _), _ in rest))
        text = f"They got 429 for their limits too, {plural(sum(n for _, n in rest), 'time')}."
        yield Problem("warn", subject, text, "The list of tenants has each one's limits.", "429")


def _in_words(parts: Parts, tenant: str, limit: str) -> str:
    """A reload may have taken the tenant or its limit away, and then the size is not known."""
    directory, (noun, when) = parts.decider.tenants.directory, _LIMITS[limit]
    caller = (directory and directory.caller_of(tenant)) or Caller(tenant)
    sizes = dict(zip(_LIMITS, (*(caller.rate or (0, 0)), caller.max_in_flight), strict=True))
    return f"{plural(size, noun)} {when}" if (size := sizes[limit]) else f"{noun}s {when}"
