"""llama.cpp's /infill, which editor plug-ins such as llama.vim and llama.vscode call."""

import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Annotated, ClassVar

from pydantic import Field

from longstride.protocols.errors import ApiError, openai_error
from longstride.protocols.fields import Fields, Items, Json
from longstride.protocols.generation import GenerationBody
from longstride.protocols.reply import Reply
from longstride.session.events import Piece, Started
from longstride.session.query import Infill, Query

_MAX_RESPONSE_FIELDS = 64


class OtherFile(Fields):
    filename: str = "untitled"
    text: str


class InfillBody(GenerationBody):
    spelling: ClassVar[Mapping[str, str]] = {"prompt": "input_prefix", "suffix": "input_suffix"}

    input_prefix: str
    input_suffix: str
    input_extra: Items[OtherFile] = []  # noqa: RUF012 (pydantic copies it)
    prompt: str = ""  # the rest of the prefix: plug-ins send the cursor's line apart
    n_indent: Annotated[int, Field(ge=0)] = 0
    response_fields: Annotated[Items[str], Field(max_length=_MAX_RESPONSE_FIELDS)] | None = None
    # The plug-ins send these two with every request, so they are taken, though they have no effect. A time
    # limit would make the answer depend on the machine, and the samplers have one order.
    t_max_predict_ms: float | None = None
    samplers: Items[str] | None = None

    def query(self) -> Query:
        files = [(file.filename, file.text) for file in self.input_extra]
        return self.make_query(
            [Infill(self.input_prefix + self.prompt, self.input_suffix, files, self.n_indent)]
        )

    def reply(self, model: str, started: Started) -> "InfillReply":
        return InfillReply(model, started, self.response_fields or ())


class InfillReply(Reply):
    id_prefix = "infill-"
    names_events = False

    def __init__(self, model: str, started: Started, fields: Sequence[str]) -> None:
        super().__init__(model, started)
        self._fields = fields
        self._began = time.perf_counter()
        self._tokens = 0
        self._decode_seconds = 0.0

    async def collect(self, batches: AsyncIterator[list[Piece]]) -> None:
        async for pieces in batches:
            for piece in pieces:
                self.stream(piece)

    def opening(self) -> list[Json]:
        return []

    def chunks(self, piece: Piece) -> list[Json]:
        self._tokens, self._decode_seconds = self._tokens + len(piece.token_ids), piece.decode_seconds
        return [self._chunk(piece.text, piece.token_ids)] if piece.text or piece.token_ids else []

    def keep_alive(self) -> list[Json]:
        return [self._chunk("", [])]

    def closing(self) -> list[Json]:
        return [self._last("")]

    def failure(self, error: ApiError) -> list[Json]:
        return [openai_error(error)]

    def whole(self) -> Json:
        return self._last(self.results[0].text)

    def _chunk(self, text: str, tokens: list[int]) -> Json:
        counts = {"tokens_predicted": self._tokens, "tokens_evaluated": len(self.started.prompts[0])}
        return {"index": 0, "content": text, "tokens": tokens, "stop": False, **counts}

    def _last(self, text: str) -> Json:
        result, usage = self.results[0], self.usage()
        stop = result.stop_reason
        prompt_seconds = max(0, time.perf_counter() - self._began - self._decode_seconds)
        reply: Json = self._chunk(text, []) | {
            "stop": True,
            "model": self.model,
            "stop_type": "word" if isinstance(stop, str) else "limit" if stop is None else "eos",
            "stopping_word": stop if isinstance(stop, str) else "",
            "has_new_line": "\n" in result.text,
            "truncated": False,  # a prompt that does not fit is refused
            "tokens_cached": usage.cached,
            "timings": {
                "cache_n": usage.cached,
                **_timing("prompt", usage.prompt - usage.cached, prompt_seconds),
                **_timing("predicted", usage.generated, self._decode_seconds),
            },
            **self.extensions(),
        }
        flat = reply | {
            f"{name}/{key}": reply[name][key] for name in ("timings", "speculation") for key in reply[name]
        }
        return {name: flat[name] for name in self._fields if name in flat} if self._fields else reply


def _timing(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0,
        f"{phase}_per_second": tokens / seconds if seconds else 0,
    }
