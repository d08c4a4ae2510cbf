"""A model's tokenizer and its way of rendering chats: from an input to text and to token ids."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

from router.prompt.inputs import NEWEST, Chat, Input, Tick, Version, template_variables, unlimited
from router.prompt.layouts import BuiltIn, guess_layout
from router.prompt.template import ChatTemplate
from router.prompt.tokenizer import WORST_S_PER_BYTE, ResumingTokenizer

_EFFORTS = ("low", "medium", "high", "xhigh", "max")


class NoTemplate(LookupError):
    """The model's files hold no chat template."""


class Finding(NamedTuple):
    """What came of comparing our rendering with a replica's."""

    result: Literal["equal", "adopted", "differs", "unchecked"]
    advice: str = ""  # what was found, and the setting that mends it


@dataclass(frozen=True)
class TokenizerSpec:
    """Where a tokenizer is and how its prompts are rendered. The scheme roots their chains."""

    scheme: str
    path: str
    templates: dict[str, str] = field(compare=False)  # "default", and perhaps "tool_use"
    variables: dict[str, Any] = field(compare=False)
    layout: str | None = None  # see layouts.py; for a model that vLLM renders without Jinja
    content_as_parts: bool | None = None  # None leaves it to the template
    unanswered: str = field(default="", compare=False)  # a file that the Hub has yet to give
    # The rest is set by the self-check. It keeps the scheme, so that a router which has
    # adopted a replica's rendering and one which has not still agree on all that they render alike.
    adopted: str = ""  # a digest of the adopted templates and variables
    vllm: Version = NEWEST  # the release whose way of reading requests the replicas have
    differs: bool = False  # the replicas render chats in some other way
    finding: Finding = field(default=Finding("unchecked"), compare=False)

    def __hash__(self) -> int:
        return hash(self.scheme)  # each request looks its encoder up


class _Renderer(Protocol):
    merges_inline_system: bool

    def render(self, chat: Chat, tick: Tick) -> str: ...


class Encoder:
    def __init__(
        self,
        spec: TokenizerSpec,
        now: Callable[[], datetime] = datetime.now,
        shared: ResumingTokenizer | None = None,
    ) -> None:
        self.resuming = shared or ResumingTokenizer(spec.path)
        self.tokenizer, self.chain = self.resuming.compiled, self.resuming.chain
        self.layout = spec.layout or (None if spec.templates else guess_layout(self.resuming))
        self.renders_exactly = not self.layout and not spec.differs
        self.prints_time = any("strftime_now" in source for source in spec.templates.values())
        self._renderers: dict[str, _Renderer]
        if self.layout:
            self._renderers = {"default": BuiltIn(self.layout, self.resuming, spec.variables, now)}
        else:
            self._renderers = {
                name: ChatTemplate(source, spec.variables, now, spec.content_as_parts)
                for name, source in spec.templates.items()
            }
        # vLLM merges for all of a model's templates if any one of them needs it.
        merges = any(renderer.merges_inline_system for renderer in self._renderers.values())
        for renderer in self._renderers.values():
            renderer.merges_inline_system = merges

    def render(self, chat: Chat, tick: Tick = unlimited) -> str:
        renderer = self._renderers.get("tool_use") if chat.tools is not None else None
        renderer = renderer or self._renderers.get("default")
        if renderer is None:
            raise NoTemplate
        if chat.low_effort_variables is not None and not self._has_effort_none:
            chat = msgspec.structs.replace(chat, variables=chat.low_effort_variables)
        return renderer.render(chat, tick)

    def token_ids(self, source: Input, tick: Tick = unlimited) -> list[int]:
        """The ids that reach the engine."""
        content = source.content
        if isinstance(content, Chat):
            content = self.render(content, tick)
        if isinstance(content, str):
            tick(len(content) * WORST_S_PER_BYTE)
            content = self.resuming.ids(content.encode(errors="replace"))
            if source.add_special_tokens:
                content = self.resuming.before + content + self.resuming.after
        return content[-source.keep_last :] if source.keep_last else content[: source.keep_first]

    @cached_property
    def _has_effort_none(self) -> bool:
        """False if the template rejects the effort `none`, or renders it like some other."""

        def rendered(effort: str) -> str | None:
            variables = template_variables({}, effort, add_generation_prompt=True)
            try:
                return self.render(Chat([{"role": "user", "content": "Hi"}], None, variables))
            except Exception:  # noqa: BLE001 - a template can raise anything
                return None

        return (none := rendered("none")) is not None and none not in map(rendered, _EFFORTS)


class Encoders(dict[TokenizerSpec, Encoder]):
    """Builds each encoder on first use. That takes a while, so the server does it in a thread."""

    def __missing__(self, spec: TokenizerSpec) -> Encoder:
        loaded = (other.resuming for key, other in list(self.items()) if key.path == spec.path)
        encoder = self[spec] = Encoder(spec, shared=next(loaded, None))
        return encoder
