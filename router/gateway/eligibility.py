"""Which replicas may take a request, or the error that says why none may."""

from router.fleet.fleet import Fleet
from router.gateway.errors import ApiError
from router.gateway.intake import Intake
from router.gateway.routes import Route
from router.routing.queue import Pool
from router.tenancy import response_ids
from router.tenancy.directory import Caller


def pool_for(fleet: Fleet, route: Route, caller: Caller, intake: Intake) -> Pool:
    checked = route.path if caller.space and route.read else ""
    pool = fleet.pool(intake.model, checked)
    if pool.replicas:
        return pool
    live = [s for s in fleet.serving(intake.model) if s.state in ("up", "ejected")]
    if not live:
        states = sorted({server.state for server in fleet.serving(intake.model)})
        cause = f"they are {' or '.join(states)}" if states else "none has been found"
        raise ApiError(503, "no_replica", f"No replica can serve the request: {cause}.")
    verdicts = {server.verdicts.get(checked) for server in live}
    if verdicts == {"absent"}:
        raise ApiError(404, "unknown_route", f"The model's replicas do not offer {route.path}.")
    if None in verdicts:
        message = f"The replicas have not yet shown that they honour cache_salt on {route.path}."
        raise ApiError(503, "canary_pending", message)
    message = f"{route.path} is closed to tenants: the replicas do not honour cache_salt on it."
    raise ApiError(403, "route_not_isolated", message)


def holder_of(fleet: Fleet, pool: Pool, caller: Caller, response_id: str) -> Pool | None:
    """The replica that holds a stored response; None if any might, as the client chose the id."""
    tag = response_ids.holder_tag(caller.secret, response_id, caller.owner)
    if tag is None and not caller.space:
        return None
    holders = [r for r in fleet.seats if tag and response_ids.replica_tag(r.name) == tag]
    if not holders:
        # The same for another's id as for one that never was, so the answer tells nothing.
        raise ApiError(404, "unknown_response", "No response with that id was found.")
    if holders[0] not in pool.replicas:
        raise ApiError(503, "no_replica", "The replica that holds that response is not available.")
    return Pool(holders)


def at_rank(fleet: Fleet, pool: Pool, rank: str) -> Pool:
    replicas = [r for r in pool.replicas if str(fleet.seats[r].rank or 0) == rank.strip()]
    if not replicas:
        raise ApiError(400, "unknown_rank", "No replica has that X-data-parallel-rank.")
    return Pool(replicas)


def unknown_model(fleet: Fleet, caller: Caller, name: str) -> ApiError:
    if (caller.models is None or not name or name in caller.models) and fleet.is_expected(name):
        return ApiError(503, "no_replica", "No replica that serves the model is up.")
    served = ", ".join(m for m in fleet.models if caller.models is None or m in caller.models)
    message = f"The model `{name[:200]}` does not exist. Served here: {served or 'none'}."
    return ApiError(404, "model_not_found", message)
