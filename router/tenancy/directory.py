"""Who is calling: from a key, a token or a trusted ingress's header to a tenant."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from ipaddress import IPv6Address, ip_address

from router.api.aliases import Aliases
from router.config.tenants import IngressSettings, TenantSettings
from router.prompt.chain import digest
from router.routing.job import Flow
from router.tenancy import response_ids, tokens
from router.tenancy.ledger import Rate
from router.tenancy.response_ids import Owner
from router.tenancy.roster import Roster, key_digest
from router.tenancy.sealing import CacheSpace

USER_HEADER = "X-Warmroute-User"
LONGEST_NAME = 256  # of a user or model in the usage log

_PRIORITIES = {"high": -1, "normal": 0, "low": 1}
_MOST_CALLERS = 20_000  # tokens can name any number of users


@dataclass(frozen=True, slots=True)
class Caller:
    """With no tenants configured there is one caller, with no name and no space."""

    tenant: str = ""
    space: CacheSpace | None = None
    models: frozenset[str] | None = None
    flow: Flow = Flow()  # noqa: RUF009 - immutable
    max_in_flight: int | None = None
    is_metered: bool = False  # its streams are made to report their usage
    user: str = ""  # as its credential names it
    rate: Rate | None = None
    max_hold_s: float | None = None
    max_wait_s: float | None = None
    aliases: Aliases | None = None
    previous_secret: bytes = field(default=b"", repr=False)  # while the secret is being rotated

    @property
    def owner(self) -> Owner:
        return self.tenant, self.space.user if self.space else ""

    @property
    def secret(self) -> bytes:
        return self.space.secret if self.space else b""

    def holder_tag(self, response_id: str) -> str | None:
        """The tag of the replica that holds a response, if its id was made for this caller."""
        tag = response_ids.holder_tag(self.secret, response_id, self.owner)
        if tag is None and self.previous_secret:
            return response_ids.holder_tag(self.previous_secret, response_id, self.owner)
        return tag

    def may(self, permission: str) -> bool:
        return self.space is None or permission in self.space.allow


ANYONE = Caller()


class Directory:
    """One reading of the tenants and their keys. A reload makes a new one.

    A caller is built when it first calls, so the cost of a reload does not grow with the tenants.
    """

    def __init__(
        self, roster: Roster, aliases: Aliases | None = None, keys: tokens.SigningKeys | None = None
    ) -> None:
        self._roster, self._aliases = roster, aliases
        self._signing_keys = keys if roster.takes_tokens else None
        self.has_rates = roster.has_rates
        self._callers: OrderedDict[tuple[str, str], Caller] = OrderedDict()  # by tenant and user

    @property
    def tenants(self) -> Collection[str]:
        return self._roster.tenants.keys()

    def caller_of(self, tenant: str, user: str = "") -> Caller | None:
        roster = self._roster
        is_known = tenant in roster.tenants or (roster.defaults and tokens.is_tenant_name(tenant))
        return self._caller(tenant, user) if is_known else None

    def identify(self, headers: Mapping[str, str], peer: str | None) -> Caller | None:
        """Raises `ApiError` for a token that is refused, to say why."""
        ingress = self._roster.ingress
        if ingress and ingress.tenant_header in headers and _is_from(ingress, peer):
            caller = self.caller_of(headers[ingress.tenant_header])
        else:
            scheme, _, bearer = headers.get("Authorization", "").partition(" ")
            bearer = bearer if scheme.lower() == "bearer" else ""
            caller = self._holder_of(bearer)
            if caller is None and "X-Api-Key" in headers:
                caller = self._holder_of(headers["X-Api-Key"])
            if caller is None and self._signing_keys:
                caller = self._named_in(self._signing_keys, bearer, headers.get("X-Api-Key", ""))
        if caller and caller.space and caller.space.scope == "user" and not caller.space.user:
            return replace(caller, space=replace(caller.space, user=headers.get(USER_HEADER, "")))
        return caller

    def _holder_of(self, key: str) -> Caller | None:
        hashed = key_digest(key)
        name = self._roster.tenant_of.get(hashed)
        return self._caller(name, self._roster.user_of.get(hashed, "")) if name else None

    def _named_in(self, keys: tokens.SigningKeys, *credentials: str) -> Caller | None:
        token = next(filter(tokens.SHAPE.fullmatch, map(str.strip, credentials)), None)
        if token is None:
            return None
        named, user, _ = keys.verify(token, key_digest(token))
        if len(named) > 1:
            named = tuple({name for name in named if name in self._roster.tenants})
        if len(named) != 1:
            assert keys.settings
            raise tokens.refusal(f"its `{keys.settings.tenant_claim}` claim must name one tenant")
        (tenant,) = named
        if (caller := self.caller_of(tenant, user)) is None:
            raise tokens.refusal(f"its tenant, `{tenant}`, is not listed")
        if not user and caller.space and caller.space.scope == "user":
            # Its holder could otherwise name any user.
            raise tokens.refusal("it names no user, and this tenant has a cache for each")
        return caller

    def _caller(self, name: str, user: str) -> Caller:
        if caller := self._callers.get((name, user)):
            return caller
        if len(self._callers) >= _MOST_CALLERS:
            self._callers.popitem(last=False)
        listed = self._roster.tenants.get(name)
        tenant = TenantSettings.model_validate_json(listed) if listed else self._roster.defaults
        assert tenant
        space = CacheSpace(
            self._roster.secret,
            tenant.scope,
            tenant.group or name,
            tenant.epoch,
            user if tenant.scope == "user" else "",
            frozenset(tenant.allow),
        )
        models = None if tenant.models is None else frozenset(tenant.models)
        has_rivals = len(self._roster.tenants) > 1 or self._roster.defaults is not None
        flow = Flow(digest(name), tenant.weight, _PRIORITIES[tenant.priority], has_rivals)
        rate = Rate(tenant.requests_per_minute or 0, tenant.tokens_per_minute or 0)
        caller = Caller(
            *(name, space, models, flow, tenant.max_in_flight),
            is_metered=True,
            user=user,
            rate=rate if any(rate) else None,
            max_hold_s=tenant.max_hold_s,
            max_wait_s=tenant.max_wait_s,
            aliases=self._aliases,
            previous_secret=self._roster.previous_secret,
        )
        self._callers[name, user] = caller
        return caller


def _is_from(ingress: IngressSettings, peer: str | None) -> bool:
    if not peer:
        return False
    address = ip_address(peer)
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    return any(address in network for network in ingress.addresses)
