"""A server's own reason for a refusal, as one line that is safe to print."""

import json
from collections.abc import Iterable

_LONGEST = 200


def reason_in(body: bytes, secrets: Iterable[str] = ()) -> str:
    """Servers may quote the request, so its keys and its salt are taken out."""
    text = body[:65_536].decode(errors="replace").removeprefix("data:")
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        found = text
    for name in ("error", "detail", "message"):
        if isinstance(found, dict):
            found = found.get(name) or found
    text = str(found)
    for secret in filter(None, secrets):
        text = text.replace(secret, "…")
    text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return text[:_LONGEST] + "…" * (len(text) > _LONGEST)
