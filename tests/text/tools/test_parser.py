import json
import random
import sys

import pytest

from longstride.text.parts import Text, ToolCall
from longstride.text.tools import Tool
from longstride.text.tools.parser import Reader

PROPERTIES = {"a": {"type": "string"}, "b": {"type": "array"}, "c": {"type": ["string", "null"]}}
TOOLS = [Tool("write", None, {"properties": PROPERTIES}), Tool("now")]
CALLS = [("write", {"a": ' x "}\\\n<|"\n</param', "b": [{"k": True}, -1.5], "c": None}), ("now", {})]


def reply(model):
    return model.written(CALLS[0]) if model.name == "llama" else "So <\n" + model.written(*CALLS)


def test_every_cut_gives_the_same_events(model):
    text = reply(model)
    expected = {"llama": ("", CALLS[:1]), "gpt-oss": ("So <", CALLS[:1])}
    assert model.parse(TOOLS, text) == expected.get(model.name, ("So <", CALLS))
    whole = model.events(TOOLS, text)
    assert model.events(TOOLS, *text) == whole
    for cut in range(len(text)):
        assert model.events(TOOLS, text[:cut], text[cut:]) == whole


def test_any_chunks_of_any_text_give_the_same_events(model):
    rng, source = random.Random(0), reply(model)
    for _ in range(200):
        start, stop = (rng.randrange(len(source)) for _ in range(2))
        text = source[:start] + rng.choice(["", " ", "\n", "}", source]) + source[stop:]
        cuts = sorted(rng.choices(range(len(text)), k=rng.randrange(20)))
        chunks = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert model.events(TOOLS, *chunks) == model.events(TOOLS, text)


@pytest.mark.parametrize("value", ["    indented\n", "007", "true", "null", "", "\n\n", "[1]", "</function>"])
def test_strings_round_trip_exactly(model, value):
    call = ("write", {"a": value})
    assert model.accepts(model.matcher(TOOLS), model.written(call))
    assert model.parse(TOOLS, model.written(call)) == ("", [call])


def test_arguments_stream(model):
    text = model.written(("write", {"a": "one two"}))
    events = model.format.parser(TOOLS).push(text[: text.index("two")])
    call_id = "1_a5c77cca2" if model.name == "mistral-3.2" else "1"
    assert events == [ToolCall(call_id, "write", '{"a": "one ')]


def test_a_reply_that_is_cut_off_loses_nothing(model):
    value = "0123456789"
    text = model.written(("write", {"a": value}))
    for cut in range(1, len(text)):
        events, shown = model.events(TOOLS, text[:cut]), cut - text.index(value)
        if not any(isinstance(event, ToolCall) for event in events):
            assert events == [Text(text[:cut])]
        elif events[0].complete:
            assert json.loads(events[0].text) == {"a": value}
            assert len(events) == 1
        elif shown > 0:
            assert events[0].text.startswith('{"a": "' + value[:shown])


def test_an_unknown_tool_is_content(model):
    text = model.written(("other", {}))
    assert model.events(TOOLS, text) == [Text(text)]


def test_work_is_linear(named, raw):
    def work(model, size):
        """Counts the calls made, and the characters held at each piece, which are copied and searched."""
        text = " " * size + model.written(("write", {"a": "<" * size, "c": "1" * size}))
        count = 0

        def profile(frame, event, _):
            nonlocal count
            is_fed = event == "return" and frame.f_code is Reader.feed.__code__
            count += len(frame.f_locals["self"]._text) if is_fed else 1

        previous = sys.getprofile()
        sys.setprofile(profile)
        try:
            events = model.events(TOOLS, *text)
        finally:
            sys.setprofile(previous)
        assert events[-1].complete
        return count

    for model in raw, named("generic"):
        small, large = work(model, 200), work(model, 1600)
        assert 4 * small < large < 8.5 * small
