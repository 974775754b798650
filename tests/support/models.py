"""Tiny checkpoint folders, written in milliseconds and without torch."""

import json
import math
import random
from collections.abc import Mapping
from itertools import pairwise

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.hybrids import hybrid_shapes, is_hybrid
from tests.support.tokens import CHATML, EOS, FIRST_WORD, SPECIALS, write_tokenizer

VOCABULARY = 300  # past the tokenizer's, as in padded models, and no multiple of a panel

TINY_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    **TINY_SIZES,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
_RULED_OUT = -60  # a scripted logit that is never picked at temperatures up to 2


def random_model(folder, *, seed=0, poison=(), generation=None, bos=False, template=CHATML, **config):
    """Writes a model whose every logit depends on the whole context, and returns `folder`.

    `config` overrides config.json, and `generation` generation_config.json. The weights are the same on
    every platform: they come from Python's generator, by exact arithmetic.
    The token ids in `poison` overflow in the first layer, so that they leave NaN in the cache.
    """
    config = _CONFIG | config
    rng = random.Random(seed)
    tensors = {}
    for name, shape in _shapes(config).items():
        values = np.frombuffer(rng.randbytes(2 * math.prod(shape)), "<i2").reshape(shape) / 2**15
        if name.endswith(".bias"):
            values = values / 2
        elif name.endswith(("A_log", "dt_bias")):  # a state then remembers tens of tokens
            values = values - 1.5
        elif len(shape) == 1:
            values = 1 + values / 2
        elif "embed_tokens" not in name:
            values = values * (3 / math.sqrt(shape[-1]))
        tensors[name] = values.astype(np.float32)
    if poison:
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][list(poison), 0] = 8
        tensors["model.layers.0.input_layernorm.weight"][0] = np.finfo(np.float32).max
    return _write(folder, config, tensors, generation, bos=bos, template=template)


def scripted_model(folder, table, *, poison=(), generation=None, bos=False, template=CHATML, **config):
    """Writes a model in which each token decides the next, and returns `folder`.

    `table` maps a token to its successor, or to a mapping from successors to probabilities. A token is an
    id, a special token's text, or a string; a string of several bytes becomes a token of its own. Tokens
    that the table lacks are followed by EOS, and those in `poison` by logits that are not finite.
    A chat prompt ends in a newline, so `chain("\\n", "Hello", " there")` answers any conversation.
    Probabilities hold to 1% with bf16 weights, and only roughly with q8.
    """
    choices = {key: value if isinstance(value, Mapping) else {value: 1} for key, value in table.items()}
    named = [*(token for key, successors in choices.items() for token in (key, *successors)), *poison]
    texts = (token for token in named if isinstance(token, str))
    words = list(dict.fromkeys(text for text in texts if len(text.encode()) > 1 and text not in SPECIALS))
    ids = {chr(byte): byte for byte in range(128)} | {t: i for i, t in enumerate((*SPECIALS, *words), 256)}

    vocabulary = FIRST_WORD + len(words)
    sizes = {"vocab_size": vocabulary, "hidden_size": vocabulary, "intermediate_size": 32}
    config = _CONFIG | sizes | {"num_hidden_layers": 1, "rms_norm_eps": 1e-12} | config
    tensors = {name: np.zeros(shape, np.float32) for name, shape in _shapes(config).items()}

    # The layers add nothing, so the head sees the last token one-hot, and its column holds the logits.
    head = np.full((vocabulary, vocabulary), _RULED_OUT, np.float32)
    head[EOS] = 0
    for token, successors in choices.items():
        head[:, ids.get(token, token)] = _RULED_OUT
        for successor, probability in successors.items():
            head[ids.get(successor, successor), ids.get(token, token)] = math.log(probability)
    norm = np.full(vocabulary, 1 / math.sqrt(vocabulary), np.float32)
    norm[[ids.get(token, token) for token in poison]] = np.finfo(np.float32).max
    tensors["model.embed_tokens.weight"] = np.eye(vocabulary, dtype=np.float32)
    tensors |= {"model.norm.weight": norm, "lm_head.weight": head}
    return _write(folder, config, tensors, generation, words=words, bos=bos, template=template)


def chain(*tokens):
    """The table in which each of `tokens` follows the one before. End on an earlier one to make a loop."""
    table = dict(pairwise(tokens))
    if len(table) < len(tokens) - 1:
        raise ValueError("a token can have only one successor")
    return table


def flag_special(folder, is_special):
    """Makes special tokens of the words for which `is_special` is true, and returns `folder`."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        token["special"] |= is_special(token["content"])
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def edit_tensors(folder, edit):
    """`edit` takes the tensors by name, and returns those to store in their place."""
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def _shapes(config):
    hidden, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    layer = {
        "input_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (queries, hidden),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }
    if config["model_type"] == "qwen2":
        layer |= {f"self_attn.{x}_proj.bias": (queries if x == "q" else keys,) for x in "qkv"}
    if config["model_type"] == "qwen3":
        layer |= {f"self_attn.{x}_norm.weight": (size,) for x in "qk"}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    if is_hybrid(config):
        return shapes | hybrid_shapes(config)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def _write(folder, config, tensors, generation, **tokenizer):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS} | (generation or {})))
    save_file(tensors, folder / "model.safetensors")
    write_tokenizer(folder, **tokenizer)
    return folder
