"""The settings that say who may call, and whose cache they share."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    IPvAnyNetwork,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    model_validator,
)
from yarl import URL

from router.config.base import Section, as_list
from router.config.migrations import current_permissions

Scope = Literal["organisation", "user", "request", "group"]
Permission = Literal["kv_transfer_params", "data_parallel_rank", "priority", "kv_cache_report_mode",
                     "pass_routes"]  # fmt: skip
# A shared secret would let whoever can read the config make tokens.
Algorithm = Literal["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512",
                    "EdDSA"]  # fmt: skip
LONGEST_TENANT = 128
Name = Annotated[str, Field(min_length=1, max_length=LONGEST_TENANT)]
_Limit = Annotated[int, Field(gt=0, le=10**14)]


class KeySettings(Section):
    key: SecretStr | None = None
    sha256: str | None = Field(None, pattern="^[0-9a-fA-F]{64}$", repr=False)
    file: Path | None = None
    env: str | None = None
    user: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_key(cls, data: Any) -> Any:
        return {"key": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(bool(source) for source in (self.key, self.sha256, self.file, self.env)) != 1:
            raise ValueError("give exactly one of key, sha256, file and env")
        return self


def _one_or_many(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _either_spelling(scope: Any) -> Any:
    return "organisation" if scope == "organization" else scope


class TenantTerms(Section):
    """What a tenant may do."""

    models: Annotated[list[str], BeforeValidator(as_list)] | None = None
    scope: Annotated[Scope, BeforeValidator(_either_spelling)] = "organisation"
    group: Name | None = None
    epoch: NonNegativeInt = 0
    allow: Annotated[list[Permission], BeforeValidator(current_permissions)] = []
    weight: PositiveFloat = 1.0
    priority: Literal["high", "normal", "low"] = "normal"
    max_in_flight: PositiveInt | None = None
    max_wait_s: PositiveFloat | None = None  # these two replace the queue's
    max_hold_s: NonNegativeFloat | None = None
    requests_per_minute: _Limit | None = None
    tokens_per_minute: _Limit | None = None

    @model_validator(mode="after")
    def _group_is_deliberate(self) -> Self:
        if (self.scope == "group") != (self.group is not None):
            raise ValueError("to share a cache, set both `scope: group` and `group: NAME`")
        return self


class TenantSettings(TenantTerms):
    name: Name
    api_keys: Annotated[list[KeySettings], BeforeValidator(_one_or_many)] = []


def _web_address(text: str) -> str:
    url = URL(text)
    if url.scheme not in ("http", "https") or not url.host or url.user or url.password:
        raise ValueError("write it as https://host/path, with no credential")
    return text


class OidcSettings(Section):
    """An OpenID Connect provider whose JWTs name the tenant."""

    issuer: Annotated[str, AfterValidator(_web_address)]
    audience: Annotated[list[Name], BeforeValidator(_one_or_many), Field(min_length=1)]
    algorithms: Annotated[list[Algorithm], BeforeValidator(as_list), Field(min_length=1)] = [
        "RS256"
    ]
    tenant_claim: Name = "tenant"
    user_claim: Name = "sub"
    jwks_url: Annotated[str, AfterValidator(_web_address)] | None = None

    @property
    def provider(self) -> tuple[str, str | None]:
        return self.issuer, self.jwks_url


class IngressSettings(Section):
    """An ingress that has authenticated the caller and names the tenant in a header."""

    addresses: Annotated[list[IPvAnyNetwork], BeforeValidator(as_list), Field(min_length=1)]
    tenant_header: Name = "X-Warmroute-Tenant"


class CanarySettings(Section):
    trust_routes: Annotated[list[str], BeforeValidator(as_list)] = []
