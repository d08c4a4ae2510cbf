"""What a request needs of a replica."""

from typing import NamedTuple

Subset = frozenset[tuple[str | None, int | None]]  # servers, by host and port


class Constraint(NamedTuple):
    """A request holds this and not a list of replicas, since the fleet changes while it waits."""

    model: str = ""  # empty if any model will do
    salted_route: str = ""  # a route on which the canary must have seen the salt honoured
    rank: int | None = None  # the data-parallel rank that the caller asked for
    holder: str = ""  # the name of the replica that has stored the response referred to
    context_tokens: int = 0  # the least context length that will do; one that some server has
    salted_since: tuple[int, ...] = ()  # the oldest vLLM that keeps such a request's salt
    subset: Subset | None = None  # the only servers that a gateway may send it to
    prefills: bool = False  # it is a prefill leg; any other request is for a decoder, if one is up
