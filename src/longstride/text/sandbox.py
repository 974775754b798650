"""Jinja's sandbox, made to charge all that a template does to a `RenderBudget`.

Jinja keeps a template away from Python's insides, but lets it loop or allocate without end. Here every
operation whose cost is not constant pays first, and one whose result can dwarf its operands is sized first.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial, wraps
from types import GeneratorType
from typing import Any, cast

from jinja2 import Template, nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from longstride.text.render_budget import CHARACTERS_PER_STEP, RenderBudget, check_integer, own_size

# It is unset while a template compiles, which keeps Jinja from working out constant expressions for free.
_budget: ContextVar[RenderBudget] = ContextVar("budget")

_CALL_STEPS = 8
_NODES_PER_STEP = 256  # of a loop's or a macro's body
_CONSTANT_FILTERS = {"length", "count", "default", "d", "first", "last", "attr"}
_LAZY_FILTERS = {"items", "map", "select", "selectattr", "reject", "rejectattr", "reverse", "list"}
_COMPARING_TESTS = {
    "in", "lower", "upper", "odd", "even", "divisibleby", "filter", "test", "==", "eq", "equalto", "!=", "ne",
    ">", "gt", "greaterthan", ">=", "ge", "<", "lt", "lessthan", "<=", "le",
}  # fmt: skip
_FORMAT_FIELD = re.compile(r"%(?:\([^()]*\))?([-+ #\d.*]*)|\{[^{}:]*(:[^}]*)?")

# Filters and methods that repeat an argument, or pad to one, each with the most times that it does so.
_REPEATS: dict[str, Callable[[Any, list[Any]], int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice"), lambda *_: 1),
    **dict.fromkeys(("wordwrap", "urlize", "translate", "expandtabs"), lambda text, _: len(str(text))),
    "tojson": lambda *_: 1,
    "round": lambda *_: CHARACTERS_PER_STEP,
    "indent": lambda text, _: len(str(text).splitlines()) + 1,
    "join": lambda items, _: len(items),
}


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(finalize=_written, **options)
        del self.globals["lipsum"]
        self.concat = join_within_budget  # type: ignore[method-assign]
        for name, function in (self.filters | filters).items():
            self.filters[name] = function if name in _CONSTANT_FILTERS else _charging(name, function)
        tests: dict[str, Any] = self.tests
        tests.update({name: _charging(name, tests[name]) for name in _COMPARING_TESTS})
        # No template can spell these names.
        self.filters.update({"<loop>": _looped, "<read>": _read, "<made>": _made, "<spend>": _spend})
        self.filters.update({"<compare>": _compared, "<search>": _searched})

    def bounded(self, source: str) -> Template:
        """Compiles a template, which only `render_within_budget` can render."""
        return self.from_string(_Charges().visit(self.parse(source)).set_environment(self))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "+" and type(left) is str and type(right) is str:  # by far the commonest
            if (size := len(left) + len(right)) >= CHARACTERS_PER_STEP:
                budget.allow(size)
                budget.spend(size // CHARACTERS_PER_STEP)
            return left + right
        if operator == "*":
            for repeated, times in ((left, right), (right, left)):
                budget.allow(own_size(repeated) * times if isinstance(times, int) else 0)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            check_integer((left.bit_length() - 1) * right)
        elif operator == "%" and isinstance(left, str | bytes):
            budget.allow(_formatted_size(budget, left, list(right) if type(right) is tuple else [right]))
        return _made(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        budget.spend(_CALL_STEPS)
        if isinstance(function, LoopContext) and args:  # a recursive loop's next level
            args = (budget.counted(args[0], 1), *args[1:])
        elif not isinstance(function, Macro | type):
            method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
            name, subject = getattr(method, "__name__", ""), getattr(method, "__self__", None)
            args = tuple(map(_listed, args))
            given = [*args, *(v for k, v in kwargs.items() if k not in ("_loop_vars", "_block_vars"))]
            if name == "join" and given:  # the filter takes these two the other way round
                subject, given = given[0], [subject]
            _pay(budget, name, None if isinstance(subject, dict) else subject, given)
        return _made(super().call(context, function, *args, **kwargs))


def render_within_budget(template: Template, variables: dict[str, Any]) -> str:
    token = _budget.set(RenderBudget(variables))
    try:
        return template.render(variables)
    finally:
        _budget.reset(token)


def join_within_budget(texts: Iterable[str]) -> str:
    budget, kept, size = _budget.get(), [], 0
    for text in texts:
        kept.append(text)
        size += len(text)
        if size > budget.max_characters:
            budget.allow(size)
    budget.spend(size // CHARACTERS_PER_STEP)
    return "".join(kept)


class _Charges(NodeTransformer):
    """Adds charges for what Jinja compiles to plain Python, with no hook."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        self.generic_visit(node)
        match node:
            case nodes.For():
                node.iter = _through("<loop>", cast(nodes.Expr, node.iter), nodes.Const(1 + _weight(node)))
                if node.recursive:
                    node.body.insert(0, _charge(node))
            case nodes.Macro() | nodes.CallBlock() | nodes.Block() if _weight(node):
                node.body.insert(0, _charge(node))
            case nodes.Concat():
                node.nodes = [_through("<read>", part) for part in node.nodes]
                return _through("<made>", node)
            case nodes.Compare():
                # A comparison costs no more than either side, and a search no more than what is searched.
                for operand in node.ops:
                    if operand.op in ("in", "notin"):
                        node.expr = _through("<compare>", node.expr)  # it may be hashed
                        operand.expr = _through("<search>", operand.expr)
                    elif node.ops[1:] or not isinstance(node.expr, nodes.Const):
                        operand.expr = _through("<compare>", operand.expr)
            case nodes.Getitem(arg=nodes.Slice()):
                return _through("<made>", node)
            case nodes.Getitem():
                node.arg = _through("<compare>", node.arg)
            case nodes.Pair():
                node.key = _through("<compare>", node.key)
        return node


def _through(name: str, value: nodes.Expr, *args: nodes.Expr) -> nodes.Expr:
    if name in ("<read>", "<compare>", "<search>") and isinstance(value, nodes.Const):
        return value
    return nodes.Filter(value, name, list(args), [], None, None, lineno=value.lineno)


def _weight(node: nodes.Node) -> int:
    return sum(1 for _ in node.find_all(nodes.Node)) // _NODES_PER_STEP


def _charge(node: nodes.Node) -> nodes.Node:
    return nodes.ExprStmt(
        _through("<spend>", nodes.Const(_weight(node), lineno=node.lineno)), lineno=node.lineno
    )


def _spend(steps: int) -> None:
    _budget.get().spend(steps)


def _looped(items: Iterable[Any], steps: int) -> Iterator[Any]:
    return _budget.get().counted(items, steps)


def _read(value: Any) -> Any:
    if type(value) is not int and (type(value) is not str or len(value) >= CHARACTERS_PER_STEP):
        _budget.get().read(value)
    return value


def _compared(value: Any) -> Any:
    if type(value) is not int and type(value) is not str:
        _budget.get().compare(value)
    return value


def _searched(value: Any) -> Any:
    return value if type(value) is dict else _read(value) if isinstance(value, str) else _compared(value)


def _made(value: Any) -> Any:
    if type(value) is GeneratorType:
        return _looped(value, 1)
    if type(value) is not str or len(value) >= CHARACTERS_PER_STEP:
        _budget.get().made(value)
    return value


def _written(value: Any) -> Any:
    budget = _budget.get()
    budget.write(len(value) if type(value) is str else budget.read(value))
    return value


def _listed(value: Any) -> Any:
    """What a lazy filter gives cannot be sized until it has all been taken."""
    return list(value) if type(value) is GeneratorType else value


def _charging(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A filter or a test that pays for its arguments and its result."""
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some of them its own state first
    pay = partial(_pay_to_pass, first) if name in _LAZY_FILTERS else partial(_pay_to_read, name, first)

    @wraps(function)
    def charged(*args: Any, **kwargs: Any) -> Any:
        is_slight = (
            len(args) == 1 and not kwargs and type(args[0]) is str and len(args[0]) < CHARACTERS_PER_STEP
        )
        return _made(function(*(args if is_slight else pay(args, kwargs)), **kwargs))

    return charged


def _pay_to_pass(first: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """For a filter that hands items on without looking inside them."""
    subject = args[first]
    _spend(1 + (len(subject) if isinstance(subject, str | list | tuple | dict | range) else 0))
    return args


def _pay_to_read(name: str, first: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    args = tuple(map(_listed, args))
    _pay(_budget.get(), name, args[first], [*args[first + 1 :], *kwargs.values()])
    return args


def _pay(budget: RenderBudget, name: str, subject: Any, given: list[Any]) -> None:
    """Pays for a filter or a method to read its operands, and refuses a result that would be too large."""
    size, sizes = budget.read(subject), [budget.read(value) for value in given]
    if not given:
        return
    if name in _REPEATS:
        widths = [abs(value) for value in given if isinstance(value, int)]
        budget.allow(_REPEATS[name](subject, given) * max(sizes + widths))
    elif name == "replace":
        is_plain = isinstance(subject, str) and isinstance(given[0], str)
        budget.allow((subject.count(given[0]) if is_plain else size) * max(sizes))
    elif name in ("format", "format_map"):
        budget.allow(_formatted_size(budget, subject, given))
    elif name == "sum":  # of lists, it copies the total for each
        budget.spend(own_size(subject) * size // CHARACTERS_PER_STEP)


def _formatted_size(budget: RenderBudget, form: object, values: list[Any]) -> int:
    """The most that `%` or `format` can make. A field's width is in the field, or is one of the values."""
    budget.read(form)
    fields = [percent + brace for percent, brace in _FORMAT_FIELD.findall(str(form))]
    numbers = " ".join(fields)
    size = max(map(budget.read, values), default=0)
    if "*" in numbers or "{" in numbers:
        numbers += str(values)
    return len(fields) * (size + max((int(n[:20]) for n in re.findall(r"[1-9]\d*", numbers)), default=0))
