"""Discovery by DNS: every address of a name is a server."""

import asyncio
import logging
import socket

from yarl import URL

from router.fleet.fleet import Fleet
from router.fleet.server import Endpoint, endpoint_name
from router.routing.splitting import Role

log = logging.getLogger(__name__)

INTERVAL_S = 2.0


async def follow_dns(url_text: str, fleet: Fleet, role: Role = "both") -> None:
    """Keeps the last addresses while the name does not resolve; health checks judge those."""
    url, failing = URL(url_text), False
    loop = asyncio.get_running_loop()
    while True:
        try:
            found = await loop.getaddrinfo(url.host, url.port, type=socket.SOCK_STREAM)
        except OSError as error:
            if not failing:
                log.warning("%s does not resolve (%s); keeping its last addresses", url.host, error)
            failing = True
        else:
            failing = False
            # A dual-stack server has an address in each family, and must count once.
            family = min(entry[0] for entry in found)
            hosts = sorted({str(entry[4][0]) for entry in found if entry[0] == family})
            urls = [str(url.with_host(host)).rstrip("/") for host in hosts]
            fleet.set_endpoints(url_text, [Endpoint(endpoint_name(u), u, role=role) for u in urls])
        await asyncio.sleep(INTERVAL_S)
