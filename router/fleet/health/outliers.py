"""Which replicas to stop using for a while, and how many retries the fleet can bear."""

from router.config.settings import HealthSettings


class Outlier:
    """One replica's record. Each ejection lasts twice the last, and ends in a trial."""

    def __init__(self, rules: HealthSettings) -> None:
        self._rules = rules
        self._failures = 0
        self._ejections = 0
        self._until = 0.0

    def is_ejected(self, now: float) -> bool:
        return now < self._until

    def succeeded(self, now: float) -> None:
        if self.is_ejected(now):
            return  # an answer that was under way proves nothing about new requests
        self._failures = 0
        if now > self._until + self._rules.longest_ejection_s:
            self._ejections = 0

    def failed(self, now: float) -> bool:
        """Whether the replica now deserves ejection. After one, a single failure does."""
        self._failures += 1
        return self._failures >= self._rules.eject_after_failures and not self.is_ejected(now)

    def eject(self, now: float) -> float:
        seconds = min(
            self._rules.longest_ejection_s,
            self._rules.first_ejection_s * (1 << min(self._ejections, 20)),
        )
        self._ejections += 1
        self._until = now + seconds
        return seconds


class RetryBudget:
    """Each request earns a fraction of a retry, so retries add at most that share of load."""

    def __init__(self, ratio: float, reserve: int) -> None:
        self._ratio = ratio
        self._reserve = reserve
        self._balance = float(reserve)

    def earn(self, in_flight: int) -> None:
        # A replica that dies takes all its requests with it, so a busy fleet may save more.
        self._balance = min(self._balance + self._ratio, max(self._reserve, in_flight))

    @property
    def has_any(self) -> bool:
        return self._balance >= 1

    def spend(self) -> bool:
        if not self.has_any:
            return False
        self._balance -= 1
        return True
