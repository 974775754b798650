import copy

import pytest

from longstride.text.tools import Tool, find_tool_format

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"anyOf": [{"$ref": "#/$defs/City"}, {"type": "null"}]}},
    "$defs": {"City": {"type": "string", "description": "A capital."}},
}
TOOLS = [Tool("weather", "Tells the weather.", PARAMETERS), Tool("now")]
USER = {"role": "user", "content": "Compare."}


def call(call_id="a", arguments=None):
    return {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments or {}}}


def calling(*calls):
    return {"role": "assistant", "content": "", "tool_calls": list(calls)}


def result(call_id="a", content="ok"):
    return {"role": "tool", "tool_call_id": call_id, "name": "weather", "content": content}


HISTORY = [
    {"role": "system", "content": "Be brief."},
    USER,
    calling(call("call_1", {"city": "Oslo"}), call("call_2", {"city": "Lima"})) | {"content": "Wait."},
    result("call_1", "rainy"),
    result("call_2", "sunny"),
]


def test_detection(model):
    expected = {"qwen2.5": "Hermes", "qwen3": "Hermes", "qwen3.5": "QwenXml"}
    assert type(model.format).__name__ == expected.get(model.name, model.name.title())


def test_an_unknown_way_with_tools_gets_the_generic_format(wrap):
    template = "{{ tools }}{% for m in messages %}[TOOL_CALLS]{{ m.tool_calls }}[ARGS]{% endfor %}"
    assert type(find_tool_format(wrap(template=template))).__name__ == "Generic"


@pytest.mark.parametrize("tools", [TOOLS, []])
@pytest.mark.parametrize("more", [[], [USER], [{"role": "assistant", "content": "Done."}, USER]])
def test_a_history_renders(model, tools, more):
    messages = copy.deepcopy(HISTORY + more)
    prompt = model.prompt(messages, tools)
    assert messages == HISTORY + more
    assert prompt.count("Be brief.") == 1
    assert ("Tells the weather." in prompt) == ("A capital." in prompt) == bool(tools)
    assert prompt.index("Oslo") < prompt.index("rainy") < prompt.index("sunny")
    assert prompt.index("Lima") < prompt.index("sunny")
    assert '\\"city' not in prompt


def test_a_plain_conversation_is_unchanged(model):
    messages = [HISTORY[0], USER, {"role": "assistant", "content": "Yes."}, USER]
    assert model.format.encode_chat(messages, []) == model.tokenizer.encode_chat(messages)


def test_gemma_goes_on_after_results(named):
    assert named("gemma").prompt(HISTORY, TOOLS).endswith('weather{value:<|"|>sunny<|"|>}<tool_response|>')


@pytest.mark.parametrize("key", ["description", "type", "properties", "required", "nullable"])
def test_a_parameter_named_like_a_keyword_is_shown(model, key):
    inner = {"type": "object", "properties": {key: {"type": "string", "description": "Inner."}}}
    rows = {"type": "array", "items": inner, "description": "Outer."}
    prompt = model.prompt([USER], [Tool("f", None, {"properties": {key: rows}})])
    assert (prompt.count("Outer."), prompt.count("Inner.")) == (1, 1)


def test_gemma_is_not_shown_keywords_as_properties(named):
    free = {"type": "object", "title": "Env", "additionalProperties": True}
    prompt = named("gemma").prompt([USER], [Tool("f", None, {"properties": {"env": free}})])
    assert 'env:{properties:{},type:<|"|>OBJECT<|"|>}' in prompt


@pytest.mark.parametrize(
    ("start", "ending"),
    [("It is", "<think>\n\n</think>\n\nIt is"), ("So.</think>It is", "<think>\nSo.</think>It is")],
)
def test_a_continued_answer_follows_the_reasoning_that_the_template_opens(named, start, ending):
    qwen = named("qwen3.5")
    assert qwen.tokenizer.decode(qwen.format.encode_chat([USER], TOOLS, answer_start=start)).endswith(ending)


def test_reasoning_and_template_options_reach_the_template(named):
    qwen = named("qwen3")
    messages = [USER, calling(call()) | {"reasoning_content": "Hmm."}, result()]
    ids = qwen.format.encode_chat(messages, TOOLS, template_kwargs={"enable_thinking": False})
    assert "<think>\nHmm.\n</think>" in qwen.tokenizer.decode(ids)
    assert qwen.tokenizer.decode(ids).endswith("<think>\n\n</think>\n\n")


def test_the_generic_format_suits_a_strict_template(wrap):
    tokenizer = wrap(
        template="{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}{{ m.content }}|{% endfor %}"
    )
    turns = tokenizer.decode(find_tool_format(tokenizer).encode_chat([*HISTORY, USER], TOOLS)).split("|")
    assert turns[0].startswith("Be brief.\n\nYou can call these tools:")
    assert turns[-3].startswith('Wait.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}')
    assert turns[-2].endswith("sunny\n</tool_response>\n\nCompare.")
