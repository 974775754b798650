"""The Python API from an event loop."""

import asyncio

import pytest

from longstride import LLM, GenerationError, RequestError, SamplingParams
from tests.support.models import chain, scripted_model
from tests.support.queries import run

HI = [{"role": "user", "content": "hi"}]
PARAMS = SamplingParams(max_tokens=20, seed=3, n=2, logprobs=1)


@pytest.fixture(scope="module")
def looping(tmp_path_factory):
    """After "a" it loops until a very long context is full, and after "x" it fails."""
    table = chain(*"aba") | chain(*"xy!") | chain(*"12")
    folder = scripted_model(
        tmp_path_factory.mktemp("m"), table, poison=["!"], max_position_embeddings=1 << 17
    )
    with LLM(folder, threads=1) as llm:
        yield llm


def said(results):
    return [(result.text, result.token_ids, result.logprobs) for result in results]


def test_each_call_gives_what_its_blocking_twin_does(llm):
    async def streamed():
        pieces = [piece async for piece in llm.astream(HI, PARAMS)]
        ends = sorted((piece for piece in pieces if piece.completion), key=lambda piece: piece.index)
        assert "".join(piece.text for piece in pieces if piece.index == 1) == ends[1].completion.text
        return [piece.completion for piece in ends]

    async def together():
        return await asyncio.gather(llm.achat(HI, PARAMS), streamed(), llm.acomplete(["a", [5]], PARAMS))

    for _ in range(2):  # each on a loop of its own
        chatted, stream, completed = run(together())
        assert said(chatted) == said(stream) == said(llm.chat(HI, PARAMS))
        assert said(completed) == said(llm.complete(["a", [5]], PARAMS))


@pytest.mark.parametrize("streams", [False, True])
def test_cancelling_the_task_cancels_the_request(looping, streams):
    async def ask():
        if streams:
            async for _ in looping.astream("a", SamplingParams(n=3)):
                pass
        await looping.acomplete("a", SamplingParams(n=3))

    async def running(count):
        while (await looping._session.stats()).running != count:
            await asyncio.sleep(0.001)

    async def scenario():
        task = asyncio.create_task(ask())
        await running(3)
        task.cancel()
        await running(0)
        return task.cancelled(), (await looping._session.stats()).generated_tokens < looping.context

    assert run(scenario()) == (True, True)


def test_errors_are_those_of_the_blocking_calls(looping):
    with pytest.raises(RequestError, match=r"^Prompt 1: The prompt is empty"):
        run(looping.acomplete(["a", ""]))
    with pytest.raises(GenerationError, match=r"^Result 1: .*NaN") as caught:
        run(looping.acomplete(["1", "x"]))
    assert [result and result.text for result in caught.value.results] == ["2", None]
