"""A model's chat template, rendered in a sandbox with what Hugging Face templates expect.

Only the operator's and the model's templates get here. One sent in a request is never run.
"""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from operator import itemgetter
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from router.prompt.content_format import wants_parts
from router.prompt.conversation import developer_as_system, hoist_system, normalise
from router.prompt.inputs import Chat, Message, Tick, unlimited
from router.prompt.sandbox import Sandbox, insert_ticks

_END_MARK = "WARMROUTE_END_OF_FINAL_MESSAGE "
_role = itemgetter("role")


class _Generation(Extension):
    """`{% generation %}` marks text for training masks; rendering just keeps its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    def __init__(
        self,
        source: str,
        variables: Mapping[str, Any],
        now: Callable[[], datetime],
        as_parts: bool | None = None,
    ) -> None:
        self._sandbox = sandbox = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(
            variables,
            raise_exception=_raise_exception,
            strftime_now=lambda pattern: now().strftime(pattern),
        )
        tree = sandbox.parse(source)
        self._as_parts = wants_parts(tree) if as_parts is None else as_parts
        self._has_developer_role = '"developer"' in source or "'developer'" in source
        insert_ticks(tree)
        self._template = sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
        self.merges_inline_system = _fails_on_inline_system(source)

    def render(self, chat: Chat, tick: Tick = unlimited) -> str:
        messages = chat.messages
        if chat.may_hoist_system and self.merges_inline_system:
            messages = hoist_system(messages)
        conversation = normalise(
            messages, tick, as_parts=self._as_parts, name_first=chat.from_responses, vllm=chat.vllm
        )
        if not self._has_developer_role and "developer" in map(_role, conversation):
            conversation = developer_as_system(conversation)
        continues = chat.variables.get("continue_final_message")
        if continues:
            _mark_end(conversation[-1])
        self._sandbox.tick = tick
        template = self._template
        variables = {"documents": None, **template.globals, "tools": chat.tools, **chat.variables}
        variables["messages"] = conversation
        context = Context(self._sandbox, variables, None, template.blocks)
        text = "".join(template.root_render_func(context))
        return _cut_at_mark(text) if continues else text


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this keeps key order and escapes no HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _fails_on_inline_system(source: str) -> bool:
    """vLLM asks this of bare Jinja, so a template also fails by needing `bos_token` or a date."""
    bare = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols]
    )
    probe = [{"role": role, "content": "t"} for role in ("system", "user") * 2]
    try:
        bare.from_string(source).render(messages=probe, add_generation_prompt=False)
    except (jinja2.TemplateError, TypeError):
        return True
    return False


def _mark_end(message: Message) -> None:
    if isinstance(message["content"], str):
        message["content"] += _END_MARK
    else:
        [part for part in message["content"] if "text" in part][-1]["text"] += _END_MARK


def _cut_at_mark(text: str) -> str:
    end = text.rindex(_END_MARK.strip())
    # A template that trimmed the mark's space would have trimmed the message's own.
    return text[:end] if text.startswith(_END_MARK, end) else text[:end].rstrip()
