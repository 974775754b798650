"""Each multi-token-prediction head against transformers in float32, on tiny random checkpoints."""

import random

import numpy as np
import pytest

from longstride import SamplingParams
from longstride._native import PANEL
from longstride.cache import PAGE_SLOTS
from longstride.speculation.drafters.prediction import PredictionDrafter
from longstride.speculation.drafters.shortlist import Shortlist
from tests.support import families
from tests.support.drafters import RandomTrees
from tests.support.engine import Rig, load, plain
from tests.support.families import VOCABULARY
from tests.support.heads import CLUSTERS, GemmaPair, QwenPair, cache_in_16_bits
from tests.support.mtp import WatchedMtp, score_everything
from tests.support.trained_heads import one_thread

# Every expert is chosen, or sooner or later the cache's rounding would settle a near tie the other way.
QWEN_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3}
GEMMA_EXPERTS = {"num_experts": 2, "top_k_experts": 2}
UNTIED = {"tie_word_embeddings": False}
PAIRS = {
    "qwen": lambda: QwenPair(families.make("qwen3.5")),
    "qwen, untied": lambda: QwenPair(families.make("qwen3.5", **UNTIED)),
    "qwen, experts fused": lambda: QwenPair(families.make("qwen3.5, experts", **QWEN_EXPERTS)),
    "qwen, experts apart": lambda: QwenPair(
        families.make("qwen3.5, experts", **QWEN_EXPERTS), experts_apart=True
    ),
    "gemma": lambda: GemmaPair(families.make("gemma4")),
    "gemma, shared keys, centroids": lambda: GemmaPair(families.make("gemma4, as E2B"), **CLUSTERS),
    "gemma, keys as values, untied": lambda: GemmaPair(
        families.make("gemma4, experts", **GEMMA_EXPERTS), **UNTIED
    ),
    "gemma, unified, untied centroids": lambda: GemmaPair(
        families.make("gemma4, unified"), **CLUSTERS | UNTIED
    ),
}
COMMON = 2 * PANEL


def params(count):
    return SamplingParams(max_tokens=count, seed=0, ignore_eos=True)


@pytest.mark.parametrize("name", PAIRS)
@one_thread()
def test_logits_match_transformers(name, tmp_path, monkeypatch, caplog):
    score_everything(monkeypatch)
    cache_in_16_bits(monkeypatch)
    pair, rng = PAIRS[name](), random.Random(0)
    folder, options = pair.save(tmp_path)
    model = load(folder, weights="bf16", **options)
    long = rng.choices(range(VOCABULARY), k=PAGE_SLOTS + 25)
    prompts = [long, long[:1], [*long, 5, 6, 7]]
    truths = [plain(model, prompt, params(14)).token_ids for prompt in prompts]

    head = WatchedMtp(model)
    rig = Rig(model, RandomTrees(rng), head, prefill_rows=13)
    sequences = [rig.add(prompts[i], params(14), truth=truths[i]) for i in (0, 1)]
    rig.finish()
    sequences.append(rig.run(prompts[2], params(14), truth=truths[2]))
    assert [sequence.answer.token_ids for sequence in sequences] == truths
    assert sequences[2].cached_tokens > PAGE_SLOTS
    assert rig.speculator.accepted["random trees"] > 5
    assert rig.seen["non-first branch accepted"]
    assert not caplog.records

    depths, errors = set(), []
    for sequence in sequences:
        oracle, rows = pair.drafting(sequence.tokens), head.of(sequence)
        for row in [row for row in rows if not row.path] + rng.sample(rows, 10):
            if (expected := oracle(row.length, row.path)) is not None:
                scored = np.isfinite(row.logits)
                assert np.array_equal(scored, expected.isfinite())
                errors.append(abs(row.logits[scored] - expected.numpy()[scored]).max())
                depths.add(len(row.path))
    assert depths >= {0, 1, 2}
    # Logits spread over 8 or more. Where one cached value rounds the other way, random layers magnify it.
    assert np.median(errors) < 0.01
    assert max(errors) < 0.1


@pytest.fixture(scope="module")
def qwen_folder(tmp_path_factory):
    return PAIRS["qwen"]().save(tmp_path_factory.mktemp("qwen"))[0]


def shortlisting(folder, monkeypatch, **options):
    monkeypatch.setattr(
        "longstride.speculation.drafters.shortlist._MAX_REGIONS", 0
    )  # one would hold this vocabulary
    with monkeypatch.context() as patch:
        patch.setattr("longstride.models.qwen3_5_mtp.COMMON_TOKENS", COMMON)
        return load(folder, **options)


def first_steps(model, prompts):
    """The head's first logits for each sequence of a batch. Answers keep to the common tokens."""
    head = WatchedMtp(model)
    rig = Rig(model, head)
    only_common = dict.fromkeys(range(COMMON, VOCABULARY), -100)
    sequences = [rig.add(prompt, max_tokens=3, logit_bias=only_common) for prompt in prompts]
    rig.finish()
    return [head.of(sequence)[0].logits for sequence in sequences]


@pytest.mark.parametrize(("weights", "threads"), [("q8", 1), ("bf16", 2)])
def test_a_shortlist_scores_the_common_tokens_and_its_own_sequences(
    qwen_folder, monkeypatch, weights, threads
):
    prompts = [[1, 70, 200], [2, 3], [VOCABULARY - 1, 130, 4, 131]] * 20  # more than a block of rows
    whole = first_steps(load(qwen_folder, weights=weights), prompts)
    listed = first_steps(shortlisting(qwen_folder, monkeypatch, weights=weights, threads=threads), prompts)
    for prompt, full, part in zip(prompts, whole, listed, strict=True):
        scored = np.isin(np.arange(VOCABULARY) // PANEL, [0, 1, *(token // PANEL for token in prompt)])
        assert np.isfinite(full).all()
        assert part.tobytes() == np.where(scored, full, -np.inf).tobytes()


def test_a_shortlist_takes_in_the_guesses_whose_odds_the_head_revises(qwen_folder, monkeypatch):
    model = shortlisting(qwen_folder, monkeypatch)
    head = WatchedMtp(model)
    Rig(model, PredictionDrafter(), head).run([1, 2], max_tokens=3, logit_bias={33: 100}, prediction="!z")
    assert np.isfinite(head.scored[0].logits[ord("z")])


def test_a_region_that_the_context_draws_on_is_listed_whole():
    shortlist, tokens = Shortlist(COMMON, 8200), [5000, 5000, 5000, 8192, 8193]
    assert set(shortlist.after(tokens)) == {5000 // PANEL, 8192 // PANEL}
    assert set(shortlist.after([*tokens, 6000, 7000, 8199])) == set(range(4096 // PANEL, 8192 // PANEL + 1))


def test_a_full_shortlist_forgets_what_it_saw_longest_ago(monkeypatch):
    monkeypatch.setattr("longstride.speculation.drafters.shortlist._MAX_PANELS", 2)
    monkeypatch.setattr("longstride.speculation.drafters.shortlist._MAX_REGIONS", 0)
    shortlist, tokens = Shortlist(COMMON, 9 * PANEL), [COMMON - 1, COMMON, 5 * PANEL]
    assert shortlist.after(tokens) == [2, 5]
    assert shortlist.after([*tokens, COMMON + 1, 7 * PANEL]) == [2, 7]
