"""Decides, by vLLM's rule, whether a template gets a message's content as parts or as a string.

It gets parts if it loops over the content of a message, where a message is the variable of a loop
over `messages` or over something assigned from it.
"""

from jinja2 import nodes


def wants_parts(tree: nodes.Template) -> bool:
    lists = _names_of_messages(tree)
    loops = list(tree.find_all(nodes.For))
    targets = [loop.target for loop in loops if _name(_source(loop.iter)) in lists]
    if not all(isinstance(target, nodes.Name) for target in targets):
        return False  # vLLM's search fails on these
    messages = {_name(target) for target in targets}

    def is_content(node: nodes.Node) -> bool:
        match _source(node):
            case (
                nodes.Getattr(node=owner, attr="content")
                | nodes.Getitem(node=owner, arg=nodes.Const(value="content"))
            ):
                return _name(owner) in messages
        return False

    # Inside a macro, content goes by the names of the parameters that are given it.
    names_in_macros: dict[int, set[str]] = {}
    for macro in tree.find_all(nodes.Macro):
        names = set()
        for call in tree.find_all(nodes.Call):
            if _name(call.node) == macro.name:
                given = {p.name: arg for p, arg in zip(macro.args, call.args, strict=False)}
                given |= {keyword.key: keyword.value for keyword in call.kwargs}
                names |= {name for name, arg in given.items() if is_content(arg)}
        names_in_macros |= {id(loop): names for loop in macro.find_all(nodes.For)}
    for loop in loops:
        if is_content(loop.iter) or _name(loop.iter) in names_in_macros.get(id(loop), {"content"}):
            return isinstance(loop.target, nodes.Name)
    return False


def _names_of_messages(tree: nodes.Template) -> set[str]:
    assigned: list[tuple[str, nodes.Node]] = []
    for assignment in tree.find_all(nodes.Assign):
        name, value = _name(assignment.target), assignment.node
        assigned.append((name, value))
        if isinstance(value, nodes.Call) and _name(value.node) == "namespace":
            assigned += [(f"{name}.{keyword.key}", keyword.value) for keyword in value.kwargs]
    names = {"messages"}
    while more := {n for n, value in assigned if n and _name(_source(value)) in names} - names:
        names |= more
    return names


def _source(node: nodes.Node | None) -> nodes.Node | None:
    """The expression that is left when filters, tests and slices are taken off."""
    match node:
        case nodes.Filter() | nodes.Test() | nodes.Getitem(arg=nodes.Slice()):
            return _source(node.node)
    return node


def _name(node: nodes.Node | None) -> str:
    """A variable's name, with dots for its attributes; empty for any other expression."""
    match node:
        case nodes.Name():
            return node.name
        case nodes.NSRef():
            return f"{node.name}.{node.attr}"
        case nodes.Getattr() if owner := _name(node.node):
            return f"{owner}.{node.attr}"
    return ""
