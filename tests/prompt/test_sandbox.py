from itertools import product

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from router.prompt.sandbox import Sandbox

OWNERS = ["text", "record", "items", "absent", "none", "loop", "space", "(text | safe)", "record.a"]
STEPS = [
    *(".a", "['a']", ".b", "['b']", ".items", "['items']", ".first", ".index0", ".a.a", "._a"),
    *(".__class__", "['__class__']", ".get('a')", ".get('b', 'c')", ".get(text)", ".pop('a')"),
    *(".strip()", ".lstrip(' ')", ".split(sep='x')", ".replace('x', '\\'\"<')", " is string"),
]


def outcome(sandbox, source):
    record = {"a": {"a": "inner"}, "items": 1, "first": 2, "_a": 3}
    try:
        text = sandbox.from_string(source).render(text=" x<y ", record=record, items=[1])
    except Exception as error:  # noqa: BLE001 - the kind of error is what is compared
        return type(error)
    return text.partition(" at 0x")[0]


@pytest.mark.parametrize("owner", OWNERS)
def test_steps_written_in_place_give_what_jinjas_own_sandbox_gives(owner):
    ours, theirs = Sandbox(), ImmutableSandboxedEnvironment()
    for step, use in product(STEPS, ("{{ %s }}", "{{ (%s) is defined }}")):
        source = "{% set space = namespace(a=1) %}{% for _ in 'a' %}" + use % (owner + step)
        source += "{% endfor %}"
        assert outcome(ours, source) == outcome(theirs, source), source
