"""A drafter that raises is dropped for that request, and costs no other request anything."""

import pytest

from longstride import SamplingParams
from tests.support.drafters import RightFor
from tests.support.drafting import Watcher, model_drafter
from tests.support.engine import Rig, load, plain

PARAMS = SamplingParams(max_tokens=21, temperature=0, seed=0, ignore_eos=True)
PROMPTS = ([1, 2], [3, 4], [5, 6])


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load(tiny_folder, draft=tiny_folder)


@pytest.fixture(scope="module")
def answers(model):
    return [plain(model, prompt, PARAMS) for prompt in PROMPTS]


def add_all(rig, answers):
    return [rig.add(prompt, PARAMS, truth=a.token_ids) for prompt, a in zip(PROMPTS, answers, strict=True)]


def spoil(drafter, method, error, is_guilty):
    """Makes a method raise, once it has done its work, if `is_guilty` holds for its subjects."""
    original = getattr(drafter, method)

    def spoiled(given, *rest):
        result = original(given, *rest)
        if is_guilty(
            [getattr(one, "subject", one) for one in (given if isinstance(given, list) else [given])]
        ):
            raise error
        return result

    setattr(drafter, method, spoiled)


@pytest.mark.parametrize("error", [KeyError, SystemExit])
@pytest.mark.parametrize(
    ("method", "accepted"), [("serves", 0), ("propose", 4), ("observe", 4), ("release", 16)]
)
def test_any_method_may_raise(model, answers, caplog, method, accepted, error):
    drafter = RightFor(4, length=4)
    spoil(drafter, method, error, lambda subjects: sequences[1] in subjects)
    after = Watcher()
    rig = Rig(model, drafter, after)
    sequences = add_all(rig, answers)
    rig.finish()
    assert [sequence.answer for sequence in sequences] == answers
    assert [sequence.accepted for sequence in sequences] == [16, accepted, 16]
    assert {seen.subject for seen in after.seen} == set(sequences)
    (record,) = caplog.records
    assert f"Drafter '{drafter.name}' failed" in record.getMessage()
    assert rig.run(PROMPTS[1], PARAMS, truth=answers[1].token_ids).accepted == 16


def test_a_fault_in_release_does_not_stop_a_cancellation(model, answers, caplog):
    first, second = RightFor(1), RightFor(2)
    spoil(first, "release", KeyError, bool)
    rig = Rig(model, first, second)
    sequence = rig.add(PROMPTS[0], PARAMS, truth=answers[0].token_ids)
    rig.step(2)
    rig.engine.remove(sequence)
    rig.finish()
    assert len(caplog.records) == 1


def test_a_fault_that_no_one_request_causes_is_logged_and_drops_none(model, answers, caplog):
    drafter = RightFor(4, length=4)
    spoil(drafter, "propose", KeyError, lambda subjects: len(subjects) > 1)
    rig = Rig(model, drafter)
    sequences = add_all(rig, answers)
    rig.finish()
    assert [sequence.accepted for sequence in sequences] == [16] * 3
    assert "failed on a batch" in caplog.text


@pytest.mark.parametrize("where", ["in a pass", "after a pass"])
def test_the_draft_model_goes_on_for_the_rest_of_its_batch(model, answers, caplog, where):
    (drafter, program), watcher = model_drafter(model), Watcher()
    rig = Rig(model, drafter, watcher)
    sequences = add_all(rig, answers)
    if where == "in a pass":
        run = program.run
        program.run = lambda spans: 1 / 0 if any(span[0][:2] == PROMPTS[1] for span in spans) else run(spans)
    else:
        sequences[1].sampler.contenders = lambda *_: 1 / 0
    rig.finish()
    assert [sequence.answer for sequence in sequences] == answers
    assert sequences[1].drafted == 0
    for seen in watcher.seen:
        assert seen.subject is sequences[1] or seen.tree.tokens[0] == seen.subject.truth[seen.emitted]
    (record,) = caplog.records
    assert "is off for this request" in record.getMessage()
