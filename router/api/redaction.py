"""Keeps the router's secrets out of a replica's error, which may echo the request."""

import re

from router.api.errors import ApiError

_HEX_RUN = re.compile(rb"[0-9a-f]{8,}")
_FIELD = re.compile(rb'"param": ?"([\w.\[\]-]{1,100})"')
_REASON = re.compile(rb"""["']msg["']: ?["']([A-Za-z ,]{1,100})["']""")


def withhold_echo(status: int, body: bytes, salt: bytes, router_key: bytes) -> ApiError | None:
    """An error to give instead, if this one shows the key or any part of the salt."""
    shows_key = bool(router_key) and router_key in body
    if not shows_key and not any(_overlaps(run, salt) for run in _HEX_RUN.findall(body)):
        return None
    # Where the salt is echoed so is the prompt, so only the field and the rule it broke are kept.
    found = [match[1].decode() for pattern in (_FIELD, _REASON) if (match := pattern.search(body))]
    cause = ": ".join(text for text in found if not _HEX_RUN.search(text.encode()))
    message = f"The replica refused the request{f' ({cause})' if cause and not shows_key else ''}."
    return ApiError(status, "echo_withheld", f"{message} Its message echoed the request.")


def _overlaps(run: bytes, salt: bytes) -> bool:
    return any(salt[start : start + 8] in run for start in range(len(salt) - 7))
