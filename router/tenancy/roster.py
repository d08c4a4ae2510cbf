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
from router.config.loading import load_settings, read_text, read_yaml, validate
from router.config.settings import Settings
from router.config.tenants import IngressSettings, KeySettings, TenantSettings

_CHILD_TIMEOUT_S = 120
_CHILD_CODE = f"import gc; gc.disable(); import {__name__} as roster; roster.answer_parent()"
_NAMES_TENANTS = re.compile(r"""^[^#\n]*\btenants(_file)?["']?\s*:""", re.MULTILINE)


class _TenantsFile(Section):
    tenants: list[TenantSettings]


@dataclass(frozen=True)
class Source:
    config: Path | Settings  # the settings themselves, if no file can be read again
    flags: Mapping[str, Any] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)


@dataclass(repr=False)
class Roster:
    secret: bytes
    ingress: IngressSettings | None
    tenants: dict[str, str] = field(default_factory=dict)  # each one's settings as JSON, less keys
    tenant_of: dict[bytes, str] = field(default_factory=dict)  # by a key's digest
    user_of: dict[bytes, str] = field(default_factory=dict)  # for the keys that name a user
    priorities: set[str] = field(default_factory=set)  # all that some tenant has
    has_rates: bool = False  # some tenant has a limit for a minute


@dataclass
class Reading:
    """The same files always give the same reading, so a bad one is not worth repeating."""

    files: dict[str, bytes] = field(default_factory=dict)  # each one's digest, before it was read
    roster: Roster | None = None  # None if there is a problem, or no tenants are configured
    problem: str = ""
    asks_for_keys: bool = False  # the config has tenants, or looks as if it was meant to
    settings: Settings | None = None  # less the tenants; None if there is a problem


def key_digest(key: str) -> bytes:
    # Looking up a digest takes no longer for a near miss than for any other.
    return hashlib.sha256(key.strip().encode(errors="surrogateescape")).digest()


def file_digest(path: str) -> bytes:
    """Of the contents, since Kubernetes swaps a mounted file by renaming a link."""
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read()).digest()
    except OSError:
        return b""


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

    def read(self) -> None:
        config, name = self._source.config, "settings"
        if isinstance(config, Path):
            name = str(self._watched(config))
            self.reading.asks_for_keys = bool(_NAMES_TENANTS.search(read_text(config)))
            config = load_settings(config, self._source.flags, self._source.env)
        self.reading.asks_for_keys = config.has_tenants
        if config.has_tenants:
            self.reading.roster = self._roster(config, name)
        self.reading.settings = config.model_copy(update={"tenants": []} if config.tenants else {})

    def _watched(self, path: Path) -> Path:
        # A pipe, such as the shell's <(...), can be read only once.
        if not path.is_fifo():
            self.reading.files.setdefault(str(path), file_digest(str(path)))
        return path

    def _roster(self, settings: Settings, name: str) -> Roster:
        assert settings.salt_secret
        roster = Roster(settings.salt_secret.get_secret_value().encode(), settings.ingress)
        lists = [(name, settings.tenants)]
        if path := settings.tenants_file:
            found = validate(_TenantsFile, read_yaml(self._watched(path)), {(): str(path)})
            lists.append((str(path), found.tenants))
        problems = [
            f"{where}: tenants[{index}].{problem}"
            for where, tenants in lists
            for index, tenant in enumerate(tenants)
            for problem in self._add(roster, tenant)
        ]
        if problems:
            raise ConfigError("\n".join(problems))
        return roster

    def _add(self, roster: Roster, tenant: TenantSettings) -> list[str]:
        if tenant.name in roster.tenants:
            return ["name: another tenant has this name; rename one"]
        roster.tenants[tenant.name] = tenant.model_dump_json(
            exclude={"api_keys"}, exclude_unset=True
        )
        roster.priorities.add(tenant.priority)
        roster.has_rates |= bool(tenant.requests_per_minute or tenant.tokens_per_minute)
        if not tenant.api_keys and not roster.ingress:
            return ["api_keys: nobody can call as this tenant; add a key, or configure `ingress`"]
        problems = []
        for index, key in enumerate(tenant.api_keys):
            try:
                for digest in self._digests(key):
                    _assign(roster, digest, tenant, key.user)
            except ConfigError as error:
                problems.append(f"api_keys[{index}]: {error}")
        return problems

    def _digests(self, key: KeySettings) -> list[bytes]:
        if key.sha256:
            digests = [bytes.fromhex(key.sha256)]
        elif key.file:
            lines = [line.strip() for line in read_text(self._watched(key.file)).splitlines()]
            digests = [key_digest(line) for line in lines if line and not line.startswith("#")]
        elif key.env:
            digests = [key_digest(self._source.env.get(key.env, ""))]
        else:
            assert key.key
            digests = [key_digest(key.key.get_secret_value())]
        if not digests or key_digest("") in digests:
            raise ConfigError(f"{key.file or key.env or 'it'} holds no key; put one there")
        return digests


def _assign(roster: Roster, digest: bytes, tenant: TenantSettings, user: str | None) -> None:
    holder = roster.tenant_of.get(digest)
    is_other_user = tenant.scope == "user" and roster.user_of.get(digest) != user
    if holder and (holder != tenant.name or is_other_user):
        raise ConfigError("another tenant or user has this key; make a new one")
    roster.tenant_of[digest] = tenant.name
    if user:
        roster.user_of[digest] = user
