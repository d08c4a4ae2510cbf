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
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from router.prompt.conversation import developer_as_system, hoist_system, normalise
from router.prompt.inputs import Chat, Message, Tick, unlimited

_DICT_ATTRIBUTES = frozenset(dir(dict))
# The sandbox allows these, but slowly.
_LOOP_ATTRIBUTES = frozenset(("first", "last", "index", "index0"))
_END_MARK = "WARMROUTE_END_OF_FINAL_MESSAGE "
_role = itemgetter("role")


class _Generation(Extension):
    """`{% generation %}` marks text for training masks; rendering just keeps its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` is the commonest step, and Jinja's own way raises an exception for each.
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def make_globals(self, d: Any) -> dict[str, Any]:
        return {**self.globals, **(d or {})}  # Jinja's ChainMap is slow to copy at each render.


class ChatTemplate:
    def __init__(
        self, source: str, variables: Mapping[str, Any], now: Callable[[], datetime]
    ) -> None:
        self._tick: Tick = unlimited
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.filters["warmroute_tick"] = jinja2.pass_context(lambda _, __: self._tick())
        sandbox.globals.update(
            variables,
            raise_exception=_raise_exception,
            strftime_now=lambda pattern: now().strftime(pattern),
        )
        tree = sandbox.parse(source)
        self._wants_parts = _loops_over_content(tree)
        self._has_developer_role = '"developer"' in source or "'developer'" in source
        _insert_ticks(tree)
        self._template = sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
        self._system_first_only = self._refuses_inline_system()

    def render(self, chat: Chat, tick: Tick = unlimited) -> str:
        messages = chat.messages
        if chat.may_hoist_system and self._system_first_only:
            messages = hoist_system(messages)
        conversation = normalise(messages, tick, as_parts=self._wants_parts)
        if not self._has_developer_role and "developer" in map(_role, conversation):
            conversation = developer_as_system(conversation)
        continues = chat.variables.get("continue_final_message")
        if continues:
            _mark_end(conversation[-1])
        self._tick = tick
        template = self._template
        variables = {**template.globals, "documents": None, **chat.variables}
        variables["messages"], variables["tools"] = conversation, chat.tools
        text = "".join(template.root_render_func(template.new_context(variables, shared=True)))
        return _cut_at_mark(text) if continues else text

    def _refuses_inline_system(self) -> bool:
        probe = [{"role": role, "content": "t"} for role in ("system", "user") * 2]
        try:
            self._template.render(messages=probe, add_generation_prompt=False)
        except (jinja2.TemplateError, TypeError):
            return True
        return False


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


def _insert_ticks(tree: nodes.Template) -> None:
    """Every loop pass and macro call ticks, so that no template can hold the event loop."""
    for node in list(tree.find_all((nodes.For, nodes.Macro))):
        assert isinstance(node, nodes.For | nodes.Macro)
        tick = nodes.Filter(nodes.Const(None), "warmroute_tick", [], [], None, None)
        node.body.insert(0, nodes.ExprStmt(tick).set_lineno(node.lineno))


def _is_content(node: nodes.Node | None) -> bool:
    match node:
        case nodes.Getattr(attr="content") | nodes.Getitem(arg=nodes.Const(value="content")):
            return isinstance(node.node, nodes.Name)
        case nodes.Filter() | nodes.Getitem(arg=nodes.Slice()):
            return _is_content(node.node)
    return False


def _loops_over_content(tree: nodes.Template) -> bool:
    """vLLM gives a template lists of parts if it loops over a message's content, else strings."""

    def loops_over(scope: nodes.Node, names: set[str]) -> list[nodes.For]:
        loops = scope.find_all(nodes.For)
        return [f for f in loops if isinstance(f.iter, nodes.Name) and f.iter.name in names]

    if any(_is_content(loop.iter) for loop in tree.find_all(nodes.For)):
        return True
    in_macros = 0
    for macro in tree.find_all(nodes.Macro):
        in_macros += len(loops_over(macro, {"content"}))
        for call in tree.find_all(nodes.Call):
            if isinstance(call.node, nodes.Name) and call.node.name == macro.name:
                given = {p.name: arg for p, arg in zip(macro.args, call.args, strict=False)}
                given |= {keyword.key: keyword.value for keyword in call.kwargs}
                if loops_over(macro, {name for name, arg in given.items() if _is_content(arg)}):
                    return True
    return len(loops_over(tree, {"content"})) > in_macros


def _mark_end(message: Message) -> None:
    if isinstance(message["content"], str):
        message["content"] += _END_MARK
    else:
        message["content"][-1]["text"] += _END_MARK


def _cut_at_mark(text: str) -> str:
    end = text.rindex(_END_MARK.strip())
    # A template that trimmed the mark's space would have trimmed the message's own.
    return text[:end] if text.startswith(_END_MARK, end) else text[:end].rstrip()
