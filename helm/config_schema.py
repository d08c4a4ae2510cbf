"""Writes the `config` part of the chart's schema from the router's settings.

    uv run python helm/config_schema.py

The router takes more than its types say, such as "4" for a number and one item for a list. So the
schema holds only what is sure to be a mistake: unknown names, words and numbers out of range.
"""

import json
from pathlib import Path
from typing import Any

from router.config.settings import Settings

SCHEMA = Path(__file__).with_name("warmroute") / "values.schema.json"

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_NUMBER = {
    "type": ["number", "string", "null"],
    "pattern": r"^\s*[-+]?[0-9._]+([eE][-+]?\d+)?%?\s*$",
}
_OTHER_SPELLINGS = {"organisation": "organization"}

Schema = dict[str, Any]


def _loosened(schema: Schema, definitions: Schema) -> Schema:
    if reference := schema.get("$ref"):
        return _loosened(definitions[reference.rpartition("/")[2]], definitions)
    if choices := schema.get("anyOf"):
        given = [choice for choice in choices if choice.get("type") != "null"]
        return _loosened(given[0], definitions) if len(given) == 1 else {}
    if "properties" in schema:
        fields = {name: _loosened(s, definitions) for name, s in schema["properties"].items()}
        return {"additionalProperties": False, "properties": fields}
    if isinstance(values := schema.get("additionalProperties"), dict):
        each = _loosened(values, definitions)
        return {"additionalProperties": each} if each else {}
    if "items" in schema:
        each = _loosened(schema["items"], definitions)
        # One section may stand for a list of them.
        return {"items": each, **each} if "properties" in each else {}
    if words := schema.get("enum"):
        others = [_OTHER_SPELLINGS[word] for word in words if word in _OTHER_SPELLINGS]
        return {"enum": [*words, *others, None]}
    if schema.get("type") in ("integer", "number"):
        return _NUMBER | {bound: schema[bound] for bound in _BOUNDS if bound in schema}
    return {}


def current() -> str:
    """The whole schema, as it should be."""
    schema, settings = json.loads(SCHEMA.read_text()), Settings.model_json_schema()
    config = _loosened(settings, settings["$defs"])
    note = "Written by helm/config_schema.py."
    schema["properties"]["config"] = {"$comment": note, "type": "object", **config}
    return _written(schema) + "\n"


def _written(value: Any, indent: str = "") -> str:
    """JSON with each innermost object on one line, so that a new setting is a line of the diff."""
    if not isinstance(value, dict) or not any(isinstance(part, dict) for part in value.values()):
        return json.dumps(value)
    inner = indent + "  "
    lines = (f"{inner}{json.dumps(name)}: {_written(part, inner)}" for name, part in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


if __name__ == "__main__":
    SCHEMA.write_text(current())
