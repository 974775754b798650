"""Turns an item into the request that it stands for, and that into the reply the server would give."""

import hashlib
import json
import math
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from longstride.batch.items import Item
from longstride.batch.template import Template, find_field, is_empty
from longstride.errors import GenerationError, LongstrideError, RequestError
from longstride.pictures import Source
from longstride.protocols.body import parse_json
from longstride.protocols.chat import ChatBody
from longstride.protocols.completions import CompletionBody
from longstride.protocols.embeddings import EmbeddingsBody
from longstride.protocols.errors import ApiError
from longstride.protocols.fields import Json
from longstride.protocols.generation import GenerationBody
from longstride.protocols.local_pictures import LocalPictures
from longstride.protocols.rerank import RerankBody
from longstride.protocols.responses import ResponsesBody
from longstride.protocols.spellings import without_data
from longstride.sampling import SamplingParams
from longstride.sampling.params import CONSTRAINTS
from longstride.session.embedding import EncoderSession
from longstride.session.kinds import encoder_of, generator_of
from longstride.session.query import Chat, Query
from longstride.session.session import Session

Route: TypeAlias = type[GenerationBody] | type[EmbeddingsBody] | type[RerankBody]

_ROUTES: dict[str, Route] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/embeddings": EmbeddingsBody,
    "/v1/rerank": RerankBody,
}


@dataclass(frozen=True)
class Request:
    """A body for a route, not yet checked."""

    route: Route
    data: Json
    prompt: str | None = None  # if it was made of a bare one
    folder: Path | None = None  # where its pictures' paths start. With None they come inline, as to a server


def custom_id(item: Item) -> str | int | None:
    for name in ("custom_id", "id"):
        with suppress(RequestError):  # two columns of that name
            key = find_field(name, item.fields)
            value = item.fields.get(key or "")
            if key and type(value) in (str, int):
                return value
            if key and isinstance(value, float) and math.isfinite(value):  # pandas writes 2 as 2.0
                return int(value) if value.is_integer() else str(value)
    return None


def read_request(item: Item, template: Template | None, raw: bool, system: str | None = None) -> Request:
    """Reads the request. `system` is for one that has none. If empty, it turns an item's own field off."""
    request = _read_request(item, template, raw)
    own = None if system == "" else _own_system(item, template)
    if own and request.route is CompletionBody:
        raise RequestError(
            "A raw prompt has no system message. To ignore that field, give --system ''.", "system"
        )
    if (own or system) and request.route in (ChatBody, ResponsesBody) and not _has_system(request.data):
        return replace(request, data=request.data | {"system": own or system})
    return request


def has_system_field(item: Item, template: Template | None) -> bool:
    with suppress(RequestError):  # two fields of that name
        return bool(_own_system(item, template))
    return True


def _own_system(item: Item, template: Template | None) -> object:
    """Returns the item's system message: its field called system, unless the template takes that as data."""
    if (template and template.names("system")) or not (key := find_field("system", item.fields)):
        return None
    return None if is_empty(item.fields[key]) else item.fields[key]


def _has_system(body: Json) -> bool:
    match body.get("messages") or body.get("input"):
        case [{"role": "system" | "developer"}, *_]:
            return True
    return bool(body.get("system") or body.get("instructions"))


def _read_request(item: Item, template: Template | None, raw: bool) -> Request:
    if item.fault:
        raise RequestError(item.fault)
    if template and (pictures := template.pictures(item.fields)):
        message = {"role": "user", "content": template.fill(item.fields), "images": pictures}
        return Request(ChatBody, {"messages": [message]}, folder=template.folder)
    if template:
        return _from_prompt(template.fill(item.fields), {}, raw)
    fields = without_data({key.strip().lower(): v for key, v in item.fields.items() if not is_empty(v)})
    fields.pop("system", None)
    given = [name for name in ("prompt", "messages") if name in fields]
    if len(given) > 1:
        raise RequestError("It has both prompt and messages. Give one.")
    if "messages" in fields:
        return Request(ChatBody, fields)
    if "prompt" in fields:
        return _from_prompt(fields.pop("prompt"), fields, raw)
    if not isinstance(fields.get("body"), dict):
        raise RequestError(
            "It needs prompt, messages, or a url and a body object. Or else give a --template."
        )
    url, method = fields.get("url"), fields.get("method", "POST")
    if not isinstance(url, str) or url not in _ROUTES:
        raise RequestError(f"url must be one of {', '.join(_ROUTES)}, not {reprlib.repr(url)}.", "url")
    if not isinstance(method, str) or method.upper() != "POST":
        raise RequestError(f"method must be POST, not {reprlib.repr(method)}.", "method")
    return Request(_ROUTES[url], fields["body"])


def _from_prompt(prompt: object, fields: Json, raw: bool) -> Request:
    """Makes a request of a bare prompt, as `longstride run` does."""
    if not isinstance(prompt, str):
        raise RequestError(f"prompt must be a string, not {reprlib.repr(prompt)}.", "prompt")
    if not prompt:
        raise RequestError("The prompt is empty.", "prompt")
    if raw:
        return Request(CompletionBody, fields | {"prompt": prompt}, prompt)
    return Request(ChatBody, fields | {"messages": [{"role": "user", "content": prompt}]}, prompt)


def default_seed(index: int) -> int:
    """Returns a seed that depends on a request's place alone, so any run of a job gives the same answers.

    It is part of the output's format. 53 bits survive a JSON reader that has only doubles.
    """
    return int.from_bytes(hashlib.sha256(str(index).encode()).digest()[:8]) >> 11


class Call:
    """One request's way through the server's protocol code. Both steps raise what the server would send."""

    def __init__(
        self, request: Request, session: Session | EncoderSession, flags: dict[str, Any], index: int
    ) -> None:
        """`flags` are sampling parameters, and `truncate`."""
        self._session, self.choices = session, 1
        self.pictures: list[Source] = []
        flags = dict(flags)
        defaults = {"truncate": flags.pop("truncate", False)}
        if request.prompt and isinstance(session, EncoderSession):
            request = Request(EmbeddingsBody, {"input": request.prompt})
        data = request.data if issubclass(request.route, GenerationBody) else defaults | request.data
        with _as_sent():
            self._body = body = request.route.read(parse_json(json.dumps(data).encode()))
            if isinstance(body, GenerationBody):
                with body.blaming():
                    query = body.query()
                    if request.folder and isinstance(chat := query.prompts[0], Chat):
                        query = replace(query, prompts=[LocalPictures(request.folder).opened(chat)])
                    params = _with_flags(request, body, query, {"seed": default_seed(index)} | flags)
                self._query = replace(
                    query, params=[params] * len(query.prompts), streamed=False, call="batch"
                )
                self.choices, self.pictures = self._query.choices, query.pictures

    async def reply(self) -> Json | list[Json]:
        body, session = self._body, self._session
        with _as_sent(), body.blaming():
            if isinstance(body, EmbeddingsBody):
                return body.reply(
                    session.name, await encoder_of(session, "embedding").aembed(body.as_query())
                )
            if isinstance(body, RerankBody):
                return body.reply(session.name, await encoder_of(session, "rerank").arerank(body.as_query()))
            generator = generator_of(session)
            lora = _adapter(body.as_given.get("model"), generator)
            async with generator.generate(replace(self._query, lora=lora)) as (started, batches):
                reply = body.reply(lora or session.name, started)
                await reply.collect(batches)
            return reply.whole()


def _adapter(model: object, session: Session) -> str | None:
    """Returns the adapter that a line's `model` names. As on a server, any name will do if there is none."""
    names = session.model.adapters
    if not (names and model) or model == session.name:
        return None
    if isinstance(model, str) and model in names:
        return model
    problem = (
        f"The model {reprlib.repr(model)} is not one of this job's: {', '.join((session.name, *names))}."
    )
    raise ApiError(problem, 404, param="model", code="model_not_found")


@contextmanager
def _as_sent() -> Iterator[None]:
    try:
        yield
    except Exception as cause:
        if isinstance(cause, MemoryError) or isinstance(cause.__cause__, MemoryError):
            # No fault of the line's, so it gets no record, and is answered when the job resumes.
            raise LongstrideError(
                "The machine ran out of memory. Free some or lower --cache-memory, and the job can resume."
            ) from None
        if type(cause) is GenerationError:  # its record tells of it, where the server would log it
            raise ApiError(str(cause), 500) from None
        raise ApiError.wrapping(cause) from None


def _with_flags(
    request: Request, body: GenerationBody, query: Query, flags: dict[str, Any]
) -> SamplingParams:
    """Fills in from the flags what a request leaves out. One with a format or tools takes no constraint."""
    params, given = query.params[0], body.model_fields_set
    values = {name: value for name, value in flags.items() if getattr(params, name) is None}
    if params.constrained or query.uses_tools or "response_format" in given:  # even plain text
        values = {name: value for name, value in values.items() if name not in CONSTRAINTS}
    if request.route is CompletionBody and "max_tokens" not in given:  # the route's own default is 16
        values["max_tokens"] = flags.get("max_tokens", None if request.prompt else params.max_tokens)
    return replace(params, **values)
