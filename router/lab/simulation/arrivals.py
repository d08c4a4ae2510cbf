"""Turns planned requests into the block ids and fingerprints that a simulation needs."""

import struct
from typing import Literal, NamedTuple

from router.lab.workloads.generators import Planned
from router.prompt.chain import Prompt, digest

Scope = Literal["organisation", "user", "request"]

MESSAGE_TOKENS = 5  # what a typical template adds around each message


class Arrival(NamedTuple):
    at: float
    prompt: Prompt
    blocks: list[int]
    output_tokens: int
    tenant: str
    recorded_hit: int = 0


def arrivals_of(
    planned: list[Planned], grain: int, scope: Scope = "organisation", batch: str = ""
) -> list[Arrival]:
    """`grain` is both the engine's block and the router's stride.

    `batch` tells one call's requests from another's, where each request has its own salt.
    """
    arrivals = []
    for index, request in enumerate(planned):
        user = request.parent or request.user
        within = {"organisation": "", "user": user, "request": f"{batch}{index}"}[scope]
        state = digest(request.tenant, within)
        is_chat = request.parts[0].role != "user"
        blocks: list[int] = []
        tokens = opening = opening_tokens = 0
        for part in request.parts:
            # Hashes of integers are the same in every process.
            state = hash((state, tokens, part.key)) * 0x9E3779B97F4A7C15 % ((1 << 64) - (1 << 32))
            tokens += part.tokens + MESSAGE_TOKENS * is_chat
            blocks += range(state + len(blocks), state + tokens // grain)
            # A trace has no messages, so its opening is as long as a plain prompt's.
            if not opening and (part.role == "user" if is_chat else tokens >= 1024):
                opening, opening_tokens = state, tokens
        chain = struct.pack(f"<{len(blocks) or 1}Q", *(blocks or [state]))
        prompt = Prompt(chain, tokens, True, opening or state, opening_tokens or tokens)
        # A narrower salt would not have had the hit that was recorded.
        hit = (request.cached_tokens or 0) * (scope == "organisation")
        arrivals.append(
            Arrival(request.at, prompt, blocks, request.output_tokens, request.tenant, hit)
        )
    return arrivals
