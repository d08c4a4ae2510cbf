"""Where older vLLM versions accept a salt and then drop it, in ways that no probe can show.

Each version here is the first whose source keeps the salt on that path.
"""

from typing import Any, NamedTuple

from router.prompt.body import Body
from router.prompt.inputs import Version
from router.prompt.responses_tools import has_server_tools

OLDEST_SAFE = (0, 32)
SCORING_ROUTES = ("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank")

_FIRST_WITH_SALTS = (0, 9)  # a lower number is that of a build from source, which may be recent


class Gap(NamedTuple):
    what: str
    closed_in: Version
    opened_in: Version = _FIRST_WITH_SALTS

    def affects(self, version: Version | None) -> bool:
        return predates(version, self.closed_in) and not predates(version, self.opened_in)

    def __str__(self) -> str:
        return f"vLLM before {'.'.join(map(str, self.closed_in))} does not isolate {self.what}"


def predates(version: Version | None, fix: Version) -> bool:
    """A version that is not known gets the benefit of the doubt."""
    return version is not None and _FIRST_WITH_SALTS <= version < fix


BEAM_SEARCH = Gap("beam search", (0, 17))
TOOL_TURNS = Gap("the turns after a built-in tool's call", (0, 30))
SCORING = Gap("scoring", (0, 26))
# Late-interaction models keep queries under the caller's X-Request-Id, with caching on or off.
QUERY_CACHE = Gap("its cache of scoring queries", (0, 30), opened_in=(0, 18))
CHUNKED_EMBEDDINGS = Gap("chunked embeddings", OLDEST_SAFE)

# For each route with a gap that only some requests meet, the fields of one such request.
EXAMPLES: dict[str, tuple[Gap, dict[str, Any]]] = {
    "/v1/chat/completions": (BEAM_SEARCH, {"use_beam_search": True}),
    "/v1/completions": (BEAM_SEARCH, {"use_beam_search": True}),
    "/v1/responses": (TOOL_TURNS, {"tools": [{"type": "web_search_preview"}]}),
}


def gap_for_request(route: str, body: Body) -> Gap | None:
    """The gap that this request would meet on a version that has it."""
    if route == "/v1/responses":
        return TOOL_TURNS if has_server_tools(body) else None
    # vLLM also takes 1, "yes" and the like for true.
    return BEAM_SEARCH if route in EXAMPLES and body.get("use_beam_search") else None


def gap_for_route(route: str, version: Version | None, is_caching: bool = True) -> Gap | None:
    """The gap that any request on the route may meet."""
    gaps = [QUERY_CACHE] if route in SCORING_ROUTES else []
    if is_caching:
        gaps += [SCORING] if gaps else [CHUNKED_EMBEDDINGS] if route == "/v1/embeddings" else []
    return next((gap for gap in gaps if gap.affects(version)), None)
