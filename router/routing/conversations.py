"""Recognises the turns of one conversation from their fingerprints.

A turn repeats the one before it and adds to it, so its chain contains a fingerprint from near the
end of that turn. That fingerprint, the conversation's tip, is all that has to be remembered. When
two requests continue one turn, the first moves the tip, and the second starts a conversation of its
own: a branch.

A history that has been rewritten, by compaction or by a template that drops old reasoning, has lost
its tip. It is traced through its family instead, which is the client's session id or else the
messages through the user's first. Unrelated requests can share both, so that is weaker evidence.
"""

from collections import OrderedDict
from enum import IntEnum

import msgspec

from router.prompt.chain import Prompt
from router.routing.replica import Replica


class State(IntEnum):
    """Of a conversation's latest turn, in the order that a turn passes through them."""

    HELD = 0
    RUNNING = 1
    ENDED = 2


class Conversation(msgspec.Struct, eq=False, gc=False):
    """It refers to nothing that refers back, so the cycle collector need not visit it."""

    id: int
    tip: int = 0
    family: int = 0
    model: str = ""
    tenant: int = 0  # a digest of the name
    weight: float = 1.0
    priority: int = 0
    turns: int = 0
    evidence: int = 0  # that its requests are turns of one conversation
    think_s: float = 0.0  # a moving mean of the time from an answer to the next turn
    gave_up_after_s: float | None = None  # the hold that its client last walked away from
    tokens: int = 0
    own_tokens: int = 0  # those that no other conversation on its replica shared, when last booked
    state: State = State.ENDED
    since: float = 0.0  # when it entered that state
    queued_at: float = 0.0  # its position in the line for places, which it keeps while it has one
    placed_at: float | None = None  # when it got its place in a cache; None if it has none
    steered_turns: int = 0  # in a row, that the hold has sent to its place
    replica: Replica | None = None
    landmarks: bytes = b""  # kept only while it is held, running or booked
    router: str = ""  # the peer that has its latest turn; empty for this router


class Conversations:
    def __init__(self) -> None:
        self.by_id: OrderedDict[int, Conversation] = OrderedDict()  # least recently seen first
        self._by_tip: dict[int, Conversation] = {}
        self._latest: dict[int, Conversation] = {}  # of each family
        self._active: dict[int, set[Conversation]] = {}  # each family's held, running or booked

    def __len__(self) -> int:
        return len(self.by_id)

    def continued_by(self, prompt: Prompt) -> Conversation | None:
        """The conversation whose latest turn this prompt extends or repeats."""
        fingerprints = memoryview(prompt.chain).cast("Q")
        if prompt.opening_tokens >= prompt.tokens:
            fingerprints = fingerprints[-2:]  # a first turn can only be a repeat
        tips = map(prompt.opening.__xor__, fingerprints[::-1])
        found = next(filter(None, map(self._by_tip.get, tips)), None)
        return found if found and prompt.tokens >= found.tokens else None

    def only_relative(self, family: int) -> Conversation | None:
        """The family's latest conversation, if it is between turns and no other is active."""
        latest = self._latest.get(family)
        if latest is None or latest.state is not State.ENDED:
            return None
        return latest if self._active.get(family, {latest}) == {latest} else None

    def add(self, conversation: Conversation) -> None:
        """Adds it as active. Remove it before its tip or family changes."""
        self.by_id[conversation.id] = conversation
        self._by_tip[conversation.tip] = self._latest[conversation.family] = conversation
        self._active.setdefault(conversation.family, set()).add(conversation)

    def deactivate(self, conversation: Conversation) -> None:
        if relatives := self._active.get(conversation.family):
            relatives.discard(conversation)
            if not relatives:
                del self._active[conversation.family]

    def remove(self, conversation: Conversation) -> None:
        self.deactivate(conversation)
        del self.by_id[conversation.id]
        if self._by_tip.get(conversation.tip) is conversation:
            del self._by_tip[conversation.tip]
        if self._latest.get(conversation.family) is conversation:
            del self._latest[conversation.family]


def tip_of(prompt: Prompt) -> int:
    """The last fingerprint is passed over: the next turn may render the answer's start otherwise.

    The opening is mixed in, as a short first message leaves the tip in a shared system prompt.
    """
    return memoryview(prompt.chain).cast("Q")[-2:][0] ^ prompt.opening
