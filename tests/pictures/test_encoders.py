"""Each family against transformers, on tiny random checkpoints."""

import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from transformers.models.gemma4_unified import modeling_gemma4_unified as unified

from longstride import LLM, GenerationError, RequestError, SamplingParams
from tests.models.test_hybrids import TOLERANCES
from tests.support import vision
from tests.support.engine import Rig, load
from tests.support.vision import FAMILIES, SLOT, noise, turn

PICTURES = [noise(50, 83), noise(131, 40)]
CHAT = [turn("Compare ", PICTURES[0], " with", PICTURES[1], ", and say how they differ.")]
SCORED = SamplingParams(max_tokens=6, seed=1, prompt_logprobs=0, ignore_eos=True, logit_bias={SLOT: -100})
BRIEF = SamplingParams(max_tokens=3, seed=0)


@pytest.mark.parametrize("weights", ["bf16", "q8"])
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(saved, name, weights, monkeypatch):
    # The unified model's `forward` lets global layers see ahead too, unlike its `generate` and llama.cpp.
    monkeypatch.setattr(unified, "create_masks_for_generate", unified.create_masks_for_vision_model)
    oracle, folder = saved(name)
    sequence = Rig(load(folder, weights=weights)).run(CHAT, SCORED)
    ours = np.frombuffer(b"".join(sequence.logits), np.float32).reshape(len(sequence.logits), -1)
    inputs = vision.oracle_inputs(name, sequence.tokens[:-1], PICTURES)
    theirs = oracle(**inputs, use_cache=False).logits[0].numpy()
    errors = np.sqrt(np.mean((ours - theirs) ** 2, axis=1)) / theirs.std()
    assert (errors.max() if weights == "bf16" else errors.mean()) < TOLERANCES[weights]  # as for text alone


@pytest.mark.parametrize("name", ["smolvlm", "gemma4, as 31B", "qwen3.5"])
def test_any_shape_is_cut_into_as_many_tokens_as_transformers_makes(saved, name):
    architecture, rng = load(saved(name)[1]).vision.recording.architecture, random.Random(name)
    shapes = [
        (4, 4),
        (5, 300),
        (300, 5),
        (96, 96),
        (97, 48),
        *(rng.choices(range(4, 260), k=2) for _ in range(25)),
    ]
    for height, width in shapes:
        picture = noise(height, width)
        theirs = FAMILIES[name].processor([[picture]], return_tensors="np")
        if name == "smolvlm":
            expected = [(3, 3)] * theirs["pixel_values"].shape[1]
        elif name == "qwen3.5":
            expected = [tuple(theirs["image_grid_thw"][0, 1:] // 2)]
        else:
            expected = [tuple((theirs["image_position_ids"][0].max(0)[::-1] + 1) // 3)]
        square = architecture.patch * architecture.merge
        tiles = [
            (len(tile) // square, tile.shape[1] // square) for tile in architecture.tiles(np.asarray(picture))
        ]
        assert architecture.layout(height, width, architecture.markers).shapes == tiles == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_a_pixel_and_a_long_thread_of_them_are_read(saved, name):
    rig = Rig(load(saved(name)[1]))
    for shape in ((1, 1), (1, 5000), (5000, 1)):
        assert rig.run([turn(noise(*shape))], BRIEF).completion.token_ids


def test_the_encoder_is_packed_at_the_first_picture(saved):
    model = load(saved("gemma3")[1])
    Rig(model).run([turn("Hello")], BRIEF)
    assert not model.vision.encoder.is_loaded
    Rig(model).run(CHAT, BRIEF)
    assert model.vision.encoder.is_loaded


def edited(folder, target, edit):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    save_file(edit(load_file(folder / "model.safetensors")), target / "model.safetensors")
    return target


def test_a_model_whose_encoder_was_stripped_reads_text_and_says_why_it_sees_nothing(saved, tmp_path):
    edited(
        saved("qwen3.5")[1], tmp_path, lambda tensors: {k: v for k, v in tensors.items() if "visual" not in k}
    )
    with LLM(tmp_path) as llm:
        assert llm.chat([turn("Hello")], BRIEF)[0].token_ids
        with pytest.raises(
            RequestError, match=r"messages\[0\].content\[1\] cannot be read.*no tensor 'visual"
        ):
            llm.chat(CHAT, BRIEF)


def test_a_damaged_encoder_fails_only_the_requests_with_pictures(saved, tmp_path):
    def spoil(tensors):
        return {
            name: values * np.nan if name.endswith("fc1.weight") else values
            for name, values in tensors.items()
        }

    with LLM(edited(saved("smolvlm")[1], tmp_path, spoil)) as llm:
        with pytest.raises(GenerationError, match="damaged") as failure:
            llm.chat([CHAT, [turn("Hello")]], BRIEF)
        assert [bool(result) for result in failure.value.results] == [False, True]


def test_pictures_can_be_turned_off(saved):
    with LLM(saved("gemma3")[1], mmproj="none") as llm, pytest.raises(RequestError, match="--mmproj none"):
        llm.chat(CHAT, BRIEF)
