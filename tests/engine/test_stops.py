"""An answer ends at the same place, for the same reason, wherever a step's accepted guesses end."""

import pytest

from longstride import SamplingParams
from longstride.speculation.drafters.lookup import LookupDrafter
from tests.support.drafters import RightFor
from tests.support.engine import Rig, load, plain
from tests.support.models import chain, scripted_model
from tests.support.tokens import EOS

LETTERS = (">", "So", "a", " b", "END", " c", " d", " e")
CHARACTERS = "é漢🦊"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    table = (
        chain(*LETTERS)
        | chain("<", "x", "y", "EN", "D!", "z")
        | chain("red", " blue", "red")
        | chain("#", *CHARACTERS.encode())
        | {EOS: "z", "z": EOS, "?": {EOS: 0.99, "w": 0.01}, "w": "?"}
    )
    return load(scripted_model(tmp_path_factory.mktemp("scripted"), table))


def ending(model, prompt, **settings):
    """The plain ending, once it is shown to hold with every length of accepted draft."""
    params = SamplingParams(temperature=0, logprobs=3, **settings)
    script = plain(model, prompt, temperature=0, max_tokens=20, ignore_eos=True).token_ids
    answer = plain(model, prompt, params)
    for right in range(9):
        sequence = Rig(model, RightFor(right)).run(prompt, params, truth=script)
        assert sequence.answer == answer
        assert sequence.accepted or not right or len(answer.token_ids) < 3
    return answer.text, len(answer.token_ids), answer.finish_reason, answer.stop_reason


def test_a_stop_string_inside_accepted_guesses_drops_the_rest(model):
    assert ending(model, ">", stop="END", max_tokens=6) == ("Soa b", 4, "stop", "END")


def test_a_stop_on_the_last_allowed_token_is_a_stop(model):
    assert ending(model, ">", stop="END", max_tokens=4) == ("Soa b", 4, "stop", "END")


def test_a_limit_before_the_stop_is_a_length(model):
    assert ending(model, ">", stop="END", max_tokens=3) == ("Soa b", 3, "length", None)


def test_a_stop_string_may_be_split_over_tokens_and_steps(model):
    assert ending(model, "<", stop="END") == ("xy", 4, "stop", "END")


def test_half_a_stop_string_is_given_back_at_the_limit(model):
    assert ending(model, "<", stop="END", max_tokens=3) == ("xyEN", 3, "length", None)


def test_a_stop_token_is_counted_but_not_shown(model):
    (end,) = model.tokenizer.encode("END")
    assert ending(model, ">", stop_token_ids=[end]) == ("Soa b", 4, "stop", end)


def test_guesses_past_the_end_of_sequence_are_not_emitted(model):
    assert ending(model, ">") == ("Soa bEND c d e", 8, "stop", EOS)


def test_ignore_eos_carries_on(model):
    assert ending(model, ">", ignore_eos=True, max_tokens=9) == ("Soa bEND c d ez", 9, "length", None)


def test_min_tokens_holds_off_stop_strings(model):
    assert ending(model, ">", stop=["END", "d"], min_tokens=4) == ("Soa bEND c ", 6, "stop", "d")


def test_min_tokens_holds_off_the_end_of_sequence(model):
    answer = plain(model, "?", temperature=0, min_tokens=4)
    assert (answer.text, answer.stop_reason) == ("w?w?", EOS)


@pytest.mark.parametrize("limit", range(10))
def test_lengths_are_exact_under_long_drafts(model, limit):
    prompt = "red blue" * 10
    text = "".join((["red", " blue"] * 5)[:limit])
    assert ending(model, prompt, max_tokens=limit) == (text, limit, "length", None)
    sequence = Rig(model, LookupDrafter()).run(prompt, max_tokens=limit)
    assert sequence.answer.text == text
    assert sequence.drafted == sequence.accepted == max(0, limit - 2)


@pytest.mark.parametrize("limit", range(1, 11))
def test_characters_split_into_bytes_come_out_whole(model, limit):
    text, *_ = ending(model, "#", max_tokens=limit)
    assert text == CHARACTERS.encode()[:limit].decode(errors="replace")


def test_no_piece_holds_part_of_a_character(model):
    pieces = Rig(model).run("#").events
    assert [piece.text for piece in pieces] == ["", "é", "", "", "漢", "", "", "", "🦊", ""]
