"""The Responses API, through the openai package."""

from itertools import groupby

from tests.server.harness import CHAT, user


def test_a_reply_and_its_stream(scripted):
    reply = scripted.openai.responses.create(model="any", input="hi", metadata={"a": "b"})
    assert (reply.output_text, reply.status, reply.metadata) == ("Hello there", "completed", {"a": "b"})
    assert (reply.usage.output_tokens, reply.temperature) == (3, 0)

    with scripted.openai.responses.stream(model="any", input="hi") as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == "Hello there"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [name for name, _ in groupby(event.type.removeprefix("response.") for event in events)] == [
        "created",
        "in_progress",
        "output_item.added",
        "content_part.added",
        "output_text.delta",
        "output_text.done",
        "content_part.done",
        "output_item.done",
        "completed",
    ]


def test_a_cut_answer_is_incomplete(scripted):
    *_, last = scripted.openai.responses.create(model="any", input="hi", max_output_tokens=1, stream=True)
    assert (last.type, last.response.output_text) == ("response.incomplete", "Hello")
    assert last.response.incomplete_details.reason == "max_output_tokens"


def test_history_and_logprobs_equal_a_chats(server):
    options = {"model": "any", "max_output_tokens": 12, "extra_body": {"seed": 4}}
    first = server.openai.responses.create(input="hi", **options)
    second = server.openai.responses.create(
        instructions="Be brief.",
        input=[*user("hi"), *first.output, *user([{"type": "input_text", "text": "more"}])],
        include=["message.output_text.logprobs"],
        top_logprobs=2,
        **options,
    )
    messages = [{"role": "system", "content": "Be brief."}, *user("hi")]
    messages += [{"role": "assistant", "content": first.output_text}, *user("more")]
    body = {"messages": messages, "seed": 4, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    [wanted] = server.post(CHAT, body)["choices"]
    assert second.output_text == wanted["message"]["content"]
    assert [token.to_dict() for token in second.output[0].content[0].logprobs] == wanted["logprobs"][
        "content"
    ]
