import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longstride.errors import RequestError
from longstride.text import TextStream


def byte_tokens(text):
    return [4 + byte for byte in text.encode()]


def test_characters_come_whole(wrap):
    stream = TextStream(wrap())
    pieces = [stream.push(token) for token in byte_tokens("é漢🦊")]
    assert (pieces, stream.flush()) == (["", "é", "", "", "漢", "", "", "", "🦊"], "")


def test_flush_gives_held_text_and_an_unfinished_character(wrap):
    stream = TextStream(wrap(), ["END"])
    assert "".join(map(stream.push, byte_tokens("aEN🦊")[:-1])) == "a"
    assert (stream.flush(), stream.flush(), stream.stopped_by) == ("EN\ufffd", "", None)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 300) | st.integers(0, 49200), max_size=30))
def test_pieces_join_to_the_one_shot_decode(smol, wrap, ids):
    for tokenizer in (smol, wrap()):
        stream = TextStream(tokenizer, starts_text=True)
        assert "".join(map(stream.push, ids)) + stream.flush() == tokenizer.decode(ids, skip_special=True)


@pytest.mark.parametrize(
    ("style", "starts_text", "expected"),
    [("first", True, "hi hi"), ("first", False, " hi hi"), ("never", True, " hi hi")],
)
def test_leading_space(sentencepiece, wrap, style, starts_text, expected):
    tokenizer = wrap(sentencepiece(style))
    stream = TextStream(tokenizer, starts_text=starts_text)
    assert "".join(map(stream.push, tokenizer.encode(" hi hi"))) == expected


@pytest.mark.parametrize(
    ("stops", "text", "stopped_by"),
    [
        (["END"], "a b ", "END"),
        ("END", "a b ", "END"),
        (["b END c", "N"], "a b E", "N"),
        (["D", "END"], "a b ", "END"),
        (["END x", "e!"], "a b END c d e", None),
    ],
)
def test_the_first_stop_to_complete_wins(smol, wrap, stops, text, stopped_by):
    for tokenizer, ids in ((smol, smol.encode("a b END c d e")), (wrap(), byte_tokens("a b END c d e"))):
        stream = TextStream(tokenizer, stops)
        assert ("".join(map(stream.push, ids)) + stream.flush(), stream.stopped_by) == (text, stopped_by)


def test_a_stop_counts_by_where_it_completes(wrap):
    stream = TextStream(wrap(), ["END"])
    pieces = [stream.push(token, may_stop=index >= 5) for index, token in enumerate(byte_tokens("ENDEND"))]
    assert (pieces, stream.stopped_by) == (["", "", "END", "", "", ""], "END")


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.text("ab .", max_size=20),
    st.lists(st.text("ab .", min_size=1, max_size=4), max_size=3),
    st.integers(0, 6),
)
def test_stops_equal_a_search_by_character(smol, text, stops, min_tokens):
    ids = smol.encode(text)
    stream, shown, seen = TextStream(smol, stops), "", ""
    for index, token in enumerate(ids):
        shown += stream.push(token, may_stop=index >= min_tokens)
        for character in smol.token_text(token):
            seen += character
            if index >= min_tokens and (ended := [stop for stop in stops if seen.endswith(stop)]):
                stop = max(ended, key=len)
                assert (shown + stream.flush(), stream.stopped_by) == (seen.removesuffix(stop), stop)
                return
        held = [stop[:n] for stop in stops for n in range(len(stop)) if seen.endswith(stop[:n])]
        assert shown == seen.removesuffix(max(held, key=len, default=""))
    assert (shown + stream.flush(), stream.stopped_by) == (text, None)


def test_an_empty_stop_is_refused(smol):
    with pytest.raises(RequestError, match="cannot be empty"):
        TextStream(smol, ["a", ""])
