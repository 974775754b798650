"""Checks what a caller sends to a chat template, and reduces it to plain data."""

from collections.abc import Callable, Mapping
from typing import Any

from longstride.errors import RequestError

_MAX_DEPTH = 100  # far beyond real tool schemas, and well inside Python's recursion limit


def check_text(text: object, param: str) -> str:
    if not isinstance(text, str):
        raise RequestError(f"{param} must be a string, not {type(text).__name__}.", param)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        raise RequestError(f"There is a lone surrogate (U+{code:X}) in {param}.", param) from None
    return text


def normalise_messages(messages: object) -> list[dict[str, Any]]:
    """Copies of the messages, each with a role and with its content as one string."""
    if not isinstance(messages, list | tuple):
        raise RequestError(f"messages must be a list, not {type(messages).__name__}.", "messages")
    if not messages:
        raise RequestError("The conversation is empty: give at least one message.", "messages")
    return [_normalise_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def check_tools(tools: object) -> None:
    if not (isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)):
        raise RequestError("tools must be a list of objects.", "tools")


def map_strings(value: object, change: Callable[[str], str], param: str, depth: int = 0) -> Any:
    """A copy of JSON-like data with every string changed, keys included.

    Other objects are refused: a template could call their methods, or print text that was never changed.
    """
    if depth > _MAX_DEPTH:
        raise RequestError(f"The data in {param} is nested more than {_MAX_DEPTH} levels deep.", param)

    def inner(item: object) -> Any:
        return map_strings(item, change, param, depth + 1)

    match value:
        case str():
            return change(check_text(str.__str__(value), param))  # an enum member becomes its value
        case None | int() | float():
            return value
        case Mapping() if not any(isinstance(key, tuple) for key in value):
            return {inner(key): inner(item) for key, item in value.items()}
        case list() | tuple():
            return [inner(item) for item in value]
    raise RequestError(f"Only JSON data can go in {param}, not this {type(value).__name__}.", param)


def _normalise_message(message: object, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be an object with a role and content.", "messages")
    role = message.get("role")
    if not (isinstance(role, str) and role):
        raise RequestError(f"{where} needs a role, such as 'user'.", "messages")
    if "content" not in message and role != "assistant":
        raise RequestError(f"{where} has no content.", "messages")
    # Clients send null for unused fields, while templates ask whether a field is there.
    fields = {key: value for key, value in message.items() if value is not None}
    fields["content"] = _join_content(fields.get("content", ""), f"{where}.content")
    # Templates differ in the name under which they look for earlier reasoning.
    for name in ("reasoning_content", "thinking", "reasoning"):
        if name in fields:
            fields.setdefault("reasoning_content", fields[name])
            fields.setdefault("thinking", fields[name])
    return fields


def _join_content(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must be a string or a list of text parts.", "messages")
    return "".join(_part_text(part, f"{where}[{index}]") for index, part in enumerate(content))


def _part_text(part: object, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise RequestError(f"{where} has type {kind!r}; only text parts are supported.", "messages")
    raise RequestError(f'{where} must have the form {{"type": "text", "text": "..."}}.', "messages")
