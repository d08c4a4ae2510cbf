"""Every setting of `warmroute serve`. docs/configuration.md explains each."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)
from yarl import URL

from router.config.aliases import AliasSettings
from router.config.base import Port, Section, as_list
from router.config.migrations import current_routing
from router.config.picker import PickerSettings
from router.config.tenants import (
    CanarySettings,
    IngressSettings,
    OidcSettings,
    TenantSettings,
    TenantTerms,
)
from router.config.tls import TlsSettings, UpstreamTlsSettings
from router.config.transfers import HostAndPort, TransferSettings
from router.routing.policies import PolicyName, Tuning
from router.routing.scheduler import QueueLimits
from router.routing.splitting import Role

MIB = 1 << 20
MIN_SECRET_CHARS = 32
REDIS_SCHEMES = ("redis", "rediss", "redis+sentinel", "rediss+sentinel", "redis+cluster",
                 "rediss+cluster")  # fmt: skip

Strings = Annotated[list[str], BeforeValidator(as_list)]


def base_url(text: str) -> str:
    """A server's root, from `host:8000`, a URL, or an SDK's base URL with `/v1`."""
    text = text.strip()
    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or " " in text or url.query_string:
        raise ValueError("write it as http://host:port")
    if url.user or url.password:
        raise ValueError("leave the credential out of the URL; set WARMROUTE_UPSTREAM_API_KEY")
    return str(url.origin()) + url.raw_path.rstrip("/").removesuffix("/v1")


def _replica_name(text: str) -> str:
    return base_url(text).partition("://")[2]


def _origin(text: str) -> str:
    """As a browser sends it."""
    if text == "*":
        return text
    url = URL(text)
    if not (url.scheme and url.host) or url.path != "/" or url.query_string or "*" in text:
        raise ValueError("write it as https://host or https://host:port, or as '*' for any")
    return f"{url.scheme}://{url.host_port_subcomponent}"


def _passed_route(text: str) -> str:
    found = re.fullmatch(r"(GET|POST|DELETE) +((?:/[\w-][\w.-]*)+)", text.strip(), re.ASCII)
    if found is None:
        raise ValueError(
            "write it as GET, POST or DELETE and a whole path, as in `POST /invocations`"
        )
    return f"{found[1]} {found[2]}"


def _lower(value: Any) -> Any:
    return value.lower().replace("_", "-") if isinstance(value, str) else value


class ReplicaSettings(Section):
    url: Annotated[str, AfterValidator(base_url)]
    role: Annotated[Role, BeforeValidator(_lower)] = "both"
    pull_address: HostAndPort | None = None
    weight: PositiveFloat = 1.0
    cache_tokens: PositiveInt | None = None
    offload_tokens: NonNegativeInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_url(cls, data: Any) -> Any:
        return {"url": data} if isinstance(data, str) else data


class ModelSettings(Section):
    tokenizer: str | None = None
    chat_template: Path | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    cache_tokens: PositiveInt | None = None
    offload_tokens: NonNegativeInt | None = None


class KubernetesSettings(Section):
    services: Strings = []
    inference_pool: str | None = None
    pod_roles: bool = False
    prefill_services: Strings = []
    namespace: str | None = None
    port: str | None = None
    scheme: Literal["http", "https"] = "http"
    api_url: str | None = None
    service_account_dir: Path = Path("/var/run/secrets/kubernetes.io/serviceaccount")

    @property
    def sources(self) -> list[str]:
        return [*self.services, *self.prefill_services, *filter(None, [self.inference_pool])]


class RoutingSettings(Section):
    miss_cost: NonNegativeFloat = Tuning.miss_cost
    in_flight_cost: NonNegativeFloat = Tuning.in_flight_cost
    stall_cost: NonNegativeFloat = Tuning.stall_cost
    hash_window_tokens: PositiveInt = Tuning.hash_window_tokens
    hash_load_factor: Annotated[float, Field(ge=1)] = Tuning.hash_load_factor
    window_tokens: Annotated[int, Field(ge=64)] = 131_072

    _migrate = model_validator(mode="before")(current_routing)

    def tuning(self) -> Tuning:
        return Tuning(**self.model_dump(exclude={"window_tokens"}))


class QueueSettings(Section):
    max_requests: NonNegativeInt | None = QueueLimits.max_requests
    max_wait_s: PositiveFloat | None = QueueLimits.max_wait_s
    late_after_s: PositiveFloat = QueueLimits.late_after_s
    backlog_s: NonNegativeFloat = QueueLimits.backlog_s
    wait_for_replica_s: NonNegativeFloat = 0.0  # for a model that has none
    max_hold_s: NonNegativeFloat | None = None  # 0 turns the hold off

    def limits(self) -> QueueLimits:
        return QueueLimits(**self.model_dump(exclude={"max_hold_s"}))

    def bounds(
        self, own_hold_s: float | None, own_wait_s: float | None
    ) -> tuple[float | None, float | None]:
        """A tenant's longest hold and wait. The common bound on waiting does not cut its own hold."""
        if own_hold_s is None:
            return self.max_hold_s, own_wait_s or self.max_wait_s
        return own_hold_s, own_wait_s or (self.max_wait_s and self.max_wait_s + 2 * own_hold_s)


class HealthSettings(Section):
    interval_s: PositiveFloat = 1.0
    timeout_s: PositiveFloat = 3.0
    eject_after_failures: PositiveInt = 5
    first_ejection_s: PositiveFloat = 2.0
    longest_ejection_s: PositiveFloat = 60.0
    stalled_after_s: PositiveFloat = 30.0


class RetrySettings(Section):
    attempts: PositiveInt = 3
    budget_ratio: NonNegativeFloat = 0.2
    budget_reserve: NonNegativeInt = 100
    resume_streams: bool = True


class TimeoutSettings(Section):
    connect_s: PositiveFloat = 3.0
    first_byte_s: PositiveFloat = 3600.0
    silence_s: PositiveFloat = 300.0
    upload_s: PositiveFloat = 60.0
    startup_s: NonNegativeFloat = 15.0


class LimitSettings(Section):
    body_bytes: PositiveInt = 64 * MIB
    buffered_bytes: PositiveInt = 512 * MIB
    header_bytes: Annotated[int, Field(ge=1024)] = 16_384


class ShutdownSettings(Section):
    delay_s: NonNegativeFloat | None = None
    deadline_s: NonNegativeFloat = 120.0


class RedisTlsSettings(Section):
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None


class Settings(Section):
    replicas: Annotated[list[ReplicaSettings], BeforeValidator(as_list)] = []
    dns: Annotated[list[Annotated[str, AfterValidator(base_url)]], BeforeValidator(as_list)] = []
    prefill_dns: Annotated[
        list[Annotated[str, AfterValidator(base_url)]], BeforeValidator(as_list)
    ] = []
    kubernetes: KubernetesSettings = KubernetesSettings()
    drain: Annotated[
        list[Annotated[str, AfterValidator(_replica_name)]], BeforeValidator(as_list)
    ] = []
    upstream_api_key: SecretStr | None = None
    upstream_tls: UpstreamTlsSettings = UpstreamTlsSettings()

    host: str = "127.0.0.1"
    port: Port = 8000
    tls: TlsSettings | None = None
    admin_host: str | None = None  # the same as host
    admin_port: Port = 9000
    admin_token: SecretStr | None = None
    cors_origins: Annotated[
        list[Annotated[str, AfterValidator(_origin)]], BeforeValidator(as_list)
    ] = []
    pass_routes: Annotated[
        list[Annotated[str, AfterValidator(_passed_route)]], BeforeValidator(as_list)
    ] = []
    picker: PickerSettings = PickerSettings()
    policy: Annotated[PolicyName, BeforeValidator(_lower)] = "warm"
    decision_headers: bool = False
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower)] = (
        "info"
    )
    log_format: Literal["text", "json"] = "text"
    otlp_endpoint: str | None = None
    record_trace: Path | None = None
    usage_log: Path | None = None

    tokenizer: str | None = None
    chat_template: Path | None = None
    models: dict[str, ModelSettings] = Field(default_factory=dict)
    aliases: AliasSettings = Field(default_factory=dict)

    salt_secret: SecretStr | None = None
    previous_salt_secret: SecretStr | None = None
    tenants: list[TenantSettings] = []
    tenants_file: Path | None = None
    tenant_defaults: TenantTerms | None = None  # if set, tenants that are not listed are admitted
    ingress: IngressSettings | None = None
    oidc: OidcSettings | None = None
    canary: CanarySettings = CanarySettings()

    redis: SecretStr | None = None
    redis_password: SecretStr | None = None
    redis_tls: RedisTlsSettings = RedisTlsSettings()
    pool: Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,128}$")] = "default"

    routing: RoutingSettings = RoutingSettings()
    kv_transfer: TransferSettings = TransferSettings()
    queue: QueueSettings = QueueSettings()
    health: HealthSettings = HealthSettings()
    retries: RetrySettings = RetrySettings()
    timeouts: TimeoutSettings = TimeoutSettings()
    limits: LimitSettings = LimitSettings()
    shutdown: ShutdownSettings = ShutdownSettings()

    @property
    def may_start(self) -> bool:
        """Whether it has a source of replicas, or may wait for an edit that adds one."""
        kubernetes = self.kubernetes
        sources = self.replicas, self.dns, kubernetes.sources, kubernetes.inference_pool
        return any(sources) or self.queue.wait_for_replica_s > 0

    @property
    def has_tenants(self) -> bool:
        # An emptied list still counts: losing the last tenant must not open the door to everyone.
        return "tenants" in self.model_fields_set or bool(self.tenants_file or self.tenant_defaults)

    @model_validator(mode="before")
    @classmethod
    def _blank_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        kept = {key: value for key, value in data.items() if value is not None}
        for section in data.keys() & {"oidc", "tls"}:
            kept.setdefault(section, {})  # a section left blank must not leave the door open
        return {"tenants": [], **kept} if "tenants" in data else kept

    @field_validator("redis")
    @classmethod
    def _redis_scheme(cls, url: SecretStr) -> SecretStr:
        if url.get_secret_value().partition("://")[0] not in REDIS_SCHEMES:
            raise ValueError(f"start the URL with one of {'://, '.join(REDIS_SCHEMES)}://")
        return url

    @field_validator(
        "upstream_api_key", "salt_secret", "previous_salt_secret", "redis_password", "admin_token"
    )
    @classmethod
    def _one_line(cls, secret: SecretStr) -> SecretStr:
        # A secret made with `echo` ends in a newline that is no part of it.
        value = secret.get_secret_value().strip()
        if not value.isprintable():
            raise ValueError("it must be one line of printable characters")
        return SecretStr(value)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        problems = []
        if self.has_tenants and len(self.salt_secret or "") < MIN_SECRET_CHARS:
            problems.append(
                f"salt_secret: tenants need a secret of at least {MIN_SECRET_CHARS} characters; "
                "set WARMROUTE_SALT_SECRET to the output of `openssl rand -hex 32`"
            )
        if 0 < len(self.previous_salt_secret or "") < MIN_SECRET_CHARS:
            problems.append("previous_salt_secret: it is too short to have been a salt_secret")
        for name in ("ingress", "oidc"):
            if getattr(self, name) and not self.has_tenants:
                problems.append(
                    f"{name}: it names tenants, so list them under `tenants`, or set "
                    "`tenant_defaults: {}` to admit any"
                )
        if self.tenant_defaults and not (self.ingress or self.oidc):
            problems.append(
                "tenant_defaults: it is for tenants named by `oidc` or `ingress`; add one"
            )
        urls = [*(replica.url for replica in self.replicas), *self.dns, *self.prefill_dns]
        schemes = {url.partition(":")[0] for url in urls}
        schemes |= {self.kubernetes.scheme} if self.kubernetes.sources else set()
        if self.upstream_tls != UpstreamTlsSettings() and schemes == {"http"}:
            problems.append(
                "upstream_tls: no replica would use it; start their URLs with https://, or set "
                "kubernetes.scheme"
            )
        if self.port == self.admin_port != 0:
            problems.append("admin_port: it must differ from port")
        taken = {self.port, self.admin_port}
        for name, port in (("port", self.picker.port), ("health_port", self.picker.health_port)):
            if port and port in taken:
                problems.append(f"picker.{name}: it must differ from the router's other ports")
            taken.add(port or 0)
        if self.limits.buffered_bytes < self.limits.body_bytes:
            problems.append("limits.buffered_bytes: it must be at least limits.body_bytes")
        if problems:
            raise ValueError("\n".join(problems))
        return self
