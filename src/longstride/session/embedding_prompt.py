"""Checks a query for an encoder and makes its inputs: the only place where they are framed or cut."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np

from longstride.engine.packer import Input
from longstride.errors import FieldError, RequestError
from longstride.loading.encoder import EncoderRecording
from longstride.models import Decoder, qwen3_reranker
from longstride.sampling.sampler import check_token_ids
from longstride.session.embedding_query import EmbeddingQuery, RerankQuery
from longstride.text.messages import check_text

# Every model takes these two names. Each stands for the first of its prompts that the model has, or for none.
_ROLES = {
    "query": ("query", "search_query"),
    "document": ("document", "passage", "corpus", "search_document"),
}


@dataclass
class Prepared:
    inputs: list[Input] = field(default_factory=list)
    truncated: list[int] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(each.length for each in self.inputs)


def prepare_texts(model: EncoderRecording, query: EmbeddingQuery) -> Prepared:
    _check_count(query.dimensions, "dimensions", model.graph.outputs["result"].width)
    _check_flags(truncate=query.truncate, normalize=False if query.normalize is None else query.normalize)
    frame, prompt, prepared = model.frame, _prompt(model, query), Prepared()
    texts = [prompt + check_text(each, "input") for each in query.inputs if isinstance(each, str)]
    encoded = model.tokenizer.encode(texts)
    unpooled = 0
    if prompt and not model.pipeline.pools_prompt:
        unpooled = len(frame.before) + len(next(model.tokenizer.encode([prompt])))
    for index, given in enumerate(query.inputs):
        is_text = isinstance(given, str)
        own = next(encoded) if isinstance(given, str) else _unframed(model, query, given)
        kept = _room(model, prepared, len(own), query.truncate, "input", f"[{index}] has")
        if not (tokens := [*frame.before, *own[:kept], *frame.after]):
            raise FieldError("", "input", f"[{index}] is empty.")
        skipped = min(unpooled * is_text, len(tokens) - 1)
        prepared.inputs.append(Input((np.array(tokens, np.int32),), len(tokens), skipped))
    return prepared


def prepare_pairs(model: EncoderRecording, query: RerankQuery) -> Prepared:
    _check_count(query.top_n, "top_n", None)
    _check_flags(truncate=query.truncate)
    frame, prepared, asked = model.frame, Prepared(), check_text(query.query, "query")
    documents = [check_text(document, "documents") for document in query.documents]
    instruction = None if query.instruction is None else check_text(query.instruction, "instruction")
    label: list[int] = []  # which ends the first part, and must survive its being cut
    if isinstance(model.architecture, Decoder):
        instruction = instruction or model.pipeline.default_prompt or qwen3_reranker.INSTRUCTION
        asked = qwen3_reranker.QUERY.format(instruction=instruction, query=asked)
        documents = [f" {document}" for document in documents]
        label = next(model.tokenizer.encode([qwen3_reranker.DOCUMENT_LABEL]))
    elif instruction is not None:
        raise FieldError(f"{model.checkpoint.name} takes no ", "instruction", ". Leave it out.")
    else:
        asked = model.pipeline.default_prompt + asked
    first = next(model.tokenizer.encode([asked]))
    opening = np.array([*frame.before, *first[: model.context]], np.int32)
    for index, second in enumerate(model.tokenizer.encode(documents)):
        subject = f"[{index}] and the query have"
        room = _room(model, prepared, len(first) + len(second), query.truncate, "documents", subject)
        kept = _first_share(len(first), len(second), room)
        restored = label[:kept] if kept < len(first) else []
        shared = opening[: len(frame.before) + kept - len(restored)]
        own = np.array([*restored, *frame.between, *second[: room - kept], *frame.after], np.int32)
        typed = len(shared) + (len(own) if frame.second_type_at is None else frame.second_type_at)
        prepared.inputs.append(Input((shared, own), typed))
    return prepared


def _room(
    model: EncoderRecording, prepared: Prepared, own: int, truncate: bool, name: str, subject: str
) -> int:
    """Returns how many of the next input's `own` tokens are kept: all, unless it may be cut and has to be."""
    total = own + len(model.frame)
    if total <= model.context:
        return own
    if not truncate:
        problem = (
            f"{subject} {total} tokens, but the model's limit is {model.context}. "
            f"Split the text, or set truncate to cut its end.{model.context_advice}"
        )
        raise FieldError("", name, problem, "context_length_exceeded")
    prepared.truncated.append(len(prepared.inputs))
    return model.context - len(model.frame)


def _first_share(first: int, second: int, room: int) -> int:
    """Shares the room between a pair by cutting the longer, as the models were trained."""
    return min(first, max(room - second, (room + (first > second)) // 2))


def _prompt(model: EncoderRecording, query: EmbeddingQuery) -> str:
    name, prompts = query.prompt_name, model.pipeline.prompts
    if query.prompt is not None:
        if name is not None:
            raise FieldError("Give prompt or ", "prompt_name", ", not both.")
        return check_text(query.prompt, "prompt")
    if name is None:
        return model.pipeline.default_prompt
    if check_text(name, "prompt_name") in _ROLES:
        return next(filter(None, map(prompts.get, _ROLES[name])), "")
    if name not in prompts:
        known = ", ".join(_ROLES | prompts)
        raise FieldError("", "prompt_name", f" is {reprlib.repr(name)}, but the model has only {known}.")
    return prompts[name]


def _unframed(model: EncoderRecording, query: EmbeddingQuery, given: Sequence[int]) -> list[int]:
    """Checks a list of tokens. One without the model's frame was most likely made by another tokenizer."""
    tokens, before, after = list(given), model.frame.before, model.frame.after
    if query.prompt or query.prompt_name:
        raise FieldError("A prompt goes only before text, but ", "input", " holds tokens.")
    end = len(tokens) - len(after)
    if end < len(before) or tokens[: len(before)] != before or tokens[end:] != after:
        shape = ", ".join(map(str, [*before, "...", *after]))
        problem = (
            f" holds tokens that are not this model's, whose lists have the form [{shape}]. Send text: "
            "in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False."
        )
        raise FieldError("", "input", problem)
    check_token_ids(tokens, model.architecture.vocabulary, "input")
    return tokens[len(before) : end]


def _check_count(value: object, name: str, most: int | None) -> None:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if value is not None and not (is_integer and 1 <= value <= (most or value)):  # type: ignore[operator]
        bound = f"from 1 to {most}" if most else "of at least 1"
        raise FieldError("", name, f" must be an integer {bound}, not {reprlib.repr(value)}.")


def _check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise RequestError(f"{name} must be True or False, not {reprlib.repr(value)}.", name)
