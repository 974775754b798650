"""Each family's architecture with its own template and format, scripted, over HTTP on one server."""

import json
from dataclasses import dataclass, field, replace

import pytest

from tests.server.calls import (
    CALLED,
    CHAT_ROUTES,
    CUT,
    ENDED,
    Answer,
    ask,
    choosing,
    formatted,
    thinking,
    tool,
    whole_answer,
)
from tests.server.harness import CHAT, COMPLETIONS, Server, body_for, user
from tests.support.decoders import recast
from tests.support.grammars import record
from tests.support.models import chain, flag_special, scripted_model
from tests.support.shared import shared_file
from tests.support.templates import chat_template
from tests.support.tokens import CHATML

OSLO = ["weather", '{"city": "Oslo"}']
CITY = chain('"', "Oslo", '"')  # the grammar supplies the rest of a call
HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
LISTED = '[{"name": "weather", "arguments": {"city": "Oslo"}}]'
THOUGHT = "Two and two, so four."
R1_CALLS, R1_NAME = "<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>"

# As in the real vocabulary, the recipient is several tokens, and the dot belongs to the name's first.
HARMONY = (
    chain("<|start|>", "assistant", "<|channel|>")
    | chain(" to", "=", "functions", ".weather", " ", "<|constrain|>", "json", "<|message|>")
    | {"<|channel|>": {"analysis": 0.6, "commentary": 0.3, "final": 0.1}, "<|end|>": "<|start|>"}
    | {"commentary": {" to": 0.8, "<|message|>": 0.2}, "analysis": "<|message|>", "final": "<|message|>"}
    | {"<|message|>": {"Hmm.": 0.6, "Sunny.": 0.3, "{": 0.1}, "Hmm.": "<|end|>", "}": "<|call|>"}
    | {"Sunny.": {"<|return|>": 0.6, "<|end|>": 0.4}}
)


@dataclass(frozen=True)
class Family:
    """`script` leads from the prompt's last token to a call, which `in_history` shows in the next prompt."""

    model_type: str
    script: dict
    in_history: str
    reasoning: str = ""
    ends: list = field(default_factory=list)  # tokens that the config wrongly lists as ending an answer


FAMILIES = {
    "gpt-oss": Family(
        "gpt_oss",
        HARMONY,
        "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant to=functions.weather"
        '<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>',
        "Hmm.",
        ["<|end|>"],
    ),
    "ministral": Family(
        "ministral3",
        chain("[/INST]", "[THINK]", THOUGHT, "[/THINK]")
        | {"[/THINK]": {"It is 4.": 0.9, "[TOOL_CALLS]": 0.1}, "[ARGS]": "{"},
        f'[THINK]{THOUGHT}[/THINK][TOOL_CALLS]weather[ARGS]{{"city": "Oslo"}}',
        THOUGHT,
    ),
    "devstral": Family(
        "mistral",
        chain("[/INST]", "[TOOL_CALLS]") | {"[ARGS]": "{", '"': {"Oslo": 0.6, "Brest": 0.4}, "Brest": '"'},
        '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}',
    ),
    "lfm2": Family(
        "lfm2_moe",
        {"\n": "<|tool_call_start|>", "=": '"', "]": "<|tool_call_end|>"},
        '<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>',
    ),
    "phi4-mini": Family(
        "phi3",
        {"<|assistant|>": "<|tool_call|>", "]": "<|/tool_call|>"},
        f"<|tool_call|>{LISTED}<|/tool_call|>",
    ),
    "granite4": Family("granitemoehybrid", {"<|end_of_role|>": "<tool_call>"}, HERMES),
    "smollm3": Family(
        "smollm3",
        chain("\n", "<think>", "Hmm.", "</think>", "<tool_call>"),
        f"Hmm.\n</think>\n{HERMES}",
        "Hmm.",
    ),
    "hermes3": Family("llama", {"\n": "<tool_call>"}, HERMES),
    "r1": Family(
        "qwen2",
        {"<think>": "\n", "</think>": R1_CALLS, R1_NAME: "w"},
        f'{R1_CALLS}<｜tool▁call▁begin｜>function{R1_NAME}weather\n```json\n{{"city": "Oslo"}}\n```',
    ),
    "phi3": Family("phi3", {"\n": "<tool_call>"}, HERMES),
}


def write(folder, name, family):
    template = chat_template(name)
    if name == "hermes3":
        template = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": template}]
    scripted_model(folder, CITY | family.script, template=template, generation={"do_sample": False})
    flag_special(folder, lambda text: "|" in text or text.startswith("["))
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    if ends := [token["id"] for token in added if token["content"] in family.ends]:
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends, "do_sample": False}))
    return recast(folder, family.model_type)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folders = {name: write(tmp_path_factory.mktemp("family"), name, each) for name, each in FAMILIES.items()}
    aliases = [f"--alias={name}={folder}" for name, folder in folders.items()]
    options = "--threads", "1", "--weights", "bf16", "--cache-memory", "16MB", "--memory", "4GB"
    with Server(folders["gpt-oss"], *aliases, *options) as running:
        yield running


def request(route, model="gpt-oss", max_tokens=200, **fields):
    """The penalty makes the second message of an answer differ from the first."""
    return body_for(route, "hi", max_tokens, model=model, frequency_penalty=2, **fields)


def prompt_of(server, body):
    tokens = server.post("/tokenize", body)["tokens"]
    return server.post("/detokenize", {"model": body["model"], "tokens": tokens})["prompt"]


def favouring(server, text, bias=2):
    [token] = server.post("/tokenize", {"model": "gpt-oss", "prompt": text})["tokens"]
    return {token: bias}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_is_read_and_goes_back_in_the_history(server, name):
    family, body = (
        FAMILIES[name],
        request(CHAT, name, tools=[tool(CHAT)], **choosing(CHAT, "required", False)),
    )
    assert ask(server, CHAT, body) == Answer(family.reasoning, "", [OSLO], CALLED[CHAT])
    message = server.post(CHAT, body)["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "rainy"}
    prompt = prompt_of(
        server, {"model": name, "messages": [*user("hi"), message, result], "tools": [tool(CHAT)]}
    )
    assert "Gets the weather in a city." in prompt
    assert "rainy" in prompt.partition(family.in_history)[2], prompt


def test_the_log_says_once_which_model_has_the_generic_format(server):
    for name in "phi3", "hermes3", "phi3":
        server.post(CHAT, request(CHAT, name, 1, tools=[tool(CHAT, name)]))
    assert server.log.count("so the generic one is used") == 1


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_harmonys_channels_are_told_apart(server, route):
    def answer(**fields):
        return ask(server, route, request(route, **fields))

    answered, tools = Answer("Hmm.", "Sunny.", [], ENDED[route]), [tool(route)]
    called = Answer("Hmm.", "", [OSLO], CALLED[route])
    assert answer() == answer(tools=tools, **choosing(route, "none")) == answered
    assert answer(tools=tools, logit_bias=favouring(server, "final", 1.5)) == answered
    assert answer(tools=tools) == called
    assert (
        answer(tools=tools, logit_bias=favouring(server, "final", 9), **choosing(route, "required")) == called
    )
    assert answer(**thinking(route, False)) == replace(answered, reasoning="", text="Hmm.")
    schema = formatted(route, record(a={"const": 7}))
    assert answer(**schema) == replace(answered, text='{"a": 7}')
    assert answer(**schema, tools=tools) == called


def test_a_preamble_is_content(server):
    bias = favouring(server, " to", -2) | favouring(server, "<|end|>", 3) | favouring(server, "final", -9)
    body = request(CHAT, tools=[tool(CHAT)], logit_bias=bias | favouring(server, "<|message|>", 2))
    assert ask(server, CHAT, body) == Answer("Hmm.", "Sunny.", [OSLO], CALLED[CHAT])


def test_no_channel_leaks_wherever_harmony_is_cut_off(server):
    """As in every format, a call that is cut off before its arguments is text."""
    whole = server.post(CHAT, request(CHAT, tools=[tool(CHAT)]))["usage"]["completion_tokens"]
    for limit in range(1, whole):
        cut = whole_answer(CHAT, server.post(CHAT, request(CHAT, max_tokens=limit, tools=[tool(CHAT)])))
        assert cut.end == CUT[CHAT] and cut.reasoning in ("", "Hmm."), limit
        assert " to=functions.weather <|constrain|>json".startswith(cut.text), limit
        assert all(name == OSLO[0] and OSLO[1].startswith(text) for name, text in cut.calls)


def test_a_budget_ends_the_analysis_and_the_answer_follows(server):
    endless = request(CHAT, logit_bias=favouring(server, "<|end|>", -100), reasoning_budget=1)
    assert ask(server, CHAT, endless) == Answer("Hmm.", "Sunny.", [], ENDED[CHAT])


@pytest.mark.parametrize(
    ("fields", "length"), [({}, 12), ({"ignore_eos": True}, 30), ({"min_tokens": 30}, 30)]
)
def test_the_end_of_the_final_message_ends_the_answer_unless_more_is_asked_for(server, fields, length):
    body = request(CHAT, max_tokens=30, logit_bias=favouring(server, "<|end|>", 4), **fields)
    assert server.post(CHAT, body)["usage"]["completion_tokens"] == length


def test_sampled_answers_keep_to_harmony_with_and_without_speculation(server):
    """At this temperature the script takes every branch, and names channels in any order."""
    body = request(CHAT, max_tokens=60, tools=[tool(CHAT)], temperature=2, seed=0, n=16)
    body |= {
        "frequency_penalty": 0,
        "prediction": {"type": "content", "content": "Hmm.<|end|><|start|>assistant"},
    }
    guessed, plain = (server.post(CHAT, body | {"speculate": on})["choices"] for on in (True, False))
    answers = [whole_answer(CHAT, {"choices": [choice]}) for choice in guessed]
    assert answers == [whole_answer(CHAT, {"choices": [choice]}) for choice in plain]
    assert {answer.end for answer in answers} >= {"stop", "tool_calls"}
    assert not any(
        word in answer.reasoning + answer.text for answer in answers for word in ("assistant", "final")
    )


def test_the_effort_reaches_harmonys_system_prompt(server):
    assert "Reasoning: high" in prompt_of(
        server, {"model": "gpt-oss", "messages": user("hi"), **thinking(CHAT)}
    )


def test_a_raw_prompt_runs_past_the_end_of_a_message(server):
    body = request(COMPLETIONS) | {"prompt": "<|start|>assistant", "logprobs": 0}
    assert server.post(COMPLETIONS, body)["choices"][0]["logprobs"]["tokens"].count("<|message|>") == 2


def test_ollamas_client_gets_harmonys_parts(server):
    options = {"temperature": 0, "frequency_penalty": 2}
    message = server.ollama.chat("gpt-oss", user("hi"), tools=[tool(CHAT)], options=options).message
    [call] = message.tool_calls
    assert (message.thinking, message.content, call.function.arguments) == ("Hmm.", "", {"city": "Oslo"})
    assert {"tools", "thinking"} <= set(server.ollama.show("gpt-oss").capabilities)


@pytest.fixture(scope="module")
def cases():
    lines = map(json.loads, shared_file("cases/requests.jsonl").read_text().splitlines())
    return {line["id"]: line["body"] for line in lines}


def test_the_case_of_devstrals_call(server, cases):
    [brest] = server.post("/tokenize", {"model": "devstral", "prompt": "Brest"})["tokens"]
    body = cases["devstral-call"] | {"model": "devstral", "logit_bias": {brest: 2}}
    assert ask(server, CHAT, body).calls == [["tide_table", '{"port": "Brest"}']]
    assert "[AVAILABLE_TOOLS]" in prompt_of(server, body)


def test_the_case_of_reasoning_in_brackets(server, cases):
    body = cases["think-brackets"] | {"model": "ministral"}
    assert ask(server, CHAT, body) == Answer(THOUGHT, "It is 4.", [], ENDED[CHAT])
    assert ask(server, CHAT, body | thinking(CHAT, False)) == Answer("", "It is 4.", [], ENDED[CHAT])


def test_the_case_of_hermes_3s_second_template(server, cases):
    prompt = prompt_of(server, cases["hermes3"] | {"model": "hermes3"})
    assert ("You are a function calling AI model." in prompt, "Mona Lisa" in prompt) == (True, False)
