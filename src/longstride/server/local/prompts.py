"""From a query to the engine's requests. Long prompts and new grammars are slow, so it runs on workers."""

from dataclasses import replace

from longstride.engine.request import Request
from longstride.errors import RequestError
from longstride.loading.model import Model
from longstride.server.backend import Chat, Prompt, Query, RawText
from longstride.server.errors import ApiError
from longstride.server.local.tools import tool_constraint
from longstride.text import Tokenizer
from longstride.text.tools import ToolFormat


def encode(tokenizer: Tokenizer, form: ToolFormat, prompt: Prompt) -> list[int]:
    if isinstance(prompt, RawText):
        return tokenizer.encode(prompt.text, add_special_tokens=prompt.add_special_tokens)
    if not isinstance(prompt, Chat):
        return prompt
    if not tokenizer.has_chat_template:
        raise RequestError("This model has no chat template. Use /v1/completions.", "messages")
    return form.encode_chat(
        prompt.messages,
        prompt.tools,
        add_generation_prompt=prompt.add_generation_prompt,
        template_kwargs=prompt.template_kwargs,
        answer_start=prompt.answer_start,
    )


def make_requests(
    model: Model, form: ToolFormat, query: Query, encoded: list[list[int]], seeds: list[int] | None
) -> list[Request]:
    constraint = tool_constraint(model, form, query.tool_use, query.params) if query.tool_use else None
    requests = []
    for index, (prompt, tokens) in enumerate(zip(query.prompts, encoded, strict=True)):
        try:
            request = model.request(
                tokens,
                replace(query.params, seed=seeds[index]) if seeds else query.params,
                starts_text=isinstance(prompt, Chat) and not prompt.answer_start,
                cache_salt=query.cache_salt,
                tool_grammar=constraint,
                tool_markers=form.markers if constraint else (),
            )
        except RequestError as error:
            is_prompts = error.param == "prompt"
            raise ApiError(
                f"Prompt {index}: {error}" if is_prompts and len(encoded) > 1 else str(error),
                param=error.param,
                code="context_length_exceeded" if is_prompts and len(tokens) >= model.context else None,
            ) from None
        requests.append(request)
    return requests
