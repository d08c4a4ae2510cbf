"""Who is calling: from a key or a trusted ingress's header to a tenant."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import IPv6Address, ip_address
from pathlib import Path

from router.config.base import ConfigError, Section
from router.config.loading import read_text, read_yaml, validate
from router.config.settings import Settings
from router.config.tenants import KeySettings, TenantSettings
from router.routing.queue import Flow
from router.tenancy.response_ids import Owner
from router.tenancy.sealing import CacheSpace

USER_HEADER = "X-Warmroute-User"

_PRIORITIES = {"high": -1, "normal": 0, "low": 1}


class _TenantsFile(Section):
    tenants: list[TenantSettings]


@dataclass(frozen=True, slots=True)
class Caller:
    """With no tenants configured there is one caller, with no name and no space."""

    tenant: str = ""
    space: CacheSpace | None = None
    models: frozenset[str] | None = None
    flow: Flow = Flow()  # noqa: RUF009 - immutable
    max_in_flight: int | None = None

    @property
    def owner(self) -> Owner:
        return self.tenant, self.space.user if self.space else ""

    @property
    def secret(self) -> bytes:
        return self.space.secret if self.space else b""

    def may(self, permission: str) -> bool:
        return self.space is None or permission in self.space.allow


ANYONE = Caller()


class Directory:
    """One reading of the tenants and their keys. A reload makes a new one."""

    def __init__(self, settings: Settings, source: str, env: Mapping[str, str]) -> None:
        assert settings.salt_secret
        self._secret = settings.salt_secret.get_secret_value().encode()
        self.ingress = settings.ingress
        self.files: list[Path] = []
        self.tenants: dict[str, TenantSettings] = {}
        self._by_key: dict[bytes, Caller] = {}
        problems: list[str] = []
        listed = [(f"{source}: tenants[{n}]", tenant) for n, tenant in enumerate(settings.tenants)]
        if path := settings.tenants_file:
            self.files.append(path)
            found = validate(_TenantsFile, read_yaml(path), {(): str(path)}).tenants
            listed += [(f"{path}: tenants[{n}]", tenant) for n, tenant in enumerate(found)]
        for where, tenant in listed:
            problems += [f"{where}.{problem}" for problem in self._add(tenant, env)]
        if problems:
            raise ConfigError("\n".join(problems))

    def identify(self, headers: Mapping[str, str], peer: str | None) -> Caller | None:
        caller = None
        if self.ingress and self.ingress.tenant_header in headers and self._is_ingress(peer):
            if tenant := self.tenants.get(headers[self.ingress.tenant_header]):
                caller = self._caller(tenant, "")
        else:
            scheme, _, bearer = headers.get("Authorization", "").partition(" ")
            if scheme.lower() == "bearer":
                caller = self._by_key.get(_digest(bearer))
            if caller is None and "X-Api-Key" in headers:
                caller = self._by_key.get(_digest(headers["X-Api-Key"]))
        if caller and caller.space and caller.space.scope == "user" and not caller.space.user:
            return self._caller(self.tenants[caller.tenant], headers.get(USER_HEADER, ""))
        return caller

    def _is_ingress(self, peer: str | None) -> bool:
        if not self.ingress or not peer:
            return False
        address = ip_address(peer)
        if isinstance(address, IPv6Address):
            address = address.ipv4_mapped or address
        return any(address in network for network in self.ingress.addresses)

    def _caller(self, tenant: TenantSettings, user: str) -> Caller:
        space = CacheSpace(
            self._secret,
            tenant.scope,
            tenant.group or tenant.name,
            tenant.epoch,
            user if tenant.scope == "user" else "",
            frozenset(tenant.allow),
        )
        models = None if tenant.models is None else frozenset(tenant.models)
        flow = Flow(tenant.name, tenant.weight, _PRIORITIES[tenant.priority])
        return Caller(tenant.name, space, models, flow, tenant.max_in_flight)

    def _add(self, tenant: TenantSettings, env: Mapping[str, str]) -> list[str]:
        if tenant.name in self.tenants:
            return ["name: another tenant has this name; rename one"]
        self.tenants[tenant.name] = tenant
        if not tenant.api_keys and not self.ingress:
            return ["api_keys: nobody can call as this tenant; add a key, or configure `ingress`"]
        problems = []
        for index, key in enumerate(tenant.api_keys):
            caller = self._caller(tenant, key.user or "")
            try:
                for digest in self._digests(key, env):
                    if self._by_key.setdefault(digest, caller) != caller:
                        raise ConfigError("another tenant or user has this key; make a new one")
            except ConfigError as error:
                problems.append(f"api_keys[{index}]: {error}")
        return problems

    def _digests(self, key: KeySettings, env: Mapping[str, str]) -> list[bytes]:
        if key.sha256:
            digests = [bytes.fromhex(key.sha256)]
        elif key.file:
            self.files.append(key.file)
            lines = [line.strip() for line in read_text(key.file).splitlines()]
            digests = [_digest(line) for line in lines if line and not line.startswith("#")]
        elif key.env:
            digests = [_digest(env.get(key.env, ""))]
        else:
            digests = [_digest(key.key.get_secret_value() if key.key else "")]
        if not digests or _digest("") in digests:
            raise ConfigError(f"{key.file or key.env or 'it'} holds no key; put one there")
        return digests


def _digest(key: str) -> bytes:
    # Looking up a digest takes no longer for a near miss than for any other.
    return hashlib.sha256(key.strip().encode(errors="surrogateescape")).digest()
