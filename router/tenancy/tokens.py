"""Verifies the JWTs of an OpenID Connect provider, against keys that were fetched beforehand.

PyJWT is imported late, since `cryptography` would add to every router and helper process.
"""

import asyncio
import re
import time
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, NamedTuple

from router.api.errors import ApiError
from router.config.tenants import LONGEST_TENANT, OidcSettings

if TYPE_CHECKING:
    from jwt import PyJWK

SHAPE = re.compile(r"ey[\w-]+\.[\w-]+\.[\w-]*", re.ASCII)

_REMEMBERED_TOKENS = 20_000
_EARLY_S = 60  # the provider's clock may be ahead of ours
_CAUSES = {
    "ExpiredSignatureError": "it has expired",
    "ImmatureSignatureError": "it is not valid yet",
    "InvalidAudienceError": "it is meant for another audience",
    "InvalidIssuerError": "it comes from another issuer",
}


class Identity(NamedTuple):
    tenant: str
    user: str
    expires_at: float


class SigningKeys:
    def __init__(self) -> None:
        self.settings: OidcSettings | None = None
        self.problem = ""  # why the keys could not be fetched last time
        self.wanted = asyncio.Event()  # ahead of time
        self._published: list[Any] | None = None
        self._keys: list[PyJWK] = []  # one for each algorithm that a published key may be used with
        self._verified: OrderedDict[bytes, Identity] = OrderedDict()  # by the token's digest

    @property
    def is_loading(self) -> bool:
        return self.settings is not None and not (self._keys or self.problem)

    def configure(self, settings: OidcSettings | None) -> None:
        before, self.settings = self.settings, settings
        if settings != before:
            self._verified.clear()
            self._published, self.problem = None, ""
            if not (before and settings and before.provider == settings.provider):
                self._keys = []
            self.wanted.set()

    def note_keys(self, published: list[Any]) -> None:
        """Raises `ValueError` if none of them can be used, and then keeps the old ones."""
        from jwt import PyJWK, PyJWTError

        assert self.settings
        if published != self._published:
            keys = []
            for key in published:
                is_for_signing = isinstance(key, dict) and key.get("use", "sig") == "sig"
                for algorithm in self.settings.algorithms if is_for_signing else ():
                    try:
                        if key.get("alg", algorithm) == algorithm:
                            keys.append(PyJWK(key, algorithm))
                    except (PyJWTError, ValueError, LookupError, TypeError):
                        continue  # it is of another type
            if not keys:
                raise ValueError(f"it has no key for {' or '.join(self.settings.algorithms)}")
            # A token whose key has been withdrawn must fail from now on.
            self._published, self._keys = published, keys
            self._verified.clear()
        self.problem = ""

    def note_failure(self, problem: str) -> None:
        self.problem = problem

    def verify(self, token: str, digest: bytes) -> Identity:
        """Raises `ApiError`. A signature costs as much as the rest of a request, so it is checked once."""
        if (identity := self._verified.get(digest)) is None:
            identity = self._identity_in(self._claims(token))
            if len(self._verified) >= _REMEMBERED_TOKENS:
                self._verified.popitem(last=False)
            self._verified[digest] = identity
        if time.time() >= identity.expires_at:
            raise refusal("it has expired")
        return identity

    def _claims(self, token: str) -> dict[str, Any]:
        import jwt

        settings = self.settings
        assert settings
        if not self._keys:
            message = "The router does not have the sign-in provider's keys yet."
            raise ApiError(503, "sign_in_unavailable", message)
        try:
            header = jwt.get_unverified_header(token)
            if header.get("alg") not in settings.algorithms:
                raise refusal(f"it must be signed with {' or '.join(settings.algorithms)}")
            for key in self._keys:
                if key.algorithm_name == header["alg"] and header.get("kid") in (None, key.key_id):
                    try:
                        return jwt.decode(
                            token,
                            key,
                            settings.algorithms,
                            {"require": ["exp", "iss", "aud"]},
                            audience=settings.audience,
                            issuer=settings.issuer,
                            leeway=_EARLY_S,
                        )
                    except jwt.InvalidSignatureError:
                        continue
        except jwt.MissingRequiredClaimError as error:
            raise refusal(f"it has no `{error.claim}` claim") from None
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise refusal(_CAUSES.get(type(error).__name__, "it is malformed")) from None
        self.wanted.set()  # the provider may have a new key
        raise refusal("none of the provider's keys has signed it")

    def _identity_in(self, claims: dict[str, Any]) -> Identity:
        assert self.settings
        tenant = _claim(claims, self.settings.tenant_claim)
        if not is_tenant_name(tenant):
            raise refusal(f"its `{self.settings.tenant_claim}` claim must name one tenant")
        return Identity(tenant, _claim(claims, self.settings.user_claim), int(claims["exp"]))


def is_tenant_name(name: str) -> bool:
    return 0 < len(name) <= LONGEST_TENANT and name.isprintable()


def refusal(cause: str) -> ApiError:
    return ApiError(401, "invalid_token", f"The token is refused: {cause}.")


def _claim(claims: dict[str, Any], name: str) -> str:
    """A name with dots is first tried whole, since some providers name claims by URL."""
    value: Any = claims.get(name)
    if value is None:
        value = claims
        for step in name.split("."):
            value = value.get(step) if isinstance(value, dict) else None
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    return str(value) if type(value) in (str, int) else ""
