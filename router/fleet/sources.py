"""Which servers may be the source of another's KV now, as a prefiller or as a prefix's holder."""

import logging
from dataclasses import dataclass, field
from typing import Literal
from weakref import WeakKeyDictionary

from router.config.settings import HealthSettings
from router.config.transfers import TransferSettings
from router.fleet.handover import pull_params
from router.fleet.health.outliers import Outlier
from router.fleet.health.pulse import Pulse
from router.fleet.server import Server
from router.routing.replica import Replica

log = logging.getLogger(__name__)

Kind = Literal["split", "pull"]
Rendering = tuple[
    int | None, ...
]  # a digest of each of a few chats' tokens, if the server gives it

# A lease has to outlast a silence of the prefiller and then one of the decoder.
_SILENT_SHARE_OF_LEASE = 0.4
_RESTS = HealthSettings(eject_after_failures=2, first_ejection_s=10.0, longest_ejection_s=300.0)


@dataclass
class _Source:
    """What is known of one life of a server."""

    life: int
    rendering: Rendering | None = None
    findings: dict[Kind, str] = field(default_factory=dict)  # empty if it passed, or else why not
    record: Outlier = field(default_factory=lambda: Outlier(_RESTS))
    # A receiver may be the one at fault, so its failures keep the source from no other.
    records: WeakKeyDictionary[Server, Outlier] = field(default_factory=WeakKeyDictionary)
    resting: tuple[Outlier, str] | None = None  # the latest rest, and its cause


class Sources:
    def __init__(self, settings: TransferSettings) -> None:
        self.silence_s = _SILENT_SHARE_OF_LEASE * settings.lease_s
        self.pulse = Pulse(self.silence_s / 4)
        self._pull_port = settings.pull_port
        self._known: WeakKeyDictionary[Server, _Source] = WeakKeyDictionary()

    def may_send(
        self, kind: Kind, source: Server, receiver: Server, is_salted: bool, now: float
    ) -> bool:
        known = self._of(source)
        # A split has no check to wait for unless there are salts to keep.
        if known.findings.get(kind, "unchecked" if is_salted or kind == "pull" else ""):
            return False
        if kind == "split" and not self.render_alike(source, receiver):
            return False
        with_receiver = known.records.get(receiver)
        if known.record.is_ejected(now) or (with_receiver and with_receiver.is_ejected(now)):
            return False
        return self.pulse.unanswered_s(source, now) < self.silence_s / 2

    def render_alike(self, one: Server, other: Server) -> bool:
        """A decoder trusts the blocks that it is given, so both must make the same tokens."""
        rendering = self._of(one).rendering
        return rendering is not None and rendering == self._of(other).rendering

    def has_rendering(self, server: Server) -> bool:
        return self._of(server).rendering is not None

    def pull_params(self, server: Server, replica: Replica) -> dict[str, object]:
        address = server.endpoint.pull_address or f"{server.url.host}:{self._pull_port}"
        numbers = sorted(server.page.engines) or [0]
        return pull_params(address, numbers[min(replica.rank or 0, len(numbers) - 1)])

    def problem(self, server: Server, now: float) -> str:
        """Why the server is not used as a source, if a person should look into it."""
        known = self._of(server)
        if known.resting and known.resting[0].is_ejected(now):
            return known.resting[1]
        return next(filter(None, known.findings.values()), "")

    def note_rendering(self, server: Server, life: int, rendering: Rendering) -> None:
        if life == server.life:
            self._of(server).rendering = rendering

    def note_finding(self, server: Server, life: int, kind: Kind, cause: str) -> None:
        findings = self._of(server).findings
        if life == server.life and findings.get(kind) != cause:
            findings[kind] = cause
            if cause:
                log.warning("replica %s is not used for %ss: %s", server.name, kind, cause)

    def note_success(self, source: Server, receiver: Server, now: float) -> None:
        known = self._of(source)
        known.record.succeeded(now)
        if with_receiver := known.records.get(receiver):
            with_receiver.succeeded(now)

    def note_failure(self, source: Server, receiver: Server | None, cause: str, now: float) -> None:
        """`receiver` is None if the source alone is to blame."""
        known = self._of(source)
        record = known.records.setdefault(receiver, Outlier(_RESTS)) if receiver else known.record
        if record.failed(now):
            known.resting = record, cause
            log.warning(
                "replica %s sends no KV%s for %.0f s: %s",
                *(
                    source.name,
                    f" to {receiver.name}" if receiver else "",
                    record.eject(now),
                    cause,
                ),
            )

    def _of(self, server: Server) -> _Source:
        known = self._known.get(server)
        if known is None or known.life != server.life:
            known = self._known[server] = _Source(server.life)
        return known
