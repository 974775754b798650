"""OpenAI's /v1/embeddings."""

import base64
from typing import Annotated, Literal

from pydantic import PlainValidator

from longstride.errors import FieldError
from longstride.protocols import limits
from longstride.protocols.fields import Body, Json
from longstride.session.embedding_query import EmbeddingQuery, Embeddings

# The names that other providers' clients give to the two roles.
_INPUT_TYPES = {"search_query": "query", "passage": "document", "search_document": "document"}


def _inputs(value: object) -> list[str | list[int]]:
    def is_tokens(item: object) -> bool:
        return isinstance(item, list) and len(item) > 0 and all(type(token) is int for token in item)

    inputs = [value] if isinstance(value, str) or is_tokens(value) else value
    if not (isinstance(inputs, list) and inputs and all(isinstance(i, str) or is_tokens(i) for i in inputs)):
        raise ValueError("should be a string, a list of token ids, or a list of one or more of either")
    return inputs


class EmbeddingsBody(Body):
    model: str | None = None
    input: Annotated[list[str | list[int]], PlainValidator(_inputs)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False
    normalize: bool | None = None
    add_special_tokens: Literal[True] = True
    prompt_name: str | None = None
    input_type: Literal["query", "document", "search_query", "search_document", "passage"] | None = None
    # These are read only to be refused: whoever sends one expects it to change the vectors.
    prompt: str = ""
    instruction: str = ""

    def as_query(self) -> EmbeddingQuery:
        check_size(len(self.input), "input")
        if self.prompt or self.instruction:
            problem = " is not supported here. Put it before each text, or give prompt_name."
            raise FieldError("", "prompt" if self.prompt else "instruction", problem, "unsupported_parameter")
        role = _INPUT_TYPES.get(self.input_type or "", self.input_type)
        if role and self.prompt_name and self.prompt_name not in (role, self.input_type):
            raise FieldError("", "input_type", " and prompt_name are one setting, and they differ. Give one.")
        return EmbeddingQuery(
            self.input,
            prompt_name=self.prompt_name or role,
            dimensions=self.dimensions,
            normalize=self.normalize,
            truncate=self.truncate,
        )

    def reply(self, model: str, result: Embeddings) -> Json:
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": vector.tolist()
                if self.encoding_format == "float"
                else base64.b64encode(vector.tobytes()).decode(),
            }
            for index, vector in enumerate(result.vectors.astype("<f4", copy=False))
        ]
        reply = {"object": "list", "data": data, "model": model, "usage": usage(result.tokens)}
        return reply | ({"truncated": result.truncated} if self.truncate else {})


def check_size(count: int, field: str) -> None:
    if count > limits.ENCODER_INPUTS:
        raise FieldError("", field, f" has {count} items, but the limit is {limits.ENCODER_INPUTS}.")


def usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
