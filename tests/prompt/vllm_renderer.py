"""Runs in vLLM's environment: its own request classes and renderers, with no engine behind them.

The first file named holds "setups", "requests" as [path, body], and "now". The second
gets each setup's token ids for each request, or null where vLLM refuses the request. Harmony
has a vocabulary of its own, so its results are text.
"""

import asyncio
import json
import logging
import sys
from datetime import datetime
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from transformers.utils import chat_template_utils
from vllm.config import ModelConfig, VllmConfig
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import (
    AnthropicServingMessages,
    DisabledThinkingEffortResolver,
)
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.renderers.registry import renderer_from_config


@cache
def renderer_of(model, tokenizer, mode):
    config = ModelConfig(model=model, tokenizer=tokenizer, tokenizer_mode=mode, max_model_len=8192)
    return config, renderer_from_config(VllmConfig(model_config=config))


async def render_all(requests, model, tokenizer=None, mode="auto", template=None, kwargs=None):
    config, renderer = renderer_of(model, tokenizer or model, "auto" if mode == "harmony" else mode)
    given = {"chat_template": template, "default_chat_template_kwargs": kwargs or {}}
    given["chat_template_content_format"] = "auto"
    if hasattr(renderer, "set_chat_template_config"):  # the oldest vLLM has no such step
        renderer.set_chat_template_config(type(renderer.chat_template_config)(**given))
        given = {}
    online = OnlineRenderer(config, renderer, request_logger=None, enable_auto_tools=True, **given)
    online.use_harmony = mode == "harmony"  # vLLM sets it by the model's type
    efforts = DisabledThinkingEffortResolver(online)

    @cache
    def merges_system():
        return AnthropicServingMessages._should_merge_inline_system(online)

    async def render(path, body):
        if path == "/v1/responses":
            return (await online.render_responses(ResponsesRequest(**body))).engine_input
        if path == "/v1/messages":
            request = AnthropicMessagesRequest(**body)
            chat = AnthropicServingMessages.to_chat_completion_request(
                request,
                merge_inline_system=merges_system(),
                disabled_thinking_effort=await efforts.resolve_for(request),
            )
        else:
            chat = ChatCompletionRequest(**body)
        return (await online.render_chat(chat))[1][0]

    results = []
    for path, body in json.loads(requests):  # afresh, since vLLM changes what it is given
        try:
            ids = (await render(path, body))["prompt_token_ids"]
        except Exception:  # noqa: BLE001 - the server would answer with an error
            ids = None
        results.append(get_encoding().decode(ids) if ids and online.use_harmony else ids)
    return results


async def main(job_file, result_file):
    logging.disable()  # each refusal would be logged
    job = json.loads(Path(job_file).read_text())
    chat_template_utils.datetime = SimpleNamespace(now=lambda: datetime.fromisoformat(job["now"]))
    requests = json.dumps(job["requests"])
    results = [await render_all(requests, **setup) for setup in job["setups"]]
    Path(result_file).write_text(json.dumps(results))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
