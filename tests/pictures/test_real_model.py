"""SmolVLM-256M's real weights. A picture takes seconds, so checks/ has the logits, and more answers."""

import pytest
from transformers import AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from longstride import LLM, SamplingParams
from longstride.checkpoints import open_checkpoint
from longstride.protocols.python import chat_query
from longstride.session.prompt import encode
from tests.support.drawings import SMOLVLM, circle, sign
from tests.support.vision import turn


@pytest.fixture(scope="module")
def llm():
    with LLM(SMOLVLM, progress=False) as llm:
        yield llm


def smolvlm_processor():
    folder = open_checkpoint(SMOLVLM, progress=False).folder
    template = Idefics3Processor.get_processor_dict(folder)[0]["chat_template"]
    pictures, tokenizer = (
        kind.from_pretrained(folder) for kind in (Idefics3ImageProcessorPil, AutoTokenizer)
    )
    return Idefics3Processor(pictures, tokenizer, image_seq_len=64, chat_template=template)


def test_prompts_have_transformers_ids(llm):
    processor, wide, tall = smolvlm_processor(), circle("red", (64, 48)), circle("blue", (30, 140))
    chats = [
        ([turn(wide, "What is it?")], [wide]),
        ([turn("Look: ", tall), turn("A dot.", role="assistant"), turn(tall, tall, "And?")], [tall] * 3),
        ([turn("Be brief.", role="system"), turn("Hello")], []),
    ]
    for chat, pictures in chats:
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        [expected] = processor(text=text, images=pictures or None)["input_ids"]
        [prompt] = chat_query(chat, SamplingParams(), {}).prompts
        assert encode(llm._session.model, prompt) == list(expected)


def test_it_reads_black_writing_on_nothing(llm):
    picture = sign("HARBOUR", background=(0, 0, 0, 0))
    [result] = llm.chat([turn(picture, "What does it say?")], SamplingParams(temperature=0, max_tokens=20))
    assert "harbour" in result.text.lower() and result.finish_reason == "stop"
