"""The boundaries that import-linter cannot see."""

import ast
import re

import pytest

from router.config.settings import Settings
from router.fleet.server import Endpoint, Server
from tests.rig import ROOT

SOURCES = {
    str(path.relative_to(ROOT / "router")): path.read_text()
    for path in (ROOT / "router").rglob("*.py")
}


def test_only_the_wire_touches_aiohttps_internals():
    internal = re.compile(r"(from|import) aiohttp\.(?!typedefs)|\.protocol\b|\.writing_paused\b")
    touching = {name.rpartition("/")[0] for name, text in SOURCES.items() if internal.search(text)}
    assert touching == {"proxy/wire"}


def assignments(text):
    """The name of the object and of the attribute in each `a.b = ...`."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            target = node.value if isinstance(node, ast.Subscript) else node
            if isinstance(target, ast.Attribute):
                yield ast.unparse(target.value).rpartition(".")[2].lstrip("_"), target.attr


@pytest.mark.parametrize("kind", ["server", "replica", "fleet"])
def test_each_attribute_has_one_writer(kind):
    writers = {}
    for name, text in SOURCES.items():
        for owner, attribute in assignments(text) if not name.startswith("lab/") else ():
            if owner == kind:
                writers.setdefault(attribute, set()).add(name)
    assert {name: files for name, files in writers.items() if len(files) > 1} == {}
    if kind == "server":
        server = Server(Endpoint("a", "http://a"), Settings().health, None)
        assert not writers.keys() & vars(server).keys()
