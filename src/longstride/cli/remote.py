"""A model on a running server, for `chat --url`."""

import json
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx2
from pydantic import BaseModel, Field, ValidationError

from longstride.checkpoints.ollama_store import full_name
from longstride.cli.address import BROKEN, NOT_OURS, Address, connect_problem
from longstride.cli.responder import Messages, Totals, Update
from longstride.cli.terminal import DIM, note
from longstride.errors import GenerationError, ModelError, RequestError

# A request may wait for its model to load, or for its turn, for any length of time.
_TIMEOUT = httpx2.Timeout(None, connect=10)
_LIST_SECONDS = 30
_POLL_SECONDS = 0.5
_SWITCHES = dict.fromkeys(("stream", "return_progress", "return_speculation", "usual_sampling"), True)


class _Card(BaseModel):
    id: str
    root: str
    max_model_len: int
    capabilities: list[str]


class _Cards(BaseModel):
    data: list[_Card] = Field(min_length=1)


class _Error(BaseModel):
    message: str
    code: str | int | None = None


class _Token(BaseModel):
    text: str
    reasoning: str
    drafter: str | None


class _Speculation(BaseModel):
    steps: int = Field(ge=0)
    tokens: list[_Token] = []


class _Delta(BaseModel):
    content: str = ""
    reasoning_content: str = ""


class _Choice(BaseModel):
    delta: _Delta
    finish_reason: str | None = None
    speculation: _Speculation | None = None


class _Progress(BaseModel):
    processed: int
    total: int


class _Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int


class _Chunk(BaseModel):
    """The fields that we read of a stream's chunk, or of a refusal."""

    choices: list[_Choice] = []
    prompt_progress: _Progress | None = None
    usage: _Usage | None = None
    speculation: _Speculation | None = None
    seed: int = 0
    error: _Error | None = None


class RemoteResponder:
    def __init__(self, address: Address, model: str | None, sampling: Mapping[str, Any]) -> None:
        """Connects, and finds `model` among the server's. None is the first that can chat."""
        self._address = address
        self._progress = 0, 0
        card = _choose(self._list_models(), model)
        self.name, self.context = f"{card.id} at {address}", card.max_model_len
        settings = {"guided_choice" if name == "choice" else name: value for name, value in sampling.items()}
        self._fields = {"model": card.id, **settings, **_SWITCHES, "stream_options": {"include_usage": True}}

    def stream(self, prompt: Messages) -> Generator[Update, None, None]:
        self._progress, finish_reason = (0, 0), ""
        for chunk in self._chunks(self._fields | {"messages": prompt}):
            if progress := chunk.prompt_progress:
                self._progress = progress.processed, progress.total
            for choice in chunk.choices:
                finish_reason, delta = choice.finish_reason or finish_reason, choice.delta
                tokens = choice.speculation.tokens if choice.speculation else []
                if delta.content or delta.reasoning_content or tokens:
                    sources = [(token.text, token.reasoning, token.drafter) for token in tokens]
                    yield Update(delta.content, delta.reasoning_content, sources)
            if chunk.usage and chunk.speculation:
                counts = chunk.usage.prompt_tokens, chunk.usage.completion_tokens, chunk.speculation.steps
                yield Update("", "", [], Totals(finish_reason, *counts, chunk.seed))
                return
        raise GenerationError("The server ended the answer early.")

    def prefill_progress(self) -> tuple[int, int]:
        return self._progress

    def _list_models(self) -> list[_Card]:
        is_waiting = False
        while True:
            with self._request("GET", "/v1/models", timeout=_LIST_SECONDS) as response:
                if response.status_code == 200:
                    return _Cards.model_validate_json(response.read()).data
                refusal = self._refusal(response)
                if response.status_code != 503:
                    raise refusal
            if not is_waiting:
                note(f"{refusal} Waiting for it.", DIM)
            is_waiting = True
            time.sleep(_POLL_SECONDS)

    def _chunks(self, body: dict[str, Any]) -> Iterator[_Chunk]:
        content = json.dumps(body)  # as ASCII, since an argument may hold bytes that are no text
        with self._request("POST", "/v1/chat/completions", content=content, timeout=_TIMEOUT) as response:
            if response.status_code != 200:
                raise self._refusal(response)
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    chunk = _Chunk.model_validate_json(line.removeprefix("data: "))
                    if chunk.error:
                        raise GenerationError(chunk.error.message)
                    yield chunk

    @contextmanager
    def _request(self, method: str, route: str, **options: Any) -> Iterator[httpx2.Response]:
        """Each has a connection of its own, whose closing tells the server to stop."""
        url, headers = (
            self._address.url_of(route),
            self._address.headers | {"Content-Type": "application/json"},
        )
        try:
            with httpx2.stream(method, url, headers=headers, trust_env=False, **options) as response:
                yield response
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise GenerationError(f"Cannot connect to {self._address}: {connect_problem(error)}.") from None
        except httpx2.TimeoutException:
            raise GenerationError(f"The server has not answered in {_LIST_SECONDS} s.") from None
        except httpx2.HTTPError:
            raise GenerationError(BROKEN) from None
        except ValidationError:
            raise GenerationError(f"{NOT_OURS}: {route} gave a reply of another shape.") from None

    def _refusal(self, response: httpx2.Response) -> RequestError | GenerationError:
        status = response.status_code
        if status == 401:
            return RequestError(self._address.key_problem)
        try:
            error = _Chunk.model_validate_json(response.read()).error
        except ValidationError:
            error = None
        if error is None:  # it comes from a proxy, or from another program
            return GenerationError(f"{self._address} answered with HTTP status {status}.")
        if status >= 500:
            return GenerationError(error.message)
        return RequestError(error.message, "prompt" if error.code == "context_length_exceeded" else None)


def _choose(cards: list[_Card], model: str | None) -> _Card:
    """As on the server, a model that is alone answers to any name."""
    able = [card for card in cards if "chat" in card.capabilities]
    if not able:
        raise ModelError("The server has no model that can chat.")
    if model is None:
        return able[0]
    for spelled in (str, lambda name: full_name(name).lower()):  # as it is, or as Ollama compares names
        if named := [card for card in able if spelled(card.id) == spelled(model)]:
            return named[0]
    if len({card.root for card in cards}) == 1:
        return able[0]
    names = ", ".join(card.id for card in able)
    raise ModelError(f"The server has no chat model {model!r}. It has: {names}.")
