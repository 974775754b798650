"""Replies, chunks and errors validate against OpenAI's own specification."""

import pytest
from jsonschema import ValidationError

from tests.server.harness import CHAT, COMPLETIONS, RESPONSES, body_for, user

USAGE = {"stream_options": {"include_usage": True}}


@pytest.mark.parametrize("fields", [{}, {"n": 2, "logprobs": True, "top_logprobs": 2, **USAGE}])
def test_chat(server, validate, fields):
    body = body_for(CHAT, "hi", **fields)
    validate(server.post(CHAT, body), "CreateChatCompletionResponse")
    for chunk in server.stream(CHAT, body):
        validate(chunk, "CreateChatCompletionStreamResponse")


@pytest.mark.parametrize("fields", [{}, {"n": 2, "logprobs": 2, **USAGE}, {"echo": True}])
def test_completions(server, validate, fields):
    body = body_for(COMPLETIONS, "hi", **fields)
    validate(server.post(COMPLETIONS, body), "CreateCompletionResponse")
    for chunk in server.stream(COMPLETIONS, body):
        for choice in chunk["choices"]:
            # Chunks share the reply's schema, which omits the null of an unfinished choice.
            choice["finish_reason"] = choice["finish_reason"] or "stop"
        validate(chunk, "CreateCompletionResponse")


@pytest.mark.parametrize("fields", [{}, {"max_output_tokens": 1, "top_logprobs": 2, "instructions": "Hm."}])
def test_responses(scripted, validate, fields):
    body = body_for(RESPONSES, "hi", **fields)
    validate(scripted.post(RESPONSES, body), "Response")
    for event in scripted.stream(RESPONSES, body):
        validate(event, "ResponseStreamEvent")


def test_a_failed_stream(scripted, validate):
    prompt = {"messages": [*user("hi"), {"role": "assistant", "content": "bad:"}]}
    validate(scripted.stream(CHAT, prompt | {"continue_final_message": True})[-1], "ErrorResponse")
    last = scripted.stream(RESPONSES, {"input": "hi", "logit_bias": poison_bias(scripted)})[-1]
    validate(last, "ResponseFailedEvent")


def poison_bias(scripted):
    [token] = scripted.post("/tokenize", {"prompt": "nan"})["tokens"]
    return {str(token): 100}


def test_models_and_errors(server, validate):
    validate(server.send("/v1/models").json, "ListModelsResponse")
    for reply in (server.send(CHAT, b"{"), server.send(CHAT, {"messages": 1}), server.send("/v1/nothing")):
        validate(reply.json, "ErrorResponse")


def test_the_validator_refuses_a_wrong_reply(server, validate):
    reply = server.post(CHAT, body_for(CHAT, "hi"))
    reply["choices"][0]["finish_reason"] = "tired"
    with pytest.raises(ValidationError):
        validate(reply, "CreateChatCompletionResponse")
