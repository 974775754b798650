"""A user's JSON Lines of sample prompts, for `bench` and `train-head`."""

import json
from dataclasses import dataclass
from typing import Any

from longstride.engine.request import Request
from longstride.errors import RequestError
from longstride.loading.model import Model
from longstride.sampling import SamplingParams

_DEFAULT_TOKENS = 64


@dataclass(frozen=True)
class Case:
    source: str  # for errors
    messages: Any
    params: SamplingParams

    def request(self, model: Model) -> Request:
        try:
            if model.tokenizer.has_chat_template:
                return model.request(
                    model.tokenizer.encode_chat(self.messages), self.params, starts_text=True
                )
            return model.request(model.tokenizer.encode(self.messages[-1].get("content")), self.params)
        except RequestError as error:
            raise RequestError(f"{self.source}: {error}") from None


def read_cases(text: str, file: str) -> list[Case]:
    """Each line is a chat completions body, or has a `prompt` that stands for one user message."""
    cases = []
    for number, line in enumerate(text.split("\n"), 1):
        source = f"{file}, line {number}"
        try:
            if line.strip():
                cases.append(read_case(json.loads(line), source))
        except RequestError as error:
            raise RequestError(f"{source}: {error}") from None
        except json.JSONDecodeError as error:  # its own message would name line 1
            raise RequestError(f"{source} is not valid JSON at column {error.colno}: {error.msg}.") from None
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{source} is not valid JSON: {error}.") from None
    if not cases:
        raise RequestError(f"{file} holds no prompts.")
    return cases


def read_case(fields: Any, source: str) -> Case:
    prompt = _nested(fields, "prompt")
    messages = _nested(fields, "messages") or (prompt and [{"role": "user", "content": prompt}])
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise RequestError('each line must be a JSON object with "prompt", or a list of "messages".')
    any_object = {"type": "object"} if _nested(fields, "response_format", "type") == "json_object" else None
    params = SamplingParams(
        max_tokens=fields.get("max_completion_tokens") or fields.get("max_tokens", _DEFAULT_TOKENS),
        temperature=fields.get("temperature", 0),
        seed=0,
        json_schema=_nested(fields, "response_format", "json_schema", "schema") or any_object,
        prediction=_prediction(fields.get("prediction")),
    )
    return Case(source, messages, params)


def _prediction(given: Any) -> Any:
    """A string, or a chat body's object around a string or text parts. SamplingParams refuses the rest."""
    content = given.get("content", given) if isinstance(given, dict) else given
    if isinstance(content, list) and all(isinstance(_nested(part, "text"), str) for part in content):
        return "".join(part["text"] for part in content)
    return content


def _nested(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
