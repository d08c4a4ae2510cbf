"""A JSON request body. If it is changed, the values that were not touched keep their bytes."""

import copy
import json
from collections.abc import Callable, ItemsView
from json.encoder import encode_basestring_ascii
from typing import Any

import msgspec

_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode = msgspec.json.Decoder().decode
_join = msgspec.json.Encoder().encode

_NOT_TEXT = (
    "The request body is not valid JSON: it is not Unicode text. If it is compressed, "
    "its Content-Encoding must be one of gzip, deflate, br and zstd."
)
_TOO_DEEP = "The request body is nested too deeply."


class BadBody(ValueError):
    """The body cannot be served. The message is for the caller and quotes none of the body."""


class Body:
    """Reads a body as vLLM does: UTF-16, a BOM and NaN are accepted, and the last key wins."""

    __slots__ = ("_changed", "_given", "_values", "changed", "get", "raw")

    get: Callable[..., Any]  # a field's value, or the default if it is absent or null

    def __init__(self, raw: bytes) -> None:
        try:
            values = _decode(raw)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            values = _parse_leniently(raw)
        if not isinstance(values, dict):
            raise BadBody("The request body must be a JSON object.")
        self.raw, self.changed = raw, False
        self._values: dict[str, Any] = values
        self._changed: list[str] = []
        if None in values.values():
            values = {name: value for name, value in values.items() if value is not None}
        self._given = values  # those that are not null
        self.get = values.get

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def items(self) -> ItemsView[str, Any]:
        """Those that are not null."""
        return self._given.items()

    def among(self, names: frozenset[str]) -> frozenset[str]:
        """Those of the names that it has."""
        return names.intersection(self._values)

    def set(self, name: str, value: Any) -> None:
        self._values[name] = self._given[name] = value
        self._changed.append(name)
        self.changed = True

    def drop(self, name: str) -> None:
        if name in self._values:
            del self._values[name]
            self._given.pop(name, None)
            self._changed.append(name)
            self.changed = True

    def with_field(self, name: str, value: Any) -> "Body":
        """A copy, for reading only."""
        other = copy.copy(self)
        other._given = self._given | {name: value}
        other.get = other._given.get
        return other

    def encode(self) -> bytes:
        """UTF-8 JSON with each key once, ending in the closing brace."""
        try:
            as_sent = _split(self.raw)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            return encode_leniently(self._values)
        for name in self._changed:
            if name in self._values:
                as_sent[name] = msgspec.Raw(_encode(self._values[name]))
            else:
                as_sent.pop(name, None)
        return _join(as_sent)


def _encode(value: Any) -> bytes:
    return (
        encode_basestring_ascii(value).encode() if type(value) is str else encode_leniently(value)
    )


def encode_leniently(value: Any) -> bytes:
    try:
        return json.dumps(value, separators=(",", ":")).encode()
    except RecursionError:
        raise BadBody(_TOO_DEEP) from None


def _parse_leniently(raw: bytes) -> Any:
    try:
        return json.loads(raw)
    except RecursionError:
        raise BadBody(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise BadBody(f"The request body is not valid JSON: {error}.") from None
    except UnicodeDecodeError:
        raise BadBody(_NOT_TEXT) from None
    except ValueError:
        raise BadBody("The request body holds an integer with too many digits.") from None
