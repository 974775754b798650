"""Qwen3-Reranker: a Qwen3 that is asked whether a document answers a query. The prompt is its publisher's."""

import re
from collections.abc import Callable

from longstride.checkpoints import Checkpoint
from longstride.checkpoints.pipeline import Pipeline
from longstride.errors import ModelError

_QUESTION = "Judge whether the Document meets the requirements based on the Query and the Instruct provided."
OPENING = (
    f'<|im_start|>system\n{_QUESTION} Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
DOCUMENT_LABEL = "\n<Document>:"  # a space and the document follow
QUERY = "<Instruct>: {instruction}\n<Query>: {query}" + DOCUMENT_LABEL
ENDING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"

_NAME = re.compile(r"qwen3[-_]reranker[^/\\]*[/\\]*$|models--[\w.-]+--qwen3-reranker", re.IGNORECASE)


def is_named(checkpoint: Checkpoint) -> bool:
    """Its first releases have the files of a chat model, so only the name tells them from one."""
    return checkpoint.config.text("model_type") == "qwen3" and _NAME.search(checkpoint.name) is not None


def answer_tokens(
    checkpoint: Checkpoint, pipeline: Pipeline, token_id: Callable[[str], int | None], template: str
) -> tuple[int, int]:
    """Returns the tokens "yes" and "no". A decoder that is asked in another way is refused."""
    yes, no = token_id("yes"), token_id("no")
    asks_alike = is_named(checkpoint) or _QUESTION in template
    if yes is None or no is None or not asks_alike or pipeline.answer_tokens not in ((), (yes, no)):
        raise ModelError(
            f"{checkpoint.name} is not supported: of the decoders that rerank, Qwen3-Reranker is."
        )
    return yes, no
