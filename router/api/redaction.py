"""Keeps the router's secrets out of a replica's error, which may echo the request."""

import asyncio
import re

from router.api.errors import ApiError

_HEX_RUN = re.compile(rb"[0-9a-f]{8,}")
_FIELD = re.compile(rb'"param": ?"([\w.\[\]-]{1,100})"')
_REASON = re.compile(rb"""["']msg["']: ?["']([A-Za-z ,]{1,100})["']""")
_SCAN_BYTES = 256 << 10


async def check_for_secrets(status: int, error: bytes, salt: bytes, router_key: bytes) -> None:
    """Raises the `ApiError` to give in place of a replica's error that a tenant may not see."""
    if not salt:
        return
    if status == 401:
        raise ApiError(502, "upstream_key", "The replica refused the router's own key.")
    overlap = len(salt) + len(router_key)
    for start in range(0, len(error), _SCAN_BYTES):
        if start:
            await asyncio.sleep(0)  # an error can quote a whole prompt
        if echo := withhold_echo(
            status, error[start : start + _SCAN_BYTES + overlap], salt, router_key
        ):
            raise echo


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
