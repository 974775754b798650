"""Response formats, grammars and predictions."""

import json
import re
import select
import sys

import pytest

from tests.server.calls import CHAT_ROUTES, ENDED, Answer, ask, formatted, thinking, tool
from tests.server.harness import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    ROUTES,
    Reply,
    Server,
    body_for,
    eventually,
    streamed_text,
    text_of,
)

FLAG = {
    "type": "object",
    "properties": {"flag": {"type": "boolean"}},
    "required": ["flag"],
    "additionalProperties": False,
}
FLAG_TEXT = r'\{"flag": (true|false)\}'
FIELDS = {
    CHAT: "response_format",
    COMPLETIONS: "response_format",
    RESPONSES: "text.format",
    MESSAGES: "output_config.format",
}
NEGATED = {"type": "object", "properties": {"a": {"not": {"type": "string"}}}}
ENDLESS = {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}
HUGE = {"enum": [f"{n:040}" for n in range(30_000)]}
FORKED = {"allOf": [{"anyOf": [{"required": [f"{x}{n}"]} for x in "ab"]} for n in range(40)]}
SLOW = {"const": "slow to compile"}
# The server, in which that schema takes as long to compile as the test likes: until a byte of input arrives.
HELD = """
import os, runpy
from longstride.sampling.grammar import GrammarCompiler
real = GrammarCompiler.compile
def held(self, constraint):
    if "slow to compile" in constraint.text:
        os.write(2, b"<held>")
        os.read(0, 1)
    return real(self, constraint)
GrammarCompiler.compile = held
runpy.run_module("longstride", run_name="__main__")
"""


@pytest.mark.parametrize("route", ROUTES)
def test_every_constraint_holds(server, route):
    cases = [
        (formatted(route, FLAG), FLAG_TEXT),
        ({"structured_outputs": {"json": FLAG}}, FLAG_TEXT),
        ({"structured_outputs": {"json": json.dumps(FLAG)}}, FLAG_TEXT),
        ({"structured_outputs": {"regex": "[a-f]{5}"}}, "[a-f]{5}"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"structured_outputs": {"grammar": 'root ::= "a" [0-9]'}}, "a[0-9]"),
    ]
    cases += [({"output_format": {"type": "json_schema", "schema": FLAG}}, FLAG_TEXT)] * (route == MESSAGES)
    for fields, pattern in cases:
        body = body_for(route, "hi", 30, seed=1, **fields)
        text = text_of(route, server.post(route, body))
        assert re.fullmatch(pattern, text)
        assert streamed_text(route, server.stream(route, body | {"speculate": False})) == text


def test_any_object(server):
    kind = {"type": "json_object"}
    for route, fields in [
        (CHAT, {"response_format": kind}),
        (RESPONSES, {"text": {"format": kind}}),
        (COMPLETIONS, {"structured_outputs": {"json_object": True}}),
    ]:
        body = body_for(route, "hi", logit_bias={ord("}"): 100}, **fields)
        assert text_of(route, server.post(route, body)) == "{}"


@pytest.mark.parametrize("route", ROUTES)
def test_a_refusal_names_the_field_and_the_keyword(server, route):
    cases = [(formatted(route, NEGATED), FIELDS[route], "'not' at #/properties/a")]
    if route != COMPLETIONS:
        tools = [tool(route, "a"), tool(route, "b", NEGATED), tool(route, "c")]
        tools[1].get("function", tools[1])["strict"] = True
        cases += [
            (formatted(route, NEGATED) | {"tools": tools[:1]}, FIELDS[route], "'not' at #/properties/a"),
            (formatted(route, FLAG) | {"tools": tools}, "tools", "in tool 'b', 'not' at #/properties/a"),
        ]
    for fields, field, cause in cases:
        reply = server.send(route, body_for(route, "hi", stream=True, **fields))
        assert reply.status == 400
        assert re.search(f"^Cannot enforce {field}: .*{cause}", reply.json["error"]["message"])
        assert route == MESSAGES or reply.json["error"]["param"] == field


def test_bad_schemas_are_refused_while_others_are_served(long_folder):
    with Server(long_folder, "--threads", "1", command=(sys.executable, "-c", HELD)) as server:
        stream = server.open(CHAT, body_for(CHAT, "hi", 250_000, ignore_eos=True, stream=True))
        server.wait_until(sequences_running=1)
        slow = server.open(CHAT, body_for(CHAT, "hi", **formatted(CHAT, SLOW)))
        server.wait_for("<held>")
        before = server.metrics()["generated_tokens_total"]
        eventually(lambda: server.metrics()["generated_tokens_total"] > before + 10)
        assert server.post("/tokenize", {"prompt": "hi"})["count"] == 2
        assert re.fullmatch(
            FLAG_TEXT, ask(server, CHAT, body_for(CHAT, "hi", 30, seed=1, **formatted(CHAT, FLAG))).text
        )
        assert not select.select([slow.sock], [], [], 0)[0]
        server.process.stdin.write(b".")
        server.process.stdin.flush()
        assert Reply.read(slow).status == 200

        for schema, cause in [
            ({"type": "nothing"}, "nothing"),
            (FORKED, "too large"),
            (HUGE, "the limit is"),
            (ENDLESS, "without end"),
        ]:
            reply = server.send(CHAT, body_for(CHAT, "hi", stream=True, **formatted(CHAT, schema)))
            assert (reply.status, reply.json["error"]["param"]) == (400, "response_format")
            assert cause in reply.json["error"]["message"]
        assert server.metrics()["sequences_running"] == 1
        stream.close()


@pytest.mark.parametrize("route", ROUTES)
def test_a_matcher_error_is_an_error(scripted, route):
    body = body_for(
        route, "hi", structured_outputs={"grammar": "start: /[ab]/ /[cd]/ NONE\nNONE: /x+/ & /y+/"}
    )
    reply = scripted.send(route, body)
    assert reply.status == 500
    assert "The grammar failed" in reply.json["error"]["message"]
    last = scripted.stream(route, body)[-1]
    assert "The grammar failed" in last.get("response", last)["error"]["message"]


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_reasoning_options_are_harmless_without_reasoning(scripted, route):
    for on in (True, False):
        body = body_for(route, "hi", reasoning_budget=1, **thinking(route, on))
        assert ask(scripted, route, body) == Answer("", "Hello there", [], ENDED[route])


@pytest.mark.parametrize(
    "content", ["Hello there!!", [{"type": "text", "text": t} for t in ("Hello", " there!!")]]
)
def test_a_prediction_is_counted(scripted, content):
    body = body_for(CHAT, "hi", prediction={"type": "content", "content": content})
    reply = scripted.openai.chat.completions.create(model="any", **body)
    details = reply.usage.completion_tokens_details
    assert reply.choices[0].message.content == "Hello there"
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (2, 2)
    last = scripted.stream(CHAT, body | {"stream_options": {"include_usage": True}})[-1]
    assert last["usage"]["completion_tokens_details"] == details.to_dict()
