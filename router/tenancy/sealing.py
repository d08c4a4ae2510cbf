"""Rewrites a tenant's body so that it can reach no cache but the tenant's own."""

import re
import secrets
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from router.api.extra_args import drop_extra_args
from router.prompt.body import BadBody, Body
from router.prompt.inputs import Tick
from router.tenancy.salt import derive_salt, media_id

# Each body field that steers the engine or its caches, and the permission that frees it.
_GUARDED_FIELDS = {
    "kv_transfer_params": "kv_transfer_params",
    "ec_transfer_params": "kv_transfer_params",
    "kv_cache_report_mode": "kv_cache_report_mode",
    "mm_payload": None,
    "kv_hints": None,  # its leases have ids that callers choose, so one could end another's
    "priority": "priority",
}
_GUARDED_NAMES = frozenset((*_GUARDED_FIELDS, "vllm_xargs", "sampling_params", "features"))
_FIELDS_WITH_PARTS = frozenset(
    ("messages", "input", "previous_input_messages", "query", "queries", "documents", "items",
     "text_1", "text_2", "data_1", "data_2", "content_parts")
)  # fmt: skip


class _ClaudeCodeIds(msgspec.Struct):
    device_id: str
    session_id: str
    account_uuid: str = ""


_decode_ids = msgspec.json.Decoder(_ClaudeCodeIds).decode
_OLD_USER_ID = re.compile(r"(user_[0-9a-f]{64}_account_[0-9a-f-]*)_session_[0-9a-f-]{36}")


@dataclass(frozen=True)
class CacheSpace:
    """The cache space that a caller's requests live in."""

    secret: bytes
    scope: str
    name: str
    epoch: int
    user: str
    allow: frozenset[str]

    @cached_property
    def salt(self) -> str:
        """For the usual request, which names no user and brings no salt of its own."""
        return derive_salt(self.secret, self.scope, self.name, self.epoch, "", "")

    def __repr__(self) -> str:
        return f"CacheSpace({self.scope}, {self.name!r})"


def seal(body: Body, space: CacheSpace, tick: Tick, needs_user: bool = True) -> str:
    """Sets the one salt, which is returned, and closes the side doors."""
    client_salt = body.get("cache_salt", "")
    if not isinstance(client_salt, str):
        raise BadBody("`cache_salt` must be a string.")
    user = ""
    if space.scope == "user":
        user = space.user or user_in(body)
        if not user and needs_user:
            raise BadBody(
                "This tenant has a cache for each user. Name the user in the X-Warmroute-User "
                "header, or in `user`, `safety_identifier` or `metadata.user_id`."
            )
    if space.scope == "request":
        salt = secrets.token_hex(32)
    elif user or client_salt:
        salt = derive_salt(space.secret, space.scope, space.name, space.epoch, user, client_salt)
    else:
        salt = space.salt
    body.set("cache_salt", salt)

    if body.among(_GUARDED_NAMES):
        _drop_guarded(body, space.allow)
        _namespace_features(body, salt)
    for field in body.among(_FIELDS_WITH_PARTS):
        if _namespace_media(value := body.get(field), salt, tick):
            body.set(field, value)
    return salt


def _drop_guarded(body: Body, allow: frozenset[str]) -> None:
    closed = [field for field, needs in _GUARDED_FIELDS.items() if needs not in allow]
    for field in closed:
        body.drop(field)
    drop_extra_args(body, closed)


def _namespace_features(body: Body, salt: str) -> None:
    """The token route takes media by hashes that the caller gives, and trusts them as it does a uuid."""
    features = body.get("features")
    if type(features) is dict and type(hashes := features.get("mm_hashes")) is dict:
        for modality, items in hashes.items():
            if type(items) is list:
                hashes[modality] = [media_id(salt, str(item)) for item in items]
        body.set("features", features)


def user_in(body: Body) -> str:
    for name in (body.get("user"), body.get("safety_identifier")):
        if name and isinstance(name, str):
            return name
    metadata = body.get("metadata")
    name = metadata.get("user_id") if isinstance(metadata, dict) else None
    return _without_session(name) if isinstance(name, str) else ""


def _without_session(user_id: str) -> str:
    """Claude Code's names its session too: as JSON, or in older versions as a suffix."""
    try:
        ids = _decode_ids(user_id) if user_id.startswith("{") else None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return user_id
    if ids:
        return "/".join(filter(None, (ids.device_id, ids.account_uuid))) or user_id
    return found[1] if (found := _OLD_USER_ID.fullmatch(user_id)) else user_id


def _namespace_media(value: Any, salt: str, tick: Tick) -> bool:
    """vLLM's media caches have no salt and trust a part's `uuid`. Says if any was changed."""
    changed = False
    pending = [[value]]
    while pending:
        for item in pending.pop():
            if type(item) is dict:
                if len(item) == 2 and type(item.get("content")) is str and "role" in item:
                    continue  # plain text, as most messages are
                if item.get("uuid") is not None:
                    item["uuid"] = media_id(salt, str(item["uuid"]))
                    changed = True
                pending.append([item.get("content"), item.get("output")])
                tick()
            elif type(item) is list:
                pending.append(item)
                tick()
    return changed
