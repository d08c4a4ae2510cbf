"""Resuming from remembered text gives what tokenizing it whole gives, and saves the work."""

import random
from itertools import product

import pytest
from huggingface_hub import hf_hub_download

from router.lab.workloads.words import text_of
from router.prompt import tokenizer as module
from router.prompt.chain import STRIDE, WIDTH, chain_of, pack
from router.prompt.inputs import unlimited
from router.prompt.tokenizer import WORST_S_PER_BYTE, ResumingTokenizer
from tests.prompt import vocabularies
from tests.prompt.third_party import mistral_file
from tests.prompt.vocabularies import SCRIPTS, from_llama_cpp, text_in, word_pattern
from tests.rig.vllm import MODEL

WINDOW = 1 << 20
AWKWARD = ["  ", "\n\n\n", " " * 70, "x" * 90, "0" * 70, "e\u0301", "👩‍👧", "\r\n", "=" * 50, "'LL"]


def small_llama_2(folder):
    """Its tokens span spaces, punctuation and Chinese characters, so most places are no cut."""
    letters = "▁abcde的是一。"
    pairs = ["".join(pair) for pair in product(letters, repeat=2)][::2]
    longer = [pair + letter for pair in pairs[::3] for letter in letters[::2]]
    single_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = ["<unk>", "<s>", *single_bytes, *letters, *pairs, *longer]
    return vocabularies.sentencepiece_layout(folder, tokens)


def hub(name):
    return lambda _: hf_hub_download(name, "tokenizer.json")


def tekken(folder):
    (folder / "tekken.json").symlink_to(mistral_file("tekken_240911.json"))
    return folder / "tekken.json"


SMALL = {
    "DeepSeek's added tokens": lambda folder: vocabularies.with_added_tokens(
        folder, vocabularies.DEEPSEEK_TOKENS, lstrip=True, rstrip=True
    ),
    "Llama 2's layout": small_llama_2,
}
LARGE = {
    "SmolLM2": hub(MODEL),
    "Llama 2": lambda folder: from_llama_cpp(folder, "llama-spm"),
    "Llama 3": lambda folder: from_llama_cpp(folder, "llama-bpe", word_pattern(3)),
    "Qwen": lambda folder: from_llama_cpp(folder, "qwen2", word_pattern(1)),
    "Gemma": lambda folder: from_llama_cpp(folder, "gemma-4"),
    "Tekken": tekken,
    "Unigram": hub("FacebookAI/xlm-roberta-base"),
    "WordPiece": hub("google-bert/bert-base-multilingual-cased"),
}


def bytes_tokenized(tokenizer, root, text):
    steps = []
    tokenizer.chain(root, text.encode(), False, WINDOW, lambda seconds=0: steps.append(seconds))
    return sum(steps) / WORST_S_PER_BYTE


@pytest.fixture(
    scope="module",
    params=[*SMALL, *(pytest.param(name, marks=pytest.mark.vllm) for name in LARGE)],
)
def family(request, tmp_path_factory):
    path = (SMALL | LARGE)[request.param](tmp_path_factory.mktemp("family"))
    tokenizer = ResumingTokenizer(str(path))
    return tokenizer, vocabularies.words_of(tokenizer.compiled)


@pytest.mark.parametrize("script", SCRIPTS)
def test_resuming_equals_tokenizing_whole(family, script, monkeypatch):
    monkeypatch.setattr(module, "BLOCK_BYTES", 150)  # so that there are hundreds of cuts
    monkeypatch.setattr(module, "_BLOCKS_BETWEEN_CUTS", 1)
    tokenizer, words = family
    added = [token.content for token in tokenizer.compiled.added_tokens.values()][-7:]
    text = text_in(script, words, 30_000, seed=1, rare=AWKWARD + added)
    for length, special in product((len(text) // 3, len(text) // 2, len(text)), (False, True)):
        turn = text[:length] + "ab"
        ids = tokenizer.compiled.encode(turn, add_special_tokens=special).ids
        found = tokenizer.chain(7, turn.encode(), special, WINDOW, unlimited)
        assert found == (chain_of(7, pack(ids)), len(ids))


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_later_turn_tokenizes_little_more_than_it_adds(family, script):
    tokenizer, words = family
    text = text_in(script, words, 100_000, seed=2)
    assert bytes_tokenized(tokenizer, 2, text[: len(text) * 49 // 50]) > 95_000
    assert bytes_tokenized(tokenizer, 2, text) < 30_000


def test_texts_that_branch_anywhere_resume_where_they_part(real_spec):
    tokenizer, rng = ResumingTokenizer(real_spec.path), random.Random(1)
    texts = [text_of(0, 20_000)]
    bytes_tokenized(tokenizer, 2, texts[0])
    for seed in range(1, 40):
        parent = rng.choice(texts)
        opening = parent[: rng.randrange(len(parent))]
        for branch in ("a", "b"):
            text = opening + text_of((seed, branch), rng.choice([9, 900, 9000]))
            worked = bytes_tokenized(tokenizer, 2, text)
            ids = tokenizer.ids(text.encode())
            found = tokenizer.chain(2, text.encode(), False, WINDOW, unlimited)
            assert found == (chain_of(2, pack(ids)), len(ids))
            texts.append(text)
        assert worked < len(text) - len(opening) + 4400


def test_a_cut_that_later_text_undoes_is_not_used(tmp_path, monkeypatch):
    """Each `b` merges only once all after it have, so the last letter changes the first token."""
    tails = ["b" * n + "c" for n in range(1, 200)]
    single_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    path = vocabularies.sentencepiece_layout(
        tmp_path, ["<unk>", "<s>", *single_bytes, *"▁bc", *tails]
    )
    monkeypatch.setattr(module, "BLOCK_BYTES", 100)
    tokenizer = ResumingTokenizer(str(path))
    for text in (b"b" * 150, b"b" * 150 + b"c"):
        ids = tokenizer.ids(text)
        assert tokenizer.chain(7, text, False, WINDOW, unlimited) == (
            chain_of(7, pack(ids)),
            len(ids),
        )


def test_remembered_text_saves_work_only_under_its_own_root(real_spec):
    tokenizer, text = ResumingTokenizer(real_spec.path), "some plain words " * 4000
    first, again, other = (bytes_tokenized(tokenizer, root, text) for root in (2, 2, 4))
    assert first == other == pytest.approx(len(text))
    assert again < 4096


def test_remembered_text_is_bounded(real_spec, monkeypatch):
    monkeypatch.setattr(module, "REMEMBERED_BLOCKS", 5)
    tokenizer = ResumingTokenizer(real_spec.path)
    tokenizer.chain(1, b"some plain words " * 4000, False, WINDOW, unlimited)
    assert len(tokenizer._blocks) == 5


def test_past_the_window_tokens_are_estimated_and_not_fingerprinted(real_spec):
    tokenizer = ResumingTokenizer(real_spec.path)
    chain, tokens = tokenizer.chain(1, b"word " * 50_000, False, 1024, unlimited)
    assert len(chain) == 1024 // STRIDE * WIDTH
    assert tokens == pytest.approx(50_000, rel=0.01)
