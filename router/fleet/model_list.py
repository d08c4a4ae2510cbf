"""What one server's `/v1/models` says.

Replicas mostly list the same models, and a list with a thousand adapters is half a megabyte. So
equal cards and equal lists are each kept once, and compared by identity.
"""

from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import msgspec


class _Facts(msgspec.Struct, frozen=True, gc=False):
    """The part of a card that does not change from one answer to the next."""

    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _Page(msgspec.Struct):
    data: list[msgspec.Raw]


class Meaning(NamedTuple):
    """What a name stands for on one server."""

    name: str  # the first name of its model, or the adapter's own
    base: str
    root: str  # where the model's files are


class Card:
    __slots__ = ("__weakref__", "context_tokens", "json", "name", "parent", "root")

    def __init__(self, facts: _Facts, json: bytes) -> None:
        self.name, self.root, self.parent = facts.id, facts.root or "", facts.parent
        self.context_tokens, self.json = facts.max_model_len or 0, json


class ModelList:
    def __init__(self, cards: tuple[Card, ...]) -> None:
        self.cards = {card.name: card for card in cards}
        self.bases = [card for card in cards if not card.parent]
        first = next(iter(self.bases or cards), None)
        self.base = (first.parent or first.name) if first else ""
        self.root = first.root if first else ""
        self.context_tokens = first.context_tokens if first else 0  # 0 if it is not known

    @property
    def has_adapters(self) -> bool:
        return len(self.bases) < len(self.cards)

    def fits(self, tokens: int) -> bool:
        return not 0 < self.context_tokens < tokens

    def meaning(self, card: Card) -> Meaning:
        """`--served-model-name a b` lists one model twice, with the same root."""
        if card.parent:
            return Meaning(card.name, card.parent, "")
        first = next(base for base in self.bases if base.root == card.root) if card.root else card
        return Meaning(first.name, first.name, card.root)


NO_MODELS = ModelList(())

_cards: WeakValueDictionary[_Facts, Card] = WeakValueDictionary()
_lists: WeakValueDictionary[tuple[Card, ...], ModelList] = WeakValueDictionary()
_lists[()] = NO_MODELS
_decode_page = msgspec.json.Decoder(_Page).decode
_decode_facts = msgspec.json.Decoder(_Facts).decode


def read_model_list(page: bytes) -> ModelList:
    """Raises `ValueError` if the page is no list of models."""
    try:
        cards = tuple(filter(None, map(_card, _decode_page(page).data)))
    except (msgspec.MsgspecError, RecursionError):
        raise ValueError("not a list of models") from None
    return _lists.get(cards) or _lists.setdefault(cards, ModelList(cards))


def list_of(*cards: dict[str, Any]) -> ModelList:
    return read_model_list(msgspec.json.encode({"data": cards}))


def _card(raw: msgspec.Raw) -> Card | None:
    try:
        facts = _decode_facts(raw)
    except msgspec.ValidationError:
        # A field of an odd type costs that field, and not the model.
        given = msgspec.json.decode(raw, type=dict)
        texts = {k: given[k] for k in ("id", "root", "parent") if isinstance(given.get(k), str)}
        if "id" not in texts:
            return None
        facts = _Facts(**texts)
    return _cards.get(facts) or _cards.setdefault(facts, Card(facts, bytes(raw)))
