"""Divides and lengthens a trace that has been read, and says what it cannot show."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from router.lab.workloads.generators import Planned

# Text is an opening that later traffic would send too, once it is in this share and this many.
_OPENING_SHARE, _OPENING_REQUESTS = 0.1, 20


def has_prefixes(trace: list[Planned]) -> bool:
    return len({request.parts[0].key for request in trace}) < len(trace)


def cautions(trace: list[Planned], is_closed_loop: bool) -> Iterator[str]:
    if len(trace) > 1 and not has_prefixes(trace):
        yield (
            "This trace has no prefixes: no two prompts start alike. Azure's and BurstGPT's CSV "
            "record only lengths, so they show how load is balanced and nothing of caching."
        )
    if not is_closed_loop and any(request.think_s for request in trace):
        yield "This trace has pauses after answers. Only --agents waits for an answer and replays them."


def by_model(trace: list[Planned]) -> dict[str, list[Planned]]:
    """The model with the most prompt tokens comes first."""
    models: dict[str, list[Planned]] = {}
    for request in trace:
        models.setdefault(request.model, []).append(request)
    return dict(sorted(models.items(), key=lambda item: -prompt_tokens(item[1])))


def prompt_tokens(requests: list[Planned]) -> int:
    return sum(request.prompt_tokens for request in requests)


def lengthened(trace: list[Planned], requests: int) -> list[Planned]:
    """The trace again and again, each time in new words, so that no copy hits an earlier one."""
    if requests <= len(trace):
        return trace[:requests]
    uses = Counter(key for request in trace for key in {part.key for part in request.parts})
    common = max(_OPENING_REQUESTS, _OPENING_SHARE * len(trace))
    period_s, longer = trace[-1].at * (1 + 1 / len(trace)), list(trace)
    while len(longer) < requests:
        copy, index = divmod(len(longer), len(trace))
        request = trace[index]
        parts = list(request.parts)
        # Nothing after a part that differs can hit.
        own = next((n for n, part in enumerate(parts) if uses[part.key] < common), len(parts) - 1)
        parts[own] = parts[own]._replace(key=hash((parts[own].key, copy)))
        user, at = f"{request.user}/{copy}", request.at + copy * period_s
        longer.append(replace(request, parts=tuple(parts), user=user, at=at))
    return longer
