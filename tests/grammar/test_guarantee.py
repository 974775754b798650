"""Under a constraint too there is one answer, whatever the drafters, the batch and the cache do."""

import random
from collections import Counter

import pytest

from longstride import SamplingParams
from longstride.cache import pages_for
from longstride.sampling.grammar import masks
from longstride.speculation.drafters.grammar import GrammarDrafter
from longstride.speculation.drafters.lookup import LookupDrafter
from tests.support.drafters import RandomTrees, RightFor
from tests.support.engine import Rig, plain
from tests.support.grammars import CONSTRAINTS
from tests.support.models import VOCABULARY
from tests.support.tokens import EOS

DECOYS = [*b'{}[]",: 019abcd;!()-', EOS, VOCABULARY - 1]


def random_params(rng, constraint):
    options = {
        "temperature": [0, 0.7, 2],
        "top_k": [2, 40],
        "top_p": [0.8],
        "min_p": [0.05],
        "repetition_penalty": [1.3],
        "frequency_penalty": [0.8],
        "logit_bias": [{ord('"'): 4.0, ord("a"): -100.0, EOS: 2.0}],
        "stop": ["b", "]"],
        "stop_token_ids": [[ord("1"), ord("c")]],
        "min_tokens": [3, 12],
        "ignore_eos": [True],
        "speculate": [True, False],
    }
    chosen = {name: rng.choice(values) for name, values in options.items() if rng.random() < 0.25}
    limit = rng.choice([12, 90, 90])
    return SamplingParams(**constraint, **chosen, max_tokens=limit, seed=rng.getrandbits(64), logprobs=3)


@pytest.mark.parametrize("seed", range(4))
def test_nothing_changes_a_constrained_answer(model, seed, monkeypatch):
    rng, seen, workload = random.Random(seed), Counter(), []
    for constraint, is_valid in [*CONSTRAINTS.values(), ({}, lambda text: True)] * 2:
        prompt, params = rng.choices(DECOYS, k=rng.randint(1, 30)), random_params(rng, constraint)
        sample = rng.randrange(3)
        answer = plain(model, prompt, params, sample=sample)
        assert answer.finish_reason == "length" or is_valid(answer.text)
        workload.append((prompt, params, sample, answer))

    def fill_in_parallel(*arguments, fill=masks.fill_next_token_bitmask_par):
        seen["masks filled in parallel"] += 1
        fill(*arguments)

    monkeypatch.setattr(masks, "fill_next_token_bitmask_par", fill_in_parallel)
    for spare_pages in (0, 3, 100):
        drafters = [RandomTrees(rng, DECOYS), RightFor(rng.randrange(9)), LookupDrafter(), GrammarDrafter()]
        rig = Rig(
            model,
            *rng.sample(drafters, 4 if spare_pages else 2),
            pages=pages_for(120) + spare_pages,
            prefill_rows=rng.choice([7, 128]),
        )
        expected = {}
        for prompt, params, sample, answer in rng.sample(workload, len(workload)):
            expected[rig.add(prompt, params, sample=sample, truth=answer.token_ids)] = answer
            rig.step(rng.choice([0, 0, 2]))
        rig.finish()
        for sequence, answer in expected.items():
            assert sequence.answer == answer
        seen += rig.seen
    hard = {"masks filled in parallel", "request preempted", "guess rejected", "non-first branch accepted"}
    assert hard <= set(seen)
