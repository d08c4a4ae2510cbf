"""Who may read tenants and requests on the admin port."""

import hmac
from collections.abc import Mapping
from ipaddress import ip_address

from aiohttp import web
from yarl import URL

from router.tenancy.roster import key_digest


def refusal_for(token: str, headers: Mapping[str, str], peer: str | None) -> web.Response | None:
    if token:
        scheme, _, given = headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(key_digest(given), key_digest(token)):
            return None
        message = "Send the router's admin_token as `Authorization: Bearer`.\n"
        return web.Response(status=401, text=message, headers={"WWW-Authenticate": "Bearer"})
    if _is_local(headers, peer):
        return None
    message = "This router has no admin_token, so it shows this only to localhost.\n"
    return web.Response(status=403, text=message)


def _is_local(headers: Mapping[str, str], peer: str | None) -> bool:
    """A proxy on this machine calls from loopback too, and so does a web page whose name has been
    pointed there. The first says whom it calls for, and the second gives its own name as the host."""
    if "Forwarded" in headers or "X-Forwarded-For" in headers:
        return False
    try:
        address = ip_address(peer or "")
        if (host := URL(f"//{headers.get('Host', 'localhost')}").host) != "localhost":
            ip_address(host or "")
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
