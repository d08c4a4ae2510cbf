"""Counts that cannot be exact: media, and text with no tokenizer or no template."""

import base64
import io
import json
import random
from dataclasses import replace

import pytest
from PIL import Image

from router.prompt.body import Body
from router.prompt.calibration import Calibration
from router.prompt.chain import STRIDE, WIDTH
from router.prompt.encoder import Encoders
from router.prompt.fingerprint import Fingerprinter, Model
from router.prompt.inputs import unlimited
from router.prompt.openai_api import read_chat
from tests.prompt.client_requests import REQUESTS, says, texts
from tests.prompt.vocabularies import text_in, words_of

ENCODERS = Encoders()


def body_of(*messages, **more):
    return Body(json.dumps({"messages": messages, **more}).encode())


def fingerprint(body, spec, name="m"):
    return Fingerprinter(ENCODERS, 131_072)(read_chat, body, Model(name, name, spec), "")[0]


def image(width, height, kind="PNG", mode="RGB", **options):
    file = io.BytesIO()
    Image.new(mode, (width, height)).save(file, kind, **options)
    return linked(f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}")


def linked(url):
    return {"type": "image_url", "image_url": {"url": url}}


def about(*parts):
    return says("user", [*parts, *texts("What is in this picture?")])


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "PNG"},
        {"kind": "GIF"},
        {"kind": "JPEG", "progressive": True, "exif": b"Exif\0\0" + bytes(40_001)},
        {"kind": "WEBP"},
        {"kind": "WEBP", "lossless": True},
        {"kind": "WEBP", "mode": "RGBA"},
    ],
    ids=str,
)
def test_an_image_is_priced_by_its_size(real_spec, options):
    """Qwen2-VL takes 999 tokens for 1024 x 768, and 2,691 for 1920 x 1080."""
    text = fingerprint(body_of(about()), real_spec).tokens
    for size, cost in (((1024, 768), 999), ((1920, 1080), 2691)):
        prompt = fingerprint(body_of(about(image(*size, **options))), real_spec)
        assert prompt.tokens - text == pytest.approx(cost, rel=0.05)
        assert len(prompt.chain) // WIDTH == prompt.tokens // STRIDE and not prompt.exact


@pytest.mark.parametrize(
    ("part", "tokens"),
    [
        (linked("http://127.0.0.1:9/never-fetched.png"), 1000),
        (linked("data:image/png;base64,iVBORw0KG"), 1000),
        (linked("data:image/jpeg;base64,/9j/é"), 1000),
        ({"type": "input_audio", "input_audio": {"data": "A" * 42_667 * 20, "format": "wav"}}, 500),
        ({"type": "video_url", "video_url": {"url": "http://127.0.0.1:9/a.mp4"}}, 4096),
    ],
    ids=["link", "cut short", "not base64", "20 s of sound", "video"],
)
@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_other_media_starts_from_a_default(real_spec, has_tokenizer, part, tokens):
    prompt = fingerprint(body_of(about(part)), real_spec if has_tokenizer else None)
    assert tokens < prompt.tokens < tokens + 80


def test_later_turns_share_the_image_and_another_image_shares_nothing(real_spec):
    first = about(linked("a"))
    opening, later, other = (
        fingerprint(body_of(*messages), real_spec)
        for messages in (
            [first],
            [first, says("assistant", "A cat."), says("user", "Why?")],
            [about(linked("b"))],
        )
    )
    assert later.chain.startswith(opening.chain) and later.opening == opening.opening
    assert later.opening_tokens == pytest.approx(opening.tokens, abs=STRIDE)
    assert other.chain[:WIDTH] != opening.chain[:WIDTH] and other.opening != opening.opening


def test_stand_ins_are_bounded_and_never_reach_the_replica():
    body = body_of(about(*[linked("a")] * 2000))
    chat = read_chat(body, unlimited)[0].content
    assert len(json.dumps(chat.messages)) < 1 << 20
    assert body.get("messages") == json.loads(body.raw)["messages"]


@pytest.mark.parametrize(
    "cost", [lambda w, h: 256, lambda w, h: w * h // 1024, lambda w, h: 85 + w * h // 400],
    ids=["fixed", "by area", "both"],
)  # fmt: skip
def test_what_a_model_charges_for_images_is_learned(real_spec, cost):
    calibration, rng, errors = Calibration(), random.Random(1), []
    text = fingerprint(body_of(about()), real_spec).tokens
    for _ in range(25):
        sizes = [(rng.randint(500, 1500), rng.randint(500, 1200)) for _ in range(rng.randint(1, 2))]
        body = body_of(about(*(image(*size, mode="1") for size in sizes)))
        prompt, actual = fingerprint(body, real_spec), text + sum(cost(*size) for size in sizes)
        chain = prompt.chain
        calibration.correct(prompt)
        calibration.learn(prompt, actual)
        errors.append(abs(prompt.tokens / actual - 1))
    assert max(errors[10:]) < 0.1 < errors[0]
    # A hit on the whole chain is worth the learned count, and the chain itself has not changed.
    assert prompt.chain == chain
    assert len(chain) // WIDTH * STRIDE * prompt.scale == pytest.approx(actual, rel=0.15)

    for odd in (500_000, 1):
        calibration.learn(prompt, odd)
    after, elsewhere = fingerprint(body, real_spec), fingerprint(body, real_spec, "another model")
    for each in (after, elsewhere):
        calibration.correct(each)
    assert after.tokens == pytest.approx(actual, rel=0.15)
    assert elsewhere.scale == 1


def test_with_no_tokenizer_counts_come_within_a_tenth_in_mixed_scripts(real_spec):
    encoder, calibration, rng = ENCODERS[real_spec], Calibration(), random.Random(1)
    words, errors = words_of(encoder.tokenizer)[:8000], []
    for seed in range(80):
        script = rng.choice(["English", "Chinese", "Russian", "numbers"])
        turns = [text_in(script, words, 3000, seed + n) for n in range(rng.choice([1, 3]))]
        body = body_of(
            *(
                says(role, text)
                for role, text in zip(("user", "assistant", "user"), turns, strict=False)
            )
        )
        prompt, actual = fingerprint(body, None), fingerprint(body, real_spec).tokens
        calibration.correct(prompt)
        calibration.learn(prompt, actual)
        errors.append(abs(prompt.tokens / actual - 1))
    assert max(errors[40:]) < 0.1 < max(errors[:10])


def test_with_no_template_the_tokenizer_still_counts_and_the_chain_is_that_of_bytes(real_spec):
    words = words_of(ENCODERS[real_spec].tokenizer)
    body = body_of(says("user", text_in("Chinese", words, 9000, 1)))
    prompt = fingerprint(body, replace(real_spec, scheme="no template", templates={}))
    by_bytes, exact = fingerprint(body, None), fingerprint(body, real_spec)
    assert prompt.chain == by_bytes.chain
    assert (
        abs(prompt.tokens / exact.tokens - 1) < 0.03 < 0.2 < abs(by_bytes.tokens / exact.tokens - 1)
    )


def test_the_bytes_of_a_tool_call_are_pinned():
    body = Body(json.dumps(REQUESTS["completions: tool call"][1]).encode())
    assert fingerprint(body, None).chain[-WIDTH:].hex() == "362d2d8cd03684ad"
