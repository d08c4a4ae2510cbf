"""Against the ids that reached vLLM 0.33.0's engine, as captured in tests/data."""

import json

import pytest

from router.api.routes import ROUTES
from router.config.settings import ModelSettings
from router.fleet.tokenizers.files import find_tokenizer
from router.prompt.body import Body
from router.prompt.encoder import Encoder
from router.prompt.inputs import unlimited
from tests.rig import DATA
from tests.rig.vllm import MODEL

CASES = [json.loads(line) for line in (DATA / "vllm_token_ids.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def encoders(real_spec):
    custom = ModelSettings(chat_template=DATA / "tools_template.jinja")
    return {
        "stock": Encoder(real_spec),
        "tools_template.jinja": Encoder(find_tokenizer(MODEL, custom)),
    }


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_ids_equal_vllms(case, encoders):
    inputs = ROUTES[case["path"]].read(Body(json.dumps(case["request"]).encode()), unlimited)
    assert [encoders[case["template"]].token_ids(source) for source in inputs] == case["token_ids"]
