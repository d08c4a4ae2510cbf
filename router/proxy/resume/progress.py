"""How far an answer had got, and how to write the rest of it in its own API's events."""

import json
from typing import Any, NamedTuple

from router.api.usage import Usage
from router.proxy.resume.transcript import Event


class CannotResume(Exception):
    """No continuation is known to be one that the model could have given. It holds the reason."""


class Finish(NamedTuple):
    reason: str  # as chat completions give it
    stop: str | int | None = None  # the stop string or token that ended it


def _data(event: Event) -> bytes:
    return b"data: %b\n\n" % json.dumps(event, separators=(",", ":")).encode()


def _named(kind: str, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), _data({"type": kind, **fields}))


class ChatProgress:
    may_reason = True  # it can be cut in its reasoning, and still write the rest

    def __init__(self, sent: list[Event], wants_usage: bool) -> None:
        self.sent, self._wants_usage = sent, wants_usage
        self.text = self.reasoning = ""
        self.prompt_tokens: int | None = None  # if the stream has said
        self.has_begun = False  # the client has more than the opening events
        self.is_plain = True  # it has only reasoning and text, and neither has ended
        self.finish: Finish | None = None
        for event in sent:
            self._read(event)

    @property
    def id(self) -> str:
        return str(self.sent[0]["id"])

    def piece(self, delta: dict[str, Any]) -> bytes:
        """`delta` is as chat completions give it."""
        return self._chunk({"delta": delta})

    def ending(self, finish: Finish, usage: Usage) -> bytes:
        counts: dict[str, Any] = {
            "prompt_tokens": usage.prompt,
            "total_tokens": usage.prompt + usage.output,
            "completion_tokens": usage.output,
        }
        if usage.cached is not None:
            counts["prompt_tokens_details"] = {"cached_tokens": usage.cached}
        last = self._chunk(
            {**self._empty(), "finish_reason": finish.reason, "stop_reason": finish.stop}
        )
        counted = _data(self._head() | {"choices": [], "usage": counts})
        return last * (not self.finish) + counted * self._wants_usage + b"data: [DONE]\n\n"

    def _read(self, event: Event) -> None:
        self._wants_usage &= bool(event.get("choices"))
        for choice in event.get("choices") or ():
            delta = {name: value for name, value in choice.get("delta", {}).items() if value}
            self.text += delta.get("content") or choice.get("text") or ""
            self.reasoning += delta.get("reasoning") or delta.get("reasoning_content") or ""
            self.is_plain &= delta.keys() <= {"role", "content", "reasoning", "reasoning_content"}
            if reason := choice.get("finish_reason"):
                self.finish = Finish(reason)
            self.has_begun = bool(self.text or self.reasoning or self.finish or not self.is_plain)

    def _head(self) -> Event:
        return {name: self.sent[0].get(name) for name in ("id", "object", "created", "model")}

    def _empty(self) -> dict[str, Any]:
        return {"delta": {"content": ""}}

    def _chunk(self, fields: dict[str, Any]) -> bytes:
        choice = {"index": 0, "logprobs": None, "finish_reason": None, **fields}
        return _data(self._head() | {"choices": [choice]})


class CompletionProgress(ChatProgress):
    def piece(self, delta: dict[str, Any]) -> bytes:
        return self._chunk({"text": delta["content"]})

    def _empty(self) -> dict[str, Any]:
        return {"text": ""}


class MessagesProgress(ChatProgress):
    may_reason = False

    @property
    def id(self) -> str:
        return str(self.sent[0]["message"]["id"])

    def piece(self, delta: dict[str, Any]) -> bytes:
        text = {"type": "text_delta", "text": delta["content"]}
        return _named("content_block_delta", delta=text, index=self._index)

    def ending(self, finish: Finish, usage: Usage) -> bytes:
        stop = finish.stop if isinstance(finish.stop, str) else None
        reason = "stop_sequence" if stop else "end_turn"
        delta = {"stop_reason": "max_tokens" if finish.reason == "length" else reason}
        counts = {"input_tokens": usage.prompt - (usage.cached or 0), "output_tokens": usage.output}
        if usage.cached is not None:
            counts |= {"cache_creation_input_tokens": 0, "cache_read_input_tokens": usage.cached}
        return (
            _named("content_block_stop", index=self._index)
            + _named("message_delta", delta=delta | {"stop_sequence": stop}, usage=counts)
            + _named("message_stop")
        )

    def _read(self, event: Event) -> None:
        kind, delta = event["type"], event.get("delta", {})
        if kind == "message_start":
            counts = event["message"]["usage"]
            self.prompt_tokens = sum(
                n or 0 for k, n in counts.items() if k.endswith("input_tokens")
            )
            return
        self.has_begun = True
        if kind == "content_block_start":
            self._index = event["index"]
            self.is_plain &= not self.text and event["content_block"]["type"] in (
                "thinking",
                "text",
            )
        self.is_plain &= kind != "message_delta"
        self.text += delta.get("text") or ""
        self.reasoning += delta.get("thinking") or ""


class ResponsesProgress(ChatProgress):
    may_reason = False

    def __init__(self, sent: list[Event], wants_usage: bool) -> None:
        self._done: list[Event] = []
        super().__init__(sent, wants_usage)

    @property
    def id(self) -> str:
        return str(self.sent[0]["response"]["id"])

    def piece(self, delta: dict[str, Any]) -> bytes:
        self.text += delta["content"]
        return self._next("output_text.delta", **self._place, delta=delta["content"], logprobs=[])

    def ending(self, finish: Finish, usage: Usage) -> bytes:
        status = "incomplete" if finish.reason == "length" else "completed"
        part: Event = {
            "type": "output_text",
            "text": self.text,
            "annotations": [],
            "logprobs": None,
        }
        item = self._item | {"content": [part], "status": status}
        response = self.sent[0]["response"] | {"status": status, "output": [*self._done, item]}
        response["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached or 0, "cache_write_tokens": 0},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.prompt + usage.output,
        }
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return (
            self._next("output_text.done", **self._place, text=self.text, logprobs=[])
            + self._next("content_part.done", **self._place, part=part)
            + self._next("output_item.done", output_index=self._place["output_index"], item=item)
            + self._next(status, response=response)
        )

    def _read(self, event: Event) -> None:
        kind, self._number = (
            event["type"].removeprefix("response."),
            event.get("sequence_number", 0),
        )
        self.has_begun |= kind not in ("created", "in_progress")
        if kind == "output_item.added":
            self._item = event["item"]
            self.is_plain &= not self.text and self._item["type"] in ("reasoning", "message")
        elif kind == "output_item.done":
            self._done.append(event["item"])
        elif kind == "reasoning_text.delta":
            self.reasoning += event["delta"]
        elif kind == "output_text.delta":
            self.text += event["delta"]
            self._place = {
                key: event.get(key) for key in ("item_id", "output_index", "content_index")
            }

    def _next(self, kind: str, **fields: Any) -> bytes:
        self._number += 1
        return _named(f"response.{kind}", **fields, sequence_number=self._number)


PROGRESS: dict[str, type[ChatProgress]] = {
    "/v1/chat/completions": ChatProgress,
    "/v1/completions": CompletionProgress,
    "/v1/messages": MessagesProgress,
    "/v1/responses": ResponsesProgress,
}
