"""The simulated replica's replies, with the fields of vLLM's that clients and routers read."""

import json
from typing import Any


def _data(payload: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % json.dumps(payload, separators=(",", ":")).encode()


def _event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\n" % kind.encode() + _data({"type": kind, **fields})


class ChatReply:
    whole_kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def __init__(self, reply_id: str, model: str, prompt_tokens: int, wants_usage: bool) -> None:
        self._head = {"id": reply_id, "created": 0, "model": model}
        self._prompt_tokens, self._wants_usage = prompt_tokens, wants_usage

    def before_prefill(self) -> bytes:
        return b""

    def before_first_token(self) -> bytes:
        return self._chunk({"delta": {"role": "assistant", "content": ""}})

    def token(self, text: str) -> bytes:
        return self._chunk(self._piece(text))

    def ending(self, text: str, cached: int | None, output: int) -> bytes:
        usage = self._usage(cached, output)
        last = _data({**self._head, "object": self.chunk_kind, "choices": [], "usage": usage})
        finish = self._chunk({**self._piece(""), "finish_reason": "length"})
        return finish + (last if self._wants_usage else b"") + b"data: [DONE]\n\n"

    def whole(self, text: str, cached: int | None, output: int) -> dict[str, Any]:
        choices = [{"index": 0, **self._answer(text), "finish_reason": "length"}]
        usage = self._usage(cached, output)
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": usage}

    def _piece(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text}}

    def _answer(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}

    def _chunk(self, fields: dict[str, Any]) -> bytes:
        choice = {"index": 0, "finish_reason": None, **fields}
        return _data({**self._head, "object": self.chunk_kind, "choices": [choice]})

    def _usage(self, cached: int | None, output: int) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "total_tokens": self._prompt_tokens + output,
            "completion_tokens": output,
            "prompt_tokens_details": None if cached is None else {"cached_tokens": cached},
        }


class CompletionReply(ChatReply):
    whole_kind = chunk_kind = "text_completion"

    def before_first_token(self) -> bytes:
        return b""

    def _piece(self, text: str) -> dict[str, Any]:
        return {"text": text}

    _answer = _piece


class TokenReply(CompletionReply):
    def _piece(self, text: str) -> dict[str, Any]:
        return {"token_ids": [len(word) for word in text.split()]}

    _answer = _piece


class MessagesReply(ChatReply):
    def before_first_token(self) -> bytes:
        message: dict[str, Any] = {**self.whole("", None, 0), "content": [], "stop_reason": None}
        block = {"type": "text", "text": ""}
        return _event("message_start", message=message) + _event(
            "content_block_start", content_block=block, index=0
        )

    def token(self, text: str) -> bytes:
        return _event("content_block_delta", delta={"type": "text_delta", "text": text}, index=0)

    def ending(self, text: str, cached: int | None, output: int) -> bytes:
        delta = {"stop_reason": "max_tokens", "stop_sequence": None}
        return (
            _event("content_block_stop", index=0)
            + _event("message_delta", delta=delta, usage=self._usage(cached, output))
            + _event("message_stop")
        )

    def whole(self, text: str, cached: int | None, output: int) -> dict[str, Any]:
        return {
            **self._head,
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": text}],
            "stop_reason": "max_tokens",
            "usage": self._usage(cached, output),
        }

    def _usage(self, cached: int | None, output: int) -> dict[str, Any]:
        usage = {"input_tokens": self._prompt_tokens - (cached or 0), "output_tokens": output}
        if cached is not None:
            usage |= {"cache_creation_input_tokens": 0, "cache_read_input_tokens": cached}
        return usage


class ResponsesReply(ChatReply):
    def before_prefill(self) -> bytes:
        response = {**self._head, "object": "response", "output": [], "status": "in_progress"}
        return _event("response.created", response=response)

    def before_first_token(self) -> bytes:
        item = _event("response.output_item.added", output_index=0, item=_message())
        place = {"output_index": 0, "content_index": 0}
        return item + _event("response.content_part.added", **place, part=_output_text(""))

    def token(self, text: str) -> bytes:
        return _event("response.output_text.delta", delta=text, output_index=0, content_index=0)

    def ending(self, text: str, cached: int | None, output: int) -> bytes:
        item = _event("response.output_item.done", output_index=0, item=_message(text))
        return item + _event("response.completed", response=self.whole(text, cached, output))

    def whole(self, text: str, cached: int | None, output: int) -> dict[str, Any]:
        return {
            **self._head,
            "object": "response",
            "status": "completed",
            "output": [_message(text)],
            "usage": {
                "input_tokens": self._prompt_tokens,
                "input_tokens_details": {"cached_tokens": cached or 0},
                "output_tokens": output,
                "total_tokens": self._prompt_tokens + output,
            },
        }


def _message(*texts: str) -> dict[str, Any]:
    content = list(map(_output_text, texts))
    return {"id": "msg_0", "type": "message", "role": "assistant", "content": content}


def _output_text(text: str) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": []}


REPLIES: dict[str, type[ChatReply]] = {
    "/v1/chat/completions": ChatReply,
    "/v1/completions": CompletionReply,
    "/v1/messages": MessagesReply,
    "/v1/responses": ResponsesReply,
    "/inference/v1/generate": TokenReply,
}
