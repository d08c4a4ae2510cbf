"""Says whether the router should be sent traffic."""

import math
import time
from dataclasses import dataclass

from router.config.settings import Settings
from router.fleet.checks.transfer_canary import TransferCanary
from router.fleet.fleet import Fleet
from router.fleet.server import Server
from router.fleet.tokenizers.loader import TokenizerLoader
from router.hints.limits import LimitSharing
from router.hints.sharing import Sharing
from router.tenancy.tenants import Tenants


@dataclass
class Readiness:
    """A router needs a replica. At start-up it also waits, for a while, for what makes it better."""

    settings: Settings
    fleet: Fleet
    tenants: Tenants
    tokenizers: TokenizerLoader
    transfer_canary: TransferCanary
    sharing: Sharing | None
    limit_sharing: LimitSharing | None
    is_draining: bool = False
    _patient_until: float = math.inf

    def why_not(self) -> str:
        """Empty if it is ready."""
        if self.is_draining:
            return "shutting down"
        # A router that holds requests for a replica to start must go on getting them.
        if not self.settings.queue.wait_for_replica_s and (cause := self._why_no_replica()):
            return cause
        now = time.monotonic()
        self._patient_until = min(self._patient_until, now + self.settings.timeouts.startup_s)
        if now < self._patient_until and (cause := self._still_starting()):
            return cause
        self._patient_until = 0.0
        return ""

    def _why_no_replica(self) -> str:
        live = [s for s in self.fleet.servers.values() if s.is_usable and not s.is_drained]
        if not live:
            return "no replica is up"
        must_prove = self.tenants.are_configured and not self.settings.canary.trust_routes
        if must_prove and not any("isolated" in server.verdicts.values() for server in live):
            return "no replica has shown that it honours the salt"
        return ""

    def _still_starting(self) -> str:
        if any(map(self._is_unchecked, self.fleet.servers.values())):
            return "checking the replicas"
        if not self.tokenizers.has_tried_all:
            return "loading a tokenizer"
        if self.sharing and self.sharing.is_up is not False and not self.sharing.has_loaded:
            return "loading hints from Redis"
        if self.tenants.signing_keys.is_loading:
            return "loading the sign-in provider's keys"
        if self.limit_sharing and self.limit_sharing.is_loading:
            return "loading tenants' use from Redis"
        return ""

    def _is_unchecked(self, server: Server) -> bool:
        if server.health == "unknown" or self.transfer_canary.awaits(server):
            return True
        return self.tenants.are_configured and server.state == "up" and not server.canary_has_run
