"""From a request body to its `Prompt`, by tokens where possible and by bytes where not."""

import json
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from xxhash import xxh3_64_intdigest

from router.prompt.body import BadBody, Body, encode_leniently
from router.prompt.calibration import ingredients
from router.prompt.chain import (
    STRIDE,
    TOKEN_BYTES,
    WIDTH,
    Prompt,
    chain_of,
    digest,
    extend,
    fingerprint_at,
    framed,
    pack,
)
from router.prompt.conversation import content_of, normalise
from router.prompt.encoder import Encoder, Encoders, NoTemplate, TokenizerSpec
from router.prompt.inputs import (
    BILLING_LINE,
    NEWEST,
    Chat,
    Input,
    Message,
    OutOfTime,
    Tick,
    Version,
    tool_call,
    unlimited,
)
from router.prompt.loose import read_loosely
from router.prompt.outline import outline_of

Reader = Callable[[Body, Tick, Version], list[Input]]
Fallback = Literal["no_tokenizer", "no_template", "template_failed", "unreadable", "too_slow"]
TransfersBy = Literal["client", "router", "either"]

BYTES_SCHEME = f"bytes/{STRIDE}"
PLAIN_OPENING_TOKENS = 1024  # stands for "the first user message" in a prompt with no messages

_END_CHARS = 256


@dataclass(frozen=True)
class Model:
    name: str
    base: str  # the name itself, unless this is a LoRA adapter
    tokenizer: TokenizerSpec | None = None
    # Who may set `kv_transfer_params`. Only the client does on a fleet with no roles and no pulls.
    transfers_by: TransfersBy = "client"

    @property
    def scheme(self) -> str:
        return self.tokenizer.scheme if self.tokenizer else BYTES_SCHEME

    @property
    def vllm(self) -> Version:
        return self.tokenizer.vllm if self.tokenizer else NEWEST

    def root(self, salt: str) -> int:
        """What its chains start from: `digest(base, name, salt, scheme)`, at a third of the cost."""
        names, scheme = self._framed
        encoded = salt.encode("utf-8", "surrogatepass")
        return xxh3_64_intdigest(b"%b%d:%b%b" % (names, len(encoded), encoded, scheme))

    @cached_property
    def _framed(self) -> tuple[bytes, bytes]:
        return framed(self.base, self.name), framed(self.scheme)


class Fingerprinter:
    def __init__(self, encoders: Encoders, window_tokens: int) -> None:
        self._encoders = encoders
        self._window = window_tokens

    def __call__(
        self, read: Reader, body: Body, model: Model, salt: str, tick: Tick = unlimited
    ) -> tuple[Prompt, Fallback | None]:
        """The prompt, and why it is not made of tokens. Raises `BadBody` and `OutOfTime` only."""
        try:
            if not (inputs := read(body, tick, model.vllm)):
                return by_size(body), None
            prompt, fallback = self._first(inputs[0], model, salt, tick)
            if len(prompt.chain) > WIDTH:
                per_char = prompt.tokens / prompt.scale / prompt.chars
                prompt.outline = outline_of(inputs[0].content, model.name, salt, per_char)
            if len(inputs) > 1:
                # A batch is routed by its first prompt, and the others are only counted.
                self._add_counts(prompt, inputs[1:], model, salt, tick)
                prompt.inputs, prompt.exact, prompt.ingredients = len(inputs), False, ()
        except (BadBody, OutOfTime):
            raise
        except Exception:  # noqa: BLE001 - any JSON can arrive; the replica says what is wrong
            readable = self._readable_part(read, body, model, salt, tick)
            return readable or self.count(read_loosely, body, model, tick), "unreadable"
        if fallback == "template_failed" and len(inputs) == 1:
            prompt = self._readable_part(read, body, model, salt, tick) or prompt
        if prompt.ingredients:
            prompt.counted_as = model.base
        return prompt, fallback

    def count(self, read: Reader, body: Body, model: Model, tick: Tick = unlimited) -> Prompt:
        """A prompt with no chain, which goes wherever load is least."""
        try:
            inputs = read(body, tick, model.vllm)
            self._add_counts(prompt := Prompt(inputs=len(inputs) or 1), inputs, model, "", tick)
        except OutOfTime:
            raise
        except Exception:  # noqa: BLE001 - as above
            return by_size(body)
        return prompt if prompt.tokens else by_size(body)

    def _readable_part(
        self, read: Reader, body: Body, model: Model, salt: str, tick: Tick
    ) -> Prompt | None:
        """The chain of a conversation's longest start that can be read, and then of the rest's
        bytes. So it still matches the turns before the obstacle, and later turns match it."""
        field = "messages" if "messages" in body else "input"
        if type(items := body.get(field)) is not list:
            return None
        starts: dict[int, Prompt] = {}

        def fails(count: int) -> bool:
            try:
                (source,) = read(body.with_field(field, items[:count]), tick, model.vllm)
                starts[count], fallback = self._first(source, model, salt, tick)
            except OutOfTime:
                raise
            except Exception:  # noqa: BLE001 - this is what is being looked for
                return True
            return fallback == "template_failed"

        # Not from one message, since a template may refuse a chat that has no user yet.
        count = bisect_left(range(2, len(items)), True, key=fails) + 1
        if count == 1 and (len(items) < 2 or fails(1)):
            return None
        prompt, rest = starts[count], encode_leniently(items[count:])
        last = fingerprint_at(prompt.chain, len(prompt.chain) // WIDTH - 1)
        more = self.count(read_loosely, Body(b'{"input":%b}' % rest), model, tick)
        room = min(more.tokens, self._window - prompt.tokens) * TOKEN_BYTES
        prompt.chain += extend(last, rest[: max(0, room)])[0]
        prompt.tokens, prompt.guessed = prompt.tokens + more.tokens, prompt.guessed + more.guessed
        prompt.exact, prompt.ingredients = False, ()
        return prompt

    def _add_counts(
        self, prompt: Prompt, inputs: list[Input], model: Model, salt: str, tick: Tick
    ) -> None:
        encoder = self._encoders[model.tokenizer] if model.tokenizer else None
        last, tokens, guessed = None, 0, 0
        for source in inputs:
            tick()
            if source is last:
                pass  # as a query is, for each of its documents
            elif isinstance(source.content, Chat):
                chat = self._first(source, model, salt, tick)[0]
                tokens, guessed = chat.tokens, chat.guessed
            else:
                guessed = source.media_tokens
                tokens = guessed + _plain_tokens(source, encoder, tick)
            last = source
            prompt.tokens += tokens
            prompt.guessed += guessed

    def _first(
        self, source: Input, model: Model, salt: str, tick: Tick
    ) -> tuple[Prompt, Fallback | None]:
        fallback: Fallback | None = "no_tokenizer"
        if model.tokenizer:
            root = model.root(salt)
            try:
                return self._by_tokens(self._encoders[model.tokenizer], source, root, tick), None
            except OutOfTime:
                raise
            except NoTemplate:
                fallback = "no_template"
            except Exception:  # noqa: BLE001 - a template can raise anything
                fallback = "template_failed"
        root = digest(model.base, model.name, salt, BYTES_SCHEME)
        data = as_bytes(source, tick)
        prompt = Prompt(chain_of(root, data[: self._window * TOKEN_BYTES]))
        prompt.tokens = -(-len(data) // TOKEN_BYTES)
        chat = source.content if isinstance(source.content, Chat) else None
        if chat and model.tokenizer and (encoder := self._encoders.get(model.tokenizer)):
            # Only the template is missing, so the tokenizer can still count.
            tokens = encoder.chain(root, data, False, self._window, tick)[1]
            prompt.tokens, prompt.scale = tokens, tokens / max(1, prompt.tokens)
            prompt.ingredients = ingredients(chat, tokens)
        elif not (isinstance(source.content, list) or source.keep_first or source.keep_last):
            prompt.ingredients = ingredients(chat, prompt.tokens, data)
        self._add_opening(prompt, source, root, len(data.decode(errors="ignore")), tick)
        return prompt, fallback

    def _by_tokens(self, encoder: Encoder, source: Input, root: int, tick: Tick) -> Prompt:
        content = source.content
        chat = content if isinstance(content, Chat) else None
        exact = encoder.renders_exactly and not chat.media if chat else not source.media_tokens
        if isinstance(content, list) or source.keep_first or source.keep_last:
            ids = encoder.token_ids(source, tick)
            prompt = Prompt(chain_of(root, pack(ids[: self._window])), len(ids), exact)
            size = len(ids) * TOKEN_BYTES
        else:
            text = encoder.render(content, tick) if isinstance(content, Chat) else content
            data = text.encode(errors="replace")
            chain, tokens = encoder.chain(root, data, source.add_special_tokens, self._window, tick)
            prompt, size = Prompt(chain, tokens, exact and tokens <= self._window), len(text)
            if not exact:
                prompt.ingredients = ingredients(chat, tokens)
        self._add_opening(prompt, source, root, size, tick)
        return prompt

    def _add_opening(self, prompt: Prompt, source: Input, root: int, size: int, tick: Tick) -> None:
        prompt.chars = size or 1
        if not prompt.chain:
            return
        if isinstance(chat := source.content, Chat):
            ends, later, answer_start, answer_end = _split_opening(chat.messages, tick)
            prompt.opening = xxh3_64_intdigest(ends, root)
            # Measured from the end, since the template may put tools and more in front.
            prompt.opening_tokens = prompt.tokens * max(0, size - later) // size
            prompt.answer_at = prompt.opening_tokens + prompt.tokens * answer_start // size
            prompt.answer_tokens = prompt.tokens * (answer_end - answer_start) // size
            if chat.media:
                prompt.guessed = sum(item.filled_tokens for item in chat.media)
        else:
            strides = min(PLAIN_OPENING_TOKENS // STRIDE, len(prompt.chain) // WIDTH)
            prompt.opening = fingerprint_at(prompt.chain, strides - 1)
            prompt.opening_tokens = strides * STRIDE


def by_size(body: Body) -> Prompt:
    tokens = len(body.raw) // TOKEN_BYTES
    return Prompt(tokens=tokens, guessed=tokens)


def _plain_tokens(source: Input, encoder: Encoder | None, tick: Tick) -> int:
    if encoder:
        return len(encoder.token_ids(source, tick))
    tokens = -(-len(as_bytes(source, tick)) // TOKEN_BYTES)
    return min(tokens, source.keep_first or source.keep_last or tokens)


def _split_opening(messages: list[Message], tick: Tick) -> tuple[bytes, int, int, int]:
    """What stands for the messages through the user's first, and about how many characters follow.
    Among those, also where the last answer starts and ends."""
    ends, later, rest = [], 0, iter(messages)
    answer_start = answer_end = 0
    for message in rest:
        role, text = message["role"], message.get("content")
        if type(text) is not str or text.startswith(BILLING_LINE):
            text = content_of(role, text, False, tick)
        # Ends and lengths tell openings apart well enough, at no cost for a long one.
        ends.append(f"{len(text)}:{text[:_END_CHARS]}{text[-_END_CHARS:]}")
        if role == "user":
            break
    for message in rest:
        content, start = message.get("content"), later
        later += 32 + (len(content) if type(content) is str else _chars_of_parts(content))
        if len(message) > 2:
            later += len(message.get("reasoning") or "") + len(str(message.get("tool_calls") or ""))
        if message["role"] == "assistant":
            answer_start, answer_end = answer_start if answer_end == start else start, later
    return "".join(ends).encode(errors="replace"), later, answer_start, answer_end


def _chars_of_parts(parts: list[Any] | None) -> int:
    return sum(len(part if type(part) is str else part.get("text") or "") for part in parts or ())


def as_bytes(source: Input, tick: Tick) -> bytes:
    content = source.content
    if isinstance(content, list):
        return pack(content)
    if isinstance(content, Chat):
        parts = [json.dumps(content.tools)] if content.tools else []
        for message in normalise(content.messages, tick):
            parts += (message.pop("role"), message.pop("content"))
            # These bytes are part of the format, so they keep their keys and order.
            message.pop("tools", None)
            message.pop("task", None)
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [
                    tool_call(c["id"], c["function"]["name"], c["function"]["arguments"])
                    for c in calls
                ]
            if message:
                parts.append(json.dumps(message))
        content = "\n".join(parts)
    return content.encode(errors="replace")
