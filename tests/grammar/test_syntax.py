"""Lark and GBNF as people write them. Nothing that some text matches is refused as endless."""

import random

import pytest

from longstride import SamplingParams
from longstride.session.prompt import make_request
from longstride.text.workarounds.endless import is_endless

CALCULATOR = """\
// Sums and products
?start: sum
?sum: product
    | sum "+" product   -> add
?product: atom
    | product "*" atom  -> sum
?atom: NUMBER           -> atom
     | "(" sum ")"
%import common.NUMBER
%import common.WS_INLINE
%ignore WS_INLINE
"""
LISTS = r"""
# Nested lists: "a" or [b]
root   ::= list
list   ::= "[" ws ( item ("," ws item){0,3} )? "]"  # at most four
item   ::=
  list | "\"" [^"\\\x7F\x00-\x1F]* "\"" |
  ("-"? [0-9]+)
ws ::= | " "
"""


def matches(model, grammar, text):
    matcher = make_request(model, [1], SamplingParams(grammar=grammar)).grammar.matcher.deep_copy()
    tokens = list(text.encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (CALCULATOR, "(1 + 2.5) * 3", "(1 +"),
        ('!start: b\r\nb: "y"\r\n!?a: "x" b\r\n', "y", "xy"),
        ('start: "a" [start] "b"', "aabb", "aab"),
        ('start: "::=" start ~ 0..1', "::=::=", "::"),
        ('start: "<" %json {"enum": ["start"]} ">" | "(" start ")"', '(<"start">)', "(<start>)"),
        ('start: w\nw[suffix="]:"]: /[a-z]*/\nother: start w', "ab]:", "ab"),
        (LISTS, '[1, [ "é"],-2]', "[1,2,3,4,5]"),
        (r'root ::= "\u00e9\U0001F98A\x41\[\]\\u0041" [\u0041-\u0043]', "é🦊A[]\\u0041B", "é🦊A[]AB"),
        (r"root ::= [\[\]\-^&&~~/\\]+", "[]-^&~/\\", "a"),
        ('root ::= "\t" . "."', "\t\n.", "\t\nx"),
        ('root ::= start a-b a_b 1st\nstart ::= "s"\na-b ::= "x"\na_b ::= "y"\n1st ::= "z"', "sxyz", "sxxz"),
    ],
    ids=range(11),
)
def test_a_grammar_means_what_it_says(model, grammar, good, bad):
    assert matches(model, grammar, good)
    assert not matches(model, grammar, bad)


def random_expression(rng, names, depth):
    """Its text, and whether some finite text matches it, given the names of the rules that are finite."""
    kind = rng.choice(["name", "name", "literal", *["sequence", "choice", "repeat"] * (depth > 0)])
    if kind == "name":
        name = rng.choice(names)
        return name, lambda finite: name in finite
    if kind == "literal":
        literals = ['"a"', '"|"', '"start"i', r'"\""', '"#"', '"//"', "/[(]start/", r"/\/?/s", '"a".."z"']
        return rng.choice([*literals, "<|im_end|>", '%json {"title": ")"}']), lambda finite: True
    (left, first), (right, second) = (random_expression(rng, names, depth - 1) for _ in range(2))
    if kind == "sequence":
        return f"{left} {right}", lambda finite: first(finite) and second(finite)
    if kind == "choice":
        return f"({left} | {right})", lambda finite: first(finite) or second(finite)
    if rng.random() < 0.5:
        return f"({left}){rng.choice(['+', '{1,2}', '{10}'])}", first
    optional = rng.choice(["[X]", "(X)?", "(X)*", "(X){0,2}", "(X){,2}", "(X) { 0 , }"])
    return optional.replace("X", left), lambda finite: True


def test_a_random_grammar_is_called_endless_exactly_when_it_is():
    rng, names, verdicts = random.Random(0), ["start", "a", "_b", "c-d"], []
    for _ in range(1500):
        rules = {name: [random_expression(rng, names, 2) for _ in range(rng.randint(1, 2))] for name in names}
        finite, lines = set(), []
        for _ in names:
            finite |= {name for name in names if any(holds(finite) for _, holds in rules[name])}
        for name in rng.sample(names, len(names)):
            bar = rng.choice([" | ", "\n  | ", " // start (\n | ", " -> start\n | "])
            body = bar.join(text for text, _ in rules[name])
            lines.append(
                f"{rng.choice(['', '?', '!?', ' '])}{name}{rng.choice(['', '[capture]', ' '])}: {body}"
            )
        verdicts.append(is_endless("\n".join(lines)))
        assert verdicts[-1] == ("start" not in finite), lines
    assert 100 < sum(verdicts) < 1400
