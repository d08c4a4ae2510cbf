"""A model's tokenizer and templates: from an input to token ids, and from text to a chain."""

import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy
import tokenizers
from xxhash import xxh3_64_intdigest

from router.prompt.chain import STRIDE, TOKEN_BYTES, WIDTH, extend, pack, short_chain
from router.prompt.inputs import Chat, Input, Tick, unlimited
from router.prompt.template import ChatTemplate

PIECE_BYTES = 4096
REMEMBERED_PIECES = 32_768  # 128 MiB of text, in about 20 MB

# Text is cut before a space that stands between two letters.
_CUT = re.compile(rb"[a-z] [a-z]")
_CUT_SEARCH_BYTES = 256
_SPANS_A_CUT = re.compile("[a-z][ Ġ▁]")
_WORST_S_PER_BYTE = 2e-7  # measured on text with no spaces, which also has nowhere to cut
_LONGEST_MEAN_TOKEN_BYTES = 8


class NoTemplate(LookupError):
    """The model's files hold no chat template."""


@dataclass(frozen=True)
class TokenizerSpec:
    """Where a tokenizer is and how its prompts are rendered. Equal schemes give equal chains."""

    scheme: str
    path: str
    templates: dict[str, str] = field(compare=False)  # "default", and perhaps "tool_use"
    variables: dict[str, Any] = field(compare=False)


class Encoder:
    def __init__(self, spec: TokenizerSpec, now: Callable[[], datetime] = datetime.now) -> None:
        tokenizers.set_max_threads(1)
        definition = tokenizers.Tokenizer.from_file(spec.path)
        definition.padding = definition.truncation = None
        self.tokenizer = definition.compile()
        self._templates = {
            name: ChatTemplate(source, spec.variables, now)
            for name, source in spec.templates.items()
        }
        self._before, self._after = self._special_tokens()
        self._can_cut = not any(
            _SPANS_A_CUT.search(self.tokenizer.id_to_token(token_id) or "")
            for token_id in range(self.tokenizer.get_vocab_size())
        )
        # Keyed by all the text so far and by the root, so one salt's speed says nothing of another.
        self._pieces: OrderedDict[int, tuple[bytes, int, bytes]] = OrderedDict()

    def render(self, chat: Chat, tick: Tick = unlimited) -> str:
        template = self._templates.get("tool_use") if chat.tools is not None else None
        template = template or self._templates.get("default")
        if template is None:
            raise NoTemplate
        return template.render(chat, tick)

    def token_ids(self, source: Input, tick: Tick = unlimited) -> list[int]:
        """The ids that reach the engine."""
        content = source.content
        if isinstance(content, Chat):
            content = self.render(content, tick)
        if isinstance(content, str):
            tick(len(content) * _WORST_S_PER_BYTE)
            content = self._ids(content.encode(errors="replace"))
            if source.add_special_tokens:
                content = self._before + content + self._after
        return content[-source.keep_last :] if source.keep_last else content[: source.keep_first]

    def chain(
        self, root: int, text: bytes, special_tokens: bool, window: int, tick: Tick
    ) -> tuple[bytes, int]:
        """The chain and token count of `text`, tokenizing only the pieces not seen before."""
        size = len(text)
        limit = min(size, window * _LONGEST_MEAN_TOKEN_BYTES)
        view, pieces = memoryview(text), self._pieces
        runs: list[bytes] = []
        last, key = root, root ^ special_tokens
        rest = pack(self._before) if special_tokens else b""
        start = end = strides = 0
        while start < limit and strides * STRIDE < window:
            end += PIECE_BYTES
            if end >= limit or not self._can_cut:
                end, known = limit, None
            elif cut := _CUT.search(text, end, min(limit, end + _CUT_SEARCH_BYTES)):
                end = cut.start() + 1
                piece_key = xxh3_64_intdigest(view[start:end], key)
                if known := pieces.get(piece_key):
                    pieces.move_to_end(piece_key)
                elif not self._cut_is_clean(text, end):
                    continue
                key = piece_key
            else:
                continue
            if known is None:
                tick((end - start) * _WORST_S_PER_BYTE)
                known = extend(last, rest + self._packed(text[start:end]))
                if end < limit:
                    pieces[key] = known
                    if len(pieces) > REMEMBERED_PIECES:
                        pieces.popitem(last=False)
            run, last, rest = known
            runs.append(run)
            strides += len(run) // WIDTH
            start = end
        if special_tokens and self._after and start == size:
            run, last, rest = extend(last, rest + pack(self._after))
            runs.append(run)
            strides += len(run) // WIDTH
        tokens = strides * STRIDE + len(rest) // TOKEN_BYTES
        if start < size:
            tokens = tokens * size // start
        return b"".join(runs)[: window // STRIDE * WIDTH] or short_chain(root, rest), tokens

    def _encode(self, text: bytes) -> tokenizers.Encoding:
        return self.tokenizer.encode(text.decode(errors="ignore"), add_special_tokens=False)

    def _ids(self, text: bytes) -> list[int]:
        return self._encode(text).ids

    def _packed(self, text: bytes) -> bytes:
        """As `pack(ids)`. Making a list of Python integers would take longer than tokenizing."""
        return numpy.from_dlpack(self._encode(text).ids_dlpack).astype("<u4").tobytes()

    def _cut_is_clean(self, text: bytes, at: int) -> bool:
        """No token spans a cut, but some tokenizers treat the start of a text apart."""
        left, right = text[at - 16 : at], text[at : at + 16]
        return self._ids(left) + self._ids(right) == self._ids(left + right)

    def _special_tokens(self) -> tuple[list[int], list[int]]:
        bare, wrapped = self._ids(b"a"), self.tokenizer.encode("a").ids
        start = wrapped.index(bare[0])
        return wrapped[:start], wrapped[start + len(bare) :]


class Encoders(dict[TokenizerSpec, Encoder]):
    """Builds each encoder on first use. That takes a while, so the server does it in a thread."""

    def __missing__(self, spec: TokenizerSpec) -> Encoder:
        encoder = self[spec] = Encoder(spec)
        return encoder
