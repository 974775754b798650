"""The lookup drafter's guesses, with text standing for tokens."""

import random
from dataclasses import dataclass

import pytest

from longstride.speculation.draft import Draft
from longstride.speculation.drafters.lookup import LookupDrafter
from longstride.speculation.tree import ROOT


@dataclass(eq=False)
class Subject:
    tokens: list
    prompt_length: int = 0
    cached_tokens: int = 0
    cache_salt: str | None = None
    lead_in: tuple = ()


def propose(subject, drafter=None, max_nodes=8, max_depth=8, floor=0.0):
    draft = Draft(
        Subject(list(subject.encode())) if isinstance(subject, str) else subject, max_nodes, max_depth
    )
    (drafter or LookupDrafter()).propose([draft], floor)
    return draft.tree


def paths(tree):
    """Each node's text, likeliest first."""
    texts = []
    for token, parent in zip(tree.tokens, tree.parents, strict=True):
        texts.append(("" if parent == ROOT else texts[parent]) + chr(token))
    return [text for _, text in sorted(zip(tree.chances(), texts, strict=True), key=lambda pair: -pair[0])]


@pytest.mark.parametrize("text", ["a", "abcdef"])
def test_an_ending_never_seen_before_gives_no_guess(text):
    assert paths(propose(text)) == []


def test_it_continues_as_the_text_did_before():
    assert paths(propose("the quick fox, the", max_nodes=4)) == [" ", " q", " qu", " qui"]


@pytest.mark.parametrize("text", ["abcde1 xyzde2 e3 abcde", "e3 xyzde2 abcde1 abcde"])
def test_the_longest_match_is_the_likeliest(text):
    assert paths(propose(text))[0] == "1"


def test_a_long_match_is_found_behind_many_recent_short_ones():
    text = "a long and rare phrase1" + " phrase2" * 200 + "|a long and rare phrase"
    assert "1" in paths(propose(text, max_depth=1))


def test_it_branches_where_matches_disagree_and_shares_what_they_agree_on():
    guesses = paths(propose("1key=ab;2key=ac;3key", max_nodes=6))
    assert guesses[:2] == ["=", "=a"]
    assert {"=ab", "=ac"} <= set(guesses)


def test_more_matches_outvote_fewer():
    assert paths(propose("1key=a 2key=a 3key=a 4key=b 5key="))[0] == "a"


def test_a_short_loop_is_guessed_for_several_turns():
    assert "abababab" in paths(propose("ab" * 10, max_nodes=12))


def test_a_floor_leaves_out_unlikely_guesses():
    text = "1key=abcdefgh;2key=acdefghi;3key"
    chances = propose(text, max_nodes=32, max_depth=32).chances()
    assert propose(text, max_nodes=32, max_depth=32, floor=0.1).chances() == [c for c in chances if c >= 0.1]
    assert min(chances) < 0.1 < max(chances)


@pytest.mark.parametrize("alphabet", [2, 5, 50])
def test_an_index_grown_in_pieces_guesses_as_one_built_at_once(alphabet):
    rng, drafter, subject, guessed = random.Random(alphabet), LookupDrafter(), Subject([0], 1), 0
    while len(subject.tokens) < 1500:
        start = rng.randrange(len(subject.tokens))
        subject.tokens += [rng.randrange(alphabet), *subject.tokens[start : start + rng.randrange(20)]]
        limits = {"max_nodes": rng.randint(1, 32), "max_depth": rng.randint(1, 10)}
        grown, fresh = propose(subject, drafter, **limits), propose(subject, **limits)
        assert (grown.tokens, grown.parents, grown.likelihoods) == (
            fresh.tokens,
            fresh.parents,
            fresh.likelihoods,
        )
        assert len(grown.tokens) <= limits["max_nodes"]
        assert all(len(path) <= limits["max_depth"] for path in paths(grown))
        guessed += bool(grown.tokens)
    assert guessed > 50


def test_sequences_never_see_each_others_text():
    drafter = LookupDrafter()
    assert paths(propose("secret: 1234 secret", drafter))
    assert paths(propose("my secr", drafter)) == []


@pytest.mark.parametrize(("follows", "low", "high"), [(b" ", 0.85, 1), (b"?", 0, 0.1)])
def test_the_odds_follow_what_happens(follows, low, high):
    drafter = LookupDrafter()
    for _ in range(50):
        tree = propose("the quick fox, the", drafter)
        tree.learn(ROOT, list(follows))
    assert low < tree.chances()[0] < high
