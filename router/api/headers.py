"""The request headers that every front end treats alike."""

import random
import re
from collections.abc import Mapping

REQUEST_ID = "X-Request-Id"

# An ingress can carry a credential in any header, so a tenant's are chosen by name.
SENT_FOR_TENANTS = frozenset(
    (b"accept", b"user-agent", b"origin", b"anthropic-version", b"anthropic-beta", b"openai-beta",
     b"traceparent", b"tracestate", b"x-session-id")
)  # fmt: skip
SENT_WITH_PRIORITY = SENT_FOR_TENANTS | {b"x-vllm-priority"}

_SAFE_ID = re.compile(r"[A-Za-z0-9._:=+/-]{1,128}")


def request_id(headers: Mapping[str, str]) -> str:
    given = headers.get(REQUEST_ID)
    return given if given and _SAFE_ID.fullmatch(given) else f"{random.getrandbits(128):032x}"


def is_codex(headers: Mapping[str, str]) -> bool:
    return headers.get("originator", "").startswith("codex")
