"""Turns transformers' keywords and generation configs into SamplingParams."""

import reprlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from types import SimpleNamespace
from typing import Any

from longstride.errors import FieldError, RequestError
from longstride.generation.unsupported import refuse_unless_idle
from longstride.generation.values import ArgumentTypeError, loaded_torch, plain, token_id, token_ids
from longstride.loading.model import Model
from longstride.sampling import SamplingParams
from longstride.sampling.sampler import check_token_ids
from longstride.session.prompt import BAN

# transformers' defaults, for what neither the caller nor the model's generation_config.json sets.
_DEFAULT_NEW_TOKENS = 20
_DEFAULT_TOP_K = 50

_FILTERS = ("temperature", "top_k", "top_p", "min_p")
# The caller's name for each setting. Of two names for one, the later here wins.
_SETTINGS = {
    "num_return_sequences": "n",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
} | {
    name: name
    for name in (
        *("max_tokens", "min_tokens", "do_sample", *_FILTERS, "seed"),
        *("repetition_penalty", "frequency_penalty", "presence_penalty"),
        *("stop", "stop_token_ids", "eos_token_id", "ignore_eos", "pad_token_id", "suppress_tokens"),
    )
}


@dataclass(frozen=True)
class Settings:
    params: SamplingParams
    pad: int
    pad_marks_padding: bool  # it cannot be part of a prompt, so it stands in for a missing attention mask

    def for_each(self, prompts: int) -> list[SamplingParams]:
        """Returns each prompt's params. Missing seeds come from torch, so torch.manual_seed repeats them."""
        torch = loaded_torch()
        if torch is None or self.params.seed is not None or self.params.temperature == 0:
            return [self.params] * prompts
        seeds = torch.randint(2**53, (prompts,), device="cpu").tolist()
        return [replace(self.params, seed=seed) for seed in seeds]


def read_settings(
    model: Model,
    keywords: Mapping[str, Any],
    config: object,
    standing_config: object,
    sampling_params: object,
) -> Settings:
    """Merges the settings: keywords win over the call's generation config, and that over the LLM's."""
    layers = {
        " in llm.generation_config": _entries(standing_config),
        " in generation_config": _entries(config),
        "": keywords,
    }
    standing, *of_call = (_supported(layer, where) for where, layer in layers.items())
    values: dict[str, Any] = {}
    names: dict[str, str] = {}  # as the caller wrote them, for errors
    for layer in (standing, *of_call):
        for name, value in layer.items():
            values[_SETTINGS[name]], names[_SETTINGS[name]] = value, name
    given_pad = token_id(values.pop("pad_token_id"), "pad_token_id") if "pad_token_id" in values else None

    if sampling_params is not None:
        if replaced := [name for layer in of_call for name in layer if name != "pad_token_id"]:
            raise RequestError(
                f"sampling_params replaces {', '.join(replaced)}. Give all settings one way or the other.",
                "sampling_params",
            )
        _check_config_lengths({" in generation_config": _entries(config)}, {})
        params = _given_params(sampling_params)
    else:
        _check_config_lengths(layers, values)
        try:
            params = _mapped_params(model, values)
        except RequestError as error:
            if error.param is None or error.param not in names:
                raise
            raise error.renamed(names[error.param]) from None

    ends = {*model.defaults.eos_tokens, *(params.stop_token_ids or ())}
    if given_pad is not None:
        return Settings(params, given_pad, given_pad not in ends)
    tokenizer = model.tokenizer
    if (pad := tokenizer.pad_token_id) is None:
        return Settings(params, tokenizer.eos_token_id or 0, pad_marks_padding=False)
    # Some tokenizers pad with their BOS, and some GGUF files with whatever text has the id 0.
    return Settings(params, pad, tokenizer.is_special(pad) and pad not in (*ends, tokenizer.bos_token_id))


def _entries(config: Any) -> Mapping[str, Any]:
    if isinstance(config, Mapping | None):
        entries = config or {}
    elif isinstance(config, SimpleNamespace) or hasattr(config, "to_dict"):
        entries = vars(config)
    else:
        raise ArgumentTypeError(
            f"generation_config must be a GenerationConfig or a mapping, not {reprlib.repr(config)}.",
            "generation_config",
        )
    return {str(name): value for name, value in entries.items() if not str(name).startswith("_")}


def _supported(layer: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Returns the settings that a layer gives. A value of None counts as unset."""
    for name, value in layer.items():
        waits = where and name in ("max_length", "min_length")  # for _check_config_lengths
        if value is not None and name not in _SETTINGS and not waits:
            refuse_unless_idle(name, value, _SETTINGS, where)
    return {name: plain(layer[name]) for name in _SETTINGS if layer.get(name) is not None}


def _check_config_lengths(layers: Mapping[str, Mapping[str, Any]], values: Mapping[str, Any]) -> None:
    """Refuses a config's total lengths, unless a count of new tokens overrides them as in transformers."""
    for name, setting, default in (
        ("max_length", "max_tokens", _DEFAULT_NEW_TOKENS),
        ("min_length", "min_tokens", 0),
    ):
        for where, layer in layers.items():
            if setting not in values and layer.get(name) not in (None, default):
                refuse_unless_idle(name, layer[name], _SETTINGS, where)


def _given_params(given: object) -> SamplingParams:
    if isinstance(given, Mapping):
        if unknown := given.keys() - {field.name for field in fields(SamplingParams)}:
            raise RequestError(
                f"sampling_params holds {', '.join(sorted(map(repr, unknown)))}, which SamplingParams lacks.",
                "sampling_params",
            )
        given = SamplingParams(**{name: value for name, value in given.items() if value is not None})
    if not isinstance(given, SamplingParams):
        raise ArgumentTypeError(
            f"sampling_params must be a SamplingParams or a mapping, not {reprlib.repr(given)}.",
            "sampling_params",
        )
    for name in ("logprobs", "prompt_logprobs"):
        if getattr(given, name) is not None:
            raise RequestError(f"generate returns token ids alone: for {name}, use llm.complete().", name)
    return given


def _mapped_params(model: Model, values: dict[str, Any]) -> SamplingParams:
    defaults, do_sample = model.defaults.params, values.pop("do_sample", None)
    if do_sample not in (None, False, True):
        raise ArgumentTypeError(
            f"do_sample must be True or False, not {reprlib.repr(do_sample)}.", "do_sample"
        )
    stops = []
    for name in ("stop_token_ids", "eos_token_id"):
        tokens = token_ids(values.pop(name, []), name)
        check_token_ids(tokens, model.program.vocabulary, name)
        stops += tokens
    if suppressed := token_ids(values.pop("suppress_tokens", []), "suppress_tokens"):
        check_token_ids(suppressed, model.program.vocabulary, "suppress_tokens")
        values["logit_bias"] = dict.fromkeys(suppressed, BAN)
    params = SamplingParams(**values)

    if not do_sample:
        if params.n > 1:
            raise FieldError("", "n", " above 1 needs do_sample=True: greedy answers would all be the same.")
        filters = [name for name in _FILTERS if name in values]
        if do_sample is None and filters and params.temperature != 0:
            _warn(f"Decoding is greedy unless do_sample=True, so {', '.join(filters)} will have no effect.")
        params = replace(params, temperature=0)
    else:
        if params.temperature is None:  # a model's default of 0 stands for its own do_sample=False
            params = replace(params, temperature=defaults.temperature or 1)
        if params.top_k is None and defaults.top_k is None:
            params = replace(params, top_k=_DEFAULT_TOP_K)
    if params.max_tokens is None and defaults.max_tokens is None:
        least = defaults.min_tokens if params.min_tokens is None else params.min_tokens
        params = replace(params, max_tokens=max(_DEFAULT_NEW_TOKENS, least or 0))
        _warn(f"The answer is cut at {params.max_tokens} tokens. Set max_new_tokens to choose its length.")

    # The engine's text has no special tokens, so a stop string such as "<|im_end|>" is found by its id.
    named = map(model.tokenizer.token_id, params.stop or ())
    stops += [token for token in named if token is not None and model.tokenizer.is_special(token)]
    return replace(params, stop_token_ids=list(dict.fromkeys(stops)))


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)  # past _mapped_params, read_settings and generate, to the caller
