"""Renders chat templates, in the Jinja dialect that model authors write for transformers."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from longstride.errors import FieldError, LongstrideError, ModelError, OptionError, RequestError
from longstride.text.render_budget import OverBudgetError
from longstride.text.sandbox import BoundedEnvironment, join_within_budget, render_within_budget

_PROBE = "probe0text"


class ChatTemplate:
    """A model's templates by name: `tool_use` serves requests with tools, and `default` the rest."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        environment = BoundedEnvironment(
            {"tojson": _to_json},
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _GenerationTag],
        )
        environment.globals.update(special_tokens, raise_exception=_refuse, strftime_now=_format_now)
        self._reserved = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
        self._reserved.update(environment.globals)
        try:
            self._templates = {
                name: environment.bounded(sources[name])
                for name in ("default", "tool_use")
                if name in sources
            }
        except (jinja2.TemplateError, SyntaxError, TypeError, RecursionError) as error:
            raise ModelError(f"The model's chat_template is not valid Jinja: {error}") from error
        self.source = "\n".join(sources.values())
        self.tool_source = sources.get("tool_use", sources.get("default", ""))
        # Some vision models' templates read only lists of parts, and show nothing of a plain string.
        self._drops_plain_content = False
        if "image" in self.source and not self._shows(_PROBE):
            self._drops_plain_content = self._shows([{"type": "text", "text": _PROBE}])

    def render(
        self, messages: object, tools: object, add_generation_prompt: bool, extra: dict[str, Any], marker: str
    ) -> str:
        """A failure may quote a message, so its text is shown without the guard's `marker`."""
        if shadowed := sorted(self._reserved.intersection(extra)):
            raise FieldError("", "template_kwargs", f" cannot set {shadowed[0]!r}: it is reserved.")
        name = "tool_use" if tools is not None and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise RequestError("None of this model's chat templates is named 'default'.", "messages")
        if self._drops_plain_content:
            messages = _with_text_parts(messages)
        variables = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        try:
            return render_within_budget(self._templates[name], {"documents": None} | extra | variables)
        except OverBudgetError as error:
            message = f"The chat template {error} on these messages. It may be stuck in a loop."
            raise RequestError(message, "messages", "template_limit_exceeded") from None
        except LongstrideError:  # the render was interrupted
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            said = f"{error}".replace(marker, "")
            failed = f"failed on these messages ({type(error).__name__}: {said})."
            problem = f"refused these messages: {said}" if isinstance(error, _RefusalError) else failed
            raise RequestError(f"The chat template {problem}", "messages") from error

    def _shows(self, content: object) -> bool:
        try:
            return _PROBE in self.render([{"role": "user", "content": content}], None, True, {}, "\0")
        except RequestError:
            return False


def _with_text_parts(messages: Any) -> list[Any]:
    return [
        {**each, "content": [{"type": "text", "text": text}]}
        if isinstance(text := each.get("content"), str)
        else each
        for each in messages
    ]


def check_template(source: object) -> None:
    """Refuses a template of the user's own that cannot work, before any model is loaded for it."""
    if not (isinstance(source, str) and "{" in source and "messages" in source):
        raise OptionError(
            "The chat template must be Jinja text that reads `messages`. Ollama's templates, in Go, are not."
        )
    try:
        ChatTemplate({"default": source}, {})
    except ModelError as error:
        raise OptionError(f"The chat template is not valid Jinja: {error.__cause__}") from error


class _RefusalError(Exception):
    """The template has called `raise_exception`."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it per instance)

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **layout)
    if indent is None and len("".join(layout.get("separators") or ())) <= len(", : "):
        return encoder.encode(value)
    return join_within_budget(encoder.iterencode(value))  # indents can make deep data a hundred times longer


def _refuse(message: object) -> NoReturn:
    raise _RefusalError(message)


def _format_now(format: str) -> str:
    return datetime.now().strftime(format)
