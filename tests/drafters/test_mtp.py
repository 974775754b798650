"""Trained heads in the whole engine. Random ones are seldom accepted, so they cannot show the wiring."""

import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from longstride import LLM, SamplingParams
from longstride._native import PANEL
from longstride.cache import PAGE_SLOTS, PageTable
from longstride.loading.load import make_engine
from longstride.loading.options import EngineOptions
from longstride.speculation.costs import StepCosts
from longstride.speculation.drafters.grammar import GrammarDrafter
from longstride.speculation.drafters.lookup import LookupDrafter
from tests.server.harness import COMPLETIONS, FIXED_COSTS, Server, body_for, patched, text_of
from tests.support.drafters import RandomTrees, RightFor
from tests.support.drafting import Watcher
from tests.support.engine import Rig, load, plain
from tests.support.mtp import WatchedMtp, assert_as_if_fresh, draft_chains, score_everything
from tests.support.trained_heads import DEPTH, FAMILIES, LETTERS, counting, one_thread, trained

GREEDY = SamplingParams(temperature=0, max_tokens=40, seed=0, logprobs=2)
RAGGED = [counting(b"ae", 2), counting(b"kk", 9), counting(b"cb", PAGE_SLOTS - 1), counting(b"ha", 45)]


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    pair = trained(request.param)
    folder, options = pair.save(tmp_path_factory.mktemp("trained"))
    return SimpleNamespace(pair=pair, folder=folder, options=options | {"drafters": "mtp"})


@pytest.fixture(scope="module")
def model(saved):
    return load(saved.folder, **saved.options)


@pytest.fixture(scope="module")
def headless(saved):
    model = load(saved.folder, drafters="none")
    assert model.head is None
    return model


@pytest.fixture(autouse=True)
def _no_drafter_fails(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.name == "longstride"]


def test_the_model_counts_and_the_head_needs_its_state(saved):
    tokens = torch.tensor([counting((first, second), 12) for first in LETTERS for second in LETTERS])
    with one_thread():
        own, first_draft = saved.pair.unrolled(tokens, 1)
    assert (own[:, 2:-1].argmax(2) == tokens[:, 3:]).float().mean() > 0.95
    assert (first_draft[:, 2:-1].argmax(2) == tokens[:, 4:]).float().mean() > 0.95
    assert len(set(map(tuple, tokens[:, -2:].tolist()))) == len(LETTERS) ** 2  # any letter follows any other


def torch_loop(pair, prompt, count):
    """Greedy drafting with no cache: the text, and the drafts made at each length of it."""

    def picks(tokens):
        return pair.target(torch.tensor([tokens]), use_cache=False).logits[0].argmax(1).tolist()

    text, drafts, end = [*prompt, picks(prompt)[-1]], {}, len(prompt) + count
    while (length := len(text)) < end:
        head, path = pair.drafting(text), ()
        while len(path) < min(DEPTH, end - length - 1):
            path += (head(length, path).argmax().item(),)
        if path:
            drafts[length] = path
        for pick, guess in zip(picks([*text, *path])[length - 1 :], (*path, None), strict=True):
            text.append(pick)
            if pick != guess:
                break
    return text, drafts


@pytest.mark.parametrize("prompts", [RAGGED[1:2], RAGGED], ids=["alone", "ragged"])
@one_thread()
def test_it_drafts_what_a_torch_loop_does(saved, monkeypatch, prompts):
    draft_chains(monkeypatch)
    model, watcher = load(saved.folder, weights="bf16", **saved.options), Watcher()
    head = WatchedMtp(model)
    rig = Rig(model, head, watcher, draft_nodes=DEPTH)
    sequences = [rig.add(prompt, replace(GREEDY, max_tokens=18)) for prompt in prompts]
    rig.finish()
    for prompt, sequence in zip(prompts, sequences, strict=True):
        assert sequence.accepted > 0.8 * sequence.drafted > 0
        drafts = {len(prompt) + s.emitted: s.paths()[-1] for s in watcher.seen if s.subject is sequence}
        assert (sequence.tokens, drafts) == torch_loop(saved.pair, prompt, 18)
        oracle = saved.pair.drafting(sequence.tokens)
        for row in head.of(sequence)[-DEPTH - 1 :]:
            np.testing.assert_allclose(row.logits, oracle(row.length, row.path), rtol=0, atol=0.05)


def test_llm_accepts_most_guesses_alone_and_in_a_batch(saved, monkeypatch):
    monkeypatch.setattr(StepCosts, "measure", lambda program: StepCosts({1: 1e6, 16: 2e6}))
    monkeypatch.setattr(StepCosts, "record", lambda *arguments: None)  # so timing picks no guess
    with LLM(saved.folder, drafters="none", threads=1) as llm:
        expected = llm.complete(RAGGED, GREEDY)
    with LLM(saved.folder, max_draft=DEPTH, threads=2, **saved.options) as llm:
        results = llm.complete(RAGGED[0], GREEDY) + llm.complete(RAGGED, GREEDY)
    for result, truth in zip(results, expected[:1] + expected, strict=True):
        assert (result.token_ids, result.logprobs) == (truth.token_ids, truth.logprobs)
        assert result.speculation.accepted > 0.8 * result.speculation.drafted
        assert result.speculation.steps < GREEDY.max_tokens / 2


@pytest.mark.parametrize("saved", ["gemma4"], indirect=True)
def test_a_server_drafts_with_the_assistant(saved, headless):
    prompt = bytes(RAGGED[3]).decode()
    flags = "--draft", saved.options["draft"], "--drafters", "mtp", "--max-draft", str(DEPTH)
    with Server(saved.folder, *flags, command=patched(FIXED_COSTS)) as server:
        replies = [
            server.post(COMPLETIONS, body_for(COMPLETIONS, prompt, 40, temperature=0)) for _ in range(2)
        ]
        metrics = server.wait_idle()
    assert [text_of(COMPLETIONS, reply) for reply in replies] == [plain(headless, prompt, GREEDY).text] * 2
    assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == len(prompt) - 1
    assert metrics["accepted_tokens_total:mtp"] > max(40, 0.8 * metrics["drafted_tokens_total:mtp"])


def test_each_sequence_accepts_its_own_number(model, headless):
    requests = [(RAGGED[1], replace(GREEDY, temperature=n / 2, seed=n, ignore_eos=True)) for n in range(9)]
    rig = Rig(model, WatchedMtp(model), draft_nodes=6)
    sequences = [rig.add(*request) for request in requests]
    rig.finish()
    assert [sequence.answer for sequence in sequences] == [plain(headless, *request) for request in requests]
    emitted = ([len(piece.token_ids) for piece in sequence.events] for sequence in sequences)
    assert max(len(set(counts)) for counts in zip(*emitted, strict=False)) >= 3


def random_request(rng):
    """Prompts run on into one another's answers, so that they share pages in every way."""
    prompt = counting(rng.choice([b"ae", b"ae", b"cb"]), rng.choice([1, 2, 20, 31, 32, 33, 60, 64, 90]))
    settings = rng.choice(
        [
            {"temperature": 0},
            {"temperature": 0, "logprobs": 3},
            {"temperature": 0, "stop": "kd"},
            {"temperature": 0, "regex": "[a-h]{9}-[0-9]{3}-[a-k]+"},
            {"temperature": 2, "top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 1},
            {"temperature": 1.5, "prompt_logprobs": 1},
        ]
    )
    return prompt, SamplingParams(
        max_tokens=rng.choice([1, 2, 9, 40, 90, 100]), seed=rng.randrange(99), **settings
    )


def test_nothing_changes_an_answer_or_the_heads_logits(model, headless):
    seen, accepted = Counter(), Counter()
    for seed in range(6):
        rng = random.Random(seed)
        requests = [random_request(rng) for _ in range(10)]
        answers = [plain(headless, *request) for request in requests]
        others = [RandomTrees(rng, LETTERS), GrammarDrafter()] if seed % 2 else []
        head = WatchedMtp(model)
        limits = {"prefill_rows": rng.choice([7, 32, 128]), "draft_nodes": rng.choice([2, 5, 32])}
        rig = Rig(model, *others, head, pages=6 if seed < 4 else 32, **limits)
        sequences = []
        for request, answer in zip(requests, answers, strict=True):
            sequences.append(rig.add(*request, truth=answer.token_ids))
            rig.step(rng.randrange(4))
            if rng.random() < 0.15 and rig.scheduler.running:
                rig.engine.remove(leaving := rng.choice(rig.scheduler.running))
                sequences[sequences.index(leaving)] = None
                seen["request cancelled"] += 1
        rig.finish()
        for sequence, answer in zip(sequences, answers, strict=True):
            assert sequence is None or sequence.answer == answer, seed
        assert_as_if_fresh(model, [row for row in head.scored if not row.path] + rng.sample(head.scored, 20))
        seen, accepted = seen + rig.seen, accepted + rig.speculator.accepted
    hard = "request preempted", "request cancelled", "page evicted", "full page shared", "partial page copied"
    assert set(seen) >= {*hard, "guess rejected", "page crossed by a path", "non-first branch accepted"}
    assert min(accepted["mtp"], accepted["random trees"]) > 50


def test_a_page_swapped_for_a_prompts_leaves_the_head_its_state(model):
    head = WatchedMtp(model)
    rig = Rig(model, head)
    rig.run(counting(b"ae", 3 * PAGE_SLOTS), max_tokens=1)
    rig.run(counting(b"ae", PAGE_SLOTS), GREEDY)
    assert head.scored[0].length == PAGE_SLOTS + 1
    assert_as_if_fresh(model, head.scored)


def test_resuming_from_a_prompts_pages_leaves_the_head_its_state(model):
    head = WatchedMtp(model)
    rig = Rig(model, head, draft_nodes=DEPTH)
    rig.run(counting(b"ae", 3 * PAGE_SLOTS), max_tokens=1)
    sequence = rig.add(counting(b"ae", 5), GREEDY)
    rig.step(3)
    rig.scheduler._preempt(rig.scheduler.running[-1])
    rig.finish()
    assert sequence.accepted > 20
    assert_as_if_fresh(model, head.scored)


def test_a_prefill_that_ends_one_token_short_leaves_the_head_its_state(model):
    head = WatchedMtp(model)
    rig = Rig(model, head, draft_nodes=1, prefill_rows=2)
    sequence = rig.add(counting(b"ae", 6), GREEDY)
    rig.step(3)
    rig.scheduler._preempt(rig.scheduler.running[-1])
    sequence.table = PageTable("as if its pages had been evicted")
    assert len(sequence.tokens) % 2 == 1
    rig.finish()
    assert_as_if_fresh(model, head.scored)


def test_the_head_s_layers_come_back_from_the_disk_cache(saved, tmp_path):
    def run(**options):
        model = load(saved.folder, disk_cache=tmp_path, **options)
        head = model.head and WatchedMtp(model)
        rig, engine = (
            Rig(model, *filter(None, [head])),
            make_engine(model, EngineOptions(drafters="none", disk_cache=tmp_path)),
        )
        engine.speculator, rig.engine = rig.engine.speculator, engine
        sequence = rig.run(counting(b"ae", 70), GREEDY)
        engine.close()
        if head:
            assert sequence.accepted > 20
            assert_as_if_fresh(model, head.scored[:10])
        return sequence.cached_tokens

    assert run(drafters="none") == run(**saved.options) == 0  # pages without the head's layers are no use
    assert run(**saved.options) >= 64


def test_it_drafts_to_the_end_of_a_pool_that_the_sequence_fills(model, headless):
    params = replace(GREEDY, max_tokens=2 * PAGE_SLOTS - len(RAGGED[1]))
    head = WatchedMtp(model)
    sequence = Rig(model, head, pages=2).run(RAGGED[1], params)
    assert sequence.answer == plain(headless, RAGGED[1], params)
    assert sequence.steps < params.max_tokens / 2
    assert_as_if_fresh(model, head.scored)


class LookupOnce(LookupDrafter):
    done = False

    def propose(self, drafts, floor):
        if not self.done:
            super().propose(drafts, floor)
        self.done = True


def test_the_head_is_right_straight_after_a_long_copy(model, headless):
    prompt, params = counting(b"ae", 50), replace(GREEDY, max_tokens=45)  # it repeats every 22
    head = WatchedMtp(model)
    sequence = Rig(model, LookupOnce(), head, draft_nodes=20).run(prompt, params)
    assert sequence.answer == plain(headless, prompt, params)
    guessers = [[source.drafter for source in piece.sources] for piece in sequence.events]
    assert guessers[1].count("lookup") > 15
    assert guessers[2][:DEPTH] == ["mtp"] * DEPTH
    assert_as_if_fresh(model, head.scored)


def test_it_scores_no_deeper_than_guesses_are_checked(model):
    head = WatchedMtp(model)
    Rig(model, head, draft_nodes=2).run(RAGGED[1], GREEDY)
    assert max(len(row.path) for row in head.scored) == 1


def test_it_guesses_only_what_a_grammar_allows(model, headless):
    params, watcher = replace(GREEDY, regex="[a-h]{40}"), Watcher()
    sequence = Rig(model, WatchedMtp(model), watcher).run(RAGGED[0], params)
    assert sequence.answer == plain(headless, RAGGED[0], params)
    assert sequence.accepted > 10
    assert {token for seen in watcher.seen for token in seen.tree.tokens} <= set(b"abcdefgh")


@pytest.mark.parametrize("saved", ["qwen3.5"], indirect=True)
def test_a_shortlist_may_hold_no_legal_token(saved, headless, monkeypatch):
    monkeypatch.setattr(
        "longstride.speculation.drafters.shortlist._MAX_REGIONS", 0
    )  # one would hold this vocabulary
    monkeypatch.setattr("longstride.models.qwen3_5_mtp.COMMON_TOKENS", PANEL)
    score_everything(monkeypatch)
    model, params = load(saved.folder, **saved.options), replace(GREEDY, regex="[a-k]{3}[0-9][a-k]{30}")
    head = WatchedMtp(model)
    sequence = Rig(model, head).run(RAGGED[1], params)
    assert sequence.answer == plain(headless, RAGGED[1], params)
    stuck = [row for row in head.scored if row.length + len(row.path) == len(RAGGED[1]) + 3]
    assert stuck
    assert all(np.isneginf(row.logits[list(b"0123456789")]).all() for row in stuck)
    assert sequence.accepted > 10


def test_with_no_legal_favourite_it_leaves_others_odds_alone(model, headless):
    params = replace(GREEDY, regex="[a-k][<>][a-k]+", max_tokens=3)
    head, watcher = WatchedMtp(model), Watcher()
    truth = plain(headless, RAGGED[1], params).token_ids
    Rig(model, RightFor(1, length=1), head, watcher).run(RAGGED[1], params, truth=truth)
    assert not set(head.scored[0].logits.argsort()[-10:]) & set(b"<>")
    assert watcher.seen[0].tree.likelihoods == [0.5]
