"""kv-cache-tester's coding sessions: one JSON object for each, with its sub-agents nested in it."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Annotated, Any

import msgspec

from router.lab.traces.blocks import Blocks, Time, Tokens, checked
from router.lab.workloads.generators import Planned

# People leave sessions open for days. Longer pauses would leave a closed loop with nothing to do.
LONGEST_PAUSE_S = 300.0


class _Entry(msgspec.Struct):
    """A request, or a sub-agent with requests of its own."""

    t: Time
    type: str = ""
    input_tokens: Tokens = msgspec.field(default=0, name="in")
    output_tokens: Tokens = msgspec.field(default=0, name="out")
    hash_ids: list[int] = []
    api_time: float | None = None
    think_time: float | None = None
    requests: "list[_Entry]" = []


class _Session(msgspec.Struct):
    requests: list[_Entry]
    block_size: Annotated[int, msgspec.Meta(ge=1)] = 64
    hash_id_scope: str = "local"
    tool_tokens: Tokens = 0


def read(records: Iterable[tuple[str, dict[str, Any]]]) -> list[Planned]:
    planned: list[Planned] = []
    for number, (where, record) in enumerate(records, 1):
        session = checked(where, record, _Session)
        blocks = Blocks(session.block_size)
        # Local ids cannot show what sessions share, so tools of one length are taken to be equal.
        scope = (0, 0) if session.hash_id_scope == "global" else (-1 - number, session.tool_tokens)
        for user, parent, at, think_s, entry in _turns(session.requests, f"session{number}"):
            parts = blocks.parts(entry.hash_ids, entry.input_tokens, *scope)
            planned.append(
                Planned(parts, entry.output_tokens, "", user, at, think_s=think_s, parent=parent)
            )
    return planned


def _turns(
    entries: list[_Entry], user: str, parent: str = "", began_at: float = 0
) -> Iterator[tuple[str, str, float, float, _Entry]]:
    """Each request, after its user, that user's parent, its time and the pause before it."""
    # Older files count a sub-agent's times from its start, and newer ones from the session's.
    offset = began_at if entries and entries[0].t < began_at else 0
    for number, (last, entry) in enumerate(pairwise([*entries[:1], *entries])):
        if entry.type == "subagent":
            yield from _turns(entry.requests, f"{user}/{number}", parent or user, offset + entry.t)
            continue
        think_s = entry.think_time
        if think_s is None:
            think_s = entry.t - last.t - (last.api_time or 0)
        yield user, parent, offset + entry.t, min(max(0, think_s), LONGEST_PAUSE_S), entry
