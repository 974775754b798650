"""Following an answer through its prediction, and counting how much of that came true."""

import random
import re

import pytest

from longstride import RequestError, SamplingParams
from longstride.session.prompt import make_request
from longstride.speculation.drafters.prediction import Alignment, PredictionDrafter, count_accepted
from tests.support.engine import Rig, load
from tests.support.models import chain, scripted_model

TEXT, NEW = list(range(200)), list(range(900, 910))
# The answer; how many of its tokens come unexpected; how many of the prediction's appear.
EDITS = {
    "none": (TEXT, 0, 200),
    "cut short": (TEXT[:1], 0, 1),
    "carried on": (TEXT + NEW, 10, 200),
    "all new": (NEW, 10, 0),
    "preamble": (NEW + TEXT, 10, 200),
    "preamble that starts with a predicted token": ([20, *NEW, *TEXT], 11, 200),
    "one token in common": ([20, *NEW], 11, 0),
    "insertion": (TEXT[:50] + NEW + TEXT[50:], 10, 200),
    "short deletion": (TEXT[:50] + TEXT[55:], 1, 195),
    "long deletion": (TEXT[:50] + TEXT[150:], 2, 100),
    "start deleted": (TEXT[5:], 1, 195),
    "replacement": (TEXT[:50] + NEW + TEXT[53:], 11, 197),
    "halves swapped": (TEXT[100:] + TEXT[:100], 6, 200),
    "block moved down": (TEXT[:20] + TEXT[40:150] + TEXT[20:40] + TEXT[150:], 7, 200),
    "block repeated": (TEXT[:60] + TEXT[40:], 4, 200),
}

FIELDS = [f"field{number}" for number in range(12)]


def code(fields, getter="get"):
    methods = (f"def {getter} ( self ) : \n self . check ( ) \n return self . {name} \n" for name in fields)
    return [token for method in methods for token in re.findall(r"[^ ]+", method)]


# The answer, and the most tokens that may come unexpected.
CODE_EDITS = {
    "insertion": (code([*FIELDS[:5], "new", *FIELDS[5:]]), 3),
    "deletion": (code(FIELDS[:3] + FIELDS[7:]), 1),
    "replacement": (code([*FIELDS[:5], "new", *FIELDS[6:]]), 2),
    "replacement by a later name": (code([*FIELDS[:2], FIELDS[9], *FIELDS[3:]]), 2),
    "moved": (code(FIELDS[6:] + FIELDS[:6]), 8),
    "renamed throughout": (code(FIELDS, "fetch"), 2 * len(FIELDS)),
}


def surprises(prediction, answer):
    alignment, count = Alignment(prediction), 0
    for length, token in enumerate(answer):
        alignment.follow(answer[:length])
        count += prediction[alignment.place : alignment.place + 1] != [token]
    return count


@pytest.mark.parametrize("edit", EDITS)
def test_it_finds_its_place_after_an_edit_and_counts_what_came_true(edit):
    answer, unexpected, accepted = EDITS[edit]
    assert (surprises(TEXT, answer), count_accepted(TEXT, answer)) == (unexpected, accepted)


@pytest.mark.parametrize("edit", CODE_EDITS)
def test_repetitive_code_does_not_lead_it_astray(edit):
    answer, most = CODE_EDITS[edit]
    assert 0 < surprises(code(FIELDS), answer) <= most


@pytest.mark.parametrize("alphabet", [2, 4, 30])
def test_the_count_fits_both_texts_however_the_answer_arrives(alphabet):
    rng = random.Random(alphabet)
    for _ in range(200):
        prediction, answer = (rng.choices(range(alphabet), k=rng.randrange(1, most)) for most in (300, 40))
        alignment = Alignment(prediction)
        for length in [*sorted(rng.choices(range(len(answer)), k=3)), len(answer)]:
            alignment.follow(answer[:length])
        assert alignment.accepted == count_accepted(prediction, answer) <= min(len(prediction), len(answer))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(scripted_model(tmp_path_factory.mktemp("alphabet"), chain(*">abcdefghijklmnopqrstuvwxyz")))


@pytest.mark.parametrize(
    ("prediction", "steps", "accepted", "rejected"),
    [
        ("abcdefghijklmnopqrstuvwxyz", 2, 26, 0),
        ("abcdefghij123klmnopqrstuvwxyz", 3, 26, 3),
        ("abcdefghijnopqrstuvwxyz", 5, 23, 0),
        ("abcdefghij12mnopqrstuvwxyz!!", 5, 24, 4),
        ("0123", 27, 0, 4),
        ("", 27, 0, 0),
    ],
)
def test_a_request_reports_the_same_counts_with_or_without_speculation(
    model, prediction, steps, accepted, rejected
):
    settings = {"prediction": prediction, "temperature": 0}
    drafted = Rig(model, PredictionDrafter()).run(">", **settings)
    declined = Rig(model, PredictionDrafter()).run(">", speculate=False, **settings)
    undrafted = Rig(model).run(">", **settings)
    assert (drafted.steps, declined.steps) == (steps, 27)
    for sequence in (drafted, declined, undrafted):
        done = sequence.completion
        assert (done.accepted_prediction_tokens, done.rejected_prediction_tokens) == (accepted, rejected)
        assert sequence.answer == undrafted.answer


@pytest.mark.parametrize(
    "prediction", ["a" * 513, "\ud800", b"abc", ["abc"]], ids=lambda text: ascii(text[:3])
)
def test_a_bad_prediction_is_refused_by_name(model, prediction):
    with pytest.raises(RequestError, match="prediction") as caught:
        make_request(model, [1], SamplingParams(prediction=prediction))
    assert caught.value.param == "prediction"
