"""Says when a request for a model with no replica can go on, for a pool that scales from zero."""

from collections import Counter
from collections.abc import Callable

from router.api.errors import ApiError
from router.decision.decision import Decision
from router.decision.parsing import UnknownModel
from router.fleet.fleet import UNLISTED_MODEL, Fleet
from router.routing.constraint import Constraint
from router.routing.queue import FairQueue


def is_listed(fleet: Fleet, unknown: UnknownModel) -> Callable[[], bool]:
    """Also true once it is clear that no replica will list the name."""
    name, is_known = unknown.name, unknown.alias or unknown.name in fleet.known_models

    def check() -> bool:
        if name in fleet.models or UNLISTED_MODEL in fleet.models:
            return True
        return bool(fleet.models) and not (name and (is_known or fleet.is_expected(name)))

    return check


def is_served(fleet: Fleet, decision: Decision, error: ApiError) -> Callable[[], bool]:
    """Also true once it is clear that the route is closed, or that waiting would not mend `error`."""
    parsed, route = decision.parsed, decision.request.route
    name = parsed.asked_model if parsed.asked_model in fleet.models else parsed.model
    proved = Constraint(name, route.path if decision.caller.space and route.read else "")

    def check() -> bool:
        # A stored response does not outlive its replica.
        if error.status != 503 or parsed.response_id or fleet.candidates(proved):
            return True
        return bool(fleet.candidates(Constraint(name))) and not fleet.may_return(proved)

    return check


def by_model(fleet: Fleet, queue: FairQueue) -> Counter[str]:
    """With a zero for each known model, so that an autoscaler's query always has an answer."""
    counts = Counter(dict.fromkeys(fleet.known_models, 0))
    for (reason, name), flows in queue.flows.items():
        if reason == "no_replica":
            is_known = name in fleet.known_models or name in fleet.models
            counts[name if is_known else UNLISTED_MODEL] += flows.total()
    return counts
