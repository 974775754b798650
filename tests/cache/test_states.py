"""What a request finds of the recurrent states of those before it, and what happens when they run out."""

import random

import pytest

from longstride import SamplingParams
from tests.support.drafters import RandomTrees, RightFor
from tests.support.engine import Rig, load, plain
from tests.support.hybrids import QWEN35
from tests.support.models import random_model
from tests.support.tokens import EOS

PROMPT = random.Random(0).choices(range(256), k=100)
CHAT = [*PROMPT[:29], EOS, *PROMPT[29:48], EOS, *PROMPT[48:67], EOS, 1, 2, 3]  # messages end at 30, 50 and 70
PARAMS = SamplingParams(max_tokens=20, seed=1, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("recurrent"), **QWEN35)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


@pytest.fixture(scope="module")
def reference(folder):
    return load(folder)


@pytest.fixture(scope="module")
def cached(reference):
    def run(rig, prompt, params=PARAMS, **arguments):
        sequence = rig.run(prompt, params, **arguments)
        assert sequence.answer == plain(reference, prompt, params, **arguments)
        return sequence.completion.cached_tokens

    return run


@pytest.mark.parametrize("rows", [1, 7, 128])
@pytest.mark.parametrize(("length", "found"), [(1, 0), (16, 0), (17, 16), (32, 31), (33, 32), (100, 99)])
def test_a_repeated_prompt_is_found_if_that_saves_enough(model, cached, rows, length, found):
    rig = Rig(model, prefill_rows=rows)
    assert [cached(rig, PROMPT[:length]) for _ in range(3)] == [0, found, found]


@pytest.mark.parametrize("rows", [1, 30, 128])
@pytest.mark.parametrize(("shared", "found"), [(29, 0), (30, 30), (69, 30), (70, 70), (73, 70)])
def test_a_hit_reaches_the_end_of_the_first_or_the_last_message(model, cached, rows, shared, found):
    rig = Rig(model, prefill_rows=rows)
    cached(rig, CHAT)
    assert cached(rig, [*CHAT[:shared], 299, 298]) == found


def test_a_point_where_two_prompts_parted_serves_a_third(model, cached):
    rig = Rig(model)
    assert [cached(rig, [*PROMPT[:41], *[token] * 20]) for token in (1, 2, 3)] == [0, 0, 41]


def test_the_next_turn_finds_an_answer_that_ended_among_guesses(model, reference, cached):
    rig = Rig(model, RightFor(8))
    truth = plain(reference, PROMPT, PARAMS).token_ids
    first = rig.run(PROMPT, max_tokens=20, seed=1, stop_token_ids=[truth[4]], truth=truth)
    assert 0 < first.accepted < 4 < first.drafted
    assert cached(rig, [*first.tokens, 5, 6]) == len(first.tokens) - 1


def test_salts_share_no_state(model, cached):
    rig = Rig(model)
    salts = [None, "", "alice", "bob"]
    assert [cached(rig, CHAT, salt=salt) for salt in salts] == [0] * 4
    assert [cached(rig, CHAT, salt=salt) for salt in salts] == [70] * 4


def test_pages_under_one_salt_do_not_unlock_a_state_under_another(model, cached):
    rig = Rig(model)
    cached(rig, PROMPT[:41], salt="alice")
    cached(rig, PROMPT, salt="bob")
    assert cached(rig, PROMPT[:41], salt="bob") == 0


def test_a_state_is_of_no_use_once_its_pages_are_gone(model, cached):
    rig = Rig(model, pages=4)
    for prompt in (CHAT, PROMPT[:0:-1]):
        cached(rig, prompt)
    assert cached(rig, CHAT) == 0


def test_the_least_recently_used_state_goes_first(model, cached):
    rig, nothing = Rig(model, states=4), SamplingParams(max_tokens=0, seed=0)  # each leaves one state
    prompts = [[token] * 10 for token in range(5)]
    for prompt in (*prompts[:4], prompts[0], prompts[4]):
        cached(rig, prompt, nothing)
    assert [cached(rig, [*prompts[index], 9], nothing) for index in (0, 2)] == [10, 0]


def test_one_state_serves_a_conversation(model, cached):
    rig = Rig(model, states=1)
    history = rig.run(CHAT, PARAMS).tokens
    assert cached(rig, [*history, 5]) == len(history) - 1
    assert cached(rig, CHAT) == 0


@pytest.mark.parametrize("states", [1, 2, 3])
def test_requests_queue_for_a_state(model, reference, states):
    rig, most = Rig(model, states=states), 0
    prompts = [CHAT[start:] for start in range(5)]
    sequences = [rig.add(prompt, PARAMS) for prompt in prompts]
    for _ in range(10):
        rig.step()
        most = max(most, len(rig.scheduler.running))
    rig.finish()
    assert (most, rig.scheduler.preemptions) == (states, 0)
    assert [each.answer for each in sequences] == [plain(reference, prompt, PARAMS) for prompt in prompts]


@pytest.mark.parametrize(("prompt", "found"), [(PROMPT, 99), (CHAT, 70)], ids=["text", "chat"])
def test_the_samples_of_one_prompt_compute_it_once(model, reference, prompt, found):
    rig = Rig(model)
    samples = [rig.add(prompt, PARAMS, sample=sample) for sample in range(5)]
    rig.finish()
    assert [sample.completion.cached_tokens for sample in samples] == [0] + [found] * 4
    for index, sample in enumerate(samples):
        assert sample.answer == plain(reference, prompt, PARAMS, sample=index)


def test_a_request_for_prompt_logprobs_takes_no_state_but_leaves_one(model, cached):
    rig, scored = Rig(model), SamplingParams(max_tokens=2, seed=0, prompt_logprobs=1)
    assert [cached(rig, PROMPT, scored) for _ in range(2)] == [0, 0]
    assert cached(rig, PROMPT) == 99


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_a_cancelled_request_leaves_what_it_had_read(model, cached, steps):
    rig = Rig(model, prefill_rows=23)
    sequence = rig.add(PROMPT, PARAMS)
    rig.step(steps)
    rig.engine.remove(sequence)
    assert cached(rig, PROMPT) == 23 * steps


@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("states", [1, 8])
def test_a_paused_request_resumes_from_its_state_unless_that_was_taken(model, reference, states, steps):
    answer = plain(reference, CHAT, PARAMS)
    rig = Rig(model, RightFor(2), states=states, prefill_rows=40)
    paused = rig.add(CHAT, PARAMS, truth=answer.token_ids)
    rig.step(steps)
    reached = paused.cursor
    rig.scheduler.remove(paused)
    rig.add([1, 2, 3], max_tokens=1)
    rig.step()
    rig.engine.add(paused)
    rig.scheduler.schedule()
    assert paused.cursor == (reached if states > 1 else 0)
    rig.finish()
    assert paused.answer == answer


@pytest.mark.parametrize("done", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(
    ("method", "steps"), [("run", 0), ("run", 1), ("run", 2), ("run", 7), ("keep_path", 7)]
)
def test_a_step_that_raises_leaves_no_wrong_state(model, reference, cached, monkeypatch, method, steps, done):
    rig, real = Rig(model, RightFor(2), prefill_rows=50), getattr(model.program, method)
    prompts = [CHAT, CHAT[1:]]
    sequences = [rig.add(p, PARAMS, truth=plain(reference, p, PARAMS).token_ids) for p in prompts]
    rig.step(steps)

    def failing(*arguments):
        if done:
            real(*arguments)
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(model.program, method, failing)
        with pytest.raises(MemoryError):
            rig.step()
    histories = [(sequence.tokens[: sequence.cursor], sequence.tokens) for sequence in sequences]
    for sequence in sequences:
        rig.engine.remove(sequence)
    for read, everything in histories:
        cached(rig, [*read, 299])
        cached(rig, [*everything, 299])
    for length in (30, 70):  # a state that the failed pass was to save shows only once its pages exist
        cached(rig, [*CHAT[:length], 299])


@pytest.mark.parametrize("seed", range(3))
def test_conversations_that_branch_pause_and_crowd_each_other_get_their_plain_answers(model, reference, seed):
    rng = random.Random(seed)
    rig = Rig(model, RandomTrees(rng), states=(3, 6, 20)[seed], pages=12, prefill_rows=rng.choice([9, 64]))
    texts, expected, paused = [[]], {}, []
    for _ in range(30):
        history = rng.choice(texts[-4:])[: rng.choice([rng.randrange(100), 100, 100])]
        prompt, salt = history + rng.choices([1, 2, 3, 4, 5, EOS], k=rng.randint(1, 25)), rng.choice("aaab")
        answer = plain(reference, prompt, PARAMS)
        texts.append(prompt + answer.token_ids)
        expected[rig.add(prompt, PARAMS, salt=salt, truth=answer.token_ids)] = answer
        rig.step(rng.randrange(20))
        if paused:
            rig.engine.add(paused.pop())
        elif rig.scheduler.running:
            paused.append(rng.choice(rig.scheduler.running))
            rig.scheduler.remove(paused[0])
    for sequence in paused:
        rig.engine.add(sequence)
    rig.finish()
    assert [sequence.answer for sequence in expected] == list(expected.values())
    assert any(sequence.cached_tokens for sequence in expected)
