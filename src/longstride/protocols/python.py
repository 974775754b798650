"""The Python API's arguments. Messages and tools are OpenAI's, and are read by the server's own code."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeAlias, TypedDict

from longstride.errors import FieldError, RequestError
from longstride.protocols.body import HISTORY_FIELDS, mended
from longstride.protocols.chat import ChatFields
from longstride.protocols.completions import with_suffix
from longstride.protocols.local_pictures import LocalPictures
from longstride.sampling import SamplingParams
from longstride.session.embedding_query import EmbeddingQuery, RerankQuery
from longstride.session.prompt import numbered
from longstride.session.query import Chat, Query, RawText
from longstride.text.messages import check_text, map_strings

Prompt: TypeAlias = str | Sequence[int]
Conversation: TypeAlias = Sequence[Mapping[str, Any]]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None


class CommonOptions(TypedDict, total=False):
    """The keywords of every call."""

    cache_salt: str | None
    lora: str | None  # the name of one of the LLM's adapters


class TextOptions(CommonOptions, total=False):
    """The keywords of `complete`."""

    suffix: str | None  # the text after the answer, for a model that can fill in the middle


class ChatOptions(CommonOptions, total=False):
    """The keywords of `chat`, each as in OpenAI's chat completions."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any] | None


class StreamOptions(TextOptions, ChatOptions, total=False):
    """The keywords of `stream`, which takes either kind of prompt."""


def text_query(prompts: Any, params: Params, options: TextOptions) -> Query:
    items = _listed(prompts, "prompts")
    is_one = isinstance(items, str) or (len(items) > 0 and not _is_list(items[0]))
    return _query([items] if is_one else items, params, options, are_chats=False)


def chat_query(conversations: Any, params: Params, options: ChatOptions) -> Query:
    if isinstance(conversations, str):
        raise RequestError('chat takes messages, as in [{"role": "user", "content": "Hi"}].', "messages")
    items = _listed(conversations, "messages")
    is_one = len(items) == 0 or not isinstance(items[0], list | tuple)
    return _query([items] if is_one else items, params, options, are_chats=True)


def stream_query(prompt_or_messages: Any, params: Params, options: StreamOptions) -> Query:
    items = _listed(prompt_or_messages, "prompt")
    is_chat = len(items) > 0 and isinstance(items[0], Mapping)
    return replace(_query([items], params, options, are_chats=is_chat), streamed=True)


class EmbedOptions(TypedDict, total=False):
    """The keywords of `embed`."""

    prompt_name: str | None
    prompt: str | None
    dimensions: int | None
    normalize: bool | None
    truncate: bool


class RerankOptions(TypedDict, total=False):
    """The keywords of `rerank`."""

    top_n: int | None
    instruction: str | None
    truncate: bool


def embedding_query(texts: Any, options: EmbedOptions) -> tuple[EmbeddingQuery, bool]:
    """Returns the query, and whether it was given one text or token list rather than a list of them."""
    items = _listed(texts, "texts")
    is_one = isinstance(items, str) or (len(items) > 0 and isinstance(items[0], Integral))
    inputs = [_listed(item, f"texts[{index}]") for index, item in enumerate([items] if is_one else items)]
    for index, item in enumerate(inputs):
        if not (isinstance(item, str) or all(isinstance(token, Integral) for token in item)):
            raise FieldError(
                "", "texts", f"[{index}] must be a string or token ids, not {reprlib.repr(item)}."
            )
    return EmbeddingQuery(inputs, **options), is_one


def rerank_query(query: Any, documents: Any, options: RerankOptions) -> RerankQuery:
    if isinstance(documents, str):
        raise FieldError("", "documents", " must be a list of strings, not one string.")
    return RerankQuery(query, _listed(documents, "documents"), **options)


def _query(items: Sequence[Any], params: Params, options: Mapping[str, Any], *, are_chats: bool) -> Query:
    for name, value in options.items():
        if name not in StreamOptions.__annotations__:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        if value and not are_chats and name not in TextOptions.__annotations__:
            raise FieldError("", name, " needs messages, not a raw prompt.")
        if value is not None and are_chats and name not in ChatOptions.__annotations__:
            raise FieldError("", name, " needs a raw prompt, not messages.")
    each: Sequence[Any] = (
        params
        if isinstance(params, list | tuple)
        else [SamplingParams() if params is None else params] * len(items)
    )
    if len(each) != len(items):
        raise RequestError(
            f"Give one SamplingParams, or one for each of the {len(items)} prompts, not {len(each)}."
        )
    fields = {
        name: mended(value, name) if name in HISTORY_FIELDS else map_strings(value, str, name)
        for name, value in options.items()
    }
    salt, lora, suffix = (
        optional_text(fields.pop(name, None), name) for name in ("cache_salt", "lora", "suffix")
    )
    prompts = []
    for index, (item, own) in enumerate(zip(items, each, strict=True)):
        with numbered(index, items):
            if not isinstance(own, SamplingParams):
                raise FieldError("", "params", f" must be a SamplingParams, not {reprlib.repr(own)}.")
            prompts.append(_chat(item, fields) if are_chats else with_suffix(_text(item), suffix))
    return Query(prompts, list(each), salt, lora=lora)


def optional_text(value: object, name: str) -> str | None:
    return None if value is None else check_text(value, name)


def _chat(messages: object, fields: dict[str, Any]) -> Chat:
    pictures = LocalPictures()
    return pictures.opened(
        ChatFields.read(fields | {"messages": mended(pictures.as_json(messages), "messages")}).chat()
    )


def _text(prompt: object) -> RawText | Sequence[int]:
    items = _listed(prompt, "prompt")
    return RawText(items) if isinstance(items, str) else items


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def _listed(value: Any, name: str) -> Sequence[Any]:
    """A string or a list. Arrays and tensors become lists."""
    if not _is_list(value) or isinstance(value, bytes | bytearray):
        raise FieldError("", name, f" must be a string or a list, not {reprlib.repr(value)}.")
    return value if isinstance(value, Sequence) else list(value.tolist())
