"""Works out what a request needs of a replica, or the error that says why none will do."""

from router.api.errors import ApiError
from router.api.routes import Route
from router.decision.decision import Decision
from router.decision.request import RANK_HEADER
from router.fleet.fleet import Fleet
from router.prompt.chain import Prompt
from router.routing.constraint import Constraint
from router.routing.job import Job
from router.tenancy import response_ids
from router.tenancy.directory import Caller

_NAMES_SHOWN = 50


def job_for(fleet: Fleet, decision: Decision) -> Job:
    request, caller, parsed = decision.request, decision.caller, decision.parsed
    route, space = request.route, caller.space
    constraint = _for_model(fleet, decision, route.path if space and route.read else "")
    if gap := parsed.salt_gap:
        constraint = constraint._replace(salted_since=gap.closed_in)
        if not fleet.candidates(constraint):
            if fleet.may_return(constraint):
                raise ApiError(503, "no_replica", f"Only older replicas are up, and {gap}.")
            raise ApiError(403, "route_not_isolated", f"This is closed to tenants: {gap}.")
    if request.subset is not None:
        constraint = constraint._replace(subset=request.subset)
        if not fleet.candidates(constraint):
            raise ApiError(503, "no_replica", "No replica in the gateway's subset can serve this.")
    if parsed.response_id:
        constraint = _at_holder(fleet, constraint, caller, parsed.response_id)
    elif RANK_HEADER in request.headers and caller.may("data_parallel_rank"):
        constraint = _at_rank(fleet, constraint, request.headers[RANK_HEADER].strip())
    is_indexed = not (decision.on_unknown_name or (space and space.scope == "request"))
    is_pinned = bool(parsed.response_id)
    prompt = parsed.prompt
    if prompt.exact and prompt.inputs == 1 and fleet.is_too_long(constraint.model, prompt.tokens):
        prompt = Prompt()  # the engine will refuse it at once, so it is no load and must not wait
    job = Job(prompt, constraint, caller.flow, is_indexed, parsed.stream, is_pinned)
    job.queued_s = request.record.queue_s
    return job


def unknown_model(fleet: Fleet, caller: Caller, name: str) -> ApiError:
    if (caller.models is None or not name or name in caller.models) and fleet.is_expected(name):
        return ApiError(503, "no_replica", "No replica that serves the model is up.")
    names = [n for n in fleet.catalog.names() if caller.models is None or n in caller.models]
    served = ", ".join(names[:_NAMES_SHOWN]) + " and more" * (len(names) > _NAMES_SHOWN)
    message = f"The model `{name[:200]}` does not exist. Served here: {served or 'none'}."
    return ApiError(404, "model_not_found", message)


def not_offered(route: Route) -> ApiError:
    advice = f" Start vLLM with {route.flag}." if route.flag else ""
    return ApiError(
        404, "unknown_route", f"The model's replicas do not offer {route.path}.{advice}"
    )


def _for_model(fleet: Fleet, decision: Decision, salted_route: str) -> Constraint:
    """Some replica meets the result."""
    parsed = decision.parsed
    if decision.on_unknown_name:
        if fleet.candidates(constraint := Constraint("", salted_route)):
            return constraint
        raise unknown_model(fleet, decision.caller, parsed.asked_model)
    name = parsed.asked_model if parsed.asked_model in fleet.models else parsed.model
    # vLLM refuses a request whose prompt and longest answer do not both fit.
    tokens = parsed.prompt.tokens + max(1, parsed.max_output_tokens)
    constraint = Constraint(name, salted_route, None, "", fleet.context_for(name, tokens))
    if fleet.candidates(constraint):
        return constraint
    model = fleet.models.get(name)
    if (
        model
        and model.name != model.base
        and fleet.candidates(Constraint(model.base, salted_route))
    ):
        # The adapter's own servers are away, but the others may load it.
        decision.on_unknown_name = lambda is_served: None
        return Constraint(model.base, salted_route)
    if not parsed.prompt.exact:  # a length that we have only estimated refuses nothing
        constraint = constraint._replace(context_tokens=0)
        if fleet.candidates(constraint):
            return constraint
    raise _no_candidate(fleet, decision.request.route, constraint)


def _no_candidate(fleet: Fleet, route: Route, constraint: Constraint) -> ApiError:
    needed = constraint.context_tokens
    servers = [s for s in fleet.serving(constraint.model) if s.models.fits(needed)]
    live = [server for server in servers if server.is_usable and not server.is_drained]
    if not live:
        states = sorted({server.state for server in servers})
        cause = f"they are {' or '.join(states)}" if states else "none has been found"
        return ApiError(503, "no_replica", f"No replica can serve the request: {cause}.")
    verdicts = {server.verdicts.get(constraint.salted_route) for server in live}
    if verdicts == {"absent"}:
        return not_offered(route)
    if None in verdicts:
        message = f"The replicas have not yet shown that they honour cache_salt on {route.path}."
        return ApiError(503, "canary_pending", message)
    message = f"{route.path} is closed to tenants: the replicas do not honour cache_salt on it."
    return ApiError(403, "route_not_isolated", message)


def _at_holder(
    fleet: Fleet, constraint: Constraint, caller: Caller, response_id: str
) -> Constraint:
    """An id that the client chose names no replica, so it leaves the constraint as it is."""
    tag = caller.holder_tag(response_id)
    if tag is None and not caller.space:
        return constraint
    names = (replica.name for replica in fleet.server_of)
    holder = next((name for name in names if response_ids.replica_tag(name) == tag), None)
    if holder is None:
        # The same for another's id as for one that never was, so the answer tells nothing.
        raise ApiError(404, "unknown_response", "No response with that id was found.")
    constraint = constraint._replace(holder=holder)
    if not fleet.candidates(constraint):
        raise ApiError(503, "no_replica", "The replica that holds that response is not available.")
    return constraint


def _at_rank(fleet: Fleet, constraint: Constraint, rank: str) -> Constraint:
    ranks = {str(replica.rank or 0) for replica in fleet.candidates(constraint)}
    if rank not in ranks:
        raise ApiError(400, "unknown_rank", "No replica has that X-data-parallel-rank.")
    return constraint._replace(rank=int(rank))
