"""A user's JSON Lines of sample requests, for `bench` and `train-head`. They are read as the server would."""

import json
from dataclasses import dataclass, replace
from typing import Any

from longstride.engine.request import Request
from longstride.errors import RequestError
from longstride.loading.model import Model
from longstride.protocols.body import parse_json
from longstride.protocols.chat import ChatBody
from longstride.protocols.spellings import without_data
from longstride.session.history import template_messages
from longstride.session.prompt import make_requests
from longstride.session.query import Chat, Query, RawText

_DEFAULTS = {"max_tokens": 64, "temperature": 0, "seed": 0}


@dataclass(frozen=True)
class Case:
    source: str  # for errors
    messages: list[dict[str, Any]]  # as they were written
    query: Query

    def request(self, model: Model) -> Request:
        """A model with no chat template continues the last message."""
        query, [chat] = self.query, self.query.prompts
        if isinstance(chat, Chat) and not model.tokenizer.has_chat_template:
            query = replace(query, prompts=[RawText(template_messages(chat.messages[-1:])[0]["content"])])
        try:
            return make_requests(model, query)[0]
        except RequestError as error:
            raise error.located(self.source) from None


def read_cases(text: str, file: str) -> list[Case]:
    """Each line is a chat completions body, or has a `prompt` that stands for one user message."""
    cases = []
    for number, line in enumerate(text.split("\n"), 1):
        source = f"{file}, line {number}"
        try:
            if line.strip():
                cases.append(read_case(json.loads(line), source))
        except RequestError as error:
            raise error.located(source) from None
        except json.JSONDecodeError as error:  # its own message would name line 1
            raise RequestError(f"{source} is not valid JSON at column {error.colno}: {error.msg}.") from None
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{source} is not valid JSON: {error}.") from None
    if not cases:
        raise RequestError(f"{file} holds no prompts.")
    return cases


def read_case(fields: Any, source: str) -> Case:
    if not (isinstance(fields, dict) and (fields.get("messages") or fields.get("prompt"))):
        raise RequestError('each line must be a JSON object with "prompt", or a list of "messages".')
    messages = fields.get("messages") or [{"role": "user", "content": fields["prompt"]}]
    body = parse_json(json.dumps(without_data(fields) | {"prompt": None, "messages": messages}).encode())
    query = ChatBody.read(body).query()
    [params] = query.params
    defaults: dict[str, Any] = {k: value for k, value in _DEFAULTS.items() if getattr(params, k) is None}
    return Case(source, messages, replace(query, params=[replace(params, **defaults)]))
