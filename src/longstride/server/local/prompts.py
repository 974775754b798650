"""From a query to the engine's requests. Slow for long prompts, so it runs on a worker thread."""

from longstride.engine.model import Model
from longstride.engine.request import Request
from longstride.errors import RequestError
from longstride.server.backend import Chat, Prompt, Query, RawText
from longstride.server.errors import ApiError
from longstride.text import Tokenizer


def encode(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    if isinstance(prompt, RawText):
        return tokenizer.encode(prompt.text, add_special_tokens=prompt.add_special_tokens)
    if isinstance(prompt, Chat):
        if not tokenizer.has_chat_template:
            raise RequestError("This model has no chat template. Use /v1/completions.", "messages")
        return tokenizer.encode_chat(
            prompt.messages,
            add_generation_prompt=prompt.add_generation_prompt,
            template_kwargs=prompt.template_kwargs,
            answer_start=prompt.answer_start,
        )
    return prompt


def make_requests(model: Model, query: Query) -> list[Request]:
    requests = []
    for index, prompt in enumerate(query.prompts):
        tokens = encode(model.tokenizer, prompt)
        starts_text = isinstance(prompt, Chat) and not prompt.answer_start
        try:
            requests.append(
                model.request(tokens, query.params, starts_text=starts_text, cache_salt=query.cache_salt)
            )
        except RequestError as error:
            too_long = error.param == "prompt" and len(tokens) >= model.context
            raise ApiError(
                f"Prompt {index}: {error}" if len(query.prompts) > 1 else str(error),
                param=error.param,
                code="context_length_exceeded" if too_long else None,
            ) from None
    return requests
