"""A conversation as the tool formats take it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Message = dict[str, Any]


class Turn(NamedTuple):
    """A message, with the results of its calls."""

    message: Message
    results: list[Message]

    @property
    def calls(self) -> list[dict[str, Any]]:
        return list(self.message.get("tool_calls", ()))

    @property
    def without_calls(self) -> Message:
        return {key: value for key, value in self.message.items() if key != "tool_calls"}

    def results_of(self, call: Mapping[str, Any]) -> list[Message]:
        return [result for result in self.results if result["tool_call_id"] == call["id"]]


def read_turns(messages: Sequence[Mapping[str, Any]]) -> list[Turn]:
    """Groups the session's messages, in which each result already follows its call."""
    turns: list[Turn] = []
    for message in map(dict, messages):
        if message["role"] == "tool":
            turns[-1].results.append(message)
        else:
            turns.append(Turn(message, []))
    return turns


def with_text_after_calls(turns: list[Turn]) -> list[Turn]:
    """For a template with no place for text beside a call. The text opens the assistant's next words.

    Until those come, or another speaker does, it is held back: showing it would end the model's turn.
    """
    moved: list[Turn] = []
    held: list[str] = []
    for turn in turns:
        text = turn.message["content"]
        if turn.calls:
            held += filter(None, [text])
            moved.append(Turn(turn.message | {"content": ""}, turn.results))
        elif turn.message["role"] == "assistant":
            moved.append(Turn(turn.message | {"content": "\n\n".join(filter(None, [*held, text]))}, []))
        else:
            moved += [Turn({"role": "assistant", "content": "\n\n".join(held)}, []), turn] if held else [turn]
        held = held if turn.calls else []
    return moved
