"""A JSON request body. If it is changed, the values that were not touched keep their bytes."""

import json
from collections.abc import Callable
from typing import Any

import msgspec

_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode = msgspec.json.Decoder().decode

_TOO_DEEP = "The request body is nested too deeply."


class BadBody(ValueError):
    """The body cannot be served. The message is for the caller and quotes none of the body."""


class Body:
    """Reads a body as vLLM does: UTF-16, a BOM and NaN are accepted, and the last key wins."""

    __slots__ = ("_given", "_rewritten", "_values", "changed", "get", "raw")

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
        self._rewritten: set[str] = set()
        if None in values.values():
            values = {name: value for name, value in values.items() if value is not None}
        self._given = values  # those that are not null
        self.get = values.get

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def set(self, name: str, value: Any) -> None:
        self._values[name] = self._given[name] = value
        self._rewritten.add(name)
        self.changed = True

    def drop(self, name: str) -> None:
        if name in self._values:
            del self._values[name]
            self._given.pop(name, None)
            self.changed = True

    def encode(self) -> bytes:
        """UTF-8 JSON with each key once, ending in the closing brace."""
        try:
            as_sent = _split(self.raw)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            as_sent = {}
        parts: list[bytes | memoryview] = []
        for name, value in self._values.items():
            is_kept = name in as_sent and name not in self._rewritten
            written = memoryview(as_sent[name]) if is_kept else _encode(value)
            parts += (b"," if parts else b"{", _encode(name), b":", written)
        parts.append(b"}" if parts else b"{}")
        return b"".join(parts)


def _encode(value: Any) -> bytes:
    try:
        return json.dumps(value).encode()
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
        raise BadBody("The request body is not valid JSON: it is not Unicode text.") from None
    except ValueError:
        raise BadBody("The request body holds an integer with too many digits.") from None
