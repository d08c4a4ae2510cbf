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
_MOST_WAITING, _WAIT_S = 64, 3.0  # tokens that wait for a fetch; anyone can send one
_EARLY_S = 60  # the provider's clock may be ahead of ours
# Some providers give a number for these two claims.
_OPTIONS: Any = {"require": ["exp", "iss", "aud"], "verify_sub": False, "verify_jti": False}
_CAUSES = {
    "ExpiredSignatureError": "it has expired",
    "ImmatureSignatureError": "it is not valid yet",
    "InvalidAudienceError": "it is meant for another audience",
    "InvalidIssuerError": "it comes from another issuer",
}


class UnknownSigner(ApiError):
    """It stands only once the provider has been asked again, since the key may be a new one."""

    def __init__(self) -> None:
        message = "The token is refused: none of the provider's keys has signed it."
        super().__init__(401, "invalid_token", message)


class Identity(NamedTuple):
    tenants: tuple[str, ...]  # several, if the claim is a list of groups
    user: str
    expires_at: float


class SigningKeys:
    def __init__(self) -> None:
        self.settings: OidcSettings | None = None
        self.problem = ""  # why the keys could not be fetched last time
        self.wanted = asyncio.Event()  # ahead of time
        self._published: list[Any] | None = None
        self._has_keys = False  # the provider has given its list, which may be empty
        self._next_fetch, self._waiting = asyncio.Event(), 0
        self._keys: list[PyJWK] = []  # one for each algorithm that a published key may be used with
        self._verified: OrderedDict[bytes, Identity] = OrderedDict()  # by the token's digest

    @property
    def is_loading(self) -> bool:
        return self.settings is not None and not (self._has_keys or self.problem)

    def configure(self, settings: OidcSettings | None) -> None:
        before, self.settings = self.settings, settings
        if settings != before:
            self._verified.clear()
            self._published, self.problem = None, ""
            if not (before and settings and before.provider == settings.provider):
                self._keys, self._has_keys = [], False
            self.wanted.set()

    def note_keys(self, published: list[Any]) -> None:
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
            # A token whose key has been withdrawn must fail from now on.
            self._published, self._keys, self._has_keys = published, keys, True
            self._verified.clear()
        self.problem = ""

    @property
    def are_usable(self) -> bool:
        return bool(self._keys)

    def note_failure(self, problem: str) -> None:
        self.problem = problem

    def begin_fetch(self) -> asyncio.Event:
        """Set the result when the fetch has ended."""
        self.wanted.clear()
        ended, self._next_fetch = self._next_fetch, asyncio.Event()
        return ended

    async def fetched_again(self) -> None:
        """Waits for a fetch that begins from now on. Raises a 503 if that brings no list in time."""
        self.wanted.set()
        if self._waiting >= _MOST_WAITING:
            raise _unavailable()
        self._waiting += 1
        try:
            async with asyncio.timeout(_WAIT_S):
                await self._next_fetch.wait()
        except TimeoutError:
            raise _unavailable() from None
        finally:
            self._waiting -= 1
        if self.problem:
            raise _unavailable()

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
        if not self._has_keys:
            raise _unavailable()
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
                            _OPTIONS,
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
        raise UnknownSigner

    def _identity_in(self, claims: dict[str, Any]) -> Identity:
        assert self.settings
        tenants = tuple(filter(is_tenant_name, _claim(claims, self.settings.tenant_claim)))
        if not tenants:
            raise refusal(f"its `{self.settings.tenant_claim}` claim must name one tenant")
        users = _claim(claims, self.settings.user_claim)
        return Identity(tenants, users[0] if len(users) == 1 else "", int(claims["exp"]))


def is_tenant_name(name: str) -> bool:
    return 0 < len(name) <= LONGEST_TENANT and name.isprintable()


def refusal(cause: str) -> ApiError:
    return ApiError(401, "invalid_token", f"The token is refused: {cause}.")


def _unavailable() -> ApiError:
    message = "The router cannot check the token until it has the sign-in provider's keys."
    return ApiError(503, "sign_in_unavailable", message)


def _claim(claims: Any, name: str) -> list[str]:
    """The names in a claim: its value, or the items of a list, or the keys of a map.

    A dot leads into a nested claim, or is part of a claim's name, as in `kubernetes.io.namespace`.
    """
    if not isinstance(claims, dict):
        return []
    if (value := claims.get(name)) is not None:
        values = value if isinstance(value, list | dict) else [value]
        return [str(each) for each in values if type(each) in (str, int)]
    dots = (at for at, char in enumerate(name) if char == ".")
    nested = (_claim(claims.get(name[:at]), name[at + 1 :]) for at in dots)
    return next(filter(None, nested), [])
