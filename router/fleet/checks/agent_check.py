"""Finds which release's way of reading coding agents' requests a replica has.

Their tools and items are what changes between releases, and a build from source has no telling
version. So the replica's own count of two such requests decides, and its version only breaks ties.
"""

import json
from dataclasses import replace
from typing import Any

from router.api.routes import ROUTES
from router.fleet.checks.prompt_check import Prober
from router.prompt.body import Body
from router.prompt.encoder import Encoder, Finding, TokenizerSpec
from router.prompt.inputs import RENDERINGS, Version, unlimited

_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
_QUESTION = {"role": "user", "content": "Mend the failing test."}
_PATCH = {"type": "custom", "name": "patch", "description": "Edits a file."}
_READ = {"name": "read", "description": "Shows a file.", "input_schema": _SCHEMA}
_FOUND = [{"type": "text", "text": "One tool."}, {"type": "tool_reference", "tool_name": "read"}]
# As Codex and Claude Code send them, and as every supported release accepts them.
_PROBES: dict[str, dict[str, Any]] = {
    "/v1/responses": {
        "max_output_tokens": 1,
        "store": False,
        "tools": [
            _PATCH,
            {"type": "namespace", "name": "files", "description": "Files.", "tools": [_PATCH]},
            {"type": "tool_search", "execution": "client", "parameters": _SCHEMA},
        ],
        "input": [
            _QUESTION,
            {"type": "custom_tool_call", "call_id": "call00001", "name": "patch", "input": "+ a"},
            {"type": "custom_tool_call_output", "call_id": "call00001", "output": "Done."},
        ],
    },
    "/v1/messages": {
        "max_tokens": 1,
        "tools": [_READ],
        "messages": [
            _QUESTION,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "call00001", "name": "read", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "call00001", "content": _FOUND}],
            },
        ],
    },
}


def rendering_of(version: Version | None) -> Version:
    """By its number alone. One below 0.9 is that of a build from source, which may be recent."""
    if version is None or version < (0, 9):
        return RENDERINGS[-1]
    return max((known for known in RENDERINGS if known <= version), default=RENDERINGS[0])


async def check_agents(spec: TokenizerSpec, encoder: Encoder, prober: Prober) -> TokenizerSpec:
    """`spec` agrees with the replica on plain chats, and has the rendering of its version."""
    counts = {route: await prober.count(route, probe) for route, probe in _PROBES.items()}
    ours = {(route, vllm): _count(encoder, route, vllm) for route in _PROBES for vllm in RENDERINGS}
    for vllm in (spec.vllm, *reversed(RENDERINGS)):
        if all(count in (None, ours[route, vllm]) for route, count in counts.items()):
            return replace(spec, vllm=vllm)
    route = next(r for r, count in counts.items() if count not in (None, ours[r, spec.vllm]))
    advice = f"it reads coding agents' tools on {route} in a new way, so upgrade the router"
    return replace(spec, finding=Finding("differs", advice))


def _count(encoder: Encoder, route: str, vllm: Version) -> int | None:
    read = ROUTES[route].read
    assert read
    (source,) = read(Body(json.dumps(_PROBES[route]).encode()), unlimited, vllm)
    try:
        return len(encoder.token_ids(source))
    except Exception:  # noqa: BLE001 - a template can raise anything
        return None
