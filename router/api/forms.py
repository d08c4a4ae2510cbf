"""A multipart form, as the audio routes take, behind the interface of a JSON body.

The form is always written again, with plain headers and a new boundary. So the replica cannot find
a field in it that the router did not, whatever tricks the client's own spelling held.
"""

import contextlib
import json
import re
import secrets
from email.parser import BytesHeaderParser
from email.utils import collapse_rfc2231_value
from typing import Any

from router.prompt.body import BadBody, Body
from router.prompt.inputs import Tick

# These are kept as values, each once. All other parts keep their bytes and their order.
_READ = frozenset(("model", "user", "stream", "stream_include_usage", "cache_salt", "vllm_xargs",
                   "stream_continuous_usage_stats"))  # fmt: skip
_FIRST_BOUNDARY = re.compile(rb"^(--[^\r\n]{1,200}?)[ \t]*\r\n", re.MULTILINE)
_UNSAFE = re.compile(r"[^\w\[\].+/-]", re.ASCII)
_MOST_PARTS, _LONGEST_HEAD = 1000, 8192
_MALFORMED = "This route takes a multipart/form-data body, and this one is {}."


class Form(Body):
    __slots__ = ("_boundary", "_parts")

    def __init__(self, raw: bytes, tick: Tick) -> None:
        super().__init__(b"{}")
        self.raw, self.changed = raw, True
        self._boundary = secrets.token_hex(16)
        self._parts: list[tuple[str, bytes | memoryview]] = []  # each one's head and content
        if (first := _FIRST_BOUNDARY.search(raw, 0, _LONGEST_HEAD)) is None:
            raise BadBody(_MALFORMED.format("not one"))
        gap, start = b"\r\n" + first[1], first.end(1)
        for _ in range(_MOST_PARTS):
            tick()
            if raw.startswith(b"--", start):
                return
            content = raw.find(b"\r\n\r\n", start, start + _LONGEST_HEAD) + 4
            if content < 4 or (end := raw.find(gap, content - 2)) < 0:
                raise BadBody(_MALFORMED.format("incomplete"))
            self._add(raw[start:content].lstrip(), memoryview(raw)[content:end])
            start = end + len(gap)
        raise BadBody(_MALFORMED.format("of too many parts"))

    @property
    def content_type(self) -> str:
        return f"multipart/form-data; boundary={self._boundary}"

    def encode(self) -> bytes:
        fields = [(_head(name), _as_text(value)) for name, value in self._values.items()]
        pieces: list[bytes | memoryview] = []
        for head, content in (*fields, *self._parts):
            pieces += (f"--{self._boundary}\r\n{head}\r\n".encode(), content, b"\r\n")
        return b"".join([*pieces, f"--{self._boundary}--\r\n".encode()])

    def _add(self, head: bytes, content: memoryview) -> None:
        headers = BytesHeaderParser().parsebytes(head)
        given = headers.get_param("name", "", header="Content-Disposition")
        name, filename = _UNSAFE.sub("_", collapse_rfc2231_value(given)), headers.get_filename()
        if name in _READ:
            self.set(name, _value(name, str(content, errors="replace")))
        elif filename is None:
            self._parts.append((_head(name), content))
        else:
            kind = headers.get_content_type() if "Content-Type" in headers else ""
            self._parts.append((_head(name, _UNSAFE.sub("_", filename), kind), content))


def _head(name: str, filename: str | None = None, kind: str = "") -> str:
    head = f'Content-Disposition: form-data; name="{name}"'
    head += "\r\n" if filename is None else f'; filename="{filename}"\r\n'
    return head + (f"Content-Type: {_UNSAFE.sub('_', kind)}\r\n" if kind else "")


def _value(name: str, text: str) -> Any:
    if name != "vllm_xargs":
        return text
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    raise BadBody("`vllm_xargs` must be JSON.")


def _as_text(value: Any) -> bytes:
    return (value if isinstance(value, str) else json.dumps(value)).encode(errors="replace")
