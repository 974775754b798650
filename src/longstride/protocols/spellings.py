"""One table of the names that other servers give to our settings, and one of the settings that we lack.

A field that OpenAI, Anthropic, vLLM, SGLang, llama.cpp or Ollama would act on is never dropped in silence:
it is honoured on every route, or refused unless its value asks for nothing.
"""

from collections.abc import Callable, Container, Iterator
from typing import Any

from longstride.errors import FieldError

Json = dict[str, Any]

# Our name, and then the others. A dot reaches into an object.
SPELLINGS = {
    "max_tokens": (
        *("max_completion_tokens", "max_output_tokens", "max_new_tokens", "max_tokens_to_sample"),
        *("n_predict", "num_predict"),
    ),
    "min_tokens": ("min_new_tokens",),
    "stop": ("stop_sequences",),
    "repetition_penalty": ("repeat_penalty",),
    "seed": ("sampling_seed", "random_seed"),
    "n": ("n_cmpl",),
    "top_logprobs": ("n_probs",),
    "cache_salt": ("extra_key",),
    "json_schema": ("guided_json", "format", "structured_outputs.json"),
    "regex": ("guided_regex", "structured_outputs.regex"),
    "grammar": ("guided_grammar", "ebnf", "structured_outputs.grammar"),
    "guided_choice": ("structured_outputs.choice",),
    "json_object": ("structured_outputs.json_object",),
    "response_format": ("text.format", "output_config.format", "output_format"),
    "reasoning_effort": ("reasoning.effort", "output_config.effort"),
    "think": ("enable_thinking", "reasoning.enabled"),
    "reasoning_budget": (
        *("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens", "thinking_budget"),
        *("thinking.budget_tokens", "reasoning.max_tokens"),
    ),
    "instructions": ("system",),
}
# Ollama and SGLang keep settings in an object of their own.
_GROUPS = ("options", "sampling_params")
# Other servers' ways to say "none".
_UNSET: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("json_schema", "regex", "grammar", "reasoning_effort", "think"), ("",)),
    "json_object": (False,),
    "reasoning_budget": (-1,),
    "n_probs": (0,),
    "logit_bias": ([],),
    "stop": ([], "", [""]),
}
NO_LIMIT = (-1, -2)  # of tokens
_MAX_EXACT = 2**53  # a larger float may have been rounded, and a seed would then be another


def _at_most_zero(value: object) -> bool:
    return isinstance(value, int | float) and value <= 0


def _holds_no_tokens(context: object) -> bool:
    """Ollama's `context` is an earlier exchange, as token ids. Other clients mean their own data by it."""
    return not (isinstance(context, list) and all(type(item) is int for item in context))


def _has_usual_order(samplers: object) -> bool:
    """llama.cpp's clients list its default chain, most of which does nothing unless another field says so."""
    usual = ["penalties", "top_k", "top_p", "min_p", "temperature"]
    return isinstance(samplers, list) and [name for name in samplers if name in usual] in (usual, usual[1:])


# Each with the values that ask for nothing, or a test for them. An empty string or list never asks for
# anything. A route that has such a field takes it.
UNSUPPORTED: dict[str, tuple[object, ...] | Callable[[object], bool]] = {
    # On some routes only.
    "n": (1,),
    "echo": (False,),
    "logprobs": (False, 0),
    "top_logprobs": (0,),
    "tools": (),
    "tool_choice": ("auto", "none"),
    "instructions": (),
    "previous_response_id": (),
    "add_special_tokens": (False,),
    **dict.fromkeys(("suffix", "input_prefix", "input_suffix", "input_extra"), ()),
    # OpenAI and Anthropic.
    **dict.fromkeys(("audio", "web_search_options", "moderation", "conversation"), ()),
    **dict.fromkeys(("container", "compaction", "thread"), ()),
    **dict.fromkeys(("functions", "mcp_servers"), ()),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "background": (False,),
    "best_of": (1,),
    # vLLM and SGLang.
    **dict.fromkeys(("allowed_token_ids", "truncate_prompt_tokens", "prompt_embeds", "prompt_logprobs"), ()),
    **dict.fromkeys(("chat_template", "structural_tag", "guided_whitespace_pattern", "lora_path"), ()),
    **dict.fromkeys(("custom_logit_processor", "repetition_detection", "session_params"), ()),
    **dict.fromkeys(("structured_outputs.structural_tag", "structured_outputs.whitespace_pattern"), ()),
    **dict.fromkeys(("bad_words", "documents", "logits_processors", "logprob_token_ids", "stop_regex"), ()),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "no_stop_trim"), (False,)),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "return_hidden_states"), (False,)),
    **dict.fromkeys(("input_ids", "input_embeds", "token_ids_logprob", "image_data", "audio_data"), ()),
    "sampling_params": lambda group: isinstance(group, dict),  # SGLang also takes one for each prompt
    "return_logprob": (False,),
    "top_logprobs_num": (0,),
    **dict.fromkeys(("skip_special_tokens", "include_reasoning", "separate_reasoning"), (True,)),
    "structured_outputs.disable_additional_properties": (False,),
    "length_penalty": (1,),
    "no_repeat_ngram_size": (0,),
    # llama.cpp and Ollama. A sampler's other settings do nothing while it is off.
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z"), (1,)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"), (0,)),
    **dict.fromkeys(("top_n_sigma", "adaptive_target", "n_indent", "t_max_predict_ms"), _at_most_zero),
    **dict.fromkeys(("grammar_lazy", "post_sampling_probs", "return_tokens", "raw"), (False,)),
    **dict.fromkeys(("lora", "response_fields", "images", "reasoning_budget_message", "template"), ()),
    "context": _holds_no_tokens,
    "parse_tool_calls": (True,),
    "preserved_tokens": (),
    "min_keep": (0, 1),
    "samplers": _has_usual_order,
    "reasoning_format": ("auto", "deepseek"),
    "repeat_last_n": (-1,),
    # Servers of embeddings and rerankers.
    **dict.fromkeys(("raw_scores", "late_chunking"), (False,)),
    **dict.fromkeys(("max_tokens_per_doc", "output_dimension", "rank_fields"), ()),
    "truncation_direction": ("right", "Right"),
    "embd_normalize": (2,),
}
_NO_PENALTY = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
_EVERYDAY_WORDS = (
    *("format", "options", "text", "reasoning", "thinking", "think", "instructions", "template"),
    *("documents", "images", "conversation", "thread", "container", "samplers", "output_format"),
    *("raw", "context", "input_ids", "image_data", "audio_data"),
)
_OURS = {other: ours for ours, others in SPELLINGS.items() for other in others}
_OBJECTS = {name.partition(".")[0] for name in (*_OURS, *UNSUPPORTED) if "." in name}


def respell(data: Json, fields: Container[str]) -> tuple[Json, dict[str, str]]:
    """The body under our names, and the name that each field came by. `fields` are those of the route."""
    found: dict[str, dict[str, Any]] = {}
    for name, given, value in _flattened(data):
        ours = _OURS.get(name, name)
        if isinstance(value, float) and value.is_integer() and abs(value) <= _MAX_EXACT:
            value = int(value)  # JSON has one kind of number, and some languages write every one as 8.0
        is_unset = any(
            type(value) is type(none) and value == none for none in _UNSET.get(name) or _UNSET.get(ours, ())
        )
        if value is not None and not is_unset:
            found.setdefault(ours, {})[given] = value
    chosen = {ours: _choose(ours, values) for ours, values in found.items()}
    body = {ours: value for ours, (_, value) in chosen.items()}
    if all(body.get(name, off) == off for name, off in _NO_PENALTY.items()):
        body.pop("repeat_last_n", None)  # the window of penalties that are off
    for name, neutral in UNSUPPORTED.items():
        if name in body and name not in fields:
            value = body.pop(name)
            if value not in ("", []) and not (neutral(value) if callable(neutral) else value in neutral):
                raise FieldError("", chosen[name][0], " is not supported.", "unsupported_parameter")
    return body, {ours: given for ours, (given, _) in chosen.items() if given != ours}


def without_data(line: Json) -> Json:
    """A line of a user's file, less the keys that are more likely to be its data than settings."""
    return {key: value for key, value in line.items() if key not in _EVERYDAY_WORDS or _is_set(key, value)}


def _is_set(word: str, value: object) -> bool:
    """Whether the value has a shape that only the setting of that name would have."""
    if not isinstance(value, dict):
        return word == "think" and isinstance(value, bool)
    if word in ("format", "output_format", "thinking"):
        return "type" in value or "properties" in value
    return word in ("options", "text", "reasoning")  # their unknown keys are ignored


def _flattened(data: Json) -> Iterator[tuple[str, str, Any]]:
    """Each field's name in the tables, its path in the body, and its value."""
    for name, value in data.items():
        yield name, name, value
        if isinstance(value, dict) and (name in _GROUPS or name in _OBJECTS):
            for key, inner in value.items():
                yield key if name in _GROUPS else f"{name}.{key}", f"{name}.{key}", inner


def _choose(ours: str, values: dict[str, Any]) -> tuple[str, Any]:
    """One value for a setting that a body gives under several names."""
    if ours == "max_tokens":
        values = {name: value for name, value in values.items() if value not in NO_LIMIT} or values
        if "max_completion_tokens" in values:  # it replaced max_tokens, and clients send both
            return "max_completion_tokens", values["max_completion_tokens"]
    (first, value), *others = values.items()
    if ours in ("max_tokens", "reasoning_budget") and all(type(each) is int for each in values.values()):
        return min(values.items(), key=lambda entry: entry[1])
    if ours == "stop" and others:
        return first, [
            stop for each in values.values() for stop in (each if isinstance(each, list) else [each])
        ]
    for name, other in others:
        if other != value:
            raise FieldError("", name, f" and {first} are one setting, and they differ. Give one.")
    return first, value
