"""Tokenizers of each family, and text in each script for them to tokenize."""

import json
import random
import re
import struct
from pathlib import Path

from huggingface_hub import hf_hub_download

from tests.prompt.third_party import LLAMA_CPP, source_package
from tests.rig.vllm import MODEL

BAR = "\uff5c"
DEEPSEEK_TOKENS = [
    *(
        f"<{BAR}{name}{BAR}>"
        for name in ("begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant")
    ),
    *("<think>", "</think>", f"{BAR}DSML{BAR}"),
]
# The letters of each script, and what stands between its words.
SCRIPTS = {
    "English": ("[A-Za-z]+", [" "] * 9 + [". ", ", ", "'s ", "\n\n"]),
    "code": (r"[!-~]+", [" ", "_", "(", ");\n", "\n        ", "\t", " = 1234567", "    "]),
    "numbers": (r"[0-9]+", ["", "", "", ",", "\n"]),
    "Chinese": ("[\u4e00-\u9fff]+", [""] * 9 + ["\uff0c", "。"]),
    "Chinese, unpunctuated": ("[\u4e00-\u9fff]+", [""]),
    "Japanese": ("[\u3041-\u30ff]+", [""] * 9 + ["、", "。"]),
    "Thai": ("[\u0e01-\u0e4e]+", [""] * 30 + [" "]),
    "Hindi": ("[\u0900-\u0963]+", [" ", "", "। "]),
    "Russian": ("[\u0410-\u044f]+", [" ", "", ", "]),
    "Arabic": ("[\u0621-\u064a]+", [" ", ""]),
}


def text_in(script, words, size, seed, rare=()):
    """About `size` bytes made of those of `words` that are in the script, and a few of `rare`."""
    letters, gaps = SCRIPTS[script]
    rng, pattern = random.Random(seed), re.compile(letters)
    words = [word for word in words if pattern.fullmatch(word)]
    if len(words) < 50:  # the vocabulary hardly knows the script
        words += [c for c in map(chr, range(0x30, 0x5000)) if pattern.fullmatch(c)]
    text = bytearray()
    while len(text) < size:
        word = rng.choice(rare if rare and rng.random() < 0.02 else words)
        text += (word + rng.choice(gaps)).encode()
    return text[:size].decode(errors="ignore")


def words_of(tokenizer):
    return [tokenizer.decode([n]).strip() for n in range(tokenizer.get_vocab_size())]


def _added(content, token_id, **flags):
    fixed = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": content, "special": True, **fixed, **flags}


def _write(folder, definition):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder / "tokenizer.json"


def with_added_tokens(folder, tokens, **flags):
    """The test model's tokenizer, with more special tokens and no chat template."""
    definition = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_text())
    first = len(definition["model"]["vocab"])
    definition["added_tokens"] += [_added(t, first + n, **flags) for n, t in enumerate(tokens)]
    return _write(folder, definition)


def sentencepiece_layout(folder, tokens, merges=None, prepend=True):
    """As Llama 2 and Gemma have it: no splitting into words, so any two characters may merge."""
    vocabulary = {token: n for n, token in enumerate(tokens)}
    merges = merges or [
        (token[:at], token[at:])
        for token in tokens
        for at in range(1, len(token))
        if token[:at] in vocabulary and token[at:] in vocabulary
    ]
    start = "<s>" if "<s>" in vocabulary else "<bos>"
    normalizers = [{"type": "Prepend", "prepend": "▁"}] * prepend
    normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})
    around = {"SpecialToken": {"id": start, "type_id": 0}}
    definition = {
        "version": "1.0",
        "added_tokens": [_added(start, vocabulary[start])],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [around, {"Sequence": {"id": "A", "type_id": 0}}, around],
            "pair": [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"],
            "special_tokens": {start: {"id": start, "ids": [vocabulary[start]], "tokens": [start]}},
        },
        "decoder": {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        "model": {
            "type": "BPE",
            "vocab": vocabulary,
            "merges": merges,
            "unk_token": "<unk>",
            "fuse_unk": True,
            "byte_fallback": True,
        },
    }
    return _write(folder, definition)


def _gguf_fields(name):
    data = (
        source_package(LLAMA_CPP) / f"vendor/llama.cpp/models/ggml-vocab-{name}.gguf"
    ).read_bytes()
    offset = 16

    def read(kind):
        nonlocal offset
        if kind == 9:  # an array
            kind, count = read(4), read(10)
            return [read(kind) for _ in range(count)]
        layout = f"{read(10)}s" if kind == 8 else "<" + "BbHhIif?--Qqd"[kind]
        (value,) = struct.unpack_from(layout, data, offset)
        offset += struct.calcsize(layout)
        return value.decode(errors="replace") if kind == 8 else value

    return {read(8).removeprefix("tokenizer.ggml."): read(read(4)) for _ in range(read(10))}


def from_llama_cpp(folder, name, pattern=None):
    """A tokenizer around one of llama.cpp's vocabularies: byte-level if it is given a pattern."""
    fields = _gguf_fields(name)
    tokens, merges = fields["tokens"], [merge.split(" ") for merge in fields.get("merges", ())]
    if pattern is None:
        return sentencepiece_layout(folder, tokens, merges, prepend=not merges)
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    special = [(token, n) for n, token in enumerate(tokens) if fields["token_type"][n] == 3]
    definition = {
        "version": "1.0",
        "added_tokens": [_added(*pair) for pair in special],
        "normalizer": {"type": "NFC"} if name.startswith("qwen") else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: n for n, token in enumerate(tokens)},
            "merges": merges,
            "ignore_merges": name == "llama-bpe",
        },
    }
    return _write(folder, definition)


def word_pattern(digits):
    """How Llama 3 and Qwen split text into words. They differ in how many digits make one."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,{digits}}}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
