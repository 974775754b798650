"""Rewrites a tool's declaration for Gemma's template, which shows only a few keywords of a schema."""

import json
from typing import Any

from longstride.text.messages import shallow
from longstride.text.schemas import Schema, map_schemas

# A template with this test leaves out every property that has one of these names.
HIDING_TEST = "if key not in standard_keys"
_HIDDEN_NAMES = ("description", "type", "properties", "required", "nullable")
_UNINFORMATIVE = ("title", "$schema", "$id", "$comment", "nullable")
_MAX_EXPANSIONS = 200  # references can multiply without being recursive


def declared(function: dict[str, Any], *, hides_names: bool) -> dict[str, Any]:
    """`function` in a form that the template shows whole."""
    try:
        schema = shallow(_spelled_out(function["parameters"]))
    except RecursionError:  # deep definitions that refer to each other stay as they are
        schema = function["parameters"]
    top = {"type": "object"} | schema | {"description": function["description"]}
    parameters = _shown(top, hides_names)
    description = parameters.pop("description", "")
    return function | {"description": description, "parameters": parameters | {"type": "object"}}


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
