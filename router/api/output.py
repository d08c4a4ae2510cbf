"""Counts the tokens in a stream's events, for a stream that ends before the engine's own count.

An event holds at least one token, and no tokenizer joins two words into one. So this errs low.
"""

import re

import msgspec

from router.api.routes import Route

_STRING = rb'("(?:[^"\\]++|\\.)++")'
_FIELD = rb'"(?:content|text|reasoning|reasoning_content|thinking|arguments|partial_json)": ?'
_IN_DELTA = re.compile(rb'"delta": ?\{[^\n]*?' + _FIELD + _STRING)
_NEW_TEXT = {
    "/v1/completions": re.compile(rb'"text": ?' + _STRING),
    # Its other events repeat the request, and the text so far.
    "/v1/responses": re.compile(rb'\.delta\r?\ndata:[^\n]*?"delta": ?' + _STRING),
}
_NEW_IDS = re.compile(rb'"token_ids": ?\[([^\]]+)')
# Scripts that have no spaces are taken four characters at a time, which few tokens exceed.
_WORD = r"[\u3000-\ufaff]{1,4}|[0-9A-Za-z_\x80-\u2fff\ufb00-\U0010ffff]+(?:'[a-z]+)?"
_SIGNS = r"[!-/:-@\[-^`{-~]"
_PIECE = re.compile(rf"\s*{_SIGNS}?(?:{_WORD})|\s*{_SIGNS}+\s*|\s+")
_decode = msgspec.json.Decoder(list[str]).decode


def output_tokens(route: Route, events: bytes, one_each: bool = False) -> int:
    """`events` must be whole. With `one_each`, an event counts once however long its text is."""
    if route.takes_ids:
        return sum(1 + ids.count(b",") for ids in _NEW_IDS.findall(events))
    texts = _NEW_TEXT.get(route.path, _IN_DELTA).findall(events)
    if one_each:
        return len(texts)
    try:
        joined = "\0".join(_decode(b"[%b]" % b",".join(texts)))
    except (msgspec.DecodeError, UnicodeDecodeError):
        return len(texts)
    return max(len(texts), len(_PIECE.findall(joined)))
