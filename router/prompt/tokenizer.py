"""A tokenizer that resumes from text it has seen, so that a long history is tokenized once.

Text is remembered in blocks of a fixed size, each under a digest of all the text up to its end. A
block's entry holds the chain's state at a cut near that end, and tokenizing can go on from there.

A tokenizer may treat the start of a text apart, and a token may span any given place. So nothing is
assumed of a cut. The text after it is tokenized together with a few bytes from before it, its
context, and the cut holds only if the context comes out as the tokens that it makes alone. For BPE
this is enough, since two valid runs of tokens join if the two tokens that meet are a valid pair.
Unigram has no such rule, so it is cut only where no token could span the cut. What a context cannot
show is where a long run of digits or spaces began, so those are never cut.
"""

import re
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy
import tokenizers
from xxhash import xxh3_64_intdigest

from router.prompt import tekken
from router.prompt.chain import STRIDE, TOKEN_BYTES, WIDTH, extend, pack, short_chain
from router.prompt.inputs import Tick

BLOCK_BYTES = 4096
REMEMBERED_BLOCKS = 32_768  # 128 MiB of text, in about 25 MB

WORST_S_PER_BYTE = 2e-7  # measured on text with no spaces

_WORD_END = re.compile(r"\S(?=\s)|[^\W_](?=\W)")
_INSIDE_WORD = re.compile(r"[^\s\d](?=[^\s\d])")  # for scripts that have no spaces
_BERT_WORD_END = re.compile(r"\S(?=[\s,.;、。])|[\u4e00-\u9fff]")
_CUT_SEARCH_BYTES = 192
_CUT_TRIES = 8
_MIN_CONTEXT_BYTES = 32
_LONGEST_UNIGRAM_CHARS = 16  # as SentencePiece trains them
_LONGEST_MEAN_TOKEN_BYTES = 8


class _Progress(NamedTuple):
    run: bytes  # the fingerprints that this step added
    last: int  # the last fingerprint so far
    rest: bytes  # packed ids after the last whole stride
    cut: int = 0  # the text before this offset is done
    context: bytes = b""  # packed ids of the context before the cut
    retry_at: int = 0  # after a cut that failed, none is tried before this offset


class _CutFailed(Exception):
    """The text that followed a remembered cut changed the tokens before it."""


class ResumingTokenizer:
    def __init__(self, path: str) -> None:
        tokenizers.set_max_threads(1)
        is_tekken = path.endswith(tekken.FILE_NAME)
        definition = tekken.load(path) if is_tekken else tokenizers.Tokenizer.from_file(path)
        definition.padding = definition.truncation = None
        self.compiled = definition.compile()
        self.before, self.after = self._special_tokens()
        # A context must be able to hold a whole added token, or a cut could split one unseen.
        added = [len(token.content.encode()) for token in self.compiled.added_tokens.values()]
        self._is_unigram = isinstance(definition.model, tokenizers.models.Unigram)
        least = 4 * _LONGEST_UNIGRAM_CHARS if self._is_unigram else _MIN_CONTEXT_BYTES
        self._context_bytes = max([least, *added])
        # The other models judge a word as a whole, so they are cut only where one surely ends.
        splits_words = self._is_unigram or isinstance(definition.model, tokenizers.models.BPE)
        self._cut_patterns = (_WORD_END, _INSIDE_WORD) if splits_words else (_BERT_WORD_END,)
        # The keys cover the root too, so one salt's speed says nothing of another's prompts.
        self._blocks: OrderedDict[int, _Progress] = OrderedDict()

    def has_token(self, token: str) -> bool:
        return self.compiled.token_to_id(token) is not None

    def ids(self, text: bytes) -> list[int]:
        return self._encode(text).ids

    def chain(
        self, root: int, text: bytes, special_tokens: bool, window: int, tick: Tick
    ) -> tuple[bytes, int]:
        """The chain and token count of `text`. Past the window, the count is an estimate."""
        size = len(text)
        limit = min(size, window * _LONGEST_MEAN_TOKEN_BYTES)
        after = pack(self.after) if special_tokens and limit == size else b""
        start = _Progress(b"", root, pack(self.before) if special_tokens else b"")
        try:
            chain, progress = self._resume(start, root ^ special_tokens, text, limit, window, tick)
            _, last, rest, done = progress[:4]
            if len(chain) // WIDTH * STRIDE < window:
                run, _, rest = extend(last, rest + self._after(progress, text, limit, tick) + after)
                chain, done = chain + run, limit
        except _CutFailed:
            chain, _, rest = extend(
                root, start.rest + self._after(start, text, limit, tick) + after
            )
            done = limit
        tokens = len(chain) // WIDTH * STRIDE + len(rest) // TOKEN_BYTES
        if done < size:
            tokens = tokens * size // done
        return chain[: window // STRIDE * WIDTH] or short_chain(root, rest), tokens

    def _resume(
        self, progress: _Progress, key: int, text: bytes, limit: int, window: int, tick: Tick
    ) -> tuple[bytes, _Progress]:
        """Goes through the whole blocks, and tokenizes only those that are not remembered."""
        if limit <= BLOCK_BYTES:
            return b"", progress
        view, blocks = memoryview(text), self._blocks
        runs, missing_bytes = [], window // STRIDE * WIDTH
        for end in range(BLOCK_BYTES, limit, BLOCK_BYTES):
            key = xxh3_64_intdigest(view[end - BLOCK_BYTES : end], key)
            if known := blocks.get(key):
                blocks.move_to_end(key)
                progress = known
            else:
                progress = blocks[key] = self._advance(progress, text, end, tick)
                if len(blocks) > REMEMBERED_BLOCKS:
                    blocks.popitem(last=False)
            runs.append(progress.run)
            missing_bytes -= len(progress.run)
            if missing_bytes <= 0:
                break
        return b"".join(runs), progress

    def _advance(self, progress: _Progress, text: bytes, end: int, tick: Tick) -> _Progress:
        """The progress at a cut shortly before `end`, or the same progress if there is no cut."""
        tick()
        for cut in self._candidates(text, end) if end >= progress.retry_at else ():
            if context := self._context_at(text, cut):
                packed, ending = self._after(progress, text, cut, tick), pack(context)
                if packed.endswith(ending[-TOKEN_BYTES:]):
                    return _Progress(*extend(progress.last, progress.rest + packed), cut, ending)
                # That work was wasted. Doubling the distance keeps the waste linear.
                return progress._replace(run=b"", retry_at=2 * end - progress.cut)
        return progress._replace(run=b"")

    def _context_at(self, text: bytes, cut: int) -> list[int] | None:
        """The ids of the context before `cut`, or None if the text nearby rules out that cut."""
        left = text[max(0, cut - self._context_bytes) : cut]
        context, joined = self.ids(left), self.ids(left + text[cut : cut + self._context_bytes])
        if joined[: len(context)] != context or (self._is_unigram and self._spanned(text, cut)):
            return None
        return context

    def _spanned(self, text: bytes, cut: int) -> bool:
        """Whether any token in the vocabulary matches the text across `cut`."""
        left, right = (
            side.decode(errors="ignore").replace(" ", "▁")
            for side in (
                text[max(0, cut - self._context_bytes) : cut],
                text[cut : cut + self._context_bytes],
            )
        )
        return any(
            self.has_token(left[-before:] + right[:after])
            for before in range(1, _LONGEST_UNIGRAM_CHARS)
            for after in range(1, _LONGEST_UNIGRAM_CHARS - before + 1)
        )

    def _candidates(self, text: bytes, end: int) -> Iterator[int]:
        """Offsets to try for a cut. Each leaves room for a context before `end`."""
        stop = max(0, end - self._context_bytes)
        start = max(end - BLOCK_BYTES, stop - _CUT_SEARCH_BYTES)
        while start < stop and text[start] & 0xC0 == 0x80:  # inside a character
            start += 1
        nearby = text[start:stop].decode(errors="ignore")
        for pattern in self._cut_patterns:
            for found in islice(pattern.finditer(nearby), _CUT_TRIES):
                yield start + len(nearby[: found.end()].encode())

    def _after(self, progress: _Progress, text: bytes, end: int, tick: Tick) -> bytes:
        """The packed ids from the last cut to `end`."""
        tick((end - progress.cut) * WORST_S_PER_BYTE)
        encoding = self._encode(text[max(0, progress.cut - self._context_bytes) : end])
        # Making a list of Python integers would take longer than tokenizing.
        packed = numpy.from_dlpack(encoding.ids_dlpack).astype("<u4").tobytes()
        if not packed.startswith(progress.context):
            raise _CutFailed
        return packed[len(progress.context) :]

    def _encode(self, text: bytes) -> tokenizers.Encoding:
        return self.compiled.encode(text.decode(errors="ignore"), add_special_tokens=False)

    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a text."""
        bare, wrapped = self.ids(b"a"), self.compiled.encode("a").ids
        start = wrapped.index(bare[0])
        return wrapped[:start], wrapped[start + len(bare) :]
