"""The prompts that drafters are measured on, unless the user brings some."""

from typing import Any

from longstride.protocols.cases import Case, read_case

_FUNCTION = '''def mean_by_key(rows, key, field):
    """The mean of `field` for each value of `key`."""
    totals, counts = {}, {}
    for row in rows:
        totals[row[key]] = totals.get(row[key], 0) + row[field]
        counts[row[key]] = counts.get(row[key], 0) + 1
    return {name: totals[name] / counts[name] for name in totals}
'''
_NOTICE = (
    "The town library will close for six weeks from the first of March while its roof is replaced. Books on "
    "loan may be returned to the post office, and no fines will be charged until the library reopens. The "
    "children's reading hour moves to the school hall on Saturday mornings."
)
_FIELDS = {"guest_name": "string", "number_of_nights": "integer", "breakfast_included": "boolean"}
_BOOKING = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in _FIELDS.items()},
    "required": list(_FIELDS),
    "additionalProperties": False,
}
_BUILT_IN: list[dict[str, Any]] = [
    {"prompt": "Why does bread rise? Explain it to a curious teenager."},
    {"prompt": "A 240-litre tank leaks 15 litres an hour. When is it a quarter full? Show your steps."},
    {"prompt": f"Summarise this notice.\n\n{_NOTICE}"},
    {"prompt": f"Rename this function to group_means, and show all of it.\n\n```python\n{_FUNCTION}```"},
    {
        "prompt": "Give this booking as JSON: three nights for Room Service Ltd, with breakfast.",
        "response_format": {"type": "json_schema", "json_schema": {"schema": _BOOKING}},
    },
]


def built_in_cases() -> list[Case]:
    return [read_case(fields, "A built-in prompt") for fields in _BUILT_IN]
