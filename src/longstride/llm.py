"""The Python API."""

import os
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from types import SimpleNamespace
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from longstride.defaults import DEFAULT_DISK_CACHE_SIZE, DEFAULT_MODEL
from longstride.errors import GenerationError, LongstrideError, OptionError
from longstride.generation.arguments import read_settings
from longstride.generation.batch import read_batch
from longstride.generation.streaming import Streamer, ending, feed
from longstride.loading.options import EngineOptions, LoraOption
from longstride.protocols.python import (
    ChatOptions,
    Conversation,
    EmbedOptions,
    Params,
    Prompt,
    RerankOptions,
    StreamOptions,
    TextOptions,
    chat_query,
    embedding_query,
    optional_text,
    rerank_query,
    stream_query,
    text_query,
)
from longstride.sampling import SamplingParams
from longstride.session.embedding import EncoderSession
from longstride.session.embedding_query import Ranking
from longstride.session.events import Completion, Failure, Piece
from longstride.session.kinds import encoder_of, generator_of, open_session
from longstride.session.query import Query
from longstride.session.session import Answer, Session
from longstride.speculation.drafters.callable import DraftFunction


class LLM:
    """A loaded model. Calls from any number of threads are batched together.

    Args:
        model: A Hugging Face id, a folder or a GGUF file. "owner/repo:Q4_K_M" picks a GGUF on the Hub,
            and "ollama:NAME" a model in Ollama's store.
        revision: A branch, tag or commit of a model on the Hub. By default its main branch.
        lora: PEFT adapters, as {name: folder or id}, of which a call picks one with `lora=name`. A folder or
            an id alone is applied to every call.
        weights: auto, q8, q4 or bf16. auto keeps a quantised checkpoint's precision, and makes floats q8.
        kv: The cache's format: auto, q8 or f16. auto is f16 with bf16 weights, and otherwise q8.
        threads: By default, one for each core that this process may use.
        context: The most tokens in a prompt and its answer. By default the model's, if the cache holds it.
        cache_memory: The most that the KV cache may grow to, in bytes or as in "2GB".
        disk_cache: A folder in which computed prefixes outlive eviction and restarts. It holds prompts.
        disk_cache_size: The most that the disk cache may hold.
        drafters: auto, none, or a list of names and of callables from a token array to a token array.
        draft: To guess for this model: a smaller one with the same vocabulary, a trained head or a Gemma 4
            assistant. auto finds one that suits it, and "none" or None uses none.
        max_draft: The most guesses to check for a sequence in a step. By default 32.
        chat_template: Jinja text, to use in place of the model's own chat template.
        progress: Whether downloads and loading report on standard error.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        revision: str | None = None,
        lora: LoraOption = None,
        mmproj: str | os.PathLike[str] | None = "auto",
        weights: str = "auto",
        kv: str = "auto",
        threads: int | None = None,
        context: int | None = None,
        cache_memory: int | str | None = None,
        disk_cache: str | os.PathLike[str] | None = None,
        disk_cache_size: int | str = DEFAULT_DISK_CACHE_SIZE,
        drafters: str | Sequence[str | DraftFunction] = "auto",
        draft: str | os.PathLike[str] | None = "auto",
        max_draft: int | None = None,
        chat_template: str | None = None,
        progress: bool = True,
    ) -> None:
        options = EngineOptions(
            revision=revision,
            lora=lora,
            mmproj=mmproj,
            weights=weights,
            kv=kv,
            threads=threads,
            context=context,
            cache_memory=cache_memory,
            disk_cache=disk_cache,
            disk_cache_size=disk_cache_size,
            drafters=drafters,
            draft=draft,
            max_draft=max_draft,
            chat_template=chat_template,
        )
        self._open: Session | EncoderSession | None = open_session(model, options, progress=progress)
        self._stop = weakref.finalize(self, self._open.close)
        self.generation_config: Any = SimpleNamespace()
        """The caller's own defaults for `generate`: set its attributes, or assign a GenerationConfig."""

    @property
    def name(self) -> str:
        return self._any_session.name

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its answer together, or in an encoder's input."""
        return self._any_session.context

    @property
    def default_params(self) -> SamplingParams:
        """What the model's generation_config.json sets."""
        return self._session.model.defaults.params

    @property
    def has_chat_template(self) -> bool:
        return self._session.has_chat_template

    @property
    def adapters(self) -> list[str]:
        """The names that `lora=` takes."""
        session = self._any_session
        return list(session.model.adapters) if isinstance(session, Session) else []

    def prefill_progress(self) -> tuple[int, int]:
        """Of the prompts that are being read now: the tokens read or found cached, and those in all."""
        return self._session.prefill_progress()

    def complete(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, **options: Unpack[TextOptions]
    ) -> list[Completion]:
        """Continues each text or token list as it is. One result for each prompt and sample, in order."""
        return self._gather(text_query(prompts, params, options))

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        params: Params = None,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]:
        """Answers each list of messages. One result for each conversation and sample, in order."""
        return self._gather(chat_query(conversations, params, options))

    def stream(
        self,
        prompt_or_messages: Prompt | Conversation,
        params: SamplingParams | None = None,
        **options: Unpack[StreamOptions],
    ) -> Generator[Piece, None, None]:
        """Yields the answer as it comes. Closing the generator cancels the request."""
        return self._pieces(self._session.start(stream_query(prompt_or_messages, params, options)))

    async def acomplete(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, **options: Unpack[TextOptions]
    ) -> list[Completion]:
        """As `complete`, without blocking the event loop. Cancelling the task cancels the request."""
        return await self._agather(text_query(prompts, params, options))

    async def achat(
        self,
        conversations: Conversation | Sequence[Conversation],
        params: Params = None,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]:
        """As `chat`, without blocking the event loop. Cancelling the task cancels the request."""
        return await self._agather(chat_query(conversations, params, options))

    async def astream(
        self,
        prompt_or_messages: Prompt | Conversation,
        params: SamplingParams | None = None,
        **options: Unpack[StreamOptions],
    ) -> AsyncGenerator[Piece, None]:
        """As `stream`, for `async for`. A piece holds all that has come since the one before."""
        async with self._session.generate(stream_query(prompt_or_messages, params, options)) as (_, batches):
            async for pieces in batches:
                for piece in pieces:
                    yield piece

    def embed(self, texts: Prompt | Sequence[Prompt], **options: Unpack[EmbedOptions]) -> NDArray[np.float32]:
        """Returns a row for each text or token list, or one vector for a single one.

        Args:
            prompt_name: One of the model's prompts, to go before each text. Any has "query" and "document".
            prompt: A prompt of the caller's own.
            dimensions: Keeps only so many leading dimensions.
            normalize: Whether vectors get a length of 1. By default they do if the model says so, or if cut.
            truncate: Cuts the end of a text that is over the model's limit, which otherwise is an error.
        """
        query, is_one = embedding_query(texts, options)
        vectors = encoder_of(self._any_session, "embedding").embed(query).vectors
        return vectors.ravel() if is_one else vectors

    def rerank(self, query: str, documents: Sequence[str], **options: Unpack[RerankOptions]) -> list[Ranking]:
        """Scores each document for the query, and returns their indices and scores, best first.

        Args:
            top_n: Keeps only so many of the best.
            instruction: What counts as relevant, for Qwen3-Reranker.
            truncate: Cuts the longer of a pair that is over the model's limit, which otherwise is an error.
        """
        asked = rerank_query(query, documents, options)
        return encoder_of(self._any_session, "rerank").rerank(asked).rankings

    async def aembed(
        self, texts: Prompt | Sequence[Prompt], **options: Unpack[EmbedOptions]
    ) -> NDArray[np.float32]:
        """As `embed`, without blocking the event loop. Cancelling the task cancels the request."""
        query, is_one = embedding_query(texts, options)
        vectors = (await encoder_of(self._any_session, "embedding").aembed(query)).vectors
        return vectors.ravel() if is_one else vectors

    async def arerank(
        self, query: str, documents: Sequence[str], **options: Unpack[RerankOptions]
    ) -> list[Ranking]:
        """As `rerank`, without blocking the event loop. Cancelling the task cancels the request."""
        asked = rerank_query(query, documents, options)
        return (await encoder_of(self._any_session, "rerank").arerank(asked)).rankings

    def generate(
        self,
        inputs: Any = None,
        generation_config: Any = None,
        *,
        prompts: Any = None,
        input_ids: Any = None,
        attention_mask: Any = None,
        sampling_params: SamplingParams | Mapping[str, Any] | None = None,
        streamer: Streamer | None = None,
        lora: str | None = None,
        **arguments: Any,
    ) -> Any:
        """As transformers' `generate`, with its arguments. `inputs` is either `prompts` or `input_ids`.

        Returns a row for each prompt and sample: the caller's tokens, the answer, then padding. It is an
        int64 array, or a tensor if given one.
        """
        with ending(streamer):
            model = self._session.model
            settings = read_settings(
                model, arguments, generation_config, self.generation_config, sampling_params
            )
            sources = {"inputs": inputs, "prompts": prompts, "input_ids": input_ids}
            batch = read_batch(sources, attention_mask, settings, model.tokenizer)
            params, name = settings.for_each(len(batch.prompts)), optional_text(lora, "lora")
            query = Query(batch.prompts, params, streamed=streamer is not None, lora=name)
            if streamer is None:
                return batch.followed_by([result.token_ids for result in self._gather(query)])
            with closing(self._pieces(self._session.start(query))) as pieces:
                return batch.followed_by(feed(streamer, batch, pieces))

    @property
    def device(self) -> str:
        """For transformers scripts, which send their inputs to it."""
        return "cpu"

    def to(self, device: object) -> Self:
        """For transformers scripts. The only device is the CPU."""
        if str(device).partition(":")[0] != self.device:
            raise OptionError(f'An LLM runs on "cpu", in the format that `weights` chose, not on {device!r}.')
        return self

    def eval(self) -> Self:
        """For transformers scripts. There is no other mode."""
        return self

    def close(self) -> None:
        """Stops the engine and frees the model. Calls still in progress raise GenerationError."""
        self._stop()
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _session(self) -> Session:
        return generator_of(self._any_session)

    @property
    def _any_session(self) -> Session | EncoderSession:
        if (session := self._open) is None:
            raise LongstrideError("This LLM is closed.", code="closed")
        return session

    def _pieces(self, answer: Answer) -> Generator[Piece, None, None]:
        """A method, so that a stream keeps its LLM open."""
        with closing(iter(answer)) as events:
            for event in events:
                if isinstance(event, Failure):
                    raise event.error
                yield event

    def _gather(self, query: Query) -> list[Completion]:
        with closing(iter(self._session.start(query))) as events:
            return _results(_ends(events))

    async def _agather(self, query: Query) -> list[Completion]:
        async with aclosing((await self._session.astart(query)).__aiter__()) as batches:
            return _results([end async for events in batches for end in _ends(events)])


def _ends(events: Iterable[Piece | Failure]) -> list[Piece | Failure]:
    return [event for event in events if isinstance(event, Failure) or event.completion]


def _results(ends: list[Piece | Failure]) -> list[Completion]:
    """Every completion, in order. If any choice failed, the error holds the others."""
    ends.sort(key=lambda end: end.index)
    results = [end.completion if isinstance(end, Piece) else None for end in ends]
    for end in ends:
        if isinstance(end, Failure):
            error = GenerationError(
                f"Result {end.index}: " * (len(ends) > 1) + str(end.error), end.error.code
            )
            error.results = results
            raise error from end.error.__cause__
    return [result for result in results if result is not None]
