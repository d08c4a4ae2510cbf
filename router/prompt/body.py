"""A JSON request body, split at its top level so that untouched values keep their bytes."""

import json
from typing import Any

import msgspec

_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode = msgspec.json.Decoder().decode

_TOO_DEEP = "The request body is nested too deeply."


class BadBody(ValueError):
    """The body cannot be served. The message is for the caller and quotes none of the body."""


class Body:
    """Reads a body as vLLM does: UTF-16, a BOM and NaN are accepted, and the last key wins."""

    __slots__ = ("_fields", "_values", "changed", "raw")

    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        self.changed = False
        self._values: dict[str, Any] = {}
        self._fields: dict[str, msgspec.Raw]
        try:
            self._fields = _split(raw)
        except RecursionError:
            raise BadBody(_TOO_DEEP) from None
        except (msgspec.MsgspecError, ValueError):
            values = _parse_leniently(raw)
            if not isinstance(values, dict):
                raise BadBody("The request body must be a JSON object.") from None
            self._values = values
            self._fields = {name: _encode(value) for name, value in values.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def get(self, name: str, default: Any = None) -> Any:
        """The field's value, or `default` if it is absent or null."""
        if name not in self._fields:
            return default
        if name not in self._values:
            try:
                self._values[name] = _decode(self._fields[name])
            except (msgspec.MsgspecError, ValueError, RecursionError):
                self._values[name] = _parse_leniently(bytes(self._fields[name]))
        value = self._values[name]
        return default if value is None else value

    def set(self, name: str, value: Any) -> None:
        self._fields[name] = _encode(value)
        self._values[name] = value
        self.changed = True

    def drop(self, name: str) -> None:
        if self._fields.pop(name, None) is not None:
            self.changed = True

    def encode(self) -> bytes:
        """UTF-8 JSON with each key once, ending in the closing brace."""
        parts: list[bytes | memoryview] = []
        for name, value in self._fields.items():
            parts += (b"," if parts else b"{", json.dumps(name).encode(), b":", memoryview(value))
        parts.append(b"}" if parts else b"{}")
        return b"".join(parts)


def _encode(value: Any) -> msgspec.Raw:
    try:
        return msgspec.Raw(json.dumps(value).encode())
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
