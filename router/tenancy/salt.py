"""Derives salts and other per-tenant values from the secret. Test vectors pin every format here."""

import hmac


def _mac(secret: bytes, *fields: str) -> str:
    # Each field carries its length, so that ("ab", "c") and ("a", "bc") differ.
    encoded = [field.encode(errors="surrogatepass") for field in fields]
    message = b"".join([len(field).to_bytes(4, "big") + field for field in encoded])
    return hmac.digest(secret, message, "sha256").hex()


def derive_salt(secret: bytes, scope: str, name: str, epoch: int, user: str, client: str) -> str:
    """256 bits in hex. `name` is the tenant's or the group's; `client` is the caller's own salt."""
    return _mac(secret, "warmroute salt 1", scope, name, str(epoch), user, client)


def media_id(salt: str, uuid: str) -> str:
    return _mac(salt.encode(), "warmroute media 1", uuid)[:32]


def response_mac(secret: bytes, nonce: str, replica_tag: str, tenant: str, user: str) -> str:
    return _mac(secret, "warmroute response 1", nonce, replica_tag, tenant, user)[:32]
