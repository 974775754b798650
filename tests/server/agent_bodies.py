"""Bodies in the shapes that coding agents send. The words are ours.

Each function gives an agent's first request, or its second if it is given the reply to the first.
"""

import json

from tests.server.harness import CHAT, MESSAGES, RESPONSES
from tests.server.reader import WORD

RULES, PLACE, TASK = "Help with the code here.", "The folder is /srv/app.", "Which word is in note.txt?"
TEXT, SAFE_INTEGER = {"type": "string"}, 2**53 - 1
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}
DRAFT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
CLOSED = {"additionalProperties": False}
SCRIPT = 'show("note.txt")\n\tdone \\ é'
SCRIPT_GRAMMAR = r"""
start: HEADER "\n" BODY | BODY
HEADER: /[ \t]*#![^\r\n]*/
BODY: /[\s\S]+/
"""
# What the scripted model writes, for whichever of these tools it is offered.
CALLS = {"read_note": {"path": "note.txt"}, "run_script": {"input": SCRIPT}}


def parameters(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def function(name, schema=None, **fields):
    return {
        "name": name,
        "description": "Does one job.",
        **({"parameters": schema} if schema else {}),
        **fields,
    }


def texts(*words, kind="text", **fields):
    return [{"type": kind, "text": text, **fields} for text in words]


def _chat_turns(reply, empty, result):
    if reply is None:
        return []
    message = reply["choices"][0]["message"]
    [call] = message["tool_calls"]
    called = {key: message[key] for key in ("role", "reasoning_content", "tool_calls")} | {"content": empty}
    return [called, {"role": "tool", "tool_call_id": call["id"], "content": result}]


def _chat(system, user, turns, tools, **fields):
    return {
        "model": "local",
        "messages": [{"role": "system", "content": system}, {"role": "user", "content": user}, *turns],
        "tools": [{"type": "function", "function": tool} for tool in tools],
        "stream_options": {"include_usage": True},
        **fields,
    }


def qwen_code(reply=None):
    depth = {"oneOf": [TEXT | {"enum": ["all"]}, TEXT | {"pattern": "^[1-9][0-9]*$"}]}
    tools = [
        function("delegate", parameters("job", job=TEXT | {"minLength": 1}, depth=depth)),
        function("list_jobs"),
        function("read_note", parameters("path", path=TEXT, lines={"type": ["integer", "null"]})),
        function("relay", parameters("name", "arguments", name=TEXT, arguments={"type": "object"}) | CLOSED),
    ]
    return _chat(RULES, texts(PLACE, TASK), _chat_turns(reply, "", texts(WORD)), tools, max_tokens=32000)


def opencode(reply=None):
    count = {"type": "integer", "minimum": -SAFE_INTEGER, "exclusiveMinimum": 0, "maximum": SAFE_INTEGER}
    plan = {"type": "array", "items": parameters("step", step=TEXT, state=TEXT | {"default": "open"})}
    tools = [
        function("read_note", DRAFT | parameters("path", path=TEXT, lines=count)),
        function("plan", DRAFT | parameters("description", "steps", description=TEXT, steps=plan)),
    ]
    turns = _chat_turns(reply, "", f"<file>\n1: {WORD}\n</file>")
    return _chat(f"{RULES}\n{PLACE}", TASK, turns, tools, max_tokens=8192, tool_choice="auto")


def pi(reply=None):
    tools = [function("read_note", parameters("path", path=TEXT, lines={"type": "number"}))]
    turns = _chat_turns(reply, None, WORD)
    return _chat(f"{RULES}\n{PLACE}", texts(TASK), turns, tools, max_completion_tokens=16384, store=False)


def _message(role, *words):
    return {"type": "message", "id": f"msg_{role}", "role": role, "content": texts(*words, kind="input_text")}


def _loose(name, schema):
    return function(name, schema | CLOSED, type="function", strict=False)


def _namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "Tools that go together.", "tools": list(tools)}


def _codex(items, reply, output, **fields):
    if reply:
        thought, call = reply["output"]
        result = {
            "type": f"{call['type']}_output",
            "id": "out_1",
            "call_id": call["call_id"],
            "output": output,
        }
        items = [*items, thought | {"encrypted_content": None}, call, result]
    return {
        "model": "local",
        "input": items,
        "tool_choice": "auto",
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread-1",
        "client_metadata": {"turn": "1"},
        **fields,
    }


def codex(reply=None):
    items = [_message("developer", RULES), _message("user", PLACE), _message("user", TASK)]
    tools = [
        _loose("read_note", parameters("path", path=TEXT, lines={"type": "number"})),
        _namespace("aims", _loose("get_aim", parameters()), _loose("set_aim", parameters("aim", aim=TEXT))),
        {"type": "web_search", "external_web_access": False},
    ]
    return _codex(items, reply, WORD, tools=tools, parallel_tool_calls=True, reasoning={"summary": "auto"})


def codex_with_its_own_model(reply=None):
    """For a model that it knows, Codex puts the tools in the input, and a script calls most of them."""
    grammar = {"type": "grammar", "syntax": "lark", "definition": SCRIPT_GRAMMAR}
    tools = [
        _namespace("functions", function("run_script", type="custom", format=grammar)),
        _namespace("team", _loose("tell", parameters("words", words=TEXT | {"encrypted": True}))),
    ]
    items = [
        {"type": "additional_tools", "id": "at_1", "role": "developer", "tools": tools},
        _message("developer", RULES),
        _message("user", PLACE) | {"passthrough": {"turn": "1"}},
        _message("user", TASK),
        {"type": "configuration_update", "reasoning": {"effort": "low"}},
    ]
    settings = {"reasoning": {"effort": "low", "context": "all_turns"}, "text": {"verbosity": "low"}}
    output = texts("It ran.\n", WORD, kind="input_text")
    return _codex(items, reply, output, parallel_tool_calls=False, **settings)


def claude_code(reply=None):
    """This one was not recorded from the agent. Its first system block differs in each request."""
    notes = {"type": "object", "propertyNames": TEXT, "additionalProperties": TEXT}
    schemas = {
        "read_note": parameters("path", path=TEXT, lines={"type": "integer", "exclusiveMinimum": 0}),
        "fetch_page": parameters("url", url=TEXT | {"format": "uri"}, notes=notes),
        "mcp__tracker__find": parameters(words={"type": "array", "items": TEXT, "uniqueItems": True}),
    }
    tools = [function(name, input_schema=DRAFT | schema | CLOSED) for name, schema in schemas.items()]
    messages = [{"role": "user", "content": texts(PLACE) + texts(TASK, **({} if reply else EPHEMERAL))}]
    if reply:
        result = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": WORD}
        messages += [
            {"role": "assistant", "content": reply["content"]},
            {"role": "user", "content": [result | EPHEMERAL]},
            {"role": "system", "content": "Two files have changed."},
        ]
    return {
        "model": "local",
        "system": texts(f"x-anthropic-billing-header: turn={len(messages)};") + texts(RULES, **EPHEMERAL),
        "messages": messages,
        "tools": [*tools, {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}],
        "metadata": {"user_id": json.dumps({"session": "1"})},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }


ROUTES = {
    codex: RESPONSES,
    codex_with_its_own_model: RESPONSES,
    qwen_code: CHAT,
    opencode: CHAT,
    pi: CHAT,
    claude_code: f"{MESSAGES}?beta=true",
}
