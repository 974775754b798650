"""From a client's messages to those that a chat template is given, the same whichever door they came by.

An agent sends its whole history with every turn, and its user cannot edit it. So nothing that is already in
a history is refused. What a template cannot take is folded in as text where it stands: the earlier part of
the prompt then stays as it was, and the prefix cache still hits.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

from pydantic_core import from_json

from longstride.checkpoints.checkpoint import Presets
from longstride.errors import FieldError
from longstride.session.query import Attachment, Call, Message
from longstride.text.messages import map_strings, mend, shallow
from longstride.text.template_traits import Traits

Json = dict[str, Any]

# Some coding agents open the system prompt with this line. It changes on each request, so with it the
# prefix cache would never hit.
_BILLING_HEADER = "x-anthropic-billing-header"
_REASONING_KEYS = ("reasoning_content", "thinking")  # templates differ in where they look for it
# The first finishes a string, a number or a \u escape, the second any other escape, and the rest a word.
_TOKEN_ENDINGS = ('0000"', 'n"', "rue", "ue", "e", "alse", "lse", "se", "ull", "ll", "l")


def with_presets(messages: Sequence[Message], presets: Presets) -> list[Message]:
    """Puts a packaged model's own turns after the system prompt, which is its own unless the chat has one."""
    system = list(takewhile(lambda message: message.role in ("system", "developer"), messages))
    own = [Message("system", [presets.system])] if presets.system else []
    turns = [Message(role, [text]) for role, text in presets.messages]
    return [*(system or own), *turns, *messages[len(system) :]]


def template_messages(messages: Sequence[Message]) -> list[Json]:
    """The messages in OpenAI's shape, with each result right after its call and in the calls' order.

    Neighbouring turns of one speaker become one, and so do the opening system messages.
    """
    _refuse_new_attachments(messages)
    plain = list(filter(None, map(_plain, messages)))
    opening = list(takewhile(lambda message: message["role"] == "system", plain))
    rest = _join_runs(plain[len(opening) :], ("assistant",))
    return ([_joined(opening)] if opening else []) + _join_runs(_pair_results(rest), ("user",))


def fit(messages: list[Json], traits: Traits) -> list[Json]:
    """Rewrites what this template would refuse, or drop."""
    fitted: list[Json] = []
    for index, message in enumerate(messages):
        if message["role"] == "system" and not (traits.later_system if index else traits.opening_system):
            if fitted and fitted[-1]["role"] == "tool":  # a user's turn would make templates drop reasoning
                fitted[-1] = _joined([fitted[-1], message])
                continue
            message = message | {"role": "user"}
        if not (traits.empty_turns or message["content"] or "tool_calls" in message):
            message = message | {"content": " "}
        fitted.append(message)
    roles = [message["role"] for message in fitted]
    first = int(roles[:1] == ["system"])
    lacks_user = "user" not in roles and not (traits.no_user and roles)
    if lacks_user or (roles[first : first + 1] == ["assistant"] and not traits.assistant_first):
        fitted.insert(first, {"role": "user", "content": ""})
    return _join_runs(
        fitted, ("user",) if traits.repeated_roles else ("user", "assistant"), traits.repeated_roles
    )


def newest_from_user(messages: Sequence[Message]) -> Message | None:
    """Returns the message that a person has just sent, if that is what is to be answered."""
    # A reminder from the system, or the start of the answer, may follow the person's message.
    turns = [each for each in messages if each.role not in ("system", "developer")]
    if turns and turns[-1].role == "assistant" and not turns[-1].calls:
        turns.pop()
    is_new = turns and turns[-1].role == "user" and not (turns[1:] and turns[-2].role == "tool")
    return turns[-1] if is_new else None


def _refuse_new_attachments(messages: Sequence[Message]) -> None:
    """A person who has just sent a picture must learn that it is not seen. An agent's tool need not."""
    newest = newest_from_user(messages)
    for part in newest.parts if newest else ():
        if isinstance(part, Attachment):
            raise FieldError("", part.field, f" is {part.kind!r}, but this model reads only text.")


def _plain(message: Message) -> Json | None:
    role = "system" if message.role == "developer" else message.role  # few templates know that role
    texts = [
        part if isinstance(part, str) else f"[{part.kind} left out: this model reads only text]"
        for part in message.parts
    ]
    if role == "system" and texts and texts[0].startswith(_BILLING_HEADER):
        texts[0] = texts[0].partition("\n")[2]
        if not any(texts):
            return None
    calls = [_plain_call(call) for call in message.calls]
    if role != "assistant":
        texts, calls = texts + [json.dumps(call["function"], ensure_ascii=False) for call in calls], []
    fields = {
        "name": message.name,
        **dict.fromkeys(_REASONING_KEYS, message.reasoning),
        "tool_calls": calls,
        "tool_call_id": message.call_id,
    }
    return {"role": role, "content": "".join(texts), **{key: value for key, value in fields.items() if value}}


def _plain_call(call: Call) -> Json:
    """Templates want the arguments as an object. Any other value is shown under one key."""
    arguments = _parsed(call.arguments or "{}") if isinstance(call.arguments, str) else call.arguments
    if not isinstance(arguments, dict):
        arguments = {"invalid_arguments": call.arguments}
    function = {"name": call.name, "arguments": map_strings(shallow(arguments), mend, "messages")}
    return {"id": call.id, "type": "function", "function": function}


def _parsed(text: str) -> object:
    """The JSON value, as much of one as the token limit left, or None."""
    with suppress(ValueError, RecursionError):
        return shallow(json.loads(text))
    with suppress(ValueError, RecursionError):
        if _is_cut_off(text):  # of a text with any other fault, pydantic would drop the rest in silence
            return from_json(text, allow_partial="trailing-strings")
    return None


def _is_cut_off(text: str) -> bool:
    """Whether some JSON starts with this text: once its last token is finished, no fault lies within it."""
    for ending in _TOKEN_ENDINGS:
        try:
            json.loads(text + ending)
        except json.JSONDecodeError as error:
            if error.pos < len(text):
                continue
        return True
    return False


def _pair_results(messages: list[Json]) -> list[Json]:
    """Gives each call an id of its own, and each result its call's id and name. An orphan becomes text."""
    turns: list[tuple[Json, dict[int, Json]]] = []  # each message, with its results by their call's place
    waiting: dict[str, list[int]] = {}  # the places of the latest assistant's unanswered calls, by their ids
    calls: list[Json] = []
    results: dict[int, Json] = {}
    for message in messages:
        if message["role"] == "assistant":
            calls, results, waiting = message.get("tool_calls", []), {}, {}
            for place, call in enumerate(calls):
                waiting.setdefault(call["id"], []).append(place)
                if not call["id"] or len(waiting[call["id"]]) > 1:
                    call["id"] = f"call_{len(turns)}_{place}"
            turns.append((message, results))
        elif message["role"] != "tool":
            turns.append((message, {}))
        elif places := waiting.get(message.get("tool_call_id") or next(iter(waiting), "")):
            call = calls[places[0]]
            results[places.pop(0)] = message | {"tool_call_id": call["id"], "name": call["function"]["name"]}
            if not places:
                del waiting[message.get("tool_call_id") or next(iter(waiting))]
        else:
            turns.append(({"role": "user", "content": f"A tool's result:\n{message['content']}"}, {}))
    return [each for message, found in turns for each in (message, *map(found.__getitem__, sorted(found)))]


def _join_runs(messages: list[Json], roles: tuple[str, ...], by_name: bool = True) -> list[Json]:
    joined: list[Json] = []
    for (role, _), group in groupby(messages, lambda each: (each["role"], by_name and each.get("name"))):
        run = list(group)
        joined += [_joined(run)] if role in roles and run[1:] else run
    return joined


def _joined(run: list[Json]) -> Json:
    texts = {
        key: "\n\n".join(filter(None, (m.get(key) for m in run))) for key in ("content", *_REASONING_KEYS)
    }
    calls = [call for message in run for call in message.get("tool_calls", ())]
    return run[0] | {key: value for key, value in (*texts.items(), ("tool_calls", calls)) if value}
