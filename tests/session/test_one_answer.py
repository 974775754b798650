"""One conversation gives one prompt and one answer, by every door."""

import json
import random
import re

import pytest

from longstride import LLM, SamplingParams
from tests.batch.jobs import run_job, write
from tests.server.calls import CALLED, CHAT_ROUTES, CUT, ENDED, Answer, choosing, tool, whole_answer
from tests.server.harness import CHAT, MESSAGES, RESPONSES, Server, patched
from tests.support.models import random_model
from tests.support.shared import shared_file
from tests.support.tokens import CHATML

CASES = 12
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WORDS = ["tide", "é漢🦊", "<|im_end|>", "two\nlines", " padded ", '"quoted"', "7"]
LOGS_PROMPTS = """
import sys
from longstride.engine.step import Engine
add = Engine.add
def logged(self, sequence, *rest):
    sys.stderr.write(f"<prompt> {sequence.tokens}\\n")
    add(self, sequence, *rest)
Engine.add = logged
"""


def conversation(rng):
    """In OpenAI's chat shape. A role may follow itself, and results come in any order."""

    def text():
        return " ".join(rng.sample(WORDS, 2))

    messages = [
        {"role": rng.choice(["system", "developer"]), "content": text()} for _ in range(rng.randrange(3))
    ]
    for turn in range(rng.randrange(3)):
        messages += [{"role": "user", "content": text()} for _ in range(rng.randint(1, 2))]
        calls = [
            {"id": f"c{turn}{n}", "function": {"name": "weather", "arguments": json.dumps({"city": text()})}}
            for n in range(rng.randrange(3))
        ]
        reasoning = {"reasoning_content": text()} if rng.random() < 0.6 else {}
        messages.append({"role": "assistant", "content": text(), "tool_calls": calls, **reasoning})
        for call in rng.sample(calls, len(calls)):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": text()})
    if not messages or messages[-1]["role"] != "tool" or rng.random() < 0.3:
        messages.append({"role": "user", "content": text()})
    return messages


def as_items(message):
    if message["role"] == "tool":
        return [
            {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
        ]
    reasoning = message.get("reasoning_content")
    return [
        *([{"type": "reasoning", "content": [{"text": reasoning}]}] if reasoning else []),
        {"role": message["role"], "content": message["content"]},
        *(
            {"type": "function_call", "call_id": c["id"], **c["function"]}
            for c in message.get("tool_calls", ())
        ),
    ]


def as_turn(message):
    if message["role"] == "tool":
        result = {
            "type": "tool_result",
            "tool_use_id": message["tool_call_id"],
            "content": message["content"],
        }
        return {"role": "user", "content": [result]}
    blocks = [{"type": "thinking", "thinking": message.get("reasoning_content", "")}]
    blocks.append({"type": "text", "text": message["content"]})
    for call in message.get("tool_calls", ()):
        arguments = json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": "weather", "input": arguments})
    return {"role": message["role"].replace("developer", "system"), "content": blocks}


def body(route, messages, choice, seed):
    fields = {
        "seed": seed,
        "temperature": 0.7,
        "max_output_tokens" if route == RESPONSES else "max_tokens": 90,
    }
    fields |= {"tools": [tool(route, schema=SCHEMA)], **choosing(route, choice)} if choice else {}
    if route == RESPONSES:
        return fields | {"input": [item for message in messages for item in as_items(message)]}
    if route == CHAT:
        return fields | {"messages": messages}
    has_system = messages[0]["role"] in ("system", "developer")
    turns = list(map(as_turn, messages[has_system:]))
    return fields | {"system": messages[0]["content"] if has_system else None, "messages": turns}


def check_ollama(server, messages, tools, seed, result):
    """Its calls have no ids, so its results come in their order."""
    turns, results = [], {m["tool_call_id"]: m["content"] for m in messages if m["role"] == "tool"}
    for message in (message for message in messages if message["role"] != "tool"):
        calls = message.get("tool_calls", ())
        functions = [{"name": "weather", "arguments": json.loads(c["function"]["arguments"])} for c in calls]
        turns.append(
            {
                "role": message["role"].replace("developer", "system"),
                "content": message["content"],
                "thinking": message.get("reasoning_content"),
                "tool_calls": [{"function": function} for function in functions],
            }
        )
        turns += [{"role": "tool", "tool_name": "weather", "content": results[call["id"]]} for call in calls]
    options = {"seed": seed, "temperature": 0.7, "num_predict": 90}
    reply = server.post("/api/chat", {"messages": turns, "tools": tools, "options": options, "stream": False})
    message = reply["message"]
    assert json.loads(re.findall("<prompt> (.*)", server.log)[-1]) == result.prompt_token_ids
    assert (message.get("thinking", ""), message["content"]) == (result.reasoning or "", result.text)
    assert [call["function"]["arguments"] for call in message.get("tool_calls", ())] == [
        call.arguments for call in result.tool_calls if call.complete
    ]
    assert reply["done_reason"] == result.finish_reason.replace("tool_calls", "stop")


@pytest.mark.parametrize("template", [None, "Qwen-Qwen3-0.6B", "google-gemma-4-31B-it"])
def test_every_door_gives_the_same_prompt_and_answer(tmp_path, template):
    source = shared_file(f"templates/{template}.jinja").read_text() if template else CHATML
    folder = random_model(tmp_path / "model", template=source, max_position_embeddings=4096)
    rng, lines, expected, ends = random.Random(template or ""), [], [], set()
    with (
        LLM(folder, threads=1) as llm,
        Server(folder, "--threads", "1", command=patched(LOGS_PROMPTS)) as server,
    ):
        for seed in range(CASES):
            messages, choice = conversation(rng), [None, "auto", "none", "weather"][seed % 4]
            options = {k: v for k, v in body(CHAT, messages, choice, seed).items() if "tool" in k}
            [result] = llm.chat(
                messages, SamplingParams(seed=seed, temperature=0.7, max_tokens=90), **options
            )
            calls = [[call.name, call.text] for call in result.tool_calls]
            assert [call.arguments for call in result.tool_calls] == [json.loads(text) for _, text in calls]
            ends.add(result.finish_reason)
            for route in CHAT_ROUTES:
                end = {"stop": ENDED, "length": CUT, "tool_calls": CALLED}[result.finish_reason][route]
                answer = Answer(result.reasoning or "", result.text, calls, end)
                assert whole_answer(route, server.post(route, body(route, messages, choice, seed))) == answer
                assert json.loads(re.findall("<prompt> (.*)", server.log)[-1]) == result.prompt_token_ids
                if route != MESSAGES:
                    lines.append({"url": route, "body": body(route, messages, choice, seed)})
                    expected.append((route, answer, len(result.prompt_token_ids)))
            if choice in (None, "auto"):  # Ollama has no tool_choice
                check_ollama(server, messages, options.get("tools"), seed, result)
    assert ends >= {"length", "tool_calls"}

    records = run_job(folder, write(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl")
    replies = [record["response"]["body"] for record in sorted(records, key=lambda record: record["index"])]
    for reply, (route, answer, length) in zip(replies, expected, strict=True):
        assert whole_answer(route, reply) == answer
        assert reply["usage"]["prompt_tokens" if route == CHAT else "input_tokens"] == length
