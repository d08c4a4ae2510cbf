"""Endless text in English, code or Chinese, made of passages from random places in a corpus."""

import random
import sysconfig
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Literal

from router.config.settings import ModelSettings
from router.fleet.tokenizers.files import find_tokenizer
from router.prompt.encoder import Encoder
from tests.prompt.vocabularies import text_in, words_of

Kind = Literal["english", "code", "chinese"]

_CHINESE_BYTES = 4 << 20


def _passages(parts: Sequence[str], length: int) -> list[str]:
    return ["".join(parts[start : start + length]) for start in range(0, len(parts), length // 4)]


@cache
def corpus(kind: Kind, tokenizer: str = "") -> list[str]:
    """Python's help, its asyncio package, or random Chinese words from the tokenizer's vocabulary."""
    if kind == "english":
        return _passages([f"{word} " for word in " ".join(topics.values()).split()], 40)
    if kind == "code":
        files = sorted(Path(sysconfig.get_path("stdlib"), "asyncio").glob("*.py"))
        return _passages([line for file in files for line in file.read_text().splitlines(True)], 8)
    words = words_of(Encoder(find_tokenizer(tokenizer, ModelSettings())).tokenizer)
    return _passages(text_in("Chinese", words, _CHINESE_BYTES, seed=1), 80)


def text(rng: random.Random, size: int, passages: Sequence[str] = ()) -> str:
    """About `size` bytes, in English unless other passages are given."""
    passages, data = passages or corpus("english"), bytearray()
    while len(data) < size:
        data += rng.choice(passages).encode()
    return data[:size].decode(errors="ignore")
