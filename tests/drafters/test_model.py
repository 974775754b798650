"""The draft model's guesses. A model that drafts for itself must always be right."""

import random
import re
from dataclasses import replace

import pytest

from longstride import SamplingParams
from longstride.speculation.drafters.prediction import PredictionDrafter
from longstride.speculation.tree import ROOT
from tests.support.drafters import RandomTrees
from tests.support.drafting import Watcher, model_drafter
from tests.support.engine import Rig, load, plain
from tests.support.models import random_model, scripted_model

PROMPT = random.Random(0).choices(range(256), k=45)
GREEDY = SamplingParams(max_tokens=70, temperature=0, ignore_eos=True, seed=0)
# The draft model puts the noise on its ten best tokens only.
SAMPLED = SamplingParams(max_tokens=70, temperature=0.9, top_k=10, ignore_eos=True, seed=7)
BOTH = pytest.mark.parametrize("params", [GREEDY, SAMPLED], ids=["greedy", "sampled"])


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load(tiny_folder, draft=tiny_folder)


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """Sure of each token's successor below 100, and torn from there on."""
    table = {token: token + 1 for token in range(99)} | {99: 0, 200: {201: 0.6, 202: 0.3, 203: 0.1}}
    table |= dict.fromkeys((201, 202, 203), 200)
    table |= {token: dict.fromkeys(range(100, 110), 0.1) for token in range(100, 110)}
    folder = scripted_model(tmp_path_factory.mktemp("counting"), table)
    return load(folder, draft=folder)


@pytest.fixture(autouse=True)
def no_drafter_fails(caplog):
    yield
    assert not caplog.get_records("call")


def first_guesses_on_the_true_path(seen):
    """Pairs of a guess and the token that came."""
    node, pairs = ROOT, []
    for token in seen.subject.completion.token_ids[seen.emitted :]:
        if not (children := seen.tree.children.get(node)):
            break
        pairs.append((next(iter(children)), token))
        if (node := children.get(token)) is None:
            break
    return pairs


def record_roots(sequence):
    """By the answer's length: the bytes of the draft model's logits after its last token."""
    roots, contenders = {}, sequence.sampler.contenders

    def recording(logits, row, position, count):
        if position == len(sequence.tokens):
            roots[position - sequence.prompt_length] = logits.array()[row].tobytes()
        return contenders(logits, row, position, count)

    sequence.sampler.contenders = recording
    return roots


@BOTH
def test_its_first_guess_is_always_right(model, params):
    watcher = Watcher()
    rig = Rig(model, model_drafter(model)[0], watcher)
    for _ in range(2):  # the second round finds its prompts in the cache
        for sample, length in enumerate((1, 15, 16, 31, 32, 33, 45)):
            rig.add(PROMPT[:length], params, sample=sample)
            rig.step(2)
        rig.finish()
    depths = []
    for seen in watcher.seen:
        pairs = first_guesses_on_the_true_path(seen)
        assert [guess for guess, _ in pairs] == [token for _, token in pairs]
        depths.append(len(pairs))
    assert min(depths) >= 1 and max(depths) >= 4


@BOTH
@pytest.mark.parametrize(("pages", "draft_pages"), [(None, None), (6, None), (None, 7), (6, 6)])
def test_its_logits_are_the_models_own_whatever_its_cache_went_through(model, params, pages, draft_pages):
    prompts = [PROMPT[:length] for length in (3, 20, 32, 45, 45)]
    answers = [plain(model, prompt, params) for prompt in prompts]
    drafter, _ = model_drafter(model, pages=draft_pages)
    rig = Rig(model, RandomTrees(random.Random(0)), drafter, pages=pages)
    sequences = [rig.add(p, params, truth=a.token_ids) for p, a in zip(prompts, answers, strict=True)]
    roots = [record_roots(sequence) for sequence in sequences]
    rig.finish()
    for sequence, answer, found in zip(sequences, answers, roots, strict=True):
        assert sequence.answer == answer
        assert found == {length: answer.logits[length] for length in found}
    assert sum(map(len, roots)) > 20
    assert rig.seen["non-first branch accepted"]
    assert bool(rig.seen["request preempted"]) == bool(pages)


def test_one_pass_serves_all_sequences(counting):
    counts = []
    for starts in ([0], [0, 20, 40, 60]):
        drafter, program = model_drafter(counting)
        rig = Rig(counting, drafter)
        for start in starts:
            rig.add([start], max_tokens=10, temperature=0)
        rig.finish()
        assert {len(spans) for spans in program.passes} == {len(starts)}
        counts.append(len(program.passes))
    assert counts[0] == counts[1]


def test_tokens_that_came_true_are_not_read_again(counting):
    drafter, program = model_drafter(counting)
    sequence = Rig(counting, drafter).run([0], max_tokens=90, temperature=0)
    read = [token for spans in program.passes for token in spans[0]]
    assert sequence.steps > 2
    assert read == list(range(len(read)))


def test_runners_up_are_offered_as_siblings(counting):
    watcher = Watcher()
    Rig(counting, model_drafter(counting)[0], watcher).run([201], max_tokens=3, temperature=0)
    (seen,) = watcher.seen
    assert seen.paths() == [(201,), (202,), (203,)]
    assert seen.tree.likelihoods[0] > seen.tree.likelihoods[1] > seen.tree.likelihoods[2]


@pytest.mark.parametrize(("start", "passes"), [(0, 8), (100, 2)], ids=["sure", "unsure"])
def test_it_goes_on_only_while_it_is_sure(counting, start, passes):
    drafter, program = model_drafter(counting)
    rig = Rig(counting, drafter)
    rig.add([start], max_tokens=10, temperature=0)
    rig.step(2)
    assert len(program.passes) == passes


def test_a_prediction_and_the_model_share_one_tree(counting):
    watcher = Watcher()
    rig = Rig(counting, PredictionDrafter(), model_drafter(counting)[0], watcher)
    rig.run("@", max_tokens=6, temperature=0, prediction="ABxy")
    (seen,) = watcher.seen
    chances = dict(zip(seen.paths(), seen.tree.chances(), strict=True))
    assert chances[tuple(b"Bx")] < 0.05 < 0.8 < chances[tuple(b"BCDE")]


@pytest.mark.parametrize("temperature", [0, 1])
def test_under_a_grammar_it_guesses_only_legal_tokens(model, temperature):
    watcher, pattern = Watcher(), "[ -~]{5}key=[ -~]{20}"
    rig = Rig(model, model_drafter(model)[0], watcher)
    params = SamplingParams(regex=pattern, temperature=temperature, seed=1, max_tokens=29)
    answer = bytes(rig.run(PROMPT, params).completion.token_ids)
    texts = [answer[: seen.emitted] + bytes(path) for seen in watcher.seen for path in seen.paths()]
    assert len(texts) > 20 and rig.speculator.accepted["model"] > 10
    for text in texts:
        assert re.fullmatch(pattern.encode(), text + answer[len(text) :])


def test_nothing_runs_before_the_first_token(model):
    drafter, program = model_drafter(model)
    rig = Rig(model, drafter, prefill_rows=11)  # the last chunk is one row, as in decoding
    sequence = rig.add(PROMPT, GREEDY)
    while not sequence.events:
        rig.step()
    assert program.passes == []
    rig.step()
    assert program.rows > len(PROMPT)


def test_reading_waits_for_other_requests_first_tokens(model):
    drafter, program = model_drafter(model)
    rig = Rig(model, drafter, prefill_rows_beside_decoding=8)
    rig.add(PROMPT, GREEDY)
    rig.step()
    later = rig.add(PROMPT[::-1], GREEDY)
    while not later.events:
        rig.step()
    assert program.passes == []
    rig.step()
    assert program.rows > 2 * len(PROMPT)


@pytest.mark.parametrize(("salt", "read"), [("a", 1), ("b", 46)])
def test_a_prompt_is_read_once_for_each_salt(model, salt, read):
    drafter, program = model_drafter(model)
    rig, params = Rig(model, drafter), replace(GREEDY, max_tokens=3)
    rig.run(PROMPT, params, salt="a")
    program.passes.clear()
    rig.run(PROMPT, params, salt=salt)
    assert program.rows == read


@pytest.mark.parametrize(("context", "pages"), [(64, None), (512, 3)], ids=["context", "pages"])
def test_a_request_outgrows_it_and_leaves_its_pages_to_others(tiny_folder, tmp_path, context, pages):
    model = load(tiny_folder, draft=random_model(tmp_path, max_position_embeddings=context))
    answer, watcher = plain(model, PROMPT, GREEDY), Watcher()
    drafter, _ = model_drafter(model, pages=pages)
    rig = Rig(model, drafter, watcher)
    sequence = rig.add(PROMPT, GREEDY)
    while len(sequence.tokens) < 100:
        rig.step()
    assert drafter.pool.free + drafter.pool.cached == drafter.pool.size
    later = rig.run([1, 2, 3], GREEDY)
    assert sequence.answer == answer
    assert 0 < max(watcher.guessed_at(sequence)) <= 64 - len(PROMPT)
    assert watcher.guessed_at(later)[0] == 1


def test_a_paused_request_leaves_its_pages_to_others(model):
    answer, watcher = plain(model, PROMPT, GREEDY), Watcher()
    rig = Rig(model, model_drafter(model, pages=3)[0], watcher)
    paused = rig.add(PROMPT, GREEDY)
    rig.step(2)
    rig.scheduler.remove(paused)
    other = rig.add([1, 2, 3], replace(GREEDY, max_tokens=20))
    while rig.engine.busy:
        rig.step()
    rig.engine.add(paused)
    rig.finish()
    assert watcher.guessed_at(other)[0] == 1
    assert len(watcher.guessed_at(paused)) > 1
    assert paused.answer == answer
