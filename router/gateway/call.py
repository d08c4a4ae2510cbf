"""One client request on its way through the router."""

from dataclasses import dataclass

from aiohttp import web

from router.gateway.intake import Intake
from router.gateway.routes import Route
from router.gateway.upload import Upload
from router.routing.queue import Job
from router.telemetry.record import Record
from router.tenancy.directory import Caller


@dataclass(slots=True)
class Call:
    request: web.BaseRequest
    record: Record
    route: Route
    caller: Caller
    upload: Upload
    intake: Intake
    job: Job
    header_lines: list[bytes]
    searching: bool = False  # any replica may hold its response id, so a 404 moves on to the next
