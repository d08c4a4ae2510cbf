"""The two places where a request can hand arguments straight to the engine."""

from collections.abc import Collection
from typing import Any

from router.prompt.body import Body


def extra_args(body: Body) -> list[tuple[str, dict[str, Any]]]:
    """Each such object, after the top-level field that it is in."""
    sampling = body.get("sampling_params")
    nested = sampling.get("extra_args") if type(sampling) is dict else None
    found = ("vllm_xargs", body.get("vllm_xargs")), ("sampling_params", nested)
    return [(field, args) for field, args in found if type(args) is dict]


def drop_extra_args(body: Body, names: Collection[str]) -> None:
    for field, args in extra_args(body):
        for name in names:
            args.pop(name, None)
        body.set(field, body.get(field))
