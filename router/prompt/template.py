"""A model's chat template, rendered in a sandbox with what Hugging Face templates expect.

Only the operator's and the model's templates get here. One sent in a request is never run.
"""

import contextlib
import json
from collections.abc import Callable, Mapping
from datetime import datetime
from operator import itemgetter
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from router.prompt.content_format import wants_parts
from router.prompt.conversation import developer_as_system, hoist_system, normalise
from router.prompt.inputs import Chat, Message, Tick, unlimited

_DICT_ATTRIBUTES = frozenset(dir(dict))
# The sandbox allows these, but takes microseconds to find that out.
_SAFE_ATTRIBUTES = {
    LoopContext: frozenset(("first", "last", "index", "index0", "previtem", "nextitem")),
    dict: frozenset(("get", "items", "keys", "values")),
    str: frozenset(
        ("startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace", "upper")
    ),
}
_END_MARK = "WARMROUTE_END_OF_FINAL_MESSAGE "
_TICK = nodes.EnvironmentAttribute("tick")
_role = itemgetter("role")


class _Generation(Extension):
    """`{% generation %}` marks text for training masks; rendering just keeps its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Compiler(CodeGenerator):
    """Reads a plain dict's key in place. `message.role` is the commonest step of any template, and
    a call into the sandbox for each is most of the cost of rendering a long history."""

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if isinstance(node.node, nodes.Name) and node.attr not in _DICT_ATTRIBUTES:
            self._read_key(node.node, node.attr, "getattr", frame)
        else:
            super().visit_Getattr(node, frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        key = node.arg.value if isinstance(node.arg, nodes.Const) else None
        if isinstance(node.node, nodes.Name) and isinstance(key, str):
            self._read_key(node.node, key, "getitem", frame)
        else:
            super().visit_Getitem(node, frame)

    def visit_ExprStmt(self, node: nodes.ExprStmt, frame: Frame) -> None:
        if node.node == _TICK:
            self.writeline("environment.tick()", node)
        else:
            super().visit_ExprStmt(node, frame)

    def _read_key(self, name: nodes.Name, key: str, otherwise: str, frame: Frame) -> None:
        self.write(f"(owner[{key!r}] if type(owner := ")
        self.visit(name, frame)
        self.write(f") is dict and {key!r} in owner else environment.{otherwise}(owner, {key!r}))")


class _Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = _Compiler
    tick: Tick

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja's own way raises an exception for each key that is read as an attribute.
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and attribute[0] != "_":
            with contextlib.suppress(AttributeError):
                return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A built-in method has passed `getattr`, and wants none of Jinja's hidden arguments.
        if type(function) is BuiltinMethodType and type(function.__self__) in (str, dict):
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        return super().call(context, function, *args, **kwargs)

    def make_globals(self, d: Any) -> dict[str, Any]:
        return {**self.globals, **(d or {})}  # Jinja's ChainMap is slow to copy at each render.


class ChatTemplate:
    def __init__(
        self,
        source: str,
        variables: Mapping[str, Any],
        now: Callable[[], datetime],
        as_parts: bool | None = None,
    ) -> None:
        self._sandbox = sandbox = _Sandbox(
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
        _insert_ticks(tree)
        self._template = sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
        self.merges_inline_system = _fails_on_inline_system(source)

    def render(self, chat: Chat, tick: Tick = unlimited) -> str:
        messages = chat.messages
        if chat.may_hoist_system and self.merges_inline_system:
            messages = hoist_system(messages)
        conversation = normalise(
            messages, tick, as_parts=self._as_parts, name_first=chat.from_responses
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
        text = "".join(template.root_render_func(template.new_context(variables, shared=True)))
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


def _insert_ticks(tree: nodes.Template) -> None:
    """Every loop pass and macro call ticks, so that no template can hold the event loop."""
    for node in list(tree.find_all((nodes.For, nodes.Macro))):
        assert isinstance(node, nodes.For | nodes.Macro)
        node.body.insert(0, nodes.ExprStmt(_TICK, lineno=node.lineno))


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
