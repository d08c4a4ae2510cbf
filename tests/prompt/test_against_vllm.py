"""Our renderings beside those of vLLM's own renderers, for every request in `client_requests`."""

import json
import shutil
from dataclasses import replace

import pytest

from router.api.routes import ROUTES
from router.config.settings import ModelSettings
from router.fleet.tokenizers.files import find_tokenizer
from router.prompt.body import Body
from router.prompt.encoder import Encoder
from router.prompt.inputs import unlimited
from tests.prompt import third_party
from tests.prompt.client_requests import REQUESTS
from tests.prompt.vocabularies import BAR, DEEPSEEK_TOKENS, with_added_tokens
from tests.rig.vllm import MODEL, OLDEST

pytestmark = pytest.mark.vllm

# These print all that a template is given, so they differ wherever any template could.
DUMP = (
    "{{ messages | tojson }}{{ tools | default(none) | tojson }}{# content #}"
    "{{ [enable_thinking, thinking, reasoning_effort, documents, add_generation_prompt] }}"
)
DUMPS = {
    "dump": DUMP,
    "dump with developer": DUMP + "{# 'developer' #}",
    "dump of parts": DUMP
    + "{% for m in messages %}{% for p in m.content %}{% endfor %}{% endfor %}",
}
DEFAULTS = {"enable_thinking": True, "reasoning_effort": "low"}
DEEPSEEK = ("deepseek_v32", "deepseek_v4", "deepseek_v41")
HARMONY_TOKENS = [f"<|{name}|>" for name in ("start", "end", "message", "channel", "call")]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    with_added_tokens(root / "deepseek", [*DEEPSEEK_TOKENS, f"<{BAR}System{BAR}>"])
    (root / "deepseek" / "tokenizer_config.json").write_text("{}")
    with_added_tokens(root / "harmony", HARMONY_TOKENS)
    (root / "harmony" / "config.json").write_text('{"architectures": ["GptOssForCausalLM"]}')
    (root / "mistral").mkdir()
    shutil.copy(third_party.mistral_file("tekken_240911.json"), root / "mistral" / "tekken.json")
    return root


@pytest.fixture(scope="module")
def templates():
    return DUMPS | third_party.public_templates()


@pytest.fixture(scope="module")
def expected(templates, folders):
    """For each setup, what vLLM makes of each request that it accepts. One run serves all tests."""
    setups = {name: {"template": source} for name, source in templates.items()}
    setups["defaults"] = {"template": DUMP, "kwargs": DEFAULTS}
    setups["harmony"] = {"mode": "harmony", "template": templates["trl/gptoss"]}
    setups["mistral"] = {"mode": "mistral", "tokenizer": str(folders / "mistral")}
    setups |= {mode: {"mode": mode, "tokenizer": str(folders / "deepseek")} for mode in DEEPSEEK}
    jobs = [{"model": MODEL, **setup} for setup in setups.values()]
    results = third_party.vllm_token_ids(jobs, REQUESTS.values(), folders)
    return {
        setup: {name: ids for name, ids in zip(REQUESTS, result, strict=True) if ids}
        for setup, result in zip(setups, results, strict=True)
    }


def source_of(name, *version):
    path, body = REQUESTS[name]
    return ROUTES[path].read(Body(json.dumps(body).encode()), unlimited, *version)[0]


def encoder_of(spec, shared=None):
    return Encoder(spec, lambda: third_party.NOW, shared)


def test_public_templates_render_as_in_vllm(templates, expected, real_spec):
    shared, differing = Encoder(real_spec).resuming, []
    for template, source in templates.items():
        if expected[template]:
            encoder = encoder_of(replace(real_spec, templates={"default": source}), shared)
            for name, ids in expected[template].items():
                # Text is compared, since transformers splits digits otherwise than this model's file.
                if encoder.render(source_of(name).content) != encoder.tokenizer.decode(ids, False):
                    differing.append((template, name))
    assert sum(len(expected[template]) for template in templates) > 8000
    assert differing == []


def test_default_template_kwargs_give_way_as_in_vllm(expected, real_spec):
    variables = real_spec.variables | DEFAULTS
    encoder = encoder_of(replace(real_spec, templates={"default": DUMP}, variables=variables))
    assert len(expected["defaults"]) == len(REQUESTS)
    for name, ids in expected["defaults"].items():
        assert encoder.token_ids(source_of(name)) == ids, name


def test_requests_are_read_as_the_oldest_vllm_reads_them(real_spec, tmp_path):
    jobs = [{"model": MODEL, "template": DUMPS["dump of parts"]}]
    (expected,) = third_party.vllm_token_ids(jobs, REQUESTS.values(), tmp_path, OLDEST)
    encoder = encoder_of(replace(real_spec, templates={"default": DUMPS["dump of parts"]}))
    accepted = {name: ids for name, ids in zip(REQUESTS, expected, strict=True) if ids}
    version = tuple(map(int, OLDEST.split(".")))
    assert [
        n for n, ids in accepted.items() if encoder.token_ids(source_of(n, version)) != ids
    ] == []
    assert len([n for n, ids in accepted.items() if encoder.token_ids(source_of(n)) != ids]) > 4


def test_harmony_renders_as_in_vllm(expected, folders):
    encoder = encoder_of(find_tokenizer(str(folders / "harmony"), ModelSettings()))
    assert len(expected["harmony"]) > 20
    for name, text in expected["harmony"].items():
        assert encoder.render(source_of(name).content) == text, name


@pytest.mark.parametrize("mode", [*DEEPSEEK, "mistral"])
def test_other_renderers_are_counted_within_a_tenth(mode, expected, folders):
    spec = find_tokenizer(str(folders / mode.partition("_")[0]), ModelSettings())
    encoder = encoder_of(replace(spec, layout=spec.layout or mode))
    counts = {
        name: (len(encoder.token_ids(source_of(name))), len(ids))
        for name, ids in expected[mode].items()
    }
    assert len(counts) > 20
    assert {name: pair for name, pair in counts.items() if abs(pair[0] / pair[1] - 1) > 0.1} == {}


def test_tekken_tokenizes_as_mistrals_library_does(expected, folders):
    encoder = encoder_of(find_tokenizer(str(folders / "mistral"), ModelSettings()))
    for name in ("completions: one question", "completions: long question"):
        assert encoder.token_ids(source_of(name)) == expected["mistral"][name]
