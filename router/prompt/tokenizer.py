"""A tokenizer that resumes from text it has seen, so that a long history is tokenized once.

Text is remembered in blocks of a fixed size, each under a digest of all the text up to its end. Some
blocks also hold the chain's state at a cut near that end, from where tokenizing can go on. A cut
costs as much as half a block, so new text is cut only where another request is likely to resume: at
the place where it leaves the text seen before, at long intervals after that, and at its last block
unless the cut before is near.

A tokenizer may treat the start of a text apart, and a token may span any given place. So nothing is
assumed of a cut. The text after it is tokenized together with a few bytes from before it, its
context, and the cut holds only if the context comes out as the tokens that it makes alone. For BPE
this is enough, since two valid runs of tokens join if the two tokens that meet are a valid pair.
Unigram has no such rule, so it is cut only where no token could span the cut. What a context cannot
show is where a long run of digits or spaces began, so those are never cut.
"""

import re
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import islice, pairwise, takewhile
from typing import NamedTuple

import numpy
import tokenizers
from xxhash import xxh3_64_intdigest

from router.prompt import tekken
from router.prompt.chain import STRIDE, TOKEN_BYTES, WIDTH, chain_of, extend, pack, short_chain
from router.prompt.inputs import Tick

BLOCK_BYTES = 4096
REMEMBERED_BLOCKS = 32_768  # 128 MiB of text, in at most about 25 MB

WORST_S_PER_BYTE = 2e-7  # measured on text with no spaces

_WORD_END = re.compile(r"\S(?=\s)|[^\W_](?=\W)")
_INSIDE_WORD = re.compile(r"[^\s\d](?=[^\s\d])")  # for scripts that have no spaces
_BERT_WORD_END = re.compile(r"\S(?=[\s,.;、。])|[\u4e00-\u9fff]")
_CUT_SEARCH_BYTES = 192
_CUT_TRIES = 8  # in a block, for each pattern
_BLOCKS_BETWEEN_CUTS = 8
_LEAST_SPARED_BYTES = 2 * BLOCK_BYTES  # by a cut that nobody may ever resume from
_BLOCKS_SEARCHED = 4  # back from where a cut is wanted
_FEW_TOKENS = 400
_MIN_CONTEXT_BYTES = 32
_LONGEST_UNIGRAM_CHARS = 16  # as SentencePiece trains them
_LONGEST_MEAN_TOKEN_BYTES = 8


class _Cut(NamedTuple):
    offset: int  # in the text
    context: bytes  # packed ids of the context before it
    chain_before: int  # the length of the chain at the cut that this one was reached from
    run: bytes  # the fingerprints since then
    last: int  # the last fingerprint so far
    rest: bytes  # packed ids after the last whole stride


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
        self._splits_words = self._is_unigram or isinstance(definition.model, tokenizers.models.BPE)
        self._cut_patterns = (_WORD_END, _INSIDE_WORD) if self._splits_words else (_BERT_WORD_END,)
        # The keys cover the root too, so one salt's speed says nothing of another's prompts.
        self._blocks: OrderedDict[int, _Cut | None] = OrderedDict()

    def has_token(self, token: str) -> bool:
        return self.compiled.token_to_id(token) is not None

    def ids(self, text: bytes) -> list[int]:
        return self._encode(text).ids

    def chain(
        self, root: int, text: bytes, special_tokens: bool, window: int, tick: Tick
    ) -> tuple[bytes, int]:
        """The chain and token count of `text`. Past the window, the count is an estimate."""
        size = len(text)
        if size <= BLOCK_BYTES < window // 2 and not special_tokens:
            return self._short_chain(root, text)
        limit = min(size, window * _LONGEST_MEAN_TOKEN_BYTES)
        after = pack(self.after) if special_tokens and limit == size else b""
        cut = start = _Cut(0, b"", 0, b"", root, pack(self.before) if special_tokens else b"")
        chain, wanted, done = bytearray(), window // STRIDE * WIDTH, limit
        try:
            if limit > BLOCK_BYTES:
                for cut in self._cuts(start, root ^ special_tokens, text, limit, tick):
                    chain[cut.chain_before :] = cut.run
                    if len(chain) >= wanted:
                        done = cut.offset
                        break
            ending = self._after(cut, text, limit, tick) + after if done == limit else b""
        except _CutFailed:
            cut, chain = start, bytearray()
            ending = self._after(cut, text, limit, tick) + after
        run, _, rest = extend(cut.last, cut.rest + ending)
        chain += run
        tokens = len(chain) // WIDTH * STRIDE + len(rest) // TOKEN_BYTES
        if done < size:
            tokens = tokens * size // done
        return bytes(chain[:wanted]) or short_chain(root, rest), tokens

    def _short_chain(self, root: int, text: bytes) -> tuple[bytes, int]:
        """The commonest case, in which there is nothing to resume from or to remember."""
        ids = self.ids(text)
        return chain_of(root, pack(ids)), len(ids)

    def _cuts(self, cut: _Cut, key: int, text: bytes, limit: int, tick: Tick) -> Iterator[_Cut]:
        """The remembered cuts in the text, and then new ones."""
        view, blocks = memoryview(text), self._blocks
        count = (limit - 1) // BLOCK_BYTES
        starts = range(0, count * BLOCK_BYTES, BLOCK_BYTES)
        keys = [key := xxh3_64_intdigest(view[at : at + BLOCK_BYTES], key) for at in starts]
        remembered = list(takewhile(blocks.__contains__, keys))
        deque(map(blocks.move_to_end, remembered), maxlen=0)
        for known in filter(None, map(blocks.get, remembered)):
            if known.chain_before <= cut.chain_before + len(cut.run):
                yield (cut := known)
        seen, failed_bytes = len(remembered), 0
        every = range(seen + _BLOCKS_BETWEEN_CUTS, count, _BLOCKS_BETWEEN_CUTS)
        for start, end in pairwise((seen, seen, *every, count)):
            blocks.update(dict.fromkeys(keys[start:end]))
            while len(blocks) > REMEMBERED_BLOCKS:
                blocks.popitem(last=False)
            if seen < end == count and end * BLOCK_BYTES - cut.offset < _LEAST_SPARED_BYTES:
                break
            # A cut that fails has wasted its work. Doubling the distance keeps the waste linear.
            if end < count and end * BLOCK_BYTES - cut.offset < 2 * failed_bytes:
                continue
            is_beyond = (end - 1) * BLOCK_BYTES >= cut.offset
            if is_beyond and (found := self._find_cut(text, end, cut.offset, tick)):
                offset, context = found
                packed = self._after(cut, text, offset, tick)
                if not self._splits_words or packed.endswith(context[-TOKEN_BYTES:]):
                    extended = extend(cut.last, cut.rest + packed)
                    cut = _Cut(offset, context, cut.chain_before + len(cut.run), *extended)
                    blocks[keys[offset // BLOCK_BYTES]] = cut
                    yield cut
                else:
                    failed_bytes = offset - cut.offset

    def _find_cut(
        self, text: bytes, blocks: int, after: int, tick: Tick
    ) -> tuple[int, bytes] | None:
        """An offset near the end of so many blocks, in a later one than `after`, and its context."""
        first = after // BLOCK_BYTES + 1 if after else 0
        for block in reversed(range(max(first, blocks - _BLOCKS_SEARCHED), blocks)):
            tick()
            for offset in self._candidates(text, (block + 1) * BLOCK_BYTES):
                if context := self._context_at(text, offset):
                    return offset, pack(context)
        return None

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
        start = max(end - BLOCK_BYTES, stop - _CUT_SEARCH_BYTES if self._splits_words else 0)
        while start < stop and text[start] & 0xC0 == 0x80:  # inside a character
            start += 1
        nearby = text[start:stop].decode(errors="ignore")
        for pattern in self._cut_patterns:
            for found in islice(pattern.finditer(nearby), _CUT_TRIES):
                yield start + len(nearby[: found.end()].encode())

    def _after(self, cut: _Cut, text: bytes, end: int, tick: Tick) -> bytes:
        """The packed ids from a cut to `end`."""
        tick((end - cut.offset) * WORST_S_PER_BYTE)
        encoding = self._encode(text[max(0, cut.offset - self._context_bytes) : end])
        if len(encoding) < _FEW_TOKENS:
            packed = pack(encoding.ids)
        else:  # making a list of Python integers would take longer than tokenizing
            packed = numpy.from_dlpack(encoding.ids_dlpack).astype("<u4").tobytes()
        if not packed.startswith(cut.context):
            raise _CutFailed
        return packed[len(cut.context) :]

    def _encode(self, text: bytes) -> tokenizers.Encoding:
        return self.compiled.encode(text.decode(errors="ignore"), add_special_tokens=False)

    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a text."""
        bare, wrapped = self.ids(b"a"), self.compiled.encode("a").ids
        start = wrapped.index(bare[0])
        return wrapped[:start], wrapped[start + len(bare) :]
