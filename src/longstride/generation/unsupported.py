"""Refuses the arguments of transformers and vLLM that Longstride lacks, wherever they would matter."""

import reprlib
from collections.abc import Iterable
from difflib import get_close_matches

import numpy as np

from longstride.errors import RequestError
from longstride.generation.values import ArgumentTypeError, plain

# No value of these changes a token: they tune transformers' own machinery, or a mode that is refused below.
_HARMLESS = {
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "low_memory", "synced_gpus", "renormalize_logits"),
    *("logits_to_keep", "num_logits_to_keep"),
    *("bos_token_id", "decoder_start_token_id", "tokenizer", "transformers_version"),
    *("early_stopping", "length_penalty"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "max_matching_ngram_size"),
}

# What to use instead, and the arguments that it replaces, each with the value at which it does nothing.
_ADVICE: dict[str, dict[str, object]] = {
    "Use max_new_tokens, which does not count the prompt.": {"max_length": None},
    "Use min_new_tokens, which does not count the prompt.": {"min_length": 0},
    "There is no beam search: use do_sample=True with num_return_sequences, or greedy decoding.": {
        "num_beams": 1,
        "num_beam_groups": 1,
        "diversity_penalty": 0,
    },
    "Use do_sample=True with top_k, top_p or min_p.": {
        "typical_p": 1,
        "epsilon_cutoff": 0,
        "eta_cutoff": 0,
        "top_h": None,
        "penalty_alpha": 0,
        "dola_layers": None,
    },
    "Use repetition_penalty, frequency_penalty or presence_penalty.": {
        "no_repeat_ngram_size": 0,
        "encoder_no_repeat_ngram_size": 0,
        "encoder_repetition_penalty": 1,
    },
    "Use sampling_params with logit_bias, regex, choice, json_schema or grammar.": {
        "logits_processor": None,
        "prefix_allowed_tokens_fn": None,
        "bad_words_ids": None,
        "force_words_ids": None,
        "constraints": None,
        "begin_suppress_tokens": None,
        "sequence_bias": None,
        "forced_bos_token_id": None,
    },
    "Use stop_strings, eos_token_id or max_new_tokens, or leave llm.stream() when you have enough.": {
        "stopping_criteria": None,
        "max_time": None,
        "forced_eos_token_id": None,
        "exponential_decay_length_penalty": None,
    },
    "generate returns token ids alone: for scores, use llm.complete() with SamplingParams(logprobs=...).": {
        "return_dict_in_generate": False,
        "output_scores": False,
        "output_logits": False,
    },
    "Speculation is on by default, and is set on the model: use LLM(draft=..., drafters=...).": {
        "assistant_model": None,
        "assistant_tokenizer": None,
        "assistant_early_exit": None,
        "assistant_ensemble_weight": None,
        "prompt_lookup_num_tokens": None,
        "speculation_type": None,
        "is_assistant": False,
        "use_mtp": False,
    },
    "Give the whole prompt as input_ids: what was seen before comes from the prefix cache.": {
        "past_key_values": None,
        "cache_position": None,
        "inputs_embeds": None,
    },
    "Use attention_mask alone, from which positions follow.": {"position_ids": None, "token_type_ids": None},
    "generate reads text alone: give pictures to LLM.chat, and video and sound to transformers.": {
        "mm_token_type_ids": None,
        "pixel_values": None,
        "pixel_values_videos": None,
        "input_features": None,
    },
    "Tokenize the prompts yourself, and use input_ids.": {"tokenization_kwargs": None},
    "Give the adapter to LLM(lora={name: path}), and pick it with lora=name.": {"lora_request": None},
    "Use a streamer to follow progress.": {"use_tqdm": False},
    "Leave it out: requests start in the order in which they come.": {"priority": 0},
    "Leave it out, or use transformers for this call.": {
        "output_attentions": False,
        "output_hidden_states": False,
        "guidance_scale": 1,
        "negative_prompt_ids": None,
        "negative_prompt_attention_mask": None,
        "remove_invalid_values": False,
        "token_healing": False,
        "watermarking_config": None,
        "custom_generate": None,
        "mm_processor_kwargs": None,
    },
}
_REFUSED = {name: (idle, advice) for advice, names in _ADVICE.items() for name, idle in names.items()}


def refuse_unless_idle(name: str, value: object, supported: Iterable[str], where: str) -> None:
    """Passes an argument that would change nothing, and raises for any other."""
    if name in _HARMLESS:
        return
    if name not in _REFUSED:
        close = get_close_matches(name, supported, n=1)
        advice = f"Did you mean {close[0]}?" if close else "Leave it out, or use sampling_params."
        raise ArgumentTypeError(f"generate does not know '{name}'{where}. {advice}", name)
    idle, advice = _REFUSED[name]
    value = plain(value)
    if value in (idle, [], {}) or (name.endswith("token_type_ids") and _all_zero(value)):
        return
    raise RequestError(f"{name}={reprlib.repr(value)}{where} is not supported. {advice}", name)


def _all_zero(value: object) -> bool:
    return all(not np.any(plain(row)) for row in value) if isinstance(value, list) else value == 0
