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


FORMATS = {
    "Hermes": ["qwen2.5", "qwen3", "granite4"],
    "QwenXml": ["qwen3.5"],
    "MistralArgs": ["mistral-3.2", "devstral", "ministral"],
    "Harmony": ["gpt-oss"],
    "Pythonic": ["lfm2", "lfm2.5"],
    "SmolLm3": ["smollm3"],
    "DeepSeek": ["r1"],
    "Phi4": ["phi4-mini"],
    "Generic": ["phi3", "generic"],
}


def test_detection(templated):
    found = type(templated.format).__name__
    assert templated.name in FORMATS.get(found, [found.lower()])


def test_an_unknown_way_with_tools_gets_the_generic_format(wrap):
    template = "{{ tools }}{% for m in messages %}[TOOL_CALLS]{{ m.tool_calls }}[ARGS]{% endfor %}"
    assert type(find_tool_format(wrap(template=template))).__name__ == "Generic"


@pytest.mark.parametrize("tools", [TOOLS, []])
@pytest.mark.parametrize("more", [[], [USER], [{"role": "assistant", "content": "Done."}, USER]])
def test_a_history_renders(templated, tools, more):
    messages = copy.deepcopy(HISTORY + more)
    prompt = templated.prompt(messages, tools)
    assert messages == HISTORY + more
    assert prompt.count("Be brief.") == 1
    assert ("Tells the weather." in prompt) == ("A capital." in prompt) == bool(tools)
    assert prompt.index("Oslo") < prompt.index("rainy") < prompt.index("sunny")
    assert prompt.index("Lima") < prompt.index("sunny")
    assert '\\"city' not in prompt


def test_a_plain_conversation_is_unchanged(templated):
    messages = [HISTORY[0], USER, {"role": "assistant", "content": "Yes."}, USER]
    tools = [] if templated.name == "hermes3" else None  # its template fails without a list
    assert templated.format.encode_chat(messages, []) == templated.tokenizer.encode_chat(
        messages, tools=tools
    )


def test_text_beside_a_call_is_kept(templated):
    assert (
        templated.prompt([*HISTORY, {"role": "assistant", "content": "Done."}, USER], TOOLS).count("Wait.")
        == 1
    )


@pytest.mark.parametrize("name", ["gpt-oss", "ministral", "lfm2", "smollm3", "phi4-mini", "r1"])
def test_markers_that_a_client_writes_stay_text(named, name):
    model = named(name)

    def markers(text):
        turn = calling(call(arguments={text: text})) | dict.fromkeys(
            ["content", "thinking", "reasoning_content"], text
        )
        messages = [HISTORY[0] | {"content": text}, USER, turn, result(content=text)]
        ids = model.format.encode_chat(messages, [Tool("weather", text)])
        return list(filter(model.tokenizer.is_special, ids))

    special = filter(model.tokenizer.is_special, range(model.tokenizer.vocab_size))
    assert markers(model.tokenizer.decode(special)) == markers("plain")


@pytest.mark.parametrize("name", ["gpt-oss", "hermes3"])
@pytest.mark.parametrize(
    "schema",
    [
        {"type": ["string", "null"], "description": "FOUND"},
        {"type": "object", "additionalProperties": {"type": "null", "description": "FOUND"}},
        {"type": "string", "enum": ["FOUND", 1], "default": 1},
        {"type": "array", "items": {"properties": {"k": {"enum": ["FOUND"]}}}},
        {"oneOf": [{"type": "integer"}, {"const": "FOUND"}], "default": 1},
    ],
)
def test_a_template_that_writes_signatures_shows_any_schema(named, name, schema):
    assert "FOUND" in named(name).prompt([USER], [Tool("f", None, {"properties": {"x": schema}})])


def test_a_continued_answer_is_in_the_final_channel(named):
    model = named("gpt-oss")
    ids = model.format.encode_chat([USER], [], answer_start="It is")
    assert ids[-12:] == model.tokenizer.encode("<|channel|>final<|message|>It is")


def test_smollm3_gets_its_tools_in_the_variable_that_its_template_reads(wrap):
    tokenizer = wrap(template="Reasoning Mode: /no_think {{ xml_tools | map(attribute='name') | join(' ') }}")
    assert tokenizer.decode(find_tool_format(tokenizer).encode_chat([USER], TOOLS)).endswith("weather now")


def test_lfm2_shows_strings_in_the_quotes_of_a_template_that_writes_calls(wrap):
    unused = """{% macro value(arg_value) %}{{ "'" + arg_value + "'" }}{% endmacro %}"""
    tokenizer = wrap(template=unused + "<|im_start|>List of tools: {{ messages[1].content }}")
    ids = find_tool_format(tokenizer).encode_chat(
        [USER, calling(call(arguments={"a": ["it's", None]}))], TOOLS
    )
    assert r"[weather(a=['it\'s', None])]" in tokenizer.decode(ids)


def test_gemma_goes_on_after_results(named):
    assert named("gemma").prompt(HISTORY, TOOLS).endswith('weather{value:<|"|>sunny<|"|>}<tool_response|>')


@pytest.mark.parametrize("key", ["description", "type", "properties", "required", "nullable"])
def test_a_parameter_named_like_a_keyword_is_shown(templated, key):
    inner = {"type": "object", "properties": {key: {"type": "string", "description": "Inner."}}}
    rows = {"type": "array", "items": inner, "description": "Outer."}
    prompt = templated.prompt([USER], [Tool("f", None, {"properties": {key: rows}})])
    outer = 2 if templated.name == "hermes3" else 1  # which repeats it in a docstring
    assert (prompt.count("Outer."), prompt.count("Inner.")) == (outer, 1)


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
