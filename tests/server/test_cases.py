"""Requests that users brought, in cases/requests.jsonl, each against the result that its line calls right."""

import json
import re
from contextlib import ExitStack
from copy import deepcopy
from functools import cache

import pytest
from jsonschema import validate

from tests.server.calls import whole_answer
from tests.server.harness import CHAT, RESPONSES, text_of
from tests.server.prompts import PromptServer
from tests.support.models import chain, flag_special, scripted_model
from tests.support.shared import shared_file

# test_family_formats.py has these, on a server that holds their families.
ELSEWHERE = {"devstral-call", "think-brackets", "hermes3"}
READ = {"path": "log.txt", "limit": 20, "offset": 300}
TIDE = "\n<function=tide_table>\n<parameter=port>\nBrest\n</parameter>\n</function>\n"
# Each template and script, by the words that name it in a line's `model`.
SCRIPTED = {
    "Qwen3.5": (
        "Qwen3.5-4B",
        chain("\n", "I need the table.", "<tool_call>", TIDE, "</tool_call>")
        | {"</tool_call>": {"<|im_end|>": 0.9, "</think>": 0.1}, "<think>": "\n"},
    ),
    "Qwen2.5": (
        "Qwen-Qwen2.5-7B-Instruct",
        chain(
            "\n",
            "<tool_call>",
            '\n{"name": "read_lines", "arguments": {"',  # the grammar forces this much, as one token
            'path": "log.txt"',
            ', "limit": 20',
            ', "offset": 300',
            "}}\n",
            "</tool_call>",
        ),
    ),
    "gemma-2": ("google-gemma-2-2b-it", {}),
    "Mistral-Nemo": ("mistralai-Mistral-Nemo-Instruct-2407", {}),
    "Gemma 4": (
        "google-gemma-4-31B-it",
        chain("\n", "Fine.", "<turn|>", " More.", " More.") | {"<channel|>": "Fine."},
    ),
}
CHECKS = {}


def right_for(*ids):
    """Registers a check. It gets the server, the line's body, and the reply, which was a 200."""
    return lambda check: CHECKS.update(dict.fromkeys(ids, check))


def calls_of(reply):
    return [(name, json.loads(arguments)) for name, arguments in whole_answer(CHAT, reply).calls]


def forced_arguments(server, body, key):
    """What the last tool's grammar lets the model write for `key`, when it is urged to write an x."""
    function = deepcopy(body["tools"][-1]["function"])
    function["parameters"]["required"] = [key]
    [x] = server.post("/tokenize", {"prompt": "x"})["tokens"]
    forced = {"tools": [{"function": function}], "tool_choice": "required", "parallel_tool_calls": False}
    reply = server.post(CHAT, body | forced | {"max_tokens": 40, "temperature": 0, "logit_bias": {x: 100}})
    [(_, arguments)] = calls_of(reply)
    return arguments


@right_for(
    "zod-email", "unique", "propnames-pattern", "word-boundary", "oneof-overlap", "qwen35-tuple-draft7"
)
def _(server, body, reply):
    for tool in body["tools"]:
        assert json.dumps(tool["function"]["parameters"]["properties"]) in server.prompt


@right_for("not-empty")
def _(server, body, reply):
    assert type(forced_arguments(server, body, "depth")["depth"]) is int


@right_for("oneof-disjoint-strings")
def _(server, body, reply):
    validate(forced_arguments(server, body, "a"), body["tools"][0]["function"]["parameters"])


@right_for("mid-system-messages", "mid-system-chat", "no-user", "greeting-first-nemo", "orphan")
def _(server, body, reply):
    texts = [body.get("system"), *(message["content"] for message in body["messages"])]
    rest = server.prompt
    for text in filter(None, texts):
        assert text in rest
        rest = rest.partition(text)[2]


def shows(case, text):
    @right_for(case)
    def _(server, body, reply):
        assert text in server.prompt


shows("two-users-gemma2", "<start_of_turn>user\nTranslate this.\n\nBonjour.<end_of_turn>")
shows("bad-args", json.dumps('{"port": "the "old" harbour"}'))
shows("surrogate", "High at 06:10 \ufffd [cut]")
shows("tool-reference", '"tool_name": "tide_table"')
shows("image-in-result", "chart.png[image left out")


@right_for("order-path-offset-limit", "arg-order")
def _(server, body, reply):
    assert calls_of(reply) == [("read_lines", READ)]


@right_for("call-in-think")
def _(server, body, reply):
    assert calls_of(reply) == [("tide_table", {"port": "Brest"})]
    assert reply["choices"][0]["finish_reason"] == "tool_calls"


@right_for("turn-end-not-eos", "stop-special", "stop-special-completions")
def _(server, body, reply):
    [choice] = reply["choices"]
    text = choice["text"] if "prompt" in body else choice["message"]["content"]
    assert (text, choice["finish_reason"]) == ("Fine.", "stop")


@right_for("json-object-schema", "json-schema-unwrapped")
def _(server, body, reply):
    """This model's greedy integer has no end, so a bias closes it."""
    assert re.fullmatch(r'\{"zq_count": \d+\}?', text_of(CHAT, reply))
    [brace] = server.post("/tokenize", {"prompt": "}"})["tokens"]
    closed = json.loads(text_of(CHAT, server.post(CHAT, body | {"logit_bias": {brace: 100}})))
    assert {key: type(value) for key, value in closed.items()} == {"zq_count": int}


def forced_item(server, body):
    forced = {"tool_choice": "required", "parallel_tool_calls": False, "max_output_tokens": 40}
    [item] = server.post(RESPONSES, body | forced)["output"]
    return item


@right_for("codex-web-search")
def _(server, body, reply):
    assert ("tide_table" in server.prompt, "web_search" in server.prompt) == (True, False)


@right_for("codex-namespace")
def _(server, body, reply):
    item = forced_item(server, body)
    assert (item["type"], item["namespace"], item["name"]) == ("function_call", "sea", "tide_table")


@right_for("codex-custom")
def _(server, body, reply):
    item = forced_item(server, body)
    assert (item["type"], item["name"], item["input"][:6]) == ("custom_tool_call", "patch_files", "BEGIN\n")


@right_for("store-true")
def _(server, body, reply):
    server.post(RESPONSES, body | {"input": "Again.", "previous_response_id": reply["id"]})
    assert f"Hello.<|im_end|>\n<|im_start|>assistant\n{text_of(RESPONSES, reply)}" in server.prompt


@right_for("max-tokens-minus-1")
def _(server, body, reply):
    assert (bool(text_of(CHAT, reply)), reply["choices"][0]["finish_reason"]) == (True, "stop")


@right_for("no-v1")
def _(server, body, reply):
    assert server.post(CHAT, body | {"seed": reply["seed"]})["choices"] == reply["choices"]


@right_for("open-object-invents-keys")
def _(server, body, reply):
    schema, answer = body["response_format"]["json_schema"]["schema"], json.loads(text_of(CHAT, reply))
    validate(answer, schema)
    assert answer.keys() <= schema["properties"].keys()
    assert answer["product"].keys() <= schema["$defs"]["Product"]["properties"].keys()
    assert reply["choices"][0]["finish_reason"] == "stop"


@right_for("uniqueitems-format")
def _(server, body, reply):
    for choice in (*reply["choices"], *server.post(CHAT, body | {"n": 8, "seed": 0})["choices"]):
        validate(json.loads(choice["message"]["content"]), body["response_format"]["json_schema"]["schema"])


@right_for("repeat-penalty")
def _(server, body, reply):
    plain = body | {"repeat_penalty": None}
    penalised, unpenalised = (server.post(CHAT, plain | {"repetition_penalty": value}) for value in (5, 1))
    assert text_of(CHAT, reply) == text_of(CHAT, penalised) != text_of(CHAT, unpenalised)


@right_for("seed-minus-one")
def _(server, body, reply):
    assert server.post(CHAT, body)["seed"] != reply["seed"]


@pytest.fixture(scope="module")
def lines():
    text = shared_file("cases/requests.jsonl").read_text()
    return {line["id"]: line for line in map(json.loads, text.splitlines())}


@pytest.fixture(scope="module")
def serving(tmp_path_factory, smol_model):
    """Gives the server of a key of SCRIPTED, or SmolLM2's for None."""

    @cache
    def start(family):
        if family is None:
            return running.enter_context(PromptServer(smol_model, "--drafters", "none"))
        template, script = SCRIPTED[family]
        folder = scripted_model(
            tmp_path_factory.mktemp("scripted"),
            script,
            template=shared_file(f"templates/{template}.jinja").read_text(),
            max_position_embeddings=4096,
        )
        # Gemma's markers are special tokens, and Qwen's are not.
        flag_special(folder, lambda text: "|" in text)
        return running.enter_context(PromptServer(folder, "--weights", "bf16"))

    with ExitStack() as running:
        yield start


def test_every_line_has_its_check(lines):
    assert lines.keys() == CHECKS.keys() | ELSEWHERE


@pytest.mark.parametrize("case", CHECKS)
def test_the_right_result(lines, serving, case):
    line = lines[case]
    server = serving(next((family for family in SCRIPTED if family in line["model"]), None))
    CHECKS[case](server, line["body"], server.post(line["route"], line["body"]))
