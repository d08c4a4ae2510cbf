"""Reads the tenants and their keys from their files.

Ten thousand tenants take a second to read. In a thread that would starve the event loop of the
interpreter lock, and set off long garbage collections, so a reload reads in a child process. The
result is a few flat dicts of strings, which the parent takes over in milliseconds.
"""

import hashlib
import pickle
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from router.config.base import ConfigError, Section
from router.config.loading import (
    STAND_IN_SECRET,
    Overridden,
    as_text,
    load_layers,
    read_bytes,
    read_yaml,
    validate,
)
from router.config.settings import Settings
from router.config.tenants import IngressSettings, KeySettings, TenantSettings, TenantTerms

SHORT_KEY_CHARS = 20

Contents = dict[str, bytes | None]  # by path; None if it cannot be read

_CHILD_TIMEOUT_S = 120
_CHILD_CODE = f"import gc; gc.disable(); import {__name__} as roster; roster.answer_parent()"
_NAMES_TENANTS = re.compile(
    rb"""^[^#\n]*\b(tenants(_file)?|tenant_defaults|oidc)["']?\s*:""", re.MULTILINE
)


class _TenantsFile(Section):
    tenants: list[TenantSettings]


@dataclass(frozen=True)
class Source:
    config: Path | Settings  # the settings themselves, if no file can be read again
    flags: Mapping[str, Any] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    in_pipeline: bool = False  # it is only being checked, so secrets may be missing


@dataclass(repr=False)
class Roster:
    secret: bytes
    ingress: IngressSettings | None
    previous_secret: bytes = b""
    defaults: TenantTerms | None = None
    takes_tokens: bool = False
    tenants: dict[str, str] = field(default_factory=dict)  # each one's settings as JSON, less keys
    tenant_of: dict[bytes, str] = field(default_factory=dict)  # by a key's digest
    user_of: dict[bytes, str] = field(default_factory=dict)  # for the keys that name a user
    has_rates: bool = False  # some tenant has a limit for a minute

    def note_terms(self, terms: TenantTerms) -> None:
        self.has_rates |= bool(terms.requests_per_minute or terms.tokens_per_minute)


@dataclass
class Reading:
    """The same files always give the same reading, so a bad one is not worth repeating."""

    files: Contents = field(default_factory=dict, repr=False)  # the very bytes that were parsed
    roster: Roster | None = None  # None if there is a problem, or no tenants are configured
    problem: str = ""
    warning: str = ""
    skipped: list[str] = field(default_factory=list)  # the secrets that a pipeline lacks
    asks_for_keys: bool = False  # the config has tenants, or looks as if it was meant to
    settings: Settings | None = None  # less the tenants; None if there is a problem
    overridden: Overridden = field(default_factory=dict)


def key_digest(key: str) -> bytes:
    # Looking up a digest takes no longer for a near miss than for any other.
    return hashlib.sha256(key.strip().encode(errors="surrogateescape")).digest()


def content_of(path: str) -> bytes | None:
    """Edits are told by content, since Kubernetes swaps a mounted file by renaming a link."""
    try:
        return Path(path).read_bytes()
    except OSError:
        return None


def read(source: Source) -> Reading:
    reader = _Reader(source)
    try:
        reader.read()
    except ConfigError as error:
        reader.reading.problem = str(error)
    return reader.reading


def read_in_child(source: Source) -> Reading:
    """Blocks. Raises `OSError` or `SubprocessError` if the child fails, for lack of memory say."""
    command = [sys.executable, "-P", "-c", _CHILD_CODE]
    child = subprocess.run(
        command,
        input=pickle.dumps(source),
        capture_output=True,
        check=True,
        timeout=_CHILD_TIMEOUT_S,
    )
    reading: Reading = pickle.loads(child.stdout)
    return reading


def answer_parent() -> None:
    pickle.dump(read(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)


class _Reader:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.reading = Reading()
        self._with_short_keys: dict[str, None] = {}

    def read(self) -> None:
        source = self._source
        config, name = source.config, "settings"
        if isinstance(config, Path):
            name = str(config)
            self.reading.asks_for_keys = bool(_NAMES_TENANTS.search(self._read(config)))
            config, self.reading.overridden = load_layers(
                config, source.flags, source.env, source.in_pipeline, self._read
            )
        self.reading.asks_for_keys = config.has_tenants
        if config.has_tenants:
            self.reading.roster = self._roster(config, name)
        self.reading.settings = config.model_copy(update={"tenants": []} if config.tenants else {})

    def _read(self, path: Path) -> bytes:
        if path.is_fifo():  # a pipe, such as the shell's <(...), can be read only once
            return read_bytes(path)
        files = self.reading.files
        if (content := files.setdefault(str(path), None)) is None:
            content = files[str(path)] = read_bytes(path)
        return content

    def _is_skipped(self, secret: Path | str | None) -> bool:
        """Takes a file or a variable's name."""
        if not (secret and self._source.in_pipeline):
            return False
        if secret.exists() if isinstance(secret, Path) else self._source.env.get(secret):
            return False
        self.reading.skipped.append(str(secret))
        return True

    def _roster(self, settings: Settings, name: str) -> Roster:
        assert settings.salt_secret
        roster = Roster(settings.salt_secret.get_secret_value().encode(), settings.ingress)
        if previous := settings.previous_salt_secret:
            roster.previous_secret = previous.get_secret_value().encode()
        roster.defaults, roster.takes_tokens = settings.tenant_defaults, settings.oidc is not None
        if roster.defaults:
            roster.note_terms(roster.defaults)
        lists = [(name, settings.tenants)]
        if roster.secret == STAND_IN_SECRET.encode():
            self.reading.skipped.append("salt_secret")
        if (path := settings.tenants_file) and not self._is_skipped(path):
            found = validate(_TenantsFile, read_yaml(path, self._read), {(): str(path)})
            lists.append((str(path), found.tenants))
        problems = [
            f"{where}: tenants[{index}].{problem}"
            for where, tenants in lists
            for index, tenant in enumerate(tenants)
            for problem in self._add(roster, tenant)
        ]
        if problems:
            raise ConfigError("\n".join(problems))
        if names := list(self._with_short_keys):
            shown = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
            self.reading.warning = (
                f"short keys can be guessed, and these tenants have one of under {SHORT_KEY_CHARS} "
                f"characters: {shown}. `warmroute key` makes a long one"
            )
        return roster

    def _add(self, roster: Roster, tenant: TenantSettings) -> list[str]:
        if tenant.name in roster.tenants:
            return ["name: another tenant has this name; rename one"]
        roster.tenants[tenant.name] = tenant.model_dump_json(
            exclude={"api_keys"}, exclude_unset=True
        )
        roster.note_terms(tenant)
        if not (tenant.api_keys or roster.ingress or roster.takes_tokens):
            fix = "add a key, or configure `oidc` or `ingress`"
            return [f"api_keys: nobody can call as this tenant; {fix}"]
        problems = []
        for index, key in enumerate(tenant.api_keys):
            if self._is_skipped(key.file or key.env):
                continue
            try:
                for digest in self._digests(key, tenant.name):
                    _assign(roster, digest, tenant, key.user)
            except ConfigError as error:
                problems.append(f"api_keys[{index}]: {error}")
        return problems

    def _digests(self, key: KeySettings, tenant: str) -> list[bytes]:
        if key.sha256:
            keys, digests = [], [bytes.fromhex(key.sha256)]
        else:
            keys = self._keys(key)
            digests = [key_digest(text) for text in keys]
        if not digests or key_digest("") in digests:
            raise ConfigError(f"{key.file or key.env or 'it'} holds no key; put one there")
        if any(len(text.strip()) < SHORT_KEY_CHARS for text in keys):
            self._with_short_keys[tenant] = None
        return digests

    def _keys(self, key: KeySettings) -> list[str]:
        if key.file:
            lines = [line.strip() for line in as_text(self._read(key.file), key.file).splitlines()]
            return [line for line in lines if line and not line.startswith("#")]
        if key.env:
            return [self._source.env.get(key.env, "")]
        assert key.key
        return [key.key.get_secret_value()]


def _assign(roster: Roster, digest: bytes, tenant: TenantSettings, user: str | None) -> None:
    holder = roster.tenant_of.get(digest)
    is_other_user = tenant.scope == "user" and roster.user_of.get(digest) != user
    if holder and (holder != tenant.name or is_other_user):
        raise ConfigError("another tenant or user has this key; make a new one")
    roster.tenant_of[digest] = tenant.name
    if user:
        roster.user_of[digest] = user
