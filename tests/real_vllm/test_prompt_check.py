"""The self-check against a real replica that was started with a template and kwargs of its own."""

import pytest

from tests.rig import vllm
from tests.rig.stack import chat

pytestmark = pytest.mark.vllm

TEMPLATE = (
    "{% if enable_thinking is not false %}Think first.\n{% endif %}{{ tools | default(none) | tojson }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
)


async def test_a_replicas_own_template_and_kwargs_are_adopted(stack, tmp_path):
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    flags = [
        *("--chat-template", tmp_path / "own.jinja", "--enable-tokenizer-info-endpoint"),
        *("--default-chat-template-kwargs", '{"enable_thinking": false}'),
    ]
    with vllm.replicas(flags) as urls:
        router = await stack.router(urls)
        finding = router.app.fleet.models[vllm.MODEL].tokenizer.finding
        assert finding.result == "adopted"
        assert "--chat-template" in finding.advice and '"enable_thinking": false' in finding.advice
        reply = await router.post(chat(1, 2, model=vllm.MODEL))
        assert router.app.reporter.recent[-1].tokens == reply.json["usage"]["prompt_tokens"]

        settings = {"chat_template_kwargs": {"enable_thinking": False}}
        mended = await stack.router(
            urls, chat_template=str(tmp_path / "own.jinja"), models={vllm.MODEL: settings}
        )
        assert await mended.metric("prompt_check", result="equal") == 1
