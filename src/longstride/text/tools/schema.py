"""Takes a JSON Schema apart, for the formats whose arguments llguidance cannot treat as JSON."""

import json
from itertools import combinations, product
from typing import Any, NamedTuple, NoReturn

from longstride.text.schemas import Schema, SchemaError, follow, map_schemas

_NUMERIC = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS = {
    "null": (),
    "boolean": (),
    "integer": _NUMERIC,
    "number": _NUMERIC,
    "string": ("minLength", "maxLength", "pattern"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties", "patternProperties", "minProperties",
               "maxProperties"),
}  # fmt: skip
_UNSUPPORTED = (
    "not", "if", "$dynamicRef", "$recursiveRef", "uniqueItems", "contains", "additionalItems",
    "unevaluatedItems", "propertyNames", "dependencies", "dependentRequired", "dependentSchemas",
    "unevaluatedProperties",
)  # fmt: skip
_SIZES = (("minLength", "maxLength"), ("minItems", "maxItems"))
_MAX_STEPS = 50_000  # unions multiply, so a short schema can ask for any amount of work


class Member(NamedTuple):
    key: str
    schema: Any
    required: bool


class Cases:
    """Splits the parts of one schema into cases: schemas of one type, with no union or $ref at the top."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._steps = 0

    def of(self, schema: Any) -> list[Schema]:
        """The cases of `schema`, one of which a valid value fits. Only a scalar case can have a `const`."""
        self._step()
        if isinstance(schema, bool):
            return self.of({}) if schema else []
        for keyword in _UNSUPPORTED:
            if keyword in schema:
                refuse(keyword)
        cases = _by_type(schema)
        if "const" in schema:
            cases = self._both(cases, [_exactly(schema["const"])])
        if "enum" in schema:
            cases = self._both(cases, [_exactly(value) for value in schema["enum"]])
        if "$ref" in schema:
            cases = self._both(cases, self.of(follow(self._root, schema["$ref"])[-1]))
        for part in schema.get("allOf", ()):
            cases = self._both(cases, self.of(part))
        if "anyOf" in schema:
            cases = self._both(cases, [case for part in schema["anyOf"] for case in self.of(part)])
        if "oneOf" in schema:
            parts = [self._both(cases, self.of(part)) for part in schema["oneOf"]]
            if any(self._may_overlap(*pair) for pair in combinations(parts, 2)):
                refuse("oneOf", "with alternatives that may overlap")
            cases = [case for part in parts for case in part]
        return cases

    def members(self, case: Schema) -> tuple[list[Member], Any]:
        """An object's listed members, and the schema of any others: False if there are to be none."""
        for keyword in ("patternProperties", "minProperties", "maxProperties"):
            if keyword in case:
                refuse(keyword)
        required = set(case.get("required", ()))
        members = []
        for key in listed_keys(case):
            if self.of(schema := _member(case, key)):
                members.append(Member(key, schema, key in required))
            elif key in required:
                raise SchemaError(f"no value fits the required property {key!r}")
        others = case.get("additionalProperties", not case.get("properties"))
        return members, others if self.of(others) else False

    def standalone(self, case: Schema) -> Schema:
        """`case` as a document of its own, in which its references still resolve."""
        if '"$ref"' not in json.dumps(case):
            return case

        def move(schema: Schema) -> Schema:
            if "$ref" in schema:
                follow(self._root, schema["$ref"])
                schema["$ref"] = "#/$defs/root" + schema["$ref"][1:]
            return {key: value for key, value in schema.items() if key not in ("$id", "$schema")}

        return {**map_schemas(case, move), "$defs": {"root": map_schemas(self._root, move)}}

    def _both(self, first: list[Schema], second: list[Schema]) -> list[Schema]:
        self._step(len(first) * len(second))
        return [case for pair in product(first, second) if (case := _meet(*pair)) and _is_possible(case)]

    def _may_overlap(self, first: list[Schema], second: list[Schema]) -> bool:
        """Whether a value may fit both. Objects are told apart by a required property that cannot."""
        return any(
            all(self.of(_member(case, key)) for key in case.get("required", ()))
            for case in self._both(first, second)
        )

    def _step(self, count: int = 1) -> None:
        self._steps += 1 + count // 8
        if self._steps > _MAX_STEPS:
            raise SchemaError("it is too large")


def refuse(keyword: str, detail: str = "") -> NoReturn:
    raise SchemaError(f"this model's tool format cannot enforce {keyword!r} {detail}".strip())


def _by_type(schema: Schema) -> list[Schema]:
    kinds = schema.get("type", [kind for kind in _KEYWORDS if kind != "integer"])
    cases = []
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        if kind not in _KEYWORDS:
            raise SchemaError(f"{kind!r} is not a JSON Schema 'type'")
        cases.append({"type": kind} | {key: schema[key] for key in _KEYWORDS[kind] if key in schema})
    for key in (key for pair in _SIZES for key in pair if key in schema):
        if type(schema[key]) is not int or schema[key] < 0:
            raise SchemaError(f"{key!r} must be a whole number")
    if isinstance(schema.get("items"), list):
        refuse("items", "as a list")
    return [case for case in cases if _is_possible(case)]


def _exactly(value: Any) -> Schema:
    match value:
        case dict():
            parts = {key: {"const": item} for key, item in value.items()}
            return {
                "type": "object",
                "properties": parts,
                "required": [*value],
                "additionalProperties": False,
            }
        case list():
            items = [{"const": item} for item in value]
            return {"type": "array", "prefixItems": items, "minItems": len(value), "maxItems": len(value)}
        case float() if value.is_integer():
            return _exactly(int(value))
    kinds = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
    return {"type": kinds[type(value)], "const": value}


def _meet(first: Schema, second: Schema) -> Schema | None:
    """The case that fits what both fit, or None if nothing does."""
    kinds = {first["type"], second["type"]}
    if len(kinds) > 1 and kinds != {"integer", "number"}:
        return None
    pair, case = (first, second), first | second | {"type": min(kinds)}
    settled = {"type"}
    for group in ({"items", "prefixItems"}, {"properties", "additionalProperties", "patternProperties"}):
        # Each of these applies to what its neighbours leave, so they cannot be combined one by one.
        if any(group.isdisjoint(side) for side in pair):
            continue
        settled |= group
        if "patternProperties" in case:
            refuse("patternProperties", "in a combination of schemas")
        if "properties" in case:
            keys = first.get("properties", {}) | second.get("properties", {})
            case["properties"] = {key: _all_of(*(_member(side, key) for side in pair)) for key in keys}
        if "prefixItems" in case:
            places = range(max(len(side.get("prefixItems", ())) for side in pair))
            case["prefixItems"] = [_all_of(*(item_at(side, place) for side in pair)) for place in places]
        for key in {"items", "additionalProperties"} & case.keys():
            case[key] = _all_of(*(side.get(key, True) for side in pair))
    for key in first:
        if key in settled or first[key] == case[key]:
            continue
        if key == "const":
            return None
        if key == "required":
            case[key] = list(dict.fromkeys(first[key] + second[key]))
        elif key.startswith(("min", "exclusiveMin")):
            case[key] = max(first[key], second[key])
        elif key.startswith(("max", "exclusiveMax")):
            case[key] = min(first[key], second[key])
        else:
            refuse(key, "twice on one value")
    return case


def _is_possible(case: Schema) -> bool:
    if isinstance(value := case.get("const"), str):
        return bool(case.get("minLength", 0) <= len(value) <= case.get("maxLength", len(value)))
    if isinstance(value, float):
        return bool(case["type"] == "number")
    return all(case.get(low, 0) <= case[high] for low, high in _SIZES if high in case)


def _all_of(first: Any, second: Any) -> Any:
    if first is True or first == second:
        return second
    return first if second is True else {"allOf": [first, second]}


def _member(case: Schema, key: str) -> Any:
    return case.get("properties", {}).get(key, case.get("additionalProperties", True))


def listed_keys(case: Schema) -> list[str]:
    return list(case.get("properties", {}) | dict.fromkeys(case.get("required", ())))


def item_at(case: Schema, place: int) -> Any:
    prefix = case.get("prefixItems", ())
    return prefix[place] if place < len(prefix) else case.get("items", True)
