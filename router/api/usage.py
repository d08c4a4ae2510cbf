"""Asks for the token counts of a stream, reads them in a reply of any API, and removes them."""

import math
import re
from typing import NamedTuple

from router.api.forms import Form
from router.prompt.body import Body

USAGE_MARK = b'"prompt_tokens"'  # in each event of a chat or completions stream that has usage
USAGE_BYTES = 2048
USAGE_HEADER = "metadata"  # holds it, for embeddings that come as bytes

_COUNT = re.compile(rb'"([a-z_]{12,27}+)": ?(\d{1,12})')
# A transcription has the first, and the verbose form of either audio route the second.
_SECONDS = re.compile(rb'(?:"usage": ?\{[^{}]{0,64}"seconds"|"duration"): ?"?(\d{1,9}(?:\.\d+)?)')
_NO_CHOICES = re.compile(rb'"choices": ?\[\]')
_TRUE_WORDS = ("1", "on", "t", "true", "y", "yes")


class Usage(NamedTuple):
    prompt: int
    cached: int | None  # None if the replica does not report it
    output: int


def is_true(value: object) -> bool:
    """As vLLM reads a boolean field."""
    return value == 1 or (isinstance(value, str) and value.lower() in _TRUE_WORDS)


def ask_for_usage(body: Body) -> bool:
    """Makes a stream end with its usage. True if the client had not asked."""
    if isinstance(body, Form):
        if is_true(body.get("stream_include_usage")):
            return False
        body.set("stream_include_usage", True)
        body.drop("stream_continuous_usage_stats")
        return True
    options = body.get("stream_options", {})
    if not isinstance(options, dict) or is_true(options.get("include_usage")):
        return False
    # It does nothing by itself, but beside `include_usage` it would put usage in every event.
    options.pop("continuous_usage_stats", None)
    body.set("stream_options", options | {"include_usage": True})
    return True


def without_usage_events(events: bytes) -> tuple[bytes, bool]:
    """Drops events that hold only usage. Also says if the replica puts usage beside its tokens,
    which it does for every client under --enable-force-include-usage; then nothing is dropped."""
    gap = b"\r\n\r\n" if events.find(b"\r") >= 0 else b"\n\n"
    kept = []
    for event in events.split(gap):
        if event.find(USAGE_MARK) < 0 or event.find(b'"usage":') < 0:
            kept.append(event)
        elif not _NO_CHOICES.search(event):
            return events, True
    return gap.join(kept), False


def usage_start(reply_end: bytes) -> int:
    """-1 if there is none. /v2/embed has a name of its own for it."""
    start = reply_end.rfind(b'"usage":')
    return start if start >= 0 else reply_end.rfind(b'"billed_units":')


def read_audio_seconds(reply: bytes) -> int:
    found = _SECONDS.search(reply)
    return math.ceil(float(found[1])) if found else 0


def read_usage(reply_end: bytes) -> Usage | None:
    """The last usage object in a reply or stream of any API. Inside a JSON string a quote is
    escaped, so generated text cannot pose as one."""
    start = usage_start(reply_end)
    if start < 0 or b"null" in reply_end[start + 8 : start + 13]:
        return None
    counts = dict(reversed(_COUNT.findall(reply_end, start, start + USAGE_BYTES)))
    prompt = counts.get(b"prompt_tokens") or counts.get(b"input_tokens")
    output = int(counts.get(b"completion_tokens") or counts.get(b"output_tokens") or 0)
    if prompt is None:  # older versions give a rerank only its total
        total = counts.get(b"total_tokens")
        return Usage(int(total) - output, None, output) if total else None
    if b"image_tokens" in counts and reply_end.startswith(b'"billed_units"', start):
        return Usage(int(prompt) + int(counts[b"image_tokens"]), None, output)
    if read := counts.get(b"cache_read_input_tokens"):
        written = int(counts.get(b"cache_creation_input_tokens", 0))
        return Usage(int(prompt) + int(read) + written, int(read), output)
    cached = counts.get(b"cached_tokens")
    return Usage(int(prompt), None if cached is None else int(cached), output)
