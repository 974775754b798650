"""What sloppy clients put in a history or a list of tools is read alike on each route, and nothing is lost."""

import json

import pytest

from longstride.protocols.chat import ChatBody
from longstride.protocols.messages import CountTokensBody
from longstride.protocols.responses import ResponsesBody
from longstride.session.history import template_messages


def shown(body, **fields):
    return [message["content"] for message in template_messages(body.read(fields).chat().messages)]


@pytest.mark.parametrize(
    "value", [{"temperature": 3, "type": "rain"}, [{"id": 1}, {"id": 2}], [1, "a"], 0, False, [{"type": 7}]]
)
def test_a_result_that_is_any_value_is_shown_as_json(value):
    texts = [
        shown(ChatBody, messages=[{"role": "tool", "content": value}]),
        shown(ResponsesBody, input=[{"type": "function_call_output", "output": value}]),
        shown(
            CountTokensBody,
            messages=[{"role": "user", "content": [{"type": "tool_result", "content": value}]}],
        ),
    ]
    assert texts == [[f"A tool's result:\n{json.dumps(value)}"]] * 3


@pytest.mark.parametrize(
    ("block", "text"),
    [
        ("Bare.", "Bare."),
        ({"type": "text", "text": None}, ""),
        ({"type": "text", "text": {"value": "Inner."}}, None),
        ({"type": "json", "data": {"id": 7, "status": "late"}}, None),
        ({"type": "document", "source": {"type": "content", "content": "Inner."}}, None),
        ({"type": "blob", "data": "A" * 2000, "signature": "s"}, '{"type": "blob", "data": "..."}\n'),
    ],
)
def test_an_odd_block_is_shown(block, text):
    messages = [{"role": "user", "content": [block]}]
    texts = [
        shown(body, messages=messages, input=messages) for body in (ChatBody, ResponsesBody, CountTokensBody)
    ]
    assert texts == [[json.dumps(block) + "\n" if text is None else text]] * 3
