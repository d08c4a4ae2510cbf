from datetime import datetime

import jinja2
import pytest

from router.prompt.inputs import Chat, OutOfTime
from router.prompt.template import ChatTemplate

TURNS = [{"role": "user", "content": "hi "}, {"role": "assistant", "content": "yes "}]


def template(source):
    return ChatTemplate(source, {"bos_token": "<s>"}, lambda: datetime(2026, 7, 4))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ bos_token }}{{ strftime_now('%d %b %Y') }}", "<s>04 Jul 2026"),
        ("{{ {'z': 'é<', 'a': 1} | tojson }}", '{"z": "é<", "a": 1}'),
        ("{{ [1] | tojson(indent=4) }}", "[\n    1\n]"),
        ("{% for m in messages %}{{ m.role }}{% break %}{% endfor %}", "user"),
        (
            "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% endfor %}",
            "assistant",
        ),
        ("a{% generation %}b{% endgeneration %}c", "abc"),
        ("  {% if true %}\nx\n  {% endif %}\n", "x\n"),
        ("{% for k, v in {'items': 1}.items() %}{{ k }}{% endfor %}", "items"),
        (
            "{% for m in messages %}{% for p in m['content'] %}{{ p.text }}{% endfor %}{% endfor %}",
            "hi yes ",
        ),
        (
            "{% macro show(c) %}{% for p in c %}{{ p.type }}{% endfor %}{% endmacro %}"
            "{% for m in messages %}{{ show(m.content) }}{% endfor %}",
            "texttext",
        ),
    ],
)
def test_features_that_model_templates_use(source, expected):
    assert template(source).render(Chat(TURNS)) == expected


def test_raise_exception_fails_the_render():
    with pytest.raises(jinja2.TemplateError, match="roles must alternate"):
        template("{{ raise_exception('roles must alternate') }}").render(Chat(TURNS))


@pytest.mark.parametrize("source", ["{{ messages.__class__.__mro__ }}", "{{ messages.pop() }}"])
def test_the_sandbox_holds(source):
    with pytest.raises(jinja2.exceptions.SecurityError):
        template(source).render(Chat(TURNS))


@pytest.mark.parametrize(("trim", "expected"), [("", "hi |yes "), ("| trim", "hi|yes")])
def test_a_continued_message_is_left_open(trim, expected):
    source = "{% for m in messages %}{{ m.content " + trim + " }}|{% endfor %}"
    assert template(source).render(Chat(TURNS, None, {"continue_final_message": True})) == expected


def test_inline_system_messages_move_forward_if_the_template_refuses_them():
    source = (
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
        "{{ raise_exception('no') }}{% endif %}{{ m.content }}|{% endfor %}"
    )
    messages = [{"role": "system", "content": "A"}, TURNS[0], {"role": "system", "content": "B"}]
    assert template(source).render(Chat(messages, may_hoist_system=True)) == "AB|hi |"


def test_a_loop_that_prints_nothing_can_be_stopped():
    ticks = iter(range(50))

    def tick():
        if next(ticks, None) is None:
            raise OutOfTime

    with pytest.raises(OutOfTime):
        template("{% for i in range(n or 0) %}{% endfor %}").render(
            Chat([], None, {"n": 999}), tick
        )
