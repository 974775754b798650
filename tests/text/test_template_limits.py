"""A chat template is a stranger's program: it must end, and soon, whatever it does."""

import pytest

from longstride import RequestError
from longstride.text import render_budget, sandbox
from longstride.text.template import ChatTemplate
from tests.support.shared import shared_file

HI = [{"role": "user", "content": "hi"}]
NESTED = "{% set n = namespace(v=(1,)) %}{% for _ in range(99) %}{% set n.v = (n.v, n.v) %}{% endfor %}"
TEXT = "{% set t = 'a ' * 400000 %}"


def render(source, messages=HI, tools=None):
    template = ChatTemplate({"default": source}, {"bos_token": "<s>", "eos_token": "</s>"})
    return template.render(messages, tools, True, {}, "<marker>")


def repeated(statement):
    return "{% for _ in range(99999) %}" + statement + "{% endfor %}"


@pytest.mark.parametrize(
    "source",
    [
        repeated(repeated("")),
        repeated("{% for b in range(99999) if false %}{% endfor %}"),
        repeated("{% for b in range(99999) %}{{ loop.length }}{% break %}{% endfor %}"),
        "{% for a in [1] recursive %}{% if loop.depth < 4 %}{{ loop(range(9999)) }}{% endif %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
        repeated("a" * 999),
        "{% macro f() %}" + repeated("a" * 999) + "{% endmacro %}{% set x = f() %}",
        TEXT + "{% set x %}" + repeated("{{ t }}") + "{% endset %}",
        *(
            "{% set n = namespace(v=" + start + ") %}" + repeated("{% set n.v = " + step + " %}")
            for start, step in [
                ("'a'", "n.v + n.v"),
                ("'a'", "n.v ~ n.v"),
                ("[1]", "n.v + n.v"),
                ("3", "n.v * n.v"),
                ("'\"'", "n.v | tojson"),
            ]
        ),
        *(
            "{{ " + expression + " }}"
            for expression in [
                "'a' * 10**10",
                "10**10 * [1]",
                "9 ** (9 ** 9)",
                "'a' | center(10000000000)",
                "'a'.ljust(10**10)",
                "'%9999999999s' % 'a'",
                "'%*s' % (10**10, 'a')",
                "'{:9999999999}'.format(1)",
                "'{:{}}'.format(1, 10**10)",
                "'%9999999999s' | format(1)",
                "[1] | batch(10**10, 0) | list",
                "[1] | slice(10**10) | list",
                "[1] | tojson(indent=10**10)",
                "'a\nb' | indent(10**10)",
                "['a'] | map('center', 10**10) | list",
                "1 | round(-(10**9))",
                "([[1] * 200] * 500) | sum(start=[]) | tojson(indent=9999)",
            ]
        ),
        *(
            TEXT + "{{ " + expression + " }}"
            for expression in [
                "t.replace('a', t)",
                "t | replace('a', t)",
                "t.join(t)",
                "range(9999) | join(t)",
                "[t] * 9999",
                "([t] * 9999) | map('string') | join",
                "('{0}' * 9999).format(t)",
            ]
        ),
        *(TEXT + repeated("{% if " + test + " %}{% endif %}") for test in ["t.upper()", "'b' in t", "t[1:]"]),
        *(
            NESTED + "{{ " + expression + " }}"
            for expression in [
                "n",
                "n.v",
                "n.v ~ ''",
                "n.v | tojson",
                "n.v in {}",
                "{n.v: 1} | length",
                "{}[n.v]",
            ]
        ),
    ],
    ids=lambda source: source[-60:],
)
def test_a_runaway_template_is_refused(source):
    with pytest.raises(RequestError, match="passed its limit") as caught:
        render(source)
    assert caught.value.code == "template_limit_exceeded"


def test_endless_recursion_is_refused():
    with pytest.raises(RequestError, match="RecursionError"):
        render("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}")


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ '-' * 3 }}{{ 2 ** 10 }}{{ 7 % 4 }}{{ [1] + [2] }}{{ 1 < 2 < 3 }}", "---10243[1, 2]True"),
        (
            "{{ '%s=%03d' % ('a', 7) }} {{ '{}:{:>3}'.format('b', 1) }} {{ '%s' | format(2) }}",
            "a=007 b:  1 2",
        ),
        ("{{ ', '.join(messages | map(attribute='role')) }} {{ 'a b' | replace(' ', '_') }}", "user a_b"),
        ("{% for a in [[1, 2], 3] recursive %}{{ loop(a) if a is iterable else a }}{% endfor %}", "123"),
        (
            "{% for a in 'abc' if a != 'b' %}{{ a }}{{ loop.revindex }}{{ loop.last }}{% endfor %}",
            "a2Falsec1True",
        ),
        (
            "{% for a in nothing %}x{% else %}none{% endfor %}{{ nothing | join(',') }}{{ 'a' in nothing }}",
            "noneFalse",
        ),
        (
            "{{ {'é': [1]} | tojson(indent=1) }}{{ [1, 2] | tojson(separators=(',', ':')) }}",
            '{\n "é": [\n  1\n ]\n}[1,2]',
        ),
    ],
)
def test_ordinary_expressions_are_unchanged(source, text):
    assert render(source) == text


@pytest.mark.parametrize(
    "name",
    [
        "Qwen3-Coder",
        "LFM2-8B-A1B",
        "google-gemma-4-31B-it",
        "meta-llama-Llama-3.2-3B-Instruct",
        "openai-gpt-oss-120b",
    ],
)
def test_real_templates_need_a_small_part_of_the_allowance(name, monkeypatch):
    """A conversation of 4 MiB with 256 tools, on the templates that do the most work."""
    properties = {f"p{n}": {"type": "string", "description": "a value " * 30} for n in range(10)}
    function = {"description": "acts " * 200, "parameters": {"type": "object", "properties": properties}}
    tools = [{"type": "function", "function": {"name": f"t{n}", **function}} for n in range(256)]
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "t0", "arguments": {"p0": "a"}}}
    turn = [
        {"role": "user", "content": "word " * 6500},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": "word " * 6500},
        {"role": "assistant", "content": "done"},
    ]
    budgets = []
    monkeypatch.setattr(
        sandbox, "RenderBudget", lambda v: budgets.append(render_budget.RenderBudget(v)) or budgets[-1]
    )
    text = render(shared_file(f"templates/{name}.jinja").read_text(), turn * 50 + HI, tools)
    budget = max(budgets, key=lambda each: each.max_steps)  # the others are of short probes
    assert 3 << 20 < len(text) < budget.max_characters / 3
    assert budget.steps < budget.max_steps / 20
