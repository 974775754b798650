"""One model, its formats, a request and a seed give one answer, bit for bit, whatever else is going on."""

import random
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest

from longstride import GenerationError, SamplingParams, _native
from longstride.cache import pages_for
from longstride.speculation.drafters.lookup import LookupDrafter
from tests.support.drafters import RandomTrees, RightFor
from tests.support.engine import Rig, load, plain
from tests.support.hybrids import HYBRIDS, QWEN35_EXPERTS
from tests.support.models import VOCABULARY, random_model

ISAS = _native.instruction_sets()
FORMATS = ("q8", "q4", "bf16")
ARCHITECTURES = {
    "llama": {},
    "mistral, window 8": {"model_type": "mistral", "sliding_window": 8, "num_key_value_heads": 1},
    "qwen2, odd sizes": {
        "model_type": "qwen2",
        "hidden_size": 40,
        "head_dim": 10,
        "intermediate_size": 50,
        "tie_word_embeddings": True,
    },
    "qwen3, one layer with window 37": {
        "model_type": "qwen3",
        "head_dim": 48,
        "num_attention_heads": 6,
        "use_sliding_window": True,
        "sliding_window": 37,
        "max_window_layers": 1,
    },
}
# The formats differ only in matrix products, which of all the hybrids' ops only the experts have.
CASES = [*product(ARCHITECTURES, FORMATS), *product(HYBRIDS, ["q8"]), ("qwen3.5, experts", "q4")]
ARCHITECTURES |= HYBRIDS
HARD_PATHS = {
    "non-first branch accepted",
    "page crossed by a path",
    "node moved between pages",
    "guess rejected",
    "request preempted",
    "full page shared",
    "partial page copied",
    "page evicted",
}
PROMPT = random.Random(0).choices(range(256), k=45)
SAMPLED = SamplingParams(max_tokens=60, seed=5, temperature=1, logprobs=3, ignore_eos=True)
GREEDY = SamplingParams(max_tokens=60, temperature=0, logprobs=3, ignore_eos=True)


@pytest.fixture(scope="module", params=["llama", "gemma4, shared layers", "qwen3.5"])
def folder(request, tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("model"), **ARCHITECTURES[request.param])


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


def random_params(rng):
    options = {
        "temperature": [0, 0, 0.6, 1.4],
        "top_k": [1, 5, 40],
        "top_p": [0.5, 0.9],
        "min_p": [0.05],
        "repetition_penalty": [0.7, 1.3],
        "frequency_penalty": [-0.2, 0.8],
        "presence_penalty": [1.0],
        "logit_bias": [{rng.randrange(256): 4.0, rng.randrange(256): -100.0}],
        "stop": [[chr(rng.randrange(32, 127)), "ab"]],
        "stop_token_ids": [rng.sample(range(VOCABULARY), 4)],
        "min_tokens": [1, 8],
        "n": [2, 3],
        "logprobs": [0, 3],
        "prompt_logprobs": [0, 2],
        "speculate": [True, False],
    }
    chosen = {name: rng.choice(values) for name, values in options.items() if rng.random() < 0.3}
    return SamplingParams(max_tokens=rng.randint(8, 70), seed=rng.getrandbits(64), **chosen)


def random_workload(rng, reference):
    """Requests that share prefixes with earlier prompts and answers, each with its plain answer."""
    texts, workload = [rng.choices(range(VOCABULARY), k=90)], []
    for index in range(8):
        prompt = rng.choice(texts)[: rng.randrange(120)] + rng.choices(range(4), k=rng.choice([0, 1, 30]))
        prompt, params = prompt or [7], random_params(rng)
        if index < 3:  # admitted while small, these then outgrow a tight cache
            prompt, params = prompt[:9], replace(params, max_tokens=90, stop=None, ignore_eos=True, n=1)
        for sample in range(params.n):
            answer = plain(reference, prompt, params, sample=sample)
            workload.append((prompt, params, sample, answer))
            texts.append(prompt + answer.token_ids)
    return workload


def run_in_random_conditions(rng, model, workload, spare_pages, adapters=None):
    """`adapters` names the one for each request of the workload."""
    drafters = [
        RandomTrees(rng),
        *rng.sample([RightFor(rng.randrange(9)), LookupDrafter()], rng.randrange(3)),
    ]
    rng.shuffle(drafters)
    longest = max(len(prompt) + params.max_tokens for prompt, params, _, _ in workload)
    rig = Rig(
        model,
        *drafters,
        pages=pages_for(longest) + spare_pages,
        states=rng.choice([1, 3, 6, 32]) if model.program.states else None,
        sequences=rng.choice([3, 64, 64]),
        prefill_rows=rng.choice([1, 7, 33, 128]),
        prefill_rows_beside_decoding=rng.choice([3, 56]),
    )
    expected = {}
    for index in rng.sample(range(len(workload)), len(workload)):
        prompt, params, sample, answer = workload[index]
        options = {"sample": sample, "truth": answer.token_ids, "lora": adapters and adapters[index]}
        if rng.random() < 0.2:
            cancelled = rig.add(prompt, params, **options)
            rig.step(rng.randrange(6))
            rig.engine.remove(cancelled)
        expected[rig.add(prompt, params, **options)] = answer
        rig.step(rng.choice([0, 0, 1, 5]))
    rig.finish()
    for sequence, answer in expected.items():
        assert sequence.answer == answer
    return rig.seen


def check_in_random_conditions(rng, folder, weights, least_workloads=2):
    reference, seen = load(folder, weights=weights), Counter()
    for done in range(6):  # two workloads usually reach every path, but the answers decide which they do
        if done >= least_workloads and set(seen) == HARD_PATHS:
            break
        workload = random_workload(rng, reference)
        # The same runs are drawn on every machine, whichever instruction sets it has.
        for turn, spare_pages in enumerate(rng.sample([0, 2, 100], 3)):
            model = load(folder, weights=weights, isa=ISAS[turn % len(ISAS)], threads=rng.randint(1, 3))
            seen += run_in_random_conditions(rng, model, workload, spare_pages)
    assert set(seen) == HARD_PATHS


@pytest.mark.parametrize(("architecture", "weights"), CASES)
def test_nothing_changes_the_answer(tmp_path, architecture, weights):
    folder = random_model(tmp_path, **ARCHITECTURES[architecture])
    check_in_random_conditions(random.Random(f"{architecture} {weights}"), folder, weights)


@pytest.mark.parametrize("params", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("right", range(9))
def test_accepted_corrected_and_bonus_tokens_match_plain(model, params, right):
    answer = plain(model, PROMPT, params)
    sequence = Rig(model, RightFor(right, length=8)).run(PROMPT, params, truth=answer.token_ids)
    assert sequence.answer == answer
    counts = sequence.completion.speculation
    assert counts.steps == 1 + -(-59 // (right + 1))
    assert counts.steps + counts.accepted == 60
    assert counts.drafted >= counts.accepted


def test_neighbours_draw_nothing_from_a_requests_randomness(model):
    rig = Rig(model, LookupDrafter())
    others = [rig.add(PROMPT[:length], max_tokens=40, seed=5) for length in (3, 20, 45)]
    sequence = rig.run(PROMPT, SAMPLED)
    assert all(other.completion.token_ids for other in others)
    assert sequence.answer == plain(model, PROMPT, SAMPLED)


@pytest.mark.parametrize("rows", [1, 2, 31, 32, 33])
def test_prompt_logprobs_do_not_depend_on_chunking(model, rows):
    prompt, params = PROMPT * 2, SamplingParams(max_tokens=3, seed=1, prompt_logprobs=VOCABULARY)
    answer = Rig(model, prefill_rows=rows).run(prompt, params).answer
    assert [entry and entry.id for entry in answer.prompt_logprobs] == [None, *prompt[1:]]
    assert answer == plain(model, prompt, params)


def test_scoring_an_answer_gives_the_logprobs_that_generating_it_did(model):
    answer = plain(model, PROMPT, SAMPLED)
    scored = plain(model, PROMPT + answer.token_ids, max_tokens=0, prompt_logprobs=3)
    assert scored.prompt_logprobs[len(PROMPT) :] == answer.logprobs


def test_a_prompt_preempted_while_it_is_being_scored_resumes(model):
    prompt, params = PROMPT * 2, SamplingParams(max_tokens=4, seed=1, prompt_logprobs=1)
    rig = Rig(model, pages=5, prefill_rows_beside_decoding=1)
    rig.add(PROMPT[:30], max_tokens=90, ignore_eos=True)
    rig.step()
    sequence = rig.add(prompt, params, salt="other")
    while not rig.scheduler.preemptions and rig.engine.busy:
        rig.step()
    assert 0 < sequence.first_wanted_row < len(prompt) - 1
    rig.finish()
    assert sequence.answer == plain(model, prompt, params)


def test_guesses_at_the_end_of_the_context_fit_a_cache_of_that_size(folder):
    model = load(folder, context=64)
    params = SamplingParams(seed=2, ignore_eos=True)
    answer = plain(model, PROMPT, params)
    for seed in range(20):
        rig = Rig(model, RandomTrees(random.Random(seed)), pages=2)
        assert rig.run(PROMPT, params, truth=answer.token_ids).answer == answer
    assert len(PROMPT + answer.token_ids) == 64


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("config", [{}, QWEN35_EXPERTS], ids=["llama", "qwen3.5, experts"])
def test_nan_in_rejected_guesses_and_in_reused_pages_reaches_no_answer(tmp_path, config, isa):
    poison = 299
    model = load(random_model(tmp_path, poison=[poison], **config), isa=isa)
    params = SamplingParams(max_tokens=60, seed=3, ignore_eos=True, logit_bias={poison: -100})
    answer = plain(model, PROMPT, params)

    rig = Rig(model, RandomTrees(random.Random(0), decoys=[poison]), pages=8)
    spoilers = [rig.add(PROMPT[:shared] + [poison] * 70, max_tokens=5) for shared in (0, 10, 40)]
    assert rig.run(PROMPT, params, truth=answer.token_ids).answer == answer
    assert rig.seen["non-first branch accepted"]
    assert rig.seen["partial page copied"] or model.program.states  # no state was saved where they part
    for spoiler in spoilers:
        with pytest.raises(GenerationError, match="NaN"):
            _ = spoiler.completion
