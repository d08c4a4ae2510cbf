"""Loads Mistral's `tekken.json`, for the models that ship no `tokenizer.json`."""

import base64
from pathlib import Path

import msgspec
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

FILE_NAME = "tekken.json"

# Files that list no special tokens begin with these.
_FIRST_SPECIAL_TOKENS = ("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]",
                         "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]")  # fmt: skip
# Byte-level BPE spells each unprintable byte as a character from U+0100 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_SPELLING = {byte: 0x100 + index for index, byte in enumerate(_UNPRINTABLE)}


class _Config(msgspec.Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int


class _Token(msgspec.Struct, gc=False):
    token_bytes: str


class _SpecialToken(msgspec.Struct):
    token_str: str


class _File(msgspec.Struct):
    config: _Config
    vocab: list[_Token]
    special_tokens: list[_SpecialToken] | None = None


def load(path: str) -> tokenizers.Tokenizer:
    file = msgspec.json.decode(Path(path).read_bytes(), type=_File)
    reserved = file.config.default_num_special_tokens
    special = [token.token_str for token in file.special_tokens or ()] or [*_FIRST_SPECIAL_TOKENS]
    unnamed = [f"<SPECIAL_{index}>" for index in range(len(special), reserved)]
    tokens = [
        base64.b64decode(token.token_bytes).decode("latin-1").translate(_SPELLING)
        for token in file.vocab[: file.config.default_vocab_size - reserved]
    ]
    # The file ranks tokens, not merges: any two tokens merge if they spell a third, by its rank.
    known = set(tokens)
    merges = [
        (token[:at], token[at:])
        for token in tokens
        for at in range(1, len(token))
        if token[:at] in known and token[at:] in known
    ]
    vocabulary = {token: index for index, token in enumerate([*special, *unnamed, *tokens])}
    tokenizer = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, ignore_merges=True, byte_level=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(file.config.pattern))
    tokenizer.post_processor = processors.TemplateProcessing(
        [{"ids": [vocabulary["<s>"]]}, {"seq": "A"}]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return tokenizer
