import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.api.routes import ROUTES
from router.prompt.body import BadBody, Body
from router.prompt.chain import WIDTH, chain_of, digest, pack
from router.prompt.encoder import Encoders
from router.prompt.fingerprint import Fingerprinter, Model
from tests.rig.stack import CHAT, chat

KEYS = st.sampled_from("role content type text messages input prompt tools function system".split())  # noqa: SIM905
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@pytest.fixture(scope="module")
def fingerprint(spec):
    fingerprinter = Fingerprinter(Encoders(), 131_072)

    def run(body, path=CHAT, salt="", model=None):
        model = model or Model("m", "m", spec)
        return fingerprinter(ROUTES[path].read, Body(json.dumps(body).encode()), model, salt)

    return run


def test_the_format_is_pinned(fingerprint, real_spec):
    """A change here empties every fleet's affinity at its next upgrade."""
    assert digest("model", "adapter", "salt") == 0x5F63084AAC50FC3
    assert chain_of(1, pack(range(130))).hex() == "97cbc0c304c76f3d158acc9e0466e0d8"
    assert real_spec.scheme == "6a43c60cbcf96e5e30175ec60b16f405"
    body = chat("Be brief. " * 20, "Why?")
    by_tokens, _ = fingerprint(body, salt="s", model=Model("m", "m", real_spec))
    by_bytes, _ = fingerprint(body, salt="s", model=Model("m", "m"))
    assert (by_tokens.chain.hex(), by_tokens.opening) == ("bb4aa8f7fca73967", 4789156350006745779)
    assert by_bytes.chain.hex() == "8b478ec7aaf06593"


def test_salt_model_and_adapter_each_root_the_chain(fingerprint, spec):
    variants = [
        {},
        {"salt": "a"},
        {"model": Model("n", "n", spec)},
        {"model": Model("n", "m", spec)},
    ]
    assert len({fingerprint(chat(1), **v)[0].chain[:WIDTH] for v in variants}) == 4


def test_one_conversation_has_one_chain_through_all_three_apis(fingerprint):
    body = chat(1, 2)
    system, user = body["messages"]
    expected = fingerprint(body)[0]
    assert (
        fingerprint({"system": system["content"], "messages": [user]}, "/v1/messages")[0]
        == expected
    )
    responses = {"instructions": system["content"], "input": user["content"]}
    assert fingerprint(responses, "/v1/responses")[0] == expected


def test_a_short_prompt_gets_one_fingerprint(fingerprint):
    assert len(fingerprint(chat("air"))[0].chain) == WIDTH


def test_later_turns_keep_the_opening(fingerprint):
    first, later, other = (fingerprint(chat(*texts))[0] for texts in ((1, 2), (1, 2, 3, 4), (1, 5)))
    assert first.opening == later.opening != other.opening
    assert later.opening_tokens == pytest.approx(first.tokens, abs=32)


def test_without_a_tokenizer_bytes_keep_affinity(fingerprint):
    (first, cause), (later, _) = (
        fingerprint(chat(*t), model=Model("m", "m")) for t in ((1, 2), (1, 2, 3))
    )
    assert cause == "no_tokenizer"
    assert later.chain.startswith(first.chain)
    assert first.tokens == pytest.approx(400, rel=0.4)


def test_a_template_in_the_request_is_never_run(fingerprint):
    source = "{{ raise_exception('ran') }}"
    sent = chat(1, chat_template=source, chat_template_kwargs={"chat_template": source})
    assert fingerprint(sent) == fingerprint(chat(1))


def test_a_lone_surrogate_is_still_tokenized(fingerprint):
    prompt, fallback = fingerprint(chat("air \ud800"))
    assert prompt.chain and fallback is None


@given(
    body=st.dictionaries(KEYS, JSON), path=st.sampled_from([p for p, r in ROUTES.items() if r.read])
)
def test_no_json_makes_fingerprinting_fail(fingerprint, body, path):
    prompt, _ = fingerprint(body, path)
    assert len(prompt.chain) % WIDTH == 0 and prompt.tokens >= 0


@given(
    st.dictionaries(st.text(), JSON), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
)
def test_a_body_is_written_back_with_its_values_and_order(value, encoding):
    written = Body(json.dumps(value).encode(encoding)).encode()
    assert json.dumps(json.loads(written)) == json.dumps(value)


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b'{"a": secret}', "not valid JSON: Expecting value: line 1 column 7"),
        (b"", "not valid JSON"),
        (b"[1]", "must be a JSON object"),
        (b'{"\xff": 1}', "not Unicode"),
        (b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply"),
    ],
    ids=range(5),
)
def test_a_bad_body_gets_its_cause(raw, cause):
    with pytest.raises(BadBody, match=cause) as error:
        Body(raw)
    assert "secret" not in str(error.value)
