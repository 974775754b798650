"""Checks the calls and results in a conversation, and puts them in one shape for the formats."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from longstride.errors import RequestError

Message = dict[str, Any]


class Turn(NamedTuple):
    """A message, with the results of its calls in the calls' order: most templates show no ids."""

    message: Message
    results: list[Message]

    @property
    def calls(self) -> list[dict[str, Any]]:
        return list(self.message.get("tool_calls", ()))


def read_turns(messages: Sequence[Mapping[str, Any]]) -> list[Turn]:
    """Arguments become objects, and each result gets its tool's name.

    Errors go by a call's id where they can, since other protocols number their messages differently.
    """
    turns: list[Turn] = []
    waiting: dict[str, str] = {}
    for index, message in enumerate(map(dict, messages)):
        if message["role"] == "tool":
            call_id = message.get("tool_call_id")
            if not (isinstance(call_id, str) and call_id in waiting):
                raise RequestError(
                    f"A tool result has the id {call_id!r}, but the assistant message before it "
                    "has no unanswered call with that id.",
                    "messages",
                )
            turns[-1].results.append(message | {"name": waiting.pop(call_id)})
            continue
        waiting = {}
        if calls := message.pop("tool_calls", None):
            if message["role"] != "assistant":
                raise RequestError(f"messages[{index}].tool_calls must be from the assistant.", "messages")
            calls = list(map(_read_call, calls))
            waiting = {call["id"]: call["function"]["name"] for call in calls}
            if len(waiting) < len(calls):
                [(twice, _)] = Counter(call["id"] for call in calls).most_common(1)
                raise RequestError(f"Two calls in one message have the same id, {twice!r}.", "messages")
            message["tool_calls"] = calls
        turns.append(Turn(message, []))
    return [_in_call_order(turn) for turn in turns]


def _in_call_order(turn: Turn) -> Turn:
    results = {result["tool_call_id"]: result for result in turn.results}
    return Turn(turn.message, [results[call["id"]] for call in turn.calls if call["id"] in results])


def _read_call(call: Mapping[str, Any]) -> dict[str, Any]:
    where, arguments = f"call {call['id']!r}", call["function"]["arguments"] or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The arguments of {where} are not valid JSON: {error}.", "messages") from None
    if not isinstance(arguments, Mapping):
        raise RequestError(f"The arguments of {where} must be a JSON object.", "messages")
    return {**call, "function": call["function"] | {"arguments": arguments}}
