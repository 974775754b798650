"""The only place where a prompt is made: from a query to checked requests, so the engine meets no bad input.

Long prompts and new grammars take a while, so none of this runs on an event loop or on the engine's thread.
"""

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import NamedTuple

from longstride.engine.picture_encoder import Picture
from longstride.engine.request import Request
from longstride.errors import ContextError, FieldError, RequestError
from longstride.graph import LoadedAdapter
from longstride.loading.model import Model
from longstride.sampling import SamplingParams
from longstride.sampling.grammar import grammar_source
from longstride.sampling.params import CONSTRAINTS
from longstride.sampling.sampler import check_token_ids
from longstride.sampling.usual import with_usual_sampling
from longstride.session.history import fit, template_messages, with_presets
from longstride.session.pictures import ChatPictures, with_pictures
from longstride.session.query import Chat, Infill, Prompt, Query, RawText
from longstride.session.tool_grammar import ToolUse, tool_constraint
from longstride.text.infill import InfillFormat
from longstride.text.messages import check_text
from longstride.text.reasoning import Phase
from longstride.text.template_traits import can_switch_reasoning, nearest_effort
from longstride.text.tools import Tool

BAN = -100.0  # the strongest logit bias


class Encoded(NamedTuple):
    """A prompt's tokens, and the pictures that have slots among them."""

    tokens: list[int]
    pictures: Sequence[Picture] = ()


def encode(model: Model, prompt: Prompt) -> list[int]:
    if isinstance(prompt, Chat):
        return _encode_chat(model, prompt, None).tokens
    if isinstance(prompt, RawText):
        return model.tokenizer.encode(prompt.text, add_special_tokens=prompt.add_special_tokens)
    if isinstance(prompt, Infill):
        return _infill_format(model).encode(
            prompt.prefix, prompt.suffix, prompt.files, add_special_tokens=prompt.add_special_tokens
        )
    return [token if type(token) is int else _as_token(token) for token in prompt]


def _encode_chat(model: Model, prompt: Chat, cache_salt: str | None) -> Encoded:
    check_token_ids(prompt.context, model.program.vocabulary, "context")
    pictures = ChatPictures(model.vision, cache_salt)
    tokens = _encode_messages(model, prompt, pictures)
    repeats_bos = tokens[:1] == [model.tokenizer.bos_token_id] == list(prompt.context[:1])
    return Encoded(pictures.without_slots(prompt.context) + tokens[repeats_bos:], pictures.shown)


def _encode_messages(model: Model, prompt: Chat, pictures: ChatPictures) -> list[int]:
    presets = replace(model.presets, messages=()) if prompt.context else model.presets
    is_base_model = not (model.tokenizer.has_chat_template or presets.has_foreign_template)
    if is_base_model and prompt.plain_text is not None:
        return model.tokenizer.encode(prompt.plain_text)
    messages, answer_start = template_messages(with_presets(pictures.marked(prompt), presets)), ""
    if prompt.continues:
        if not messages or messages[-1]["role"] != "assistant":
            raise RequestError("To be continued, the last message must be an assistant's reply.", "messages")
        if "tool_calls" in messages[-1]:
            raise RequestError("The last message has tool calls, so their results must follow.", "messages")
        answer_start = messages.pop()["content"]
    effort = prompt.effort and nearest_effort(model.tokenizer, prompt.effort)
    switches = {"enable_thinking": prompt.thinking, "reasoning_effort": effort}
    tools = _distinct(prompt.tools) if _tool_use(prompt) else []
    tokens = model.tool_format.encode_chat(
        fit(messages, model.tool_traits if tools else model.traits),
        tools,
        add_generation_prompt=prompt.add_generation_prompt or prompt.continues,
        template_kwargs={name: value for name, value in switches.items() if value is not None}
        | prompt.template_kwargs,
        answer_start=answer_start,
        pictures=pictures.marks,
    )
    return pictures.with_slots(tokens)


def encode_all(model: Model, query: Query) -> list[Encoded]:
    encoded = []
    for index, prompt in enumerate(query.prompts):
        with numbered(index, query.prompts):
            encoded.append(
                _encode_chat(model, prompt, query.cache_salt)
                if isinstance(prompt, Chat)
                else Encoded(encode(model, prompt))
            )
    return encoded


def encode_again(model: Model, query: Query, prompts: list[list[int]]) -> list[Encoded]:
    """Takes over the tokens that another replica made, since a template may print the time."""
    if not query.pictures:
        return [*map(Encoded, prompts)]
    return [
        Encoded(tokens, own.pictures) for tokens, own in zip(prompts, encode_all(model, query), strict=True)
    ]


def make_requests(model: Model, query: Query, encoded: list[Encoded] | None = None) -> list[Request]:
    """A request for each prompt. `encoded` has their tokens, if those have been made already."""
    requests = []
    for index, (tokens, pictures) in enumerate(encoded or encode_all(model, query)):
        prompt, params = query.prompts[index], query.params[index]
        chat = prompt if isinstance(prompt, Chat) else None
        if chat and _needs_reasoning_closed(model, chat):
            params = replace(params, reasoning_budget=0)
        with numbered(index, query.prompts):
            request = make_request(
                model,
                tokens,
                with_usual_sampling(params, model.defaults.params) if query.usual_sampling else params,
                starts_text=chat is not None and not (chat.continues and any(chat.messages[-1].parts)),
                cache_salt=query.cache_salt,
                lora=query.lora,
                use=_tool_use(chat) if chat else None,
            )
            request = with_pictures(request, model.vision, pictures)
        if isinstance(prompt, Infill):
            request = _as_infill(request, prompt, _infill_format(model))
        if query.echo:
            text = prompt.text if isinstance(prompt, RawText) else model.tokenizer.decode(tokens)
            request = replace(request, echo=text)
        requests.append(request)
    return requests


def make_request(
    model: Model,
    tokens: list[int],
    params: SamplingParams,
    *,
    starts_text: bool = False,
    cache_salt: str | None = None,
    lora: str | None = None,
    use: ToolUse | None = None,
) -> Request:
    if not tokens:
        raise RequestError("The prompt is empty.", "prompt")
    for name in CONSTRAINTS if use else ():
        if name != "json_schema" and getattr(params, name) is not None:
            raise FieldError("", name, " cannot be used with tools. A JSON format can.")
    source, tools = tool_constraint(model, use, params) if use else (grammar_source(params), [])
    params = model.defaults.fill(params)
    if model.suppressed:
        params = replace(
            params, logit_bias={**dict.fromkeys(model.suppressed, BAN), **(params.logit_bias or {})}
        )
    room = model.context - len(tokens)
    if room < (params.max_tokens != 0):
        raise ContextError(len(tokens), model.context, model.context_advice)
    check_token_ids(tokens, model.program.vocabulary, "prompt")
    style = model.reasoning_style if starts_text else None
    assert params.seed is not None
    return Request(
        tokens,
        params,
        params.seed,
        room if params.max_tokens is None else min(params.max_tokens, room),
        starts_text,
        cache_salt,
        grammar=model.grammars.compile(source) if source else None,
        tools=tools,
        prediction=_encode_prediction(model, params.prediction) if params.prediction else [],
        style=style,
        phase=style.phase_after(tokens, model.tokenizer) if style else Phase.CONTENT,
        requires_call=use is not None and use.required,
        adapter=_adapter(model, lora),
    )


@contextmanager
def numbered(index: int, prompts: Sequence[object]) -> Iterator[None]:
    """Says which prompt an error is in, if there are several."""
    try:
        yield
    except RequestError as error:
        raise error.located(f"Prompt {index}") if len(prompts) > 1 else error from None


def _infill_format(model: Model) -> InfillFormat:
    if model.infill is None:
        problem = f" needs a model that can fill in the middle, and {model.name} has no tokens for that."
        raise FieldError("", "suffix", problem, "model_not_supported")
    return model.infill


def _as_infill(request: Request, prompt: Infill, form: InfillFormat) -> Request:
    params = request.params
    if not params.ignore_eos:
        params = replace(params, stop_token_ids=sorted({*(params.stop_token_ids or ()), *form.markers}))
    return replace(
        request, params=params, lead_in=form.prefix_last(request.prompt), min_indent=prompt.min_indent
    )


def _adapter(model: Model, name: str | None) -> LoadedAdapter | None:
    """A request that names no adapter gets the one that has no name, if there is one."""
    if name is not None and name not in model.adapters:
        known = ", ".join(map(repr, model.adapters)) or "none"
        raise RequestError(
            f"There is no adapter {reprlib.repr(name)}. This model has {known}.", "lora", "model_not_found"
        )
    return model.program.adapters.get(name)


def _needs_reasoning_closed(model: Model, chat: Chat) -> bool:
    """Whether reasoning is switched off, on a model whose template has no switch for it."""
    is_off = chat.template_kwargs.get("enable_thinking", chat.thinking) is False
    return is_off and not can_switch_reasoning(model.tokenizer)


def _tool_use(chat: Chat) -> ToolUse | None:
    """The calls that the answer may make. Without any, the prompt shows no tools."""
    choice, tools = chat.tool_choice, _distinct(chat.tools)
    known = {tool.name for tool in tools}
    for name in choice.names or ():
        if name not in known:
            raise RequestError(f"tool_choice names {name!r}, which is not in tools.", "tool_choice")
    allowed = [tool for tool in tools if choice.names is None or tool.name in choice.names]
    if choice.mode == "required" and not allowed:
        raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
    if choice.mode == "none" or not allowed:
        return None
    return ToolUse(allowed, choice.mode == "required", choice.parallel)


def _distinct(tools: Sequence[Tool]) -> list[Tool]:
    """A tool that is listed twice counts once. Two that share only their name cannot both be meant."""
    by_name: dict[str, Tool] = {}
    for tool in tools:
        if by_name.setdefault(tool.name, tool) != tool:
            raise RequestError(f"Two tools are named {tool.name!r}.", "tools")
    return list(by_name.values())


def _encode_prediction(model: Model, text: str) -> list[int]:
    tokens = model.tokenizer.encode(check_text(text, "prediction"), add_special_tokens=False)
    if len(tokens) > model.context:
        message = f"The prediction has {len(tokens)} tokens, but the context holds {model.context}."
        raise RequestError(message, "prediction")
    check_token_ids(tokens, model.program.vocabulary, "prediction")
    return tokens


def _as_token(token: object) -> int:
    if isinstance(token, Integral) and not isinstance(token, bool):
        return int(token)
    raise RequestError(f"The prompt holds {reprlib.repr(token)}, which is not a token id.", "prompt")
