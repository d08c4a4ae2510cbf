"""The phases that need the parsed body: resolve the model, seal and fingerprint.

They use only their arguments, so any process can run them.
"""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from router.api.aliases import Aliases, opening_of
from router.api.errors import ApiError
from router.api.forms import Form
from router.api.routes import RESPONSES, Route
from router.api.usage import ask_for_usage, is_true
from router.decision.legs import Legs, open_for_legs
from router.fleet.checks.salt_versions import Gap, gap_for_request
from router.fleet.fleet import UNLISTED_MODEL
from router.prompt.body import BadBody, Body
from router.prompt.chain import Prompt, digest
from router.prompt.fingerprint import Fallback, Fingerprinter, Model, by_size
from router.prompt.inputs import OutOfTime, Tick, unlimited
from router.prompt.loose import read_loosely
from router.tenancy.directory import LONGEST_NAME, Caller
from router.tenancy.sealing import seal, user_in

_AUDIO_BYTES_PER_TOKEN = 1280  # for 16-bit speech at 16 kHz, and 25 tokens a second
_ANY_MODEL = Model("", "")


class UnknownModel(Exception):
    def __init__(self, name: str, alias: str, is_stream: bool) -> None:
        """`name` is the one that was asked for, or else the model that `alias` leads to."""
        super().__init__(name, alias, is_stream)
        self.name, self.alias, self.is_stream = name, alias, is_stream


class FollowsResponse(Exception):
    """Carries the id of a stored response, whose replica decides the side of a split."""


class ParsedBody(msgspec.Struct):
    model: str  # its first name, which is safe as a label
    prompt: Prompt
    fallback: Fallback | None = None
    stream: bool = False
    asked_model: str = ""  # the name in the body, which may be any text
    max_output_tokens: int = 0
    choices: int = 1  # answers to each prompt
    echoes: bool = False  # its answer repeats the prompt
    in_background: bool = False  # the replica goes on with it whatever the client does
    given_id: str = ""  # the id that the client chose for its response
    passed_tokens: int = 0  # for a route that may or may not run the model
    alias: str = ""  # as the config names it
    salt: bytes = b""  # set if the router made it, and so must keep it secret
    salt_gap: Gap | None = None  # set if older vLLM versions would drop that salt
    response_id: str = ""  # the stored response that the request refers to
    compared_id: str | None = None  # set if the caller asks why it missed that request's prompt
    needs_id: bool = False  # the body lacks its closing brace, to take a `request_id`
    legs: Legs | None = None  # if set, the body lacks that brace and these fields
    is_opaque: bool = False  # it is no JSON, and goes on as it came
    body: bytes | None = None  # None if the client's own bytes go on
    content_type: str = ""  # of the body that goes on, if that is not JSON
    hides_usage: bool = False  # the router has asked for the stream's usage, and the client has not
    user: str = ""  # as the body names it; read only if the caller is metered
    on_usage: Callable[[int], None] | None = (
        None  # takes the engine's count, if ours is an estimate
    )


def parse_body(
    raw: bytes,
    route: Route,
    caller: Caller,
    models: Mapping[str, Model],
    fingerprint: Fingerprinter,
    tick: Tick,
    last_chance: bool = False,
) -> ParsedBody:
    """Raises `OutOfTime` if the tick does, except on the last chance, which settles for bytes."""
    try:
        if route.takes_form:
            body: Body = Form(raw, unlimited if last_chance else tick)
        elif route.is_passed and _is_opaque(raw, caller):
            return ParsedBody("", Prompt(), is_opaque=True)
        else:
            body = Body(raw)
        aliased = caller.aliases and _follow_alias(
            body, caller, caller.aliases, models, unlimited if last_chance else tick
        )
        if route.is_passed and caller.models is None and not body.get("model"):
            aliased = "", _ANY_MODEL
        alias, model = aliased or ("", _resolve_model(body, caller, models))
        parsed = _parse(body, route, caller, model, fingerprint, tick, last_chance)
        parsed.alias = alias
        return parsed
    except BadBody as error:
        raise ApiError(400, "bad_body", str(error)) from None


def _parse(
    body: Body,
    route: Route,
    caller: Caller,
    model: Model,
    fingerprint: Fingerprinter,
    tick: Tick,
    last_chance: bool,
) -> ParsedBody:
    stream, space = body.get("stream", False), caller.space
    parsed = ParsedBody(model.name, Prompt(), stream=stream is not False and is_true(stream))
    if caller.is_metered:
        parsed.user = user_in(body)[:LONGEST_NAME]
        if route.is_passed:
            parsed.passed_tokens = _passed_tokens(body, model, fingerprint, tick, last_chance)
        if parsed.stream and route.usage_on_request:
            parsed.hides_usage = ask_for_usage(body)
    parsed.asked_model = body.get("model", "")
    sampling: Body | dict[str, Any] = body
    if route.takes_ids and type(given := body.get("sampling_params")) is dict:
        sampling = given
    for field in route.answer_limits:
        if limit := sampling.get(field):
            parsed.max_output_tokens = _as_count(limit)
            break
    if route.takes_n:
        parsed.choices = max(1, _as_count(sampling.get("n", 1)))
        parsed.echoes = is_true(body.get("echo"))
    if space:
        own_salt = body.get("cache_salt")
        salt = seal(body, space, unlimited if last_chance else tick, route.read is not None)
        if route.echoes_salt:
            body.set("cache_salt", own_salt)
        parsed.salt, parsed.salt_gap = salt.encode(), gap_for_request(route.path, body)
    else:
        salt = str(body.get("cache_salt", ""))
    if route.api != "openai" and route.read:
        parsed.compared_id = _compared_id(body)
    if route.path == RESPONSES.path:
        previous = body.get("previous_response_id", "")
        if not isinstance(previous, str):
            raise BadBody("`previous_response_id` must be a string.")
        parsed.response_id = previous
        if space:
            body.drop("request_id")
        parsed.needs_id = "request_id" not in body
        if is_true(body.get("background")):
            parsed.in_background, parsed.given_id = True, str(body.get("request_id", ""))
    if isinstance(body, Form):
        parsed.prompt.tokens = parsed.prompt.guessed = 1 + len(body.raw) // _AUDIO_BYTES_PER_TOKEN
        parsed.content_type = body.content_type
    elif route.read:
        try:
            parsed.prompt, parsed.fallback = _read_prompt(
                body, route, model, salt, fingerprint, tick
            )
        except OutOfTime:
            if not last_chance:
                raise
            parsed.prompt, parsed.fallback = _by_bytes(body, route, model, salt, fingerprint)
    if model.transfers_by != "client":  # last, since it takes fields out of the body
        keeps = bool(space) or model.transfers_by == "either"  # sealing has judged a tenant's
        parsed.legs = open_for_legs(body, route.path, keeps, unlimited if last_chance else tick)
    if parsed.needs_id or parsed.legs:
        opened = body.encode()[:-1]
        parsed.body = opened if opened == b"{" else opened + b","
    elif body.changed:
        parsed.body = body.encode()
    return parsed


def _compared_id(body: Body) -> str | None:
    """Empty on the first turn of a caller that uses the Messages API's diagnostics."""
    if type(asked := body.get("diagnostics")) is dict:
        return str(asked.get("previous_message_id") or "")
    options = body.get("prompt_cache_options")
    compared = options.get("comparison_response_id") if type(options) is dict else None
    return str(compared) if compared else None


def _is_opaque(raw: bytes, caller: Caller) -> bool:
    """A tenant's body never is, since it could not be sealed."""
    if not raw or caller.space:
        return not raw
    try:
        Body(raw)
    except BadBody:
        return True
    return False


def _as_count(value: object) -> int:
    """As vLLM reads a whole number, which may be written "64" or 64.0. 0 if it would refuse it."""
    try:
        return min(max(0, int(float(value))), 1 << 31)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return 0


def _read_prompt(
    body: Body, route: Route, model: Model, salt: str, fingerprint: Fingerprinter, tick: Tick
) -> tuple[Prompt, Fallback | None]:
    assert route.read
    if route.is_matched:
        return fingerprint(route.read, body, model, salt, tick)
    return fingerprint.count(route.read, body, model, tick), None


def _passed_tokens(
    body: Body, model: Model, fingerprint: Fingerprinter, tick: Tick, last_chance: bool
) -> int:
    try:
        return fingerprint.count(read_loosely, body, model, tick).counted
    except OutOfTime:
        if not last_chance:
            raise
        return 0


def _by_bytes(
    body: Body, route: Route, model: Model, salt: str, fingerprint: Fingerprinter
) -> tuple[Prompt, Fallback]:
    if len(body.raw) > 8 << 20:
        return by_size(body), "too_slow"
    untokenized = Model(model.name, model.base)
    return _read_prompt(body, route, untokenized, salt, fingerprint, unlimited)[0], "too_slow"


def _follow_alias(
    body: Body, caller: Caller, aliases: Aliases, models: Mapping[str, Model], tick: Tick
) -> tuple[str, Model] | None:
    """Puts the model's name in the body. None if the name there is no alias for this caller."""
    name, allowed = body.get("model"), caller.models
    if not (name and isinstance(name, str)):
        return None
    alias = aliases.find(name, name in models and (allowed is None or name in allowed))
    if alias is None or not (sides := alias.sides_for(name, allowed)):
        return None
    if len(sides) == 1:
        (side,) = sides
    elif aliases.holder_models is None and isinstance(
        previous := body.get("previous_response_id"), str
    ):
        raise FollowsResponse(previous)
    elif aliases.session:
        side = aliases.draw(sides, digest(caller.tenant, aliases.session))
    else:
        names = caller.user or user_in(body), str(body.get("prompt_cache_key"))
        side = aliases.draw(sides, digest(caller.tenant, *names, str(opening_of(body, tick))))
    if (model := models.get(side) or models.get(UNLISTED_MODEL)) is None:
        raise UnknownModel(side, alias.name, is_true(body.get("stream")))
    if side != name:
        body.set("model", side)
    return alias.name, model


def _resolve_model(body: Body, caller: Caller, models: Mapping[str, Model]) -> Model:
    name, allowed = body.get("model", ""), caller.models
    if not isinstance(name, str):
        raise BadBody("`model` must be a string.")
    if name:
        model = models.get(name) or models.get(UNLISTED_MODEL)
        if model is None or (allowed is not None and name not in allowed):
            raise UnknownModel(name, "", is_true(body.get("stream")))
        return model
    # vLLM serves its own model to a request that names none.
    bases = [m for n, m in models.items() if m.name == m.base and (allowed is None or n in allowed)]
    if not bases:
        raise UnknownModel("", "", is_true(body.get("stream")))
    if len({m.name for m in bases} - {UNLISTED_MODEL}) > 1:
        raise BadBody("Several models are served here, so `model` is required.")
    return bases[0]
