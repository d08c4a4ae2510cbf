"""Checks a run's numbers in the same way on the command line and in Locust's form, which keeps them."""

import argparse
import math
from collections.abc import Callable
from typing import Any

from flask import jsonify, request
from locust import events
from werkzeug.datastructures import ImmutableMultiDict

_READERS: dict[str, Callable[[str], float]] = {}


def add_number(
    parser: Any, flag: str, default: float, least: float, most: float = math.inf, help: str = ""
) -> None:
    """Locust reads its form with the type of the default, so a share's default must be a float."""
    kind = type(default)
    wanted = "a whole number" if kind is int else "a number"
    wanted += f" from {least:g} to {most:g}" if most < math.inf else f" of {least:g} or more"

    def read(text: str) -> float:
        try:
            if math.isfinite(value := kind(text)) and least <= value <= most:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"write {wanted}")

    _READERS[flag.removeprefix("--").replace("-", "_")] = read
    parser.add_argument(flag, type=read, default=default, help=help)


@events.init.add_listener
def check_the_form(web_ui: Any = None, **_: Any) -> None:
    def refuse_bad_numbers() -> Any:
        for name in _READERS.keys() & request.form.keys():
            try:
                _READERS[name](request.form[name])
            except argparse.ArgumentTypeError as error:
                message = f"{name.replace('_', ' ').title()}: {error}"
                return jsonify(success=False, message=message, host=web_ui.environment.host)
        return None

    if web_ui:
        web_ui.app.before_request(refuse_bad_numbers)


@events.init.add_listener
def keep_the_form(environment: Any, web_ui: Any = None, **_: Any) -> None:
    """Locust fills its form from the command line, so a reload would undo what was set in it."""
    if not web_ui:
        return
    update = web_ui.update_template_args

    def show_those_in_force() -> None:
        update()
        for name, option in web_ui.template_args["extra_options"].items():
            value = getattr(environment.parsed_options, name)
            option["default_value"] = "" if option["is_secret"] else value

    def keep_the_keys() -> None:
        """The page never gets the keys, so an empty field leaves them as they are."""
        if request.form.get("api_keys") == "":
            fields = request.form.items(multi=True)
            request.form = ImmutableMultiDict([pair for pair in fields if pair[0] != "api_keys"])

    web_ui.update_template_args = show_those_in_force
    show_those_in_force()
    web_ui.app.before_request(keep_the_keys)
