"""Against the ids that reached vLLM 0.33.0's engine, as captured in tests/data."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, piece_normalizers, processors

from router.api.routes import ROUTES
from router.config.settings import ModelSettings
from router.fleet.tokenizer_files import find_tokenizer
from router.prompt import encoder as encoder_module
from router.prompt.body import Body
from router.prompt.chain import STRIDE, WIDTH, chain_of, pack
from router.prompt.encoder import Encoder, TokenizerSpec
from router.prompt.inputs import Input, unlimited
from tests.rig import DATA
from tests.rig.vllm import MODEL

CASES = [json.loads(line) for line in (DATA / "vllm_token_ids.jsonl").read_text().splitlines()]
PIECES = st.sampled_from(
    [
        "word ",
        "a b ",
        "it's ",
        "  ",
        "\n\n",
        "12345",
        "é",
        "你好",
        "👩‍👧",
        "<|im_end|>",
        "x" * 90,
        ". ",
    ]
)


@pytest.fixture(scope="module")
def encoders(real_spec):
    custom = ModelSettings(chat_template=DATA / "tools_template.jinja")
    return {
        "stock": Encoder(real_spec),
        "tools_template.jinja": Encoder(find_tokenizer(MODEL, custom)),
    }


@pytest.fixture(scope="module")
def sentencepiece_like(tmp_path_factory):
    """Marks the start of every text it is given, and wraps it in special tokens."""
    tokens = ["<unk>", "<s>", "</s>", "▁", *"abdorw", "▁a", "▁b", "▁w", "▁wo"]
    merges = [("▁", "a"), ("▁", "b"), ("▁", "w"), ("▁w", "o")]
    tokenizer = Tokenizer(
        models.BPE({t: n for n, t in enumerate(tokens)}, merges, unk_token="<unk>")
    )
    tokenizer.piece_normalizer = piece_normalizers.Metaspace(prepend="always")
    tokenizer.post_processor = processors.TemplateProcessing(
        [{"ids": [1]}, {"seq": "A"}, {"ids": [2]}]
    )
    path = tmp_path_factory.mktemp("sentencepiece") / "tokenizer.json"
    tokenizer.save(path)
    return Encoder(TokenizerSpec("test", str(path), {}, {}))


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_ids_equal_vllms(case, encoders):
    inputs = ROUTES[case["path"]].read(Body(json.dumps(case["request"]).encode()), unlimited)
    assert [encoders[case["template"]].token_ids(source) for source in inputs] == case["token_ids"]


@given(
    opening=st.lists(PIECES, max_size=300),
    ending=st.lists(PIECES, max_size=100),
    special=st.booleans(),
)
def test_resuming_from_remembered_pieces_equals_tokenizing_whole(
    encoders, sentencepiece_like, opening, ending, special
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoder_module, "PIECE_BYTES", 40)
        for encoder in (encoders["stock"], sentencepiece_like):
            for text in ("".join(opening) + "a", "".join(opening + ending) + "b"):
                ids = encoder.tokenizer.encode(text, add_special_tokens=special).ids
                assert encoder.token_ids(Input(text, special)) == ids
                found = encoder.chain(7, text.encode(), special, 1 << 20, unlimited)
                assert found == (chain_of(7, pack(ids)), len(ids))


def test_a_remembered_opening_saves_work_only_under_its_own_root(real_spec):
    encoder, text = Encoder(real_spec), b"some plain words " * 4000

    def pieces_tokenized(root):
        ticks = []
        encoder.chain(root, text, False, 1 << 20, ticks.append)
        return len(ticks)

    assert [pieces_tokenized(root) for root in (2, 2, 4)] == [17, 1, 17]


def test_remembered_pieces_are_bounded(real_spec, monkeypatch):
    monkeypatch.setattr(encoder_module, "REMEMBERED_PIECES", 5)
    encoder = Encoder(real_spec)
    encoder.chain(1, b"some plain words " * 4000, False, 1 << 20, unlimited)
    assert len(encoder._pieces) == 5


def test_past_the_window_tokens_are_estimated_and_not_fingerprinted(encoders):
    chain, tokens = encoders["stock"].chain(1, b"word " * 50_000, False, 1024, unlimited)
    assert len(chain) == 1024 // STRIDE * WIDTH
    assert tokens == pytest.approx(50_000, rel=0.01)
