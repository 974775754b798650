"""What a chat template takes, found by showing it a few tiny conversations.

Templates refuse some orders of roles, and drop or move others without a word.
"""

import re
from dataclasses import dataclass

from longstride.errors import RequestError
from longstride.text.tokenizer import Tokenizer

_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_FUNCTION = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class Traits:
    """Each says that the template shows such messages, and shows them as they are."""

    opening_system: bool = True
    later_system: bool = True
    assistant_first: bool = True
    no_user: bool = True
    repeated_roles: bool = True
    empty_turns: bool = True

    @classmethod
    def find(cls, tokenizer: Tokenizer, *, tools: bool) -> "Traits":
        def shows(roles: str, *, in_order: int = 0) -> bool:
            """Whether every text is in the prompt, and those from `in_order` on have kept their places."""
            places = [(_render(tokenizer, roles, tools) or "").find(_text(at)) for at in range(len(roles))]
            return min(places) >= 0 and places[in_order:] == sorted(places[in_order:])

        if not shows("uau"):  # then nothing is known, and its own errors say the most
            return cls()
        opening = shows("suau", in_order=1)
        return cls(
            opening_system=opening,
            later_system=shows("uasu") and shows("us") and (not opening or shows("sus", in_order=1)),
            assistant_first=shows("au")
            and _render(tokenizer, "au", tools) != _render(tokenizer, "uu", tools),
            no_user=shows("a") and (not opening or shows("s")),
            repeated_roles=shows("uuaau"),
            empty_turns=_render(tokenizer, "uAu", tools) is not None,
        )


def end_of_turn(tokenizer: Tokenizer) -> int | None:
    """The token with which the template ends an answer. Many configs do not list it as an end."""
    for roles in ("ua", "uau"):  # some templates have no end, but only the start of the next turn
        _, found, after = (_render(tokenizer, roles, prompting=False) or "").partition(_text(1))
        if not found:
            break
        for token in tokenizer.encode(after, add_special_tokens=False):
            if tokenizer.token_bytes(token).strip():
                return token if tokenizer.is_added(token) else None
    return None


def can_switch_reasoning(tokenizer: Tokenizer) -> bool:
    """Whether the template has a switch for reasoning."""
    return tokenizer.template is not None and "enable_thinking" in tokenizer.template.source


def nearest_effort(tokenizer: Tokenizer, effort: str) -> str | None:
    """The closest level of `reasoning_effort` that the template knows. None if it has no levels."""
    source = tokenizer.template.source if tokenizer.template else ""
    if "reasoning_effort" not in source:
        return None
    named = [level for level in _EFFORTS if re.search(rf"""['"]{level}['"]""", source)]
    known = named if named[1:] else ["low", "medium", "high"]  # one alone is only its default
    if effort not in _EFFORTS:
        return effort
    # Any effort at all asks for reasoning, and a tie goes to the higher.
    levels = [level for level in reversed(known) if level != "none" or effort == "none"]
    return min(levels, key=lambda level: abs(_EFFORTS.index(level) - _EFFORTS.index(effort)))


def _text(place: int) -> str:
    return f"probe{place}text"


def _render(tokenizer: Tokenizer, roles: str, tools: bool = False, *, prompting: bool = True) -> str | None:
    """A letter of `roles` stands for a message, and a capital for an empty one. None is a refusal."""
    messages = [
        {"role": _ROLES[role.lower()], "content": _text(at) * role.islower()} for at, role in enumerate(roles)
    ]
    declared = [{"type": "function", "function": _FUNCTION}] if tools else None
    try:
        return (
            tokenizer.template.render(messages, declared, prompting, {}, "\0") if tokenizer.template else None
        )
    except RequestError:
        return None
