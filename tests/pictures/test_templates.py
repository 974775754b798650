"""Real chat templates put a picture where they would for transformers, whose processors then expand it."""

import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from longstride import SamplingParams
from longstride.protocols.python import chat_query
from longstride.session.prompt import encode
from tests.pictures.test_doors import CHAT, PNG, after_a_call
from tests.support.engine import load
from tests.support.shared import shared_file
from tests.support.vision import SLOT, turn

TOOL = {"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {}}}


def prompt_of(model, messages, **fields):
    return encode(model, chat_query(messages, SamplingParams(), fields).prompts[0])


@pytest.mark.parametrize(
    ("name", "file", "slots", "written"),
    [
        ("qwen3.5", "Qwen3.5-4B", r"(<\|image_pad\|>)+", "<|image_pad|>"),
        ("gemma4, as E2B", "google-gemma-4-31B-it", r"<\|image>(<\|image\|>)+<image\|>", "<|image|>"),
    ],
)
def test_a_real_template(saved, name, file, slots, written):
    template = shared_file(f"templates/{file}.jinja").read_text()
    model = load(saved(name)[1], chat_template=template)
    chat = [turn("Is ", PNG, " like\n", PNG), turn("Yes.", role="assistant"), turn(PNG, " And this? ")]
    [expected], _ = render_jinja_template([chat], chat_template=template, add_generation_prompt=True)
    assert re.sub(slots, written, model.tokenizer.decode(prompt_of(model, chat))) == expected
    each = prompt_of(model, [turn(PNG)]).count(SLOT)
    with_tools = prompt_of(model, [turn(PNG), *after_a_call(CHAT, PNG)], tools=[TOOL])
    assert with_tools.count(SLOT) == 2 * each
