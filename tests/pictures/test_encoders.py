"""Each family against transformers, on tiny random checkpoints."""

import random

import numpy as np
import pytest
from transformers import masking_utils

from longstride import SamplingParams
from tests.support import vision
from tests.support.engine import Rig, load
from tests.support.vision import FAMILIES, SLOT, noise, turn

PICTURES = [noise(50, 83), noise(131, 40)]
CHAT = [turn("Compare ", PICTURES[0], " with", PICTURES[1], ", and say how they differ.")]
SCORED = SamplingParams(max_tokens=6, seed=1, prompt_logprobs=0, ignore_eos=True, logit_bias={SLOT: -100})


def error_against(oracle, name, model):
    """The root mean square of the logits' errors, as a share of the logits' own, over a prompt and an answer."""
    sequence = Rig(model).run(CHAT, SCORED)
    ours = np.frombuffer(b"".join(sequence.logits), np.float32).reshape(len(sequence.logits), -1)
    inputs = vision.oracle_inputs(name, sequence.tokens[:-1], PICTURES)
    theirs = oracle(**inputs, use_cache=False).logits[0].numpy()
    return np.sqrt(np.mean((ours - theirs) ** 2)) / theirs.std()


@pytest.mark.parametrize(("weights", "most"), [("bf16", 0.003), ("q8", 0.06)])
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(saved, name, weights, most):
    oracle, folder = saved(name)
    print(name, weights, error := error_against(oracle, name, load(folder, weights=weights)))
    assert error < most
