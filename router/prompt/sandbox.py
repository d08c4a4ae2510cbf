"""Jinja's sandbox, made quick for long histories, and stoppable.

The sandbox makes a Python call or two for each `message.role`, `loop.first` or `text.strip()`, which
is most of the cost of rendering. So the compiler writes those steps in place, behind a test of the
exact type, and leaves every other case to the sandbox.
"""

from collections.abc import Sequence
from types import BuiltinMethodType
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from router.prompt.inputs import Tick

_DICT_ATTRIBUTES = frozenset(dir(dict))
# The sandbox allows these, but takes microseconds to find that out.
_SAFE_ATTRIBUTES = {
    LoopContext: frozenset(("first", "last", "index", "index0", "previtem", "nextitem")),
    dict: frozenset(("get", "items", "keys", "values")),
    str: frozenset(
        ("startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace", "upper")
    ),
}
_SAFE_METHODS = {name: kind.__name__ for kind in (dict, str) for name in _SAFE_ATTRIBUTES[kind]}
_TICK = nodes.EnvironmentAttribute("tick")


class _Compiler(CodeGenerator):
    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        name = node.attr
        otherwise = f"environment.getattr(owner, {name!r})"
        if name in _SAFE_ATTRIBUTES[LoopContext]:
            self._in_place(node.node, f"owner.{name}", "is LoopContext", otherwise, frame)
        elif name not in _DICT_ATTRIBUTES:
            self._read_key(node.node, name, otherwise, frame)
        else:
            super().visit_Getattr(node, frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and isinstance(key := node.arg.value, str):
            self._read_key(node.node, key, f"environment.getitem(owner, {key!r})", frame)
        else:
            super().visit_Getitem(node, frame)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        method, arguments = node.node, _constant_strings(node.args)
        has_more = forward_caller or node.kwargs or node.dyn_args or node.dyn_kwargs
        name = method.attr if isinstance(method, nodes.Getattr) else ""
        if has_more or arguments is None or name not in _SAFE_METHODS:
            super().visit_Call(node, frame, forward_caller=forward_caller)
            return
        assert isinstance(method, nodes.Getattr)
        otherwise = f"environment.call(context, environment.getattr(owner, {name!r}), {arguments})"
        test = f"is {_SAFE_METHODS[name]}"
        self._in_place(method.node, f"owner.{name}({arguments})", test, otherwise, frame)

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        if node.name == "string" and not (node.args or node.kwargs):
            self.write("isinstance(")
            self.visit(node.node, frame)
            self.write(", str)")
        else:
            super().visit_Test(node, frame)

    def visit_ExprStmt(self, node: nodes.ExprStmt, frame: Frame) -> None:
        if node.node == _TICK:
            self.writeline("environment.tick()", node)
        else:
            super().visit_ExprStmt(node, frame)

    def _read_key(self, owner: nodes.Expr, key: str, otherwise: str, frame: Frame) -> None:
        self._in_place(owner, f"owner[{key!r}]", f"is dict and {key!r} in owner", otherwise, frame)

    def _in_place(
        self, owner: nodes.Expr, quick: str, type_test: str, otherwise: str, frame: Frame
    ) -> None:
        self.write(f"({quick} if type(owner := ")
        self.visit(owner, frame)
        self.write(f") {type_test} else {otherwise})")


def _constant_strings(arguments: Sequence[nodes.Expr]) -> str | None:
    """The arguments as Python source, or None if one is anything else."""
    texts = [a.value for a in arguments if isinstance(a, nodes.Const) and type(a.value) is str]
    return ", ".join(map(repr, texts)) if len(texts) == len(arguments) else None


class Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = _Compiler
    tick: Tick  # set it before each rendering

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja's own way raises an exception for each key that is missing.
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and attribute[0] != "_":
            value = getattr(obj, attribute, self)
            return self.undefined(obj=obj, name=attribute) if value is self else value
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


def insert_ticks(tree: nodes.Template) -> None:
    """Every loop pass and macro call ticks, so that no template can hold the event loop."""
    for node in list(tree.find_all((nodes.For, nodes.Macro))):
        assert isinstance(node, nodes.For | nodes.Macro)
        node.body.insert(0, nodes.ExprStmt(_TICK, lineno=node.lineno))
