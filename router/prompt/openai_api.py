"""Reads the prompts out of chat completions, completions and embeddings requests."""

from typing import Any

from router.prompt.body import Body
from router.prompt.inputs import (
    NEWEST,
    Chat,
    Input,
    Tick,
    Version,
    function_tool,
    template_variables,
)
from router.prompt.media import with_stand_ins


def read_chat(body: Body, tick: Tick, vllm: Version = NEWEST) -> list[Input]:
    if token_ids := body.get("kv_transfer_params", {}).get("prompt_token_ids"):
        return [Input(token_ids)]
    return [_chat(body, body.get("messages"), tick, vllm)]


def read_chat_batch(body: Body, tick: Tick, vllm: Version = NEWEST) -> list[Input]:
    inputs = []
    for messages in body.get("messages"):
        tick()
        inputs.append(_chat(body, messages, tick, vllm))
    return inputs


def read_completions(body: Body, tick: Tick, vllm: Version = NEWEST) -> list[Input]:
    return _plain(body, body.get("prompt"), tick)


def read_embeddings(body: Body, tick: Tick, vllm: Version = NEWEST) -> list[Input]:
    if "messages" in body:
        return [_chat(body, body.get("messages"), tick, vllm, generation_prompt=False)]
    return _plain(body, body.get("input"), tick)


def _chat(
    body: Body, messages: Any, tick: Tick, vllm: Version, generation_prompt: bool = True
) -> Input:
    variables = template_variables(
        body.get("chat_template_kwargs", {}),
        body.get("reasoning_effort"),
        add_generation_prompt=body.get("add_generation_prompt", generation_prompt),
        continue_final_message=body.get("continue_final_message", False),
    )
    if (documents := body.get("documents")) is not None:
        variables["documents"] = documents
    tools = body.get("tools")
    if tools is not None:
        tools = [function_tool(tool["function"], tool.get("defer_loading")) for tool in tools]
    messages, media = with_stand_ins(messages, tick)
    return _input(
        body, Chat(messages, tools, variables, vllm=vllm, media=media), special_tokens=False
    )


def _plain(body: Body, prompt: Any, tick: Tick) -> list[Input]:
    if not prompt:
        return []
    single = isinstance(prompt, str) or isinstance(prompt[0], int)
    inputs = []
    for content in [prompt] if single else prompt:
        tick()
        inputs.append(_input(body, content, special_tokens=True))
    return inputs


def _input(body: Body, content: Chat | str | list[int], special_tokens: bool) -> Input:
    found = Input(content, bool(body.get("add_special_tokens", special_tokens)))
    if (keep := body.get("truncate_prompt_tokens", 0)) > 0:
        if body.get("truncation_side") == "right":
            found.keep_first = keep
        else:
            found.keep_last = keep
    return found
