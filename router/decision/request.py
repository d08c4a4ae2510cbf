"""A request as any front end hands it over."""

from collections.abc import Awaitable, Callable, Mapping

import msgspec

from router.api.routes import Route
from router.decision.buffers import BodyBuffer
from router.routing.constraint import Subset
from router.telemetry.record import Record

RANK_HEADER = "X-data-parallel-rank"


class Request(msgspec.Struct):
    route: Route
    headers: Mapping[str, str]  # names in any case
    # Fills the buffer. It is called only once the caller is known and within its limits.
    read_body: Callable[[BodyBuffer], Awaitable[None]]
    record: Record
    client_address: str | None = None
    response_id: str = ""  # the one in the path
    # Opens the client's stream if need be, and sends it these bytes. None if the front end cannot.
    keep_alive: Callable[[bytes], Awaitable[None]] | None = None
    on_identified: Callable[[], None] | None = None
    may_be_direct: bool = False  # its connection shows no sign of a proxy
    subset: Subset | None = None
    reserved: tuple[int, int] | None = None  # the second, and the tokens of its tenant's limit

    @property
    def has_body(self) -> bool:
        return self.route.method == "POST" and not self.response_id
