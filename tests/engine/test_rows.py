"""A row's logits depend on its own context alone: not on the pass that it is in, nor on rejected guesses."""

import random

import pytest

from longstride import SamplingParams, _native
from tests.support.drafters import RightFor
from tests.support.engine import Rig, all_logits, load, plain
from tests.support.models import VOCABULARY, random_model

TOKENS = random.Random(0).choices(range(VOCABULARY), k=200)


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    """Wide enough that every op is split between threads."""
    sizes = {"hidden_size": 200, "intermediate_size": 330, "head_dim": 64, "num_attention_heads": 6}
    return random_model(tmp_path_factory.mktemp("wide"), **sizes)


@pytest.mark.parametrize("isa", _native.instruction_sets())
@pytest.mark.parametrize("weights", ["q8", "q4", "bf16"])
def test_logits_are_the_same_in_passes_of_any_size(wide_folder, weights, isa):
    tokens = TOKENS[: 70 if isa == "portable" else 200]
    expected = all_logits(load(wide_folder, weights=weights), tokens, 1).tobytes()
    for threads in (1, 2, 5):
        model = load(wide_folder, weights=weights, isa=isa, threads=threads)
        assert (model.program.runtime.isa, model.program.runtime.threads) == (isa, threads)
        for rows in (1, 2, 3, 4, 8, 17, 33, 192):
            assert all_logits(model, tokens, rows).tobytes() == expected, (threads, rows)


@pytest.mark.parametrize("right", range(5))
def test_a_sliding_window_survives_rejection_at_each_position(tmp_path, right):
    model = load(random_model(tmp_path, model_type="mistral", sliding_window=8))
    params = SamplingParams(max_tokens=24, seed=right, ignore_eos=True)
    for length in range(5, 21):
        answer = plain(model, TOKENS[:length], params)
        sequence = Rig(model, RightFor(right, length=4)).run(TOKENS[:length], params, truth=answer.token_ids)
        assert sequence.answer == answer
        assert sequence.drafted and bool(sequence.accepted) == bool(right)
        fresh = all_logits(model, sequence.tokens[:-1])[length - 1 :]
        assert b"".join(sequence.logits) == fresh.tobytes()
