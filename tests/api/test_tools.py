"""Tools, salts and continued answers in the Python API."""

import pytest

from longstride import LLM, RequestError, SamplingParams

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Now.", "parameters": CITY}}]
ASK = [{"role": "user", "content": "What is the weather in Oslo?"}]
GREEDY = SamplingParams(temperature=0, max_tokens=40)
NOTHING = SamplingParams(max_tokens=0)


def test_a_round_trip_with_a_real_model(smol_model):
    with LLM(smol_model) as llm:
        options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        [result] = llm.chat(ASK, GREEDY, **options)
        [call] = result.tool_calls
        assert (call.name, call.arguments, result.finish_reason) == (
            "weather",
            {"city": "Oslo"},
            "tool_calls",
        )
        *_, last = llm.stream(ASK, GREEDY, **options)
        assert last.completion.tool_calls[0].arguments == call.arguments
        assert last.completion.tool_calls[0].id != call.id

        history = [*ASK, result.message, {"role": "tool", "tool_call_id": call.id, "content": "17 degrees"}]
        assert "17" in llm.chat(history, GREEDY, tools=TOOLS)[0].text


def test_prefixes_are_shared_only_under_one_salt(llm):
    hits = [llm.chat(ASK, NOTHING, cache_salt=salt)[0].cached_tokens > 0 for salt in ("a", "b", "a")]
    assert hits == [False, False, True]
    assert llm.complete("x" * 40, NOTHING, cache_salt="c")[0].cached_tokens == 0


def test_the_last_message_can_be_continued(llm):
    [whole] = llm.chat(ASK, NOTHING)
    begun = [*ASK, {"role": "assistant", "content": "It is"}]
    [continued] = llm.chat(begun, NOTHING, continue_final_message=True)
    assert continued.prompt_token_ids == [*whole.prompt_token_ids, *b"It is"]


def test_bad_options_are_named(llm):
    with pytest.raises(RequestError, match=r"tools\[0\]\.function is required"):
        llm.chat(ASK, tools=[{"name": "weather"}])
    with pytest.raises(RequestError, match="tools needs messages"):
        llm.stream("raw", tools=TOOLS)
    with pytest.raises(TypeError, match="'tool'"):
        llm.chat(ASK, tool=TOOLS)
