"""Reads the token counts in a reply of any API."""

import re
from typing import NamedTuple

_COUNT = re.compile(rb'"(\w{5,20}_tokens)": ?(\d{1,12})')
_USAGE_BYTES = 768


class Usage(NamedTuple):
    prompt: int
    cached: int | None  # None if the replica does not report it
    output: int


def read_usage(reply_end: bytes) -> Usage | None:
    """The last usage object in a reply or stream of any API. Inside a JSON string a quote is
    escaped, so generated text cannot pose as one."""
    start = reply_end.rfind(b'"usage":')
    if start < 0:
        return None
    counts = dict(reversed(_COUNT.findall(reply_end, start, start + _USAGE_BYTES)))
    prompt = counts.get(b"prompt_tokens") or counts.get(b"input_tokens")
    if prompt is None:
        return None
    output = int(counts.get(b"completion_tokens") or counts.get(b"output_tokens") or 0)
    if read := counts.get(b"cache_read_input_tokens"):
        written = int(counts.get(b"cache_creation_input_tokens", 0))
        return Usage(int(prompt) + int(read) + written, int(read), output)
    cached = counts.get(b"cached_tokens")
    return Usage(int(prompt), None if cached is None else int(cached), output)
