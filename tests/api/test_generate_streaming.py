"""`generate` with transformers' own streamers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import PreTrainedTokenizerFast, TextIteratorStreamer, TextStreamer

from longstride import LLM, GenerationError, RequestError
from tests.support.engine import CheckEverything
from tests.support.models import chain, scripted_model
from tests.support.tokens import EOS

PATIENCE = 60  # seconds; only a deadlock takes this long


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """After "a" it loops; after "x" it fails; after "1" it ends."""
    table = chain(*"aba") | chain(*"xyz!") | chain(*"123\n4")
    return scripted_model(
        tmp_path_factory.mktemp("model"), table, poison=["!"], max_position_embeddings=1 << 17
    )


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder) as llm:
        yield llm


@pytest.fixture(scope="module")
def tokenizer(folder):
    return PreTrainedTokenizerFast.from_pretrained(folder)


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, value):
        self.calls.append(value)

    def end(self):
        self.calls.append("end")


@pytest.mark.parametrize("tensors", ["pt", "np", None])
@pytest.mark.parametrize(("skip_prompt", "expected"), [(False, "0123\n4\n"), (True, "23\n4\n")])
def test_a_text_streamer_prints_the_answer(llm, tokenizer, capsys, tensors, skip_prompt, expected):
    streamer = TextStreamer(tokenizer, skip_prompt=skip_prompt, skip_special_tokens=True)
    for _ in range(2):
        llm.generate(**tokenizer("01", return_tensors=tensors), streamer=streamer, max_new_tokens=9)
        assert capsys.readouterr().out == expected


@pytest.mark.parametrize(
    ("prompt", "arguments", "text", "error"),
    [
        ("1", {}, "23\n4<|im_end|>", type(None)),
        ("x", {}, "yz!", GenerationError),
        ("1", {"num_beams": 2}, "", RequestError),
        ("", {}, "", RequestError),
        (["1", "1"], {}, "", ValueError),  # the streamer's own, for it takes one row
    ],
)
def test_a_reader_on_another_thread_always_reaches_the_end(llm, tokenizer, prompt, arguments, text, error):
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=PATIENCE)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(llm.generate, prompt, streamer=streamer, max_new_tokens=9, **arguments)
        assert "".join(streamer) == text
        assert isinstance(call.exception(PATIENCE), error)


def test_a_batch_streams_a_column_at_a_time_however_fast_each_row_goes(folder, monkeypatch):
    monkeypatch.setattr("longstride.loading.load.Planner", CheckEverything)
    rows, streamer = torch.tensor([list(b"1"), list(b"a"), list(b"4")]), Recorder()
    with LLM(folder, drafters=[lambda _: list(b"3\n4")]) as llm:
        out = llm.generate(rows, streamer=streamer, max_new_tokens=7, pad_token_id=0)
        assert torch.equal(out, llm.generate(rows, max_new_tokens=7, pad_token_id=0))
    assert out.tolist() == [[*b"123\n4", EOS, 0, 0], [*b"abababab"], [*b"4", EOS, 0, 0, 0, 0, 0, 0]]
    prompts, *columns, end = streamer.calls
    assert torch.equal(prompts, rows)
    assert torch.equal(torch.stack(columns, 1), out[:, 1:])
    assert end == "end"


def test_a_streamer_that_raises_cancels_the_request(llm):
    class Impatient(Recorder):
        def put(self, value):
            if value.ndim == 1:
                raise KeyboardInterrupt

    streamer = Impatient()
    with pytest.raises(KeyboardInterrupt):
        llm.generate("a", streamer=streamer, max_new_tokens=100_000)
    assert streamer.calls == ["end"]
    assert llm.complete("3")[0].text == "\n4"  # queued behind the cancellation
    assert all(sequence.ended for sequence in list(llm._session.engine.scheduler.running))
