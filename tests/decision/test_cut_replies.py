"""Every route's reply, streamed or not and cut at any byte, bills no more than the engine did."""

import json
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.api.routes import ROUTES
from router.decision.metering import Metering
from router.prompt.body import Body
from router.prompt.inputs import Input, unlimited
from tests.decision.test_metering import PATHS, events
from tests.rig import ROOT
from tests.rig.decisions import Decisions
from tests.rig.stack import MODEL, SECRET, TENANTS, key

# docs/usage.md states this margin. A token such as `<think>` can be counted as two.
MARGIN, MARGIN_TOKENS = 0.02, 4

TEXTS = [
    (ROOT / "README.md").read_text(),
    Path(json.decoder.__file__).read_text(),
    json.dumps({"path": "a/b.py", "lines": [{"at": n, "text": "\tif x:\n"} for n in range(99)]}),
    "路由器把相关的请求送到同一个副本。Ответ приходит быстрее. उत्तर जल्दी आता है। 🙂 " * 30,
]
API_OF = {path: api for api, path in PATHS.items()}
FIRST_TOKEN = {"chat": 1, "completions": 0, "messages": 2, "responses": 4}
FORM = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n%b\r\n--b--'


def request_for(route, text, most):
    if route.takes_form:
        return FORM % (text.encode() * 50)
    turns = [{"role": "user", "content": text}]
    fields = {
        "/v1/chat/completions/batch": {"messages": [turns] * 3},
        "/v1/completions": {"prompt": text},
        "/v2/embed": {"texts": [text] * 2},
    }.get(route.path)
    if not route.is_matched:
        fields = fields or {"query": text[:20], "documents": [text] * 3}
    elif route.is_pooling or route.api == "responses":
        fields = {"input": text}
    limits = dict.fromkeys(route.answer_limits, most)
    return {"model": MODEL, **(fields or {"messages": turns}), **limits}


def stream_of(api, texts, prompt):
    """vLLM's own events, with these texts."""
    real, first = events(api), FIRST_TOKEN[api]
    sample = b'" the"' if api == "completions" else b'"The"'
    opening = [e.replace(b'"input_tokens":43', b'"input_tokens":%d' % prompt) for e in real[:first]]
    return opening + [
        real[first].replace(sample, json.dumps(t, ensure_ascii=False).encode()) for t in texts
    ]


@pytest.mark.parametrize("path", ROUTES)
@settings(max_examples=30)
@given(seed=st.integers(), streams=st.booleans(), tokens_an_event=st.sampled_from([1, 1, 3, 400]))
async def test_no_line_bills_more_than_the_engine_did(
    real_spec, real_encoder, path, seed, streams, tokens_an_event
):
    rng, route, api = random.Random(seed), ROUTES[path], API_OF.get(path)
    rig = Decisions(tenants=TENANTS, salt_secret=SECRET, canary={"trust_routes": list(ROUTES)})
    rig.set_servers(a=1)
    rig.decider.offload._fingerprint._encoders[real_spec] = real_encoder
    rig.fleet.set_tokenizer(MODEL, real_spec)
    asked, answer = (rng.choice(TEXTS)[rng.randrange(500) :][: rng.randint(1, 1500)] for _ in "12")
    ids = real_encoder.token_ids(Input(answer)) if route.answer_limits else []
    body = request_for(route, asked, len(ids) + rng.randrange(3))
    prompt = 0
    if route.read and not route.takes_form:
        inputs = route.read(Body(json.dumps(body).encode()), unlimited)
        prompt = sum(len(real_encoder.token_ids(each)) for each in inputs)
    usage = json.dumps({"usage": {"prompt_tokens": prompt, "completion_tokens": len(ids)}}).encode()
    if is_stream := bool(streams and api):
        ends = [*range(tokens_an_event, len(ids), tokens_an_event), len(ids)]
        # As in vLLM, an event never ends within a character.
        so_far = [real_encoder.tokenizer.decode(ids[:end]).rstrip("\ufffd") for end in ends]
        texts = [now[len(before) :] for before, now in zip(["", *so_far], so_far, strict=False)]
        parts = [*stream_of(api, texts, prompt), b"data: %b\n\n" % usage]
        body["stream"], made = True, [0] * FIRST_TOKEN[api] + [*ends, len(ids)]
    else:
        parts, made = [json.dumps({"text": answer})[:-1].encode() + b"," + usage[1:]], [len(ids)]
    reply = b"".join(parts)
    cut = rng.randint(0, len(reply))

    decision = await rig.decide(body, key("acme"), path)
    decision.body_parts()
    metering, size = Metering(decision, is_stream), rng.choice([7, 300, 1 << 20])
    for start in range(0, cut, size):
        metering.feed(reply[start : min(cut, start + size)])
    metering.end(200 if cut == len(reply) else None)
    decision.settle()

    sent = 0
    whole_parts = [
        count for part, count in zip(parts, made, strict=True) if (sent := sent + len(part)) <= cut
    ]
    bill, output = decision.request.record.bill, max(whole_parts, default=0)
    assert bill.prompt == prompt and bill.cached == 0
    assert bill.output <= output * (1 + MARGIN) + MARGIN_TOKENS
    if tokens_an_event == 1 and answer.isascii():
        assert bill.output >= output
    assert bill.is_estimate or cut == len(reply) or not route.read
