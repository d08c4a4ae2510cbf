"""Which tenants have clearly less, or clearly more, than their weight's part of the caches."""

from collections import Counter
from collections.abc import Iterable

from router.routing.conversations import Conversation

UNDER, EVEN, OVER = -1, 0, 1

_MARGIN = 0.15  # of a share. Evening out less would cost more recomputing than it is worth.


class FairShares:
    def __init__(self) -> None:
        self._used: Counter[int] = Counter()
        self._per_weight = 0.0
        self._typical = 0.0
        self._is_shared = False

    def measure(self, placed: Iterable[Conversation], held: Iterable[Conversation]) -> None:
        """What a tenant with nothing held leaves unused is divided among the others."""
        used = self._used = Counter[int]()
        weights: dict[int, float] = {}
        conversations = 0
        for conversation in placed:
            used[conversation.tenant] += conversation.own_tokens
            weights[conversation.tenant] = conversation.weight
            conversations += 1
        wanting = {conversation.tenant: conversation.weight for conversation in held}
        all_weights = weights | wanting
        tokens, weight = float(used.total()), sum(all_weights.values())
        self._is_shared = len(all_weights) > 1
        self._typical = tokens / max(1, conversations)
        for tenant in sorted(weights.keys() - wanting, key=lambda t: used[t] / weights[t]):
            if (
                used[tenant] / weights[tenant] < tokens / weight
                and weight > 1.001 * weights[tenant]
            ):
                tokens, weight = tokens - used[tenant], weight - weights[tenant]
        self._per_weight = tokens / weight if weight else 0

    def standing(self, conversation: Conversation) -> int:
        """Its tenant's, if this conversation has a place. Shares are judged in whole conversations."""
        if not self._is_shared:
            return EVEN
        used, share = self._used[conversation.tenant], self._per_weight * conversation.weight
        if conversation.placed_at is None:
            used += int(max(conversation.own_tokens, self._typical))
        if max(used, self._typical) < (1 - _MARGIN) * share:
            return UNDER
        return OVER if used > (1 + _MARGIN) * share + 2 * self._typical else EVEN

    def count(self, conversation: Conversation, sign: int) -> None:
        """Keeps the figures near the truth between measurements, as places are given and taken."""
        self._used[conversation.tenant] += sign * int(max(conversation.own_tokens, self._typical))
