"""Has a replica write the rest of an answer.

The answer so far becomes part of the prompt. A chat template may change it on the way, so the
replica first shows the tokens that it would use, and those must read as the old prompt and then the
answer.
"""

import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator
from itertools import takewhile
from operator import eq
from typing import Any, Protocol

from router.api.usage import Usage
from router.proxy.resume.original import Original
from router.proxy.resume.progress import CannotResume, ChatProgress, Finish
from router.proxy.resume.transcript import Event

_REASONING, _TEXT = "Reasoning", "Text"
_CONTEXT_TOKENS = 8  # before the answer, since a token's text can depend on those before it
_LAST_WORD = re.compile(r"\s*\S*\Z")


class Replica(Protocol):
    async def ask(self, path: str, fields: dict[str, Any]) -> dict[str, Any]: ...
    def stream(self, path: str, fields: dict[str, Any]) -> AsyncGenerator[Event]: ...


class Continuation:
    def __init__(self, original: Original, progress: ChatProgress, replica: Replica) -> None:
        self._original, self._progress, self._replica = original, progress, replica
        self._prompt: list[int] = []
        self._output = 0
        self._finish = progress.finish or Finish("length")

    async def events(self, prompt_tokens: int | None, cached: int | None) -> AsyncGenerator[bytes]:
        """`prompt_tokens` is the old prompt's length, where it has to be checked."""
        progress, given = self._progress, self._original.prompt.get("prompt")
        if isinstance(given, list) and not all(type(token) is int for token in given):
            raise CannotResume("its several prompts")
        self._prompt = (
            given if isinstance(given, list) else await self._tokens(self._original.prompt)
        )
        if prompt_tokens not in (None, len(self._prompt)):
            raise CannotResume("another rendering of its prompt")
        reasoning, is_open = progress.reasoning, True
        if reasoning and not progress.text:
            async for text in self._rest_of_reasoning():
                reasoning += text
                yield progress.piece({"reasoning": text})
            is_open = self._finish.reason == "reasoned"
        if is_open:
            async for delta in self._rest_of_text(reasoning):
                yield progress.piece(delta)
        prompt = len(self._prompt)
        yield progress.ending(
            self._finish, Usage(prompt, cached and min(cached, prompt - 1), self._output)
        )

    async def _rest_of_reasoning(self) -> AsyncIterator[str]:
        """A template closes any reasoning that it is given, so this part is a plain completion. The
        template shows how reasoning opens and closes."""
        shown = await self._after_prompt(await self._tokens(self._with_answer(_REASONING, _TEXT)))
        opening, found, rest = (shown or "").partition(_REASONING)
        closing = rest.removesuffix(_TEXT).strip()
        if not (found and closing and self._progress.may_reason) or self._original.stops:
            raise CannotResume("a cut in its reasoning")
        reasoning = self._progress.reasoning
        ids = await self._prompt_and(
            opening.rstrip() + reasoning if reasoning[0].isspace() else opening + reasoning
        )
        fields = {"prompt": ids, "stop": closing, "skip_special_tokens": False}
        async for delta in self._generate("/v1/completions", fields, ids):
            yield delta["content"]
        if self._finish.stop == closing:
            self._finish = Finish("reasoned")

    async def _rest_of_text(self, reasoning: str) -> AsyncIterator[dict[str, Any]]:
        original, text = self._original, self._progress.text
        kept = text
        if original.stops and original.sampling.get("temperature") == 0:
            # vLLM holds back what may begin a stop string, so the text may end within a token.
            kept = text[: _LAST_WORD.search(text, max(0, len(text) - 100)).start()]  # type: ignore[union-attr]
        if "prompt" in original.prompt:
            ids = await self._prompt_and(kept)
            path, fields = "/v1/completions", {"prompt": ids}
        else:
            kept, fields, ids = await self._chat_with(reasoning, kept)
            path, fields = "/v1/chat/completions", fields | original.tool_options
        seam = _Seam(text, len(text) - len(kept), original.stops)
        async with contextlib.aclosing(self._generate(path, fields, ids)) as deltas:
            async for delta in deltas:
                if delta.keys() - {"content", "tool_calls"}:
                    raise CannotResume("reasoning after its text")
                if content := seam.feed(delta.pop("content", ""), is_last=bool(delta)):
                    delta["content"] = content
                if seam.stop:
                    self._finish = Finish("stop", seam.stop)
                    return
                if delta:
                    yield delta
        if content := seam.feed("", is_last=True):
            yield {"content": content}

    async def _chat_with(self, reasoning: str, text: str) -> tuple[str, dict[str, Any], list[int]]:
        """The text that the template takes, which many strip of its last spaces, and the request."""
        for kept in dict.fromkeys((text, text.rstrip())):
            fields = self._with_answer(reasoning, kept)
            ids = await self._tokens(fields)
            shown = await self._after_prompt(ids)
            if shown is not None and shown.endswith(kept):
                before = shown.removesuffix(kept)
                if reasoning.strip() in before if reasoning else not before:
                    return kept, fields, ids
        raise CannotResume("a template that changes the answer")

    async def _prompt_and(self, text: str) -> list[int]:
        """Some tokenizers put a space before any text, and then a line break has to take it."""
        for lead in ("", "\n"):
            lead_ids = (
                await self._tokens({"prompt": lead, "add_special_tokens": False}) if lead else []
            )
            ids = await self._tokens({"prompt": lead + text, "add_special_tokens": False})
            if await self._after_prompt(ids := self._prompt + ids[len(lead_ids) :]) == text:
                return ids
        raise CannotResume("text that its tokenizer changes")

    async def _generate(
        self, path: str, fields: dict[str, Any], ids: list[int]
    ) -> AsyncGenerator[dict[str, Any]]:
        original = self._original
        self._output = before = max(0, len(ids) - len(self._prompt))
        left = original.max_tokens and original.max_tokens - before
        if self._progress.finish or (left is not None and left <= 0):
            self._output = min(before, original.max_tokens or before)
            self._finish = self._progress.finish or Finish("length")
            return
        least = max(0, original.sampling.get("min_tokens", 0) - before)
        fields = original.sampling | fields | {"max_tokens": left, "min_tokens": least}
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        async with contextlib.aclosing(self._replica.stream(path, fields)) as events:
            async for event in events:
                for choice in event.get("choices") or ():
                    delta = choice.get("delta") or {"content": choice.get("text")}
                    if delta := {k: v for k, v in delta.items() if v and k != "role"}:
                        self._output += 1
                        yield delta
                    if reason := choice.get("finish_reason"):
                        self._finish = Finish(reason, choice.get("stop_reason"))
                if usage := event.get("usage"):
                    self._output = before + usage["completion_tokens"]

    def _with_answer(self, reasoning: str, text: str) -> dict[str, Any]:
        prompt = self._original.prompt
        if not (reasoning or text):
            return prompt
        answer = {"role": "assistant", "content": text} | (
            {"reasoning": reasoning} if reasoning else {}
        )
        flags = {"add_generation_prompt": False, "continue_final_message": True}
        return prompt | flags | {"messages": [*prompt["messages"], answer]}

    async def _tokens(self, fields: dict[str, Any]) -> list[int]:
        return list((await self._ask("/tokenize", fields))["tokens"])

    async def _after_prompt(self, ids: list[int]) -> str | None:
        """The text that follows the old prompt in these tokens. None if they do not start with it."""
        same = sum(1 for _ in takewhile(bool, map(eq, self._prompt, ids)))
        start = max(0, same - _CONTEXT_TOKENS)
        old, new = [
            str((await self._ask("/detokenize", {"tokens": tokens[start:]}))["prompt"])
            for tokens in (self._prompt, ids)
        ]
        return new.removeprefix(old) if new.startswith(old) else None

    async def _ask(self, path: str, fields: dict[str, Any]) -> dict[str, Any]:
        return await self._replica.ask(
            path, fields | {"model": self._original.sampling.get("model")}
        )


class _Seam:
    """Joins new text to the old. The model must first repeat the end that it was not given, and a
    stop string may lie across the two, where vLLM would not see it."""

    def __init__(self, sent: str, repeated_chars: int, stops: list[str]) -> None:
        self._expected = sent[len(sent) - repeated_chars :]
        self._stops, self._reach = stops, max(map(len, stops), default=1) - 1
        self._tail = sent[max(0, len(sent) - self._reach) :]
        self._new: str | None = ""  # None once past the seam
        self.stop = ""

    def feed(self, text: str, is_last: bool) -> str:
        if self._new is None:
            return text
        self._new += text
        if len(self._new) < len(self._expected) + self._reach and not is_last:
            return ""
        if not self._new.startswith(self._expected):
            raise CannotResume("another continuation than the text that was sent")
        text, self._new = self._new.removeprefix(self._expected), None
        across = self._tail + text[: self._reach]
        self.stop = next((stop for stop in self._stops if stop in across), "")
        return "" if self.stop else text
