"""The models of the whole fleet, merged so that neither the order of servers nor their history
shows. A change costs time for the lists that it touches, and none for the others."""

from collections import Counter
from dataclasses import replace

from router.fleet.model_list import Card, Meaning, ModelList
from router.prompt.encoder import TokenizerSpec
from router.prompt.fingerprint import Model, TransfersBy

UNLISTED_MODEL = "unlisted"  # stands for any name that no server lists


class Catalog:
    def __init__(self) -> None:
        # By each name that a request may give. Several names of one model map to equal `Model`s.
        self.models: dict[str, Model] = {}
        self.tokenizers: dict[str, TokenizerSpec] = {}  # by base model
        self.context_lengths: list[int] = []  # all that occur, in rising order
        self._transfers_by: TransfersBy = "client"
        self._servers: Counter[ModelList] = Counter()  # how many have each list
        self._lists: dict[str, set[ModelList]] = {}  # by name
        self._meanings: dict[str, dict[Meaning, int]] = {}  # by name, with the lists that give each

    def lists_with(self, name: str) -> frozenset[ModelList]:
        return frozenset(self._lists.get(name, ()))

    def add(self, models: ModelList) -> None:
        self._servers[models] += 1
        if self._servers[models] == 1:
            for name in models.cards:
                self._lists.setdefault(name, set()).add(models)
            self._count(models, 1)

    def remove(self, models: ModelList) -> list[str]:
        """Gives the names that no server lists any more."""
        self._servers[models] -= 1
        if self._servers[models]:
            return []
        del self._servers[models]
        for name in models.cards:
            self._lists[name].discard(models)
        self._count(models, -1)
        return [name for name in models.cards if name not in self._lists]

    def set_tokenizer(self, base: str, spec: TokenizerSpec) -> None:
        self.tokenizers[base] = spec
        for name in [name for name, model in self.models.items() if model.base == base]:
            if name in self._meanings:
                self._resolve(name)

    def set_transfers_by(self, who: TransfersBy) -> None:
        self._transfers_by = who
        self.models.update({name: replace(m, transfers_by=who) for name, m in self.models.items()})

    def set_hidden(self, is_hidden: bool) -> None:
        """While some server hides its list, any name may be one of its models."""
        if is_hidden:
            self.models[UNLISTED_MODEL] = Model(
                UNLISTED_MODEL, UNLISTED_MODEL, None, self._transfers_by
            )
        elif UNLISTED_MODEL not in self._lists:
            self.models.pop(UNLISTED_MODEL, None)

    def names(self) -> list[str]:
        """The model with most servers comes first, each with its other names and its adapters."""
        servers: Counter[str] = Counter()
        for models, count in self._servers.items():
            servers[models.base] += count

        def place(name: str) -> tuple[int, str, bool, bool, str]:
            model = self.models[name]
            return (
                -servers[model.base],
                model.base,
                model.name != model.base,
                name != model.name,
                name,
            )

        return sorted(self._lists, key=place)

    def card(self, name: str) -> Card:
        """Where servers differ, the card with the longest context, since we can serve that."""
        lists, meanings = self._lists[name], self._meanings[name]
        if len(meanings) == 1 and (card := next(iter(lists)).cards[name]).parent:
            return card
        return min((m.cards[name] for m in lists), key=lambda c: (-c.context_tokens, c.root))

    def _count(self, models: ModelList, change: int) -> None:
        for name, card in models.cards.items():
            meanings, meaning = self._meanings.setdefault(name, {}), models.meaning(card)
            meanings[meaning] = count = meanings.get(meaning, 0) + change
            if not count:
                del meanings[meaning]
            if count <= 1:
                self._resolve(name)
        self.context_lengths = sorted({m.context_tokens for m in self._servers} - {0})

    def _resolve(self, name: str) -> None:
        meanings = self._meanings[name]
        if not meanings:
            del self.models[name], self._meanings[name], self._lists[name]
            return
        first, base, _ = min(meanings)
        if first == base and len({meaning.root for meaning in meanings}) > 1:
            first = base = name  # it names different models on different servers
        self.models[name] = Model(first, base, self.tokenizers.get(base), self._transfers_by)
