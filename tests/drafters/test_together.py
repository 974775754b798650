"""All the real drafters at once leave every answer as it is, bit for bit."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from longstride import SamplingParams
from longstride.cache import pages_for
from longstride.speculation.drafters.grammar import GrammarDrafter
from longstride.speculation.drafters.lookup import LookupDrafter
from longstride.speculation.drafters.prediction import PredictionDrafter
from longstride.speculation.drafters.recycle import RecycleDrafter
from tests.support.drafting import model_drafter
from tests.support.engine import Rig, load, plain
from tests.support.models import random_model

NAMES = {"lookup", "prediction", "recycle", "grammar", "model"}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "size": {"enum": ["small", "large"]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}
CONSTRAINTS = [{}, {}, {"regex": "[a-f]{70}"}, {"regex": "(id-[0-9]{2}, ){9}"}, {"json_schema": SCHEMA}]
LONGEST = 130


def random_workload(rng, model, temperature):
    """Each request comes with its plain answer, and predicts a spoiled copy of it."""
    texts, workload = [rng.choices(range(256), k=50)], []
    for index, constraint in enumerate(CONSTRAINTS * 2):
        prompt = rng.choice(texts)[: rng.randint(1, 50 if index > 2 else 9)]
        options = {"top_k": 5, "top_p": 0.8, "repetition_penalty": 1.3, "logit_bias": {ord("a"): 2.0}}
        params = SamplingParams(
            **constraint,
            **{name: value for name, value in options.items() if rng.random() < 0.2},
            temperature=temperature,
            max_tokens=LONGEST - 50,
            seed=rng.getrandbits(64),
            logprobs=2,
            ignore_eos=not constraint,
        )
        sample = rng.randrange(2)
        answer = plain(model, prompt, params, sample=sample)
        cut = rng.randrange(40)
        prediction = answer.text[:cut] + "??" + answer.text[cut + rng.randrange(5) :]
        workload.append((prompt, replace(params, prediction=prediction), sample, answer))
        texts.append(prompt + answer.token_ids)
    return workload


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("draft", ["itself", "another"])
def test_no_answer_changes(tiny_folder, tmp_path, caplog, draft, temperature):
    rng, seen, drafted = random.Random(f"{draft} {temperature}"), Counter(), Counter()
    other = random_model(tmp_path, num_hidden_layers=1, max_position_embeddings=100)
    model = load(tiny_folder, draft=tiny_folder if draft == "itself" else other)
    workload = random_workload(rng, model, temperature)
    for spare_pages, draft_pages in ((0, 6), (2, 4), (100, 100)):
        rig = Rig(
            model,
            LookupDrafter(),
            PredictionDrafter(),
            RecycleDrafter(model.program.runtime),
            GrammarDrafter(),
            model_drafter(model, pages=draft_pages)[0],
            pages=pages_for(LONGEST) + spare_pages,
            prefill_rows=rng.choice([7, 128]),
        )
        expected = {}
        for prompt, params, sample, answer in rng.sample(workload, len(workload)):
            if not expected or rng.random() < 0.2:  # the first is alone, so it gets as far as drafting
                cancelled = rig.add(prompt, params, sample=sample)
                rig.step(rng.randrange(6))
                while not (expected or cancelled.drafted or cancelled.ended):
                    rig.step()
                seen["cancelled while drafting"] += cancelled.drafted > 0 and not cancelled.ended
                rig.engine.remove(cancelled)
            expected[rig.add(prompt, params, sample=sample, salt=rng.choice([None, None, "x"]))] = answer
            rig.step(rng.choice([0, 0, 2]))
        rig.finish()
        for sequence, answer in expected.items():
            assert sequence.answer == answer
        seen += rig.seen
        drafted += rig.speculator.drafted
    assert set(drafted) == NAMES
    assert {"request preempted", "cancelled while drafting", "non-first branch accepted"} <= set(seen)
    assert not caplog.records
