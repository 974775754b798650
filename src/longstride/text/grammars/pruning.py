"""Takes out of a graph the cases that have no finite value, into which a model could walk and never leave."""

from collections import defaultdict
from collections.abc import Sequence

from longstride.text.grammars.cases import Array, Case, Constants, Node, Object
from longstride.text.grammars.keywords import Keywords
from longstride.text.schemas import SchemaError

MAX_UNIQUE_VALUES = 56  # each takes a bit of a rule's 64, and the count takes the rest
_MAX_REPAIRS = 32


def prune(top: Node, nodes: Sequence[Node], anything: Node, keywords: Keywords) -> None:
    """Leaves every case with a value. If `top` has none, it is refused, or the part at fault is relaxed."""
    for _ in range(_MAX_REPAIRS):
        if top in (filled := _filled(nodes)):
            break
        culprit, is_endless = _culprit(top, filled)
        if keywords.strict or culprit is top:
            where = f"the schema at {culprit.path[-160:]}"
            if is_endless:
                raise SchemaError(f"the $ref in {where} recurses without end, so no finite value fits it")
            raise SchemaError(
                f"no value fits {where}, which has {', '.join(culprit.keywords)[:160] or 'false'}"
            )
        culprit.cases = anything.cases
    else:
        raise SchemaError("no value fits it")
    for node in nodes:
        node.cases = [case for case in node.cases if filled.issuperset(_needs(case))]
    for node in nodes:
        for case in node.cases:
            if isinstance(case, Object):
                case.others = [others for others in case.others if others.value.cases]
            elif isinstance(case, Array):
                _settle(case, keywords)


def _needs(case: Case) -> list[Node]:
    return case.needs() if isinstance(case, Array | Object) else []


def _filled(nodes: Sequence[Node]) -> set[Node]:
    """The nodes that have a value: those with a case whose needs all have one."""
    waiting: dict[Node, list[tuple[Node, set[Node]]]] = defaultdict(list)
    found = []
    for node in nodes:
        for case in node.cases:
            if not (needs := set(_needs(case))):
                found.append(node)
            for need in needs:
                waiting[need].append((node, needs))
    for known in found:  # it grows as we go
        for node, needs in waiting.pop(known, ()):
            needs.discard(known)
            if not needs:
                found.append(node)
    return set(found)


def _culprit(top: Node, filled: set[Node]) -> tuple[Node, bool]:
    """The node that leaves `top` with no value, and whether it does so by needing itself."""
    node, passed = top, set()
    while node.cases and node not in passed:
        passed.add(node)
        node = next(need for need in _needs(node.cases[0]) if need not in filled)
    return node, bool(node.cases)


def _settle(array: Array, keywords: Keywords) -> None:
    """Ends an array before a place that nothing fits, and keeps uniqueItems where it can be enforced."""
    for place, item in enumerate([*array.prefix, array.rest]):
        if not item.cases and (array.most is None or place < array.most):
            array.most = place
    if array.unique is None:
        return
    count = len(unique_values(array))
    if array.most is not None and array.most <= 1:
        array.unique = None
    elif array.prefix or not 0 < count <= MAX_UNIQUE_VALUES:
        keywords.cannot(array.unique, f"needs items from an enum of at most {MAX_UNIQUE_VALUES} scalars")
        array.unique = None
    elif count < array.least:
        keywords.cannot(array.unique, "leaves fewer values than minItems asks for")
        array.unique = None


def unique_values(array: Array) -> list[Constants]:
    """Each value that an item may have, once. There are none unless all are constants."""
    constants = [case for case in array.rest.cases if isinstance(case, Constants)]
    if len(constants) < len(array.rest.cases):
        return []
    return list(
        {(c.type, value): Constants(c.type, [value]) for c in constants for value in c.values}.values()
    )
