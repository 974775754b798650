"""Rewrites a tool's declaration for the templates that show only a part of a schema, or fail on some."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from longstride.text.messages import shallow
from longstride.text.schemas import Schema, map_schemas

# A template of Gemma's with this test leaves out every property that has one of these names.
HIDING_TEST = "if key not in standard_keys"
_HIDDEN_NAMES = ("description", "type", "properties", "required", "nullable")
_UNINFORMATIVE = ("title", "$schema", "$id", "$comment", "nullable")
_SIGNATURE_TYPES = ("string", "number", "integer", "boolean", "array", "object")
_MAX_EXPANSIONS = 200  # references can multiply without being recursive


def declared(function: dict[str, Any], *, hides_names: bool) -> dict[str, Any]:
    """`function` in a form that Gemma's template shows whole."""
    try:
        schema = shallow(_spelled_out(function["parameters"]))
    except RecursionError:  # deep definitions that refer to each other stay as they are
        schema = function["parameters"]
    top = {"type": "object"} | schema | {"description": function["description"]}
    parameters = _shown(top, hides_names)
    description = parameters.pop("description", "")
    return function | {"description": description, "parameters": parameters | {"type": "object"}}


def for_typescript(function: dict[str, Any]) -> dict[str, Any]:
    """`function` for gpt-oss's template, which shows Gemma's keywords, but a comment only for a parameter."""
    function = declared(function, hides_names=False)
    listed = function["parameters"].get("properties", {})
    commented = {key: part | {"description": _comment(_remarks(part))} for key, part in listed.items()}
    parameters = function["parameters"] | {"properties": commented}
    return function | {"description": _comment([str(function["description"])]), "parameters": parameters}


def for_signature(function: dict[str, Any]) -> dict[str, Any]:
    """`function` for Hermes 3's template, which writes a Python signature from the parameters' types."""
    schema = function["parameters"]
    if isinstance(listed := schema.get("properties"), dict) and listed:
        properties = {key: _signed(part) for key, part in listed.items()}
        return function | {"parameters": schema | {"properties": properties}}
    # With no properties the template shows no schema.
    note = _note(schema) if schema.keys() - {"type", "properties", "required"} else ""
    return function | {
        "description": f"{function['description']} {note}".strip(),
        "parameters": {"properties": {}},
    }


def _signed(schema: object) -> object:
    """The template recurses without end on a type that it does not know, such as null. It skips `allOf`."""
    inner = schema
    while isinstance(inner, dict) and inner.get("type") == "object":
        inner = inner.get("additionalProperties")
    if not isinstance(inner, dict) or inner.get("type", "string") in _SIGNATURE_TYPES:
        return schema
    return {"allOf": [schema]}


def _remarks(shown: Schema, path: str = "") -> Iterator[str]:
    """What a TypeScript type leaves unsaid about a parameter, and about each value inside it."""
    unsaid = (
        {"nullable": True} if shown.get("nullable") and shown.get("type") not in ("string", "array") else {}
    )
    if path.endswith("[]"):  # the template shows little more of an item than its type
        unsaid |= {key: shown[key] for key in ("enum", "nullable", "properties", "required") if key in shown}
    if remark := f"{shown.get('description') or ''} {_note(unsaid) if unsaid else ''}".strip():
        yield f"{path}: {remark}" if path else remark
    if "items" in shown:
        yield from _remarks(shown["items"], f"{path}[]")
    for key, part in shown.get("properties", {}).items() if not path.endswith("[]") else ():
        yield from _remarks(part, f"{path}.{key}")


def _comment(texts: Iterable[str]) -> str:
    """The template puts the comment sign before the first line."""
    return "\n".join(texts).replace("\n", "\n// ")


def _shown(schema: object, hides_names: bool) -> Schema:
    """Keeps the keywords that the template shows, and moves the others into the description."""
    if not isinstance(schema, dict):
        return {} if schema is True else {"description": _note(schema)}
    kind = schema.get("type", "object" if "properties" in schema else None)
    shown = {key: schema[key] for key in ("nullable", "description") if key in schema}
    if isinstance(kind, str):
        shown["type"] = kind
    match kind, schema:
        case "string", {"enum": list(values)}:
            shown["enum"] = values
        case "array", {"items": dict(items)}:
            shown["items"] = _shown(items, hides_names)
        case "object", _:
            shown["properties"] = {}  # given none, the template would list the keywords as properties
            if isinstance(listed := schema.get("properties"), dict):
                for key, part in listed.items():  # a space gets a name past the template
                    name = f"{key} " if hides_names and key in _HIDDEN_NAMES else key
                    shown["properties"][name] = _shown(part, hides_names)
            if isinstance(schema.get("required"), list):
                shown["required"] = schema["required"]
    rest = {key: value for key, value in schema.items() if key not in shown and key not in _UNINFORMATIVE}
    if not isinstance(schema.get("properties", {}), dict):
        rest["properties"] = schema["properties"]
    if isinstance(rest.get("additionalProperties"), bool):
        del rest["additionalProperties"]
    if rest:
        shown["description"] = f"{shown.get('description') or ''} {_note(rest)}".lstrip()
    return shown


def _note(schema: object) -> str:
    return f"Schema: {json.dumps(schema, ensure_ascii=False)}"


def _spelled_out(root: Schema) -> Schema:
    """Puts in what references and nullable unions stand for. Definitions stay only if still referred to."""
    sections = [key for key in ("$defs", "definitions") if isinstance(root.get(key), dict)]
    definitions = {f"#/{key}/{name}": schema for key in sections for name, schema in root[key].items()}
    inside: list[str] = []
    budget, is_complete = _MAX_EXPANSIONS, True

    def simplify(schema: Schema) -> Schema:
        nonlocal budget, is_complete
        name = schema.get("$ref")
        if isinstance(name, str) and name in definitions:
            if name in inside or len(inside) > 8 or not budget:
                is_complete = False
                return schema
            budget -= 1
            inside.append(name)
            target = map_schemas(definitions[name], simplify)
            inside.pop()
            if isinstance(target, dict):
                schema = target | {key: value for key, value in schema.items() if key != "$ref"}
        match schema:
            case {"anyOf": [dict(only), {"type": "null"}] | [{"type": "null"}, dict(only)], **rest}:
                return only | rest | {"nullable": True}
            case {"type": [kind, "null"] | ["null", kind]}:
                return schema | {"type": kind, "nullable": True}
        return schema

    shown = map_schemas({key: value for key, value in root.items() if key not in sections}, simplify)
    return dict(shown) | {key: root[key] for key in sections if not is_complete}
