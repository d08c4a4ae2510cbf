"""Who may call, by the config that is in force."""

from collections.abc import Mapping

from router.api.aliases import Aliases
from router.tenancy.directory import ANYONE, Caller, Directory
from router.tenancy.tokens import SigningKeys
from router.tenancy.watcher import Snapshot


class Tenants:
    """Every router has one, since the first tenants may be added while it runs."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._is_logged = snapshot.settings.usage_log is not None
        self.signing_keys = SigningKeys()
        self.update(snapshot)

    @property
    def have_rates(self) -> bool:
        return self.directory is not None and self.directory.has_rates

    def identify(self, headers: Mapping[str, str], peer: str | None) -> Caller | None:
        if self.directory:
            return self.directory.identify(headers, peer)
        return None if self.are_configured else self._anyone

    def update(self, snapshot: Snapshot) -> None:
        self.are_configured = snapshot.asks_for_keys  # so callers need a credential
        if snapshot.problem:
            return
        settings, roster = snapshot.settings, snapshot.roster
        self.aliases = aliases = Aliases.of(settings.aliases)
        self.directory = Directory(roster, aliases, self.signing_keys) if roster else None
        self.signing_keys.configure(settings.oidc)
        is_plain = not (aliases or self._is_logged)
        self._anyone = ANYONE if is_plain else Caller(is_metered=self._is_logged, aliases=aliases)
