"""The router compares its rendering with a replica's. tests/real_vllm has the same on real vLLM."""

from dataclasses import replace
from pathlib import Path

import pytest
from aiohttp import web

from router.config.settings import ModelSettings
from router.fleet.tokenizers.files import find_tokenizer
from router.lab.engine.replica import MODEL, SimReplica
from router.prompt.body import Body
from router.prompt.encoder import Encoder
from router.prompt.inputs import NEWEST, unlimited
from router.prompt.openai_api import read_chat
from tests.prompt.vocabularies import DEEPSEEK_TOKENS, with_added_tokens
from tests.rig.stack import FAST, chat, until

TEMPLATE = (
    "{% if enable_thinking is not false %}Think first.\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
)
OTHER_TEMPLATE = "Be kind, and say what you do not know. " * 20 + TEMPLATE


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = with_added_tokens(tmp_path_factory.mktemp("model"), DEEPSEEK_TOKENS).parent
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def ours(folder):
    spec = find_tokenizer(str(folder), ModelSettings())
    return spec, Encoder(spec).resuming


class Tokenizing:
    """A simulated replica that also has vLLM's tokenizer routes."""

    def __init__(self, encoder, template=None):
        self.encoder, self.template = encoder, template
        self.status, self.probes, self.shift = 200, 0, 0

    async def start(self, stack, folder):
        self.engine = SimReplica(FAST, self.encoder, str(folder))
        app = self.engine.app()
        app.router.add_post("/tokenize", self.tokenize)
        app.router.add_post("/detokenize", self.detokenize)
        if self.template:
            app.router.add_get("/tokenizer_info", self.info)
        self.url = await stack.serve(app)
        return self

    async def tokenize(self, request):
        self.probes += 1
        ids = self.encoder.token_ids(read_chat(Body(await request.read()), unlimited)[0])
        return web.json_response({"tokens": [n + self.shift for n in ids]}, status=self.status)

    async def detokenize(self, request):
        ids = [n - self.shift for n in (await request.json())["tokens"]]
        return web.json_response({"prompt": self.encoder.tokenizer.decode(ids, False)})

    async def info(self, request):
        return web.json_response({"chat_template": self.template})


@pytest.fixture
def replica_with(stack, folder, ours):
    def start(tells=None, **changes):
        encoder = Encoder(replace(ours[0], **changes), shared=ours[1])
        return Tokenizing(encoder, tells).start(stack, folder)

    return start


async def finding(router):
    (model,) = (await router.admin("/fleet")).json["models"]
    assert await router.metric("prompt_check", model=MODEL, result=model["prompt_check"]) == 1
    return model["prompt_check"], model["prompt_advice"]


async def miscount(router, body):
    reply = await router.post(body)
    return router.app.reporter.recent[-1].tokens - reply.json["usage"]["prompt_tokens"]


async def test_a_replica_that_renders_alike_is_asked_once(stack, replica_with, caplog):
    replicas = [await replica_with(), await replica_with()]
    router = await stack.router(replicas)
    assert await miscount(router, chat(1)) == 0
    assert await finding(router) == ("equal", "")
    assert sorted(replica.probes for replica in replicas) == [0, 3]
    assert "differently" not in caplog.text


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"templates": {"default": OTHER_TEMPLATE}, "tells": OTHER_TEMPLATE}, "--chat-template"),
        (
            {"variables": {"enable_thinking": False}},
            'chat_template_kwargs to {"enable_thinking": false}',
        ),
        ({"content_as_parts": True}, "--chat-template-content-format openai"),
        ({"layout": "deepseek_v4"}, "deepseek_v4"),
    ],
    ids=["template", "kwargs", "content format", "renderer"],
)
async def test_what_a_replica_shows_of_its_rendering_is_adopted(
    stack, replica_with, ours, caplog, changes, advice
):
    router = await stack.router([await replica_with(**changes)])
    result, said = await finding(router)
    assert result == "adopted" and advice in said and said in caplog.text
    assert await miscount(router, chat(1, 2)) == 0
    assert router.app.fleet.models[MODEL].scheme == ours[0].scheme


@pytest.mark.parametrize("tells", [None, "{% broken"])
async def test_an_unknown_template_is_reported_and_its_length_learned(
    stack, replica_with, caplog, tells
):
    router = await stack.router([await replica_with(tells, templates={"default": OTHER_TEMPLATE})])
    result, advice = await finding(router)
    assert result == "differs" and f"models.{MODEL}.chat_template " in advice
    assert advice in caplog.text
    errors = [await miscount(router, chat(n)) for n in range(12)]
    assert errors[0] < -200 and abs(errors[-1]) < 30


async def test_other_ids_for_the_same_text_are_harmless_but_another_vocabulary_is_not(
    stack, replica_with, encoder
):
    replica = await replica_with()
    replica.shift = 1
    assert await finding(await stack.router([replica])) == ("equal", "")
    replica.encoder = encoder
    result, advice = await finding(await stack.router([replica]))
    assert result == "differs" and "--tokenizer" in advice


async def test_a_busy_replica_delays_the_check_and_not_the_start(stack, replica_with, monkeypatch):
    monkeypatch.setattr("router.fleet.tokenizers.loader._FIRST_RETRY_S", 0.05)
    replica = await replica_with()
    replica.status = 503
    router = await stack.router([replica])
    assert await finding(router) == ("unchecked", "")
    replica.status = 200
    await until(lambda: router.metric("prompt_check", result="equal"))


async def test_the_check_is_made_again_when_its_replica_is_replaced(stack, replica_with, ours):
    replica = await replica_with(variables={"enable_thinking": False})
    router = await stack.router([replica])
    assert (await finding(router))[0] == "adopted"
    replica.encoder = replica.engine.encoder = Encoder(ours[0], shared=ours[1])
    (server,) = router.app.fleet.servers.values()
    server.note_down("it was restarted")
    await until(lambda: router.metric("prompt_check", result="equal"))
    assert router.app.fleet.models[MODEL].tokenizer == ours[0]


@pytest.mark.parametrize("version", ["0.33.0", "0.1.dev7"])
async def test_how_a_replica_reads_agents_tools_is_probed_whatever_its_version(
    stack, spec, version
):
    replica = Tokenizing(Encoder(spec))  # which reads them as the newest vLLM does
    await replica.start(stack, Path(spec.path).parent)
    replica.engine.version = version
    router = await stack.router([replica])
    assert (await finding(router))[0] == "equal"
    assert router.app.fleet.models[MODEL].tokenizer.vllm == NEWEST
