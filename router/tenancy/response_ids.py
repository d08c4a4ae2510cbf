"""Response ids that name their replica and prove their owner, with nothing stored."""

import hmac
import re
import secrets

from xxhash import xxh3_64_hexdigest

from router.tenancy.salt import response_mac

_ID = re.compile(r"resp_([0-9a-f]{16})([0-9a-f]{10})([0-9a-f]{32})")

Owner = tuple[str, str]  # tenant and user


def replica_tag(replica_name: str) -> str:
    return xxh3_64_hexdigest(replica_name.encode())[:10]


def mint(secret: bytes, replica_name: str, owner: Owner) -> str:
    nonce, tag = secrets.token_hex(8), replica_tag(replica_name)
    return f"resp_{nonce}{tag}{response_mac(secret, nonce, tag, *owner)}"


def holder_tag(secret: bytes, response_id: str, owner: Owner) -> str | None:
    """The tag of the replica that holds the response, if the id was minted for `owner`."""
    if parts := _ID.fullmatch(response_id):
        nonce, tag, mac = parts.groups()
        if hmac.compare_digest(mac, response_mac(secret, nonce, tag, *owner)):
            return tag
    return None
