"""A row's logits depend on its own context alone: not on the pass that it is in, nor on rejected guesses."""

import random

import pytest

from longstride import SamplingParams, _native
from tests.support.drafters import RightFor
from tests.support.engine import Rig, all_logits, load, plain
from tests.support.hybrids import GEMMA3, GEMMA4_EXPERTS, GEMMA4_SHARED, QWEN35, QWEN35_EXPERTS
from tests.support.models import VOCABULARY, random_model

TOKENS = random.Random(0).choices(range(VOCABULARY), k=200)
# Wide enough that every op is split between threads.
WIDE = {
    "llama": {"hidden_size": 200, "intermediate_size": 330, "head_dim": 64, "num_attention_heads": 6},
    "gemma4": GEMMA4_SHARED
    | {key: value for key, value in GEMMA4_EXPERTS.items() if key not in GEMMA4_SHARED},
    "qwen3.5": QWEN35_EXPERTS | {"linear_num_value_heads": 12},
}
WINDOWED = {
    "mistral": {"model_type": "mistral", "sliding_window": 8},
    "gemma3": GEMMA3,
    "gemma4": GEMMA4_SHARED,
}


@pytest.mark.parametrize("isa", _native.instruction_sets())
@pytest.mark.parametrize("weights", ["q8", "q4", "bf16"])
@pytest.mark.parametrize("name", WIDE)
def test_logits_are_the_same_in_passes_of_any_size(tmp_path, name, weights, isa):
    wide_folder = random_model(tmp_path, **WIDE[name])
    tokens = TOKENS[: 200 if isa != "portable" else 70 if name == "llama" else 20]
    expected = all_logits(load(wide_folder, weights=weights), tokens, 1).tobytes()
    for threads in (1, 2, 5):
        model = load(wide_folder, weights=weights, isa=isa, threads=threads)
        assert (model.program.runtime.isa, model.program.runtime.threads) == (isa, threads)
        for rows in (1, 2, 3, 4, 8, 17, 33, 192):
            assert all_logits(model, tokens, rows).tobytes() == expected, (threads, rows)


@pytest.mark.parametrize("right", range(5))
@pytest.mark.parametrize("name", WINDOWED)
def test_a_sliding_window_survives_rejection_at_each_position(tmp_path, name, right):
    model = load(random_model(tmp_path, **WINDOWED[name]))
    params = SamplingParams(max_tokens=24, seed=right, ignore_eos=True)
    for length in range(5, 21):
        answer = plain(model, TOKENS[:length], params)
        sequence = Rig(model, RightFor(right, length=4)).run(TOKENS[:length], params, truth=answer.token_ids)
        assert sequence.answer == answer
        assert sequence.drafted and bool(sequence.accepted) == bool(right)
        fresh = all_logits(model, sequence.tokens[:-1])[length - 1 :]
        assert b"".join(sequence.logits) == fresh.tobytes()


@pytest.mark.parametrize("taps", [2, 4, 8])
def test_recurrent_states_survive_accepted_missing_and_rejected_guesses(tmp_path, taps):
    model = load(random_model(tmp_path, **QWEN35 | {"linear_conv_kernel_dim": taps}))
    params = SamplingParams(max_tokens=24, seed=taps, ignore_eos=True)
    for length in range(1, 11):
        answer, drafter = plain(model, TOKENS[:length], params), RightFor(0)
        rig = Rig(model, drafter)
        sequence = rig.add(TOKENS[:length], params, truth=answer.token_ids)
        rig.step()
        for drafter.right, drafter.length in ((3, 4), (0, 0), (0, 4), (1, 4), (0, 0)):
            accepted, drafted = sequence.accepted + drafter.right, sequence.drafted + drafter.length
            rig.step()
            assert (sequence.accepted, sequence.drafted) == (accepted, drafted)
        rig.finish()  # with no more guesses: both states show in every later logit
        assert sequence.answer == answer
        assert b"".join(sequence.logits) == all_logits(model, sequence.tokens[:-1])[length - 1 :].tobytes()
