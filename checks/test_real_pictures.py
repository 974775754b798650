"""SmolVLM-256M against transformers in float32, and on pictures drawn here. `-s` shows the figures."""

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from longstride import LLM, SamplingParams, machine
from longstride.checkpoints import open_checkpoint
from tests.models.test_real_model import divergence
from tests.pictures.test_real_model import smolvlm_processor
from tests.support.drawings import SMOLVLM, circle, sign
from tests.support.engine import Rig, load
from tests.support.vision import file_of, resizing_rows_first, turn

DESCRIPTION = (
    "The picture shows a large red circle on a plain white background. Across the top, in black capital "
    "letters, it says HARBOUR 52. There are no people, animals or other objects in it, and no shadows, "
    "so it looks like a simple sign or a logo that was drawn on a computer, rather than a photograph."
)


@pytest.fixture(scope="module")
def scored():
    """A conversation that ends in a description, its tokens, and transformers' logits for the description."""
    picture = circle("red")
    picture.paste(sign("HARBOUR 52", (800, 100)))
    chat, processor = (
        [turn(picture, "Describe it."), turn(DESCRIPTION, role="assistant")],
        smolvlm_processor(),
    )
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    with resizing_rows_first():
        inputs = processor(text=text, images=[picture], return_tensors="pt")
    folder = open_checkpoint(SMOLVLM).folder
    oracle = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    tokens = inputs["input_ids"][0].tolist()
    after_picture = tokens[::-1].index(oracle.config.image_token_id)
    return chat, tokens, oracle(**inputs, use_cache=False).logits[0, -after_picture:]


@pytest.mark.parametrize(("weights", "most_divergence"), [("bf16", 1e-4), ("q8", 0.02)])
def test_logits_are_as_close_as_a_text_models(scored, weights, most_divergence):
    chat, tokens, expected = scored
    model = load(SMOLVLM, weights=weights, threads=machine.usable_threads())
    sequence = Rig(model).run(chat, SamplingParams(max_tokens=1, prompt_logprobs=0, seed=0))
    assert sequence.request.prompt == tokens
    ours = torch.tensor(
        np.stack([np.frombuffer(row, np.float32) for row in sequence.logits[-len(expected) :]])
    )
    print(f"\n{weights}: KL {divergence(expected, ours):.2g} on {len(expected)} tokens after the picture")
    assert divergence(expected, ours) < most_divergence


def on_its_side(image):
    """A JPEG as a phone stores it."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_of(image.convert("RGB").transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)


def test_answers():
    questions = [
        (circle("red", (800, 200)), "What is in the picture?", "red circle"),
        (file_of(circle("green", (800, 200)), "GIF"), "What colour is the circle?", "green"),
        (on_its_side(sign("NO PARKING")), "What does the sign say?", "no parking"),
        (file_of(sign("4071"), "WEBP"), "Which number is this?", "4071"),
    ]
    with LLM(SMOLVLM) as llm:
        chats = [[turn(picture, question)] for picture, question, _ in questions]
        results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=30))
    print([result.text for result in results])
    assert all(answer in result.text.lower() for result, (*_, answer) in zip(results, questions, strict=True))
