"""The Python API."""

import os
import reprlib
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any, Self, TypeAlias

from longstride.defaults import DEFAULT_MODEL
from longstride.engine.request import Request
from longstride.engine.results import Completion, Piece
from longstride.engine.sequence import Failure
from longstride.engine.thread import EngineThread
from longstride.errors import GenerationError, LongstrideError, OptionError, RequestError
from longstride.generation.arguments import read_settings
from longstride.generation.batch import read_batch
from longstride.generation.streaming import Streamer, ending, feed
from longstride.loading.load import load_model, make_engine
from longstride.loading.options import EngineOptions
from longstride.sampling import SamplingParams
from longstride.speculation.drafters.callable import DraftFunction

Prompt: TypeAlias = str | Sequence[int]
Conversation: TypeAlias = Sequence[Mapping[str, Any]]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. Calls from any number of threads are batched together.

    Args:
        model: A Hugging Face id, a folder or a GGUF file. "owner/repo:Q4_K_M" picks a GGUF on the Hub.
        weights: auto, q8, q4 or bf16. auto keeps a quantised checkpoint's precision, and makes floats q8.
        threads: By default, one for each core that this process may use.
        context: The most tokens in a prompt and its answer. By default the model's, if the cache holds it.
        cache_memory: The most that the KV cache may grow to, in bytes or as in "2GB".
        drafters: auto, none, or a list of names and of callables from a token array to a token array.
        draft: To guess for this model: a smaller one with the same vocabulary, or its Gemma 4 assistant.
        max_draft: The most guesses to check for a sequence in a step. By default 32.
        progress: Whether downloads and loading report on standard error.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        weights: str = "auto",
        threads: int | None = None,
        context: int | None = None,
        cache_memory: int | str | None = None,
        drafters: str | Sequence[str | DraftFunction] = "auto",
        draft: str | os.PathLike[str] | None = None,
        max_draft: int | None = None,
        progress: bool = True,
    ) -> None:
        options = EngineOptions(
            weights=weights,
            threads=threads,
            context=context,
            cache_memory=cache_memory,
            drafters=drafters,
            draft=draft,
            max_draft=max_draft,
        )
        loaded = load_model(model, options, progress=progress)
        self._open: EngineThread | None = EngineThread(loaded, make_engine(loaded, options))
        self._stop = weakref.finalize(self, self._open.close)
        self.generation_config: Any = SimpleNamespace()
        """The caller's own defaults for `generate`: set its attributes, or assign a GenerationConfig."""

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its answer together."""
        return self._engine.model.context

    def complete(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """Continues each text or token list as it is. One result for each prompt and sample, in order."""
        items = _listed(prompts, "prompts")
        one = isinstance(items, str) or (len(items) > 0 and not _is_list(items[0]))
        return self._gather(_requests(self._text_request, [items] if one else items, params))

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Completion]:
        """Answers each list of messages. One result for each conversation and sample, in order."""
        if isinstance(conversations, str):
            raise RequestError('chat takes messages, as in [{"role": "user", "content": "Hi"}].', "messages")
        items = _listed(conversations, "messages")
        one = len(items) == 0 or not isinstance(items[0], list | tuple)
        return self._gather(
            _requests(partial(self._chat_request, chat_template_kwargs), [items] if one else items, params)
        )

    def stream(
        self,
        prompt_or_messages: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Piece, None, None]:
        """Yields the answer as it comes. Closing the generator cancels the request."""
        items = _listed(prompt_or_messages, "prompt")
        if len(items) > 0 and isinstance(items[0], Mapping):
            return self._pieces(_requests(partial(self._chat_request, chat_template_kwargs), [items], params))
        if chat_template_kwargs is not None:
            raise RequestError(
                "chat_template_kwargs needs messages, not a raw prompt.", "chat_template_kwargs"
            )
        return self._pieces(_requests(self._text_request, [items], params))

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
        **arguments: Any,
    ) -> Any:
        """As transformers' `generate`, with its arguments. `inputs` is either `prompts` or `input_ids`.

        Returns a row for each prompt and sample: the caller's tokens, the answer, then padding. It is an
        int64 array, or a tensor if given one.
        """
        with ending(streamer):
            model = self._engine.model
            settings = read_settings(
                model, arguments, generation_config, self.generation_config, sampling_params
            )
            sources = {"inputs": inputs, "prompts": prompts, "input_ids": input_ids}
            batch = read_batch(sources, attention_mask, settings, model.tokenizer)
            requests = _requests(model.request, batch.prompts, settings.for_each(len(batch.prompts)))
            if streamer is None:
                return batch.followed_by([result.token_ids for result in self._gather(requests)])
            with closing(self._pieces(requests)) as pieces:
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
    def _engine(self) -> EngineThread:
        engine = self._open
        if engine is None:
            raise LongstrideError("This LLM is closed.")
        return engine

    def _text_request(self, prompt: object, params: SamplingParams) -> Request:
        model, items = self._engine.model, _listed(prompt, "prompt")
        return model.request(model.tokenizer.encode(items) if isinstance(items, str) else items, params)

    def _chat_request(
        self, variables: Mapping[str, Any] | None, messages: Any, params: SamplingParams
    ) -> Request:
        model = self._engine.model
        return model.request(
            model.tokenizer.encode_chat(messages, template_kwargs=variables), params, starts_text=True
        )

    def _events(self, requests: list[Request], *, streaming: bool) -> Generator[Piece | Failure, None, None]:
        engine = self._engine
        events: SimpleQueue[Piece | Failure] = SimpleQueue()
        sequences = engine.prepare(requests, events.put, streaming=streaming)
        unfinished = len(sequences)
        try:
            engine.start(sequences)
            while unfinished:
                event = events.get()
                unfinished -= isinstance(event, Failure) or event.completion is not None
                yield event
        finally:
            engine.cancel(sequences)

    def _pieces(self, requests: list[Request]) -> Generator[Piece, None, None]:
        with closing(self._events(requests, streaming=True)) as events:
            for event in events:
                if isinstance(event, Failure):
                    raise event.error
                yield event

    def _gather(self, requests: list[Request]) -> list[Completion]:
        with closing(self._events(requests, streaming=False)) as stream:
            events = sorted(stream, key=lambda event: event.index)
        results = [event.completion if isinstance(event, Piece) else None for event in events]
        for event in events:
            if isinstance(event, Failure):
                error = GenerationError(
                    f"Result {event.index}: {event.error}" if len(events) > 1 else str(event.error)
                )
                error.results = results
                raise error from event.error.__cause__
        return [result for result in results if result is not None]


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def _listed(value: Any, name: str) -> Sequence[Any]:
    """A string or a list; arrays and tensors become lists."""
    if not _is_list(value) or isinstance(value, bytes | bytearray):
        raise RequestError(f"{name} must be a string or a list, not {reprlib.repr(value)}.", name)
    return value if isinstance(value, Sequence) else list(value.tolist())


def _requests(
    make: Callable[[Any, SamplingParams], Request], items: Sequence[Any], params: Params
) -> list[Request]:
    """Checks every request before any starts."""
    each = (
        params
        if isinstance(params, list | tuple)
        else [SamplingParams() if params is None else params] * len(items)
    )
    if len(each) != len(items):
        raise RequestError(
            f"Give one SamplingParams, or one for each of the {len(items)} prompts, not {len(each)}."
        )
    requests = []
    for index, (item, item_params) in enumerate(zip(items, each, strict=True)):
        try:
            if not isinstance(item_params, SamplingParams):
                raise RequestError(
                    f"params must be a SamplingParams, not {reprlib.repr(item_params)}.", "params"
                )
            requests.append(make(item, item_params))
        except RequestError as error:
            if len(items) == 1:
                raise
            raise RequestError(f"Prompt {index}: {error}", error.param) from None
    return requests
