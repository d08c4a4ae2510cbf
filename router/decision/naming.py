"""What aliases need to know of the fleet, and the names that a caller is shown."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import msgspec

from router.api.errors import ApiError
from router.decision import eligibility
from router.fleet.fleet import Fleet
from router.routing.constraint import Constraint
from router.tenancy.directory import Caller
from router.tenancy.response_ids import replica_tag

# Ours and the trainers', Claude Code's, Codex's, and opencode's.
SESSION_HEADERS = ("X-Session-ID", "X-Claude-Code-Session-Id", "Session-Id", "X-Session-Affinity")


def for_splits(fleet: Fleet, caller: Caller, headers: Mapping[str, str]) -> Caller:
    """A side with no replica gives way to the others, so that a canary cannot fail requests."""
    aliases = caller.aliases
    assert aliases
    away = frozenset(
        model
        for model in aliases.split_models
        if model not in fleet.models or not fleet.candidates(Constraint(model))
    )
    session = next(filter(None, map(headers.get, SESSION_HEADERS)), "")
    if not (away or session):
        return caller
    return replace(caller, aliases=replace(aliases, away=away, session=session))


def at_holder(fleet: Fleet, caller: Caller, response_id: str) -> Caller:
    assert caller.aliases
    tag = caller.holder_tag(response_id)
    holders = (s for replica, s in fleet.server_of.items() if replica_tag(replica.name) == tag)
    models = frozenset(name for server in holders for name in server.models.cards)
    return replace(caller, aliases=replace(caller.aliases, holder_models=models))


def not_served(fleet: Fleet, caller: Caller, name: str, alias: str = "") -> ApiError:
    """A tenant that may use an alias may be told that its model is only away."""
    if alias and caller.models is not None:
        caller = replace(caller, models=caller.models | {name})
    return eligibility.unknown_model(fleet, caller, name)


def model_cards(fleet: Fleet, caller: Caller, at_zero: Collection[str]) -> list[bytes]:
    """An alias that is no pattern has the card of its largest side, under its own name."""
    catalog, allowed = fleet.catalog, caller.models
    cards = {n: catalog.card(n).json for n in catalog.names() if allowed is None or n in allowed}
    for name in sorted(at_zero):
        if allowed is None or name in allowed:
            cards.setdefault(name, _bare_card(name))
    for name, alias in caller.aliases.exact.items() if caller.aliases else ():
        sides = alias.sides_for(name, allowed)
        if name not in cards and (served := [m for m in sides if catalog.lists_with(m)]):
            card = catalog.card(max(served, key=sides.__getitem__))
            cards[name] = msgspec.json.encode(msgspec.json.decode(card.json) | {"id": name})
        elif not sides.keys().isdisjoint(at_zero):
            cards.setdefault(name, _bare_card(name))
    return list(cards.values())


def _bare_card(name: str) -> bytes:
    return msgspec.json.encode({"id": name, "object": "model", "created": 0, "owned_by": "vllm"})
