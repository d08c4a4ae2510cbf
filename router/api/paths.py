"""A path that the router does not offer, in a form that is safe to show."""

import re

_PLAIN_WORD = re.compile(r"[a-z_.]{0,24}|v\d{1,2}(?:alpha|beta)?")
_MOST_SEGMENTS = 8


def shown_path(method: str, raw_path: str) -> str:
    """Some clients put a key in the base URL, so only segments that are plain words are kept."""
    segments = raw_path[:256].split("/", _MOST_SEGMENTS)
    path = "/".join(part if _PLAIN_WORD.fullmatch(part) else "…" for part in segments)
    return f"{method[:8]} {path}"
