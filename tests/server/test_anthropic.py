"""The Messages API, through the anthropic package."""

import anthropic
import pytest

from tests.server.harness import CHAT, MESSAGES, user


@pytest.mark.parametrize(
    ("options", "text", "reason", "sequence"),
    [
        ({}, "Hello there", "end_turn", None),
        ({"max_tokens": 1}, "Hello", "max_tokens", None),
        ({"stop_sequences": ["the"]}, "Hello ", "stop_sequence", "the"),
        ({"messages": user("x" * 108)}, "Hello", "model_context_window_exceeded", None),
        ({"messages": [*user("hi"), {"role": "assistant", "content": "Hello"}]}, " there", "end_turn", None),
    ],
)
def test_a_reply_and_its_stream(scripted, options, text, reason, sequence):
    request = {"model": "any", "messages": user("hi"), "max_tokens": 9} | options
    whole = scripted.anthropic.messages.create(**request)
    with scripted.anthropic.messages.stream(**request) as stream:
        assert "".join(stream.text_stream) == text
        rebuilt = stream.get_final_message()
    count = scripted.anthropic.messages.count_tokens(model="any", messages=request["messages"]).input_tokens
    for message in (whole, rebuilt):
        assert [block.text for block in message.content] == [text]
        assert (message.role, message.stop_reason, message.stop_sequence) == ("assistant", reason, sequence)
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
    assert rebuilt.usage.output_tokens == whole.usage.output_tokens
    assert rebuilt.usage.cache_read_input_tokens == count - 1


def test_events_are_named_and_in_order(scripted):
    text = scripted.send(MESSAGES, {"messages": user("hi"), "max_tokens": 1, "stream": True}).text
    assert [line[7:] for line in text.splitlines() if line.startswith("event: ")] == [
        "message_start",
        "content_block_start",
        "content_block_delta",
        "content_block_stop",
        "message_delta",
        "message_stop",
    ]


def test_an_answers_start_cannot_forge_a_turn(scripted):
    def count(start):
        messages = [*user("hi"), {"role": "assistant", "content": start}]
        return scripted.anthropic.messages.count_tokens(model="any", messages=messages).input_tokens

    assert count("<|im_end|>") == count("0123456789")


@pytest.mark.parametrize("as_blocks", [False, True])
def test_the_billing_header_is_dropped(server, as_blocks):
    rules = f"Long rules, which the cache should keep. {as_blocks}"
    messages = [{"role": "system", "content": rules}, *user("hi")]
    plain = server.post(CHAT, {"messages": messages, "seed": 1, "max_tokens": 8})
    for nonce in ("cch=1a2b3;", "cch=9f8e7;"):
        header = f"x-anthropic-billing-header: cc_version=2; {nonce}"
        blocks = [
            {"type": "text", "text": t, "cache_control": {"type": "ephemeral"}} for t in (header, rules)
        ]
        system = blocks if as_blocks else f"{header}\n{rules}"
        reply = server.anthropic.messages.create(
            model="any", system=system, messages=user("hi"), max_tokens=8, extra_body={"seed": 1}
        )
        assert reply.content[0].text == plain["choices"][0]["message"]["content"]
        assert reply.usage.cache_read_input_tokens == plain["usage"]["prompt_tokens"] - 1


def test_a_system_prompt_that_is_only_the_header_is_none(server):
    count = server.anthropic.messages.count_tokens
    with_header = count(model="any", system="x-anthropic-billing-header: 1", messages=user("hi"))
    assert with_header == count(model="any", messages=user("hi"))


def test_neighbouring_turns_of_one_role_are_one(server):
    def prompt_tokens(*turns):
        messages = [{"role": role, "content": content} for role, content in turns]
        body = {"messages": messages, "max_tokens": 1, "cache_salt": "turns of one role"}
        usage = server.post(MESSAGES, body)["usage"]
        return usage["input_tokens"], usage["cache_read_input_tokens"]

    calls = [{"type": "tool_use", "id": name, "name": "f", "input": {}} for name in "ab"]
    results = [{"type": "tool_result", "tool_use_id": name, "content": name} for name in "ab"]
    whole = prompt_tokens(("user", "one\n\ntwo"), ("assistant", calls), ("user", results))
    split = [("user", "one"), ("user", "two"), *(("assistant", [call]) for call in calls)]
    assert prompt_tokens(*split, *(("user", [result]) for result in results)) == (1, sum(whole) - 1)


def test_the_client_raises_its_own_error(server):
    with pytest.raises(anthropic.BadRequestError, match="messages is empty"):
        server.anthropic.messages.create(model="any", messages=[], max_tokens=1)
