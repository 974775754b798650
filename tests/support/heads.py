"""Tiny models with multi-token-prediction heads, made and run by transformers. This imports torch."""

import copy
from functools import cache
from importlib import import_module

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpLayer

from tests.support import families
from tests.support.families import FULL, SLIDING

CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 12, "centroid_intermediate_top_k": 3}

_MTP_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}
_TOO_CLOSE = 0.03  # between two centroids' scores, for a cache of 16 bits to keep their order


class QwenPair:
    """Transformers does not load Qwen3.5's head, but has a general layer with the same arithmetic."""

    def __init__(self, target, experts_apart=False):
        config = copy.deepcopy(target.config)
        config.layer_types, config.num_hidden_layers = [FULL], 1
        layer = MtpLayer(config, type(target.model.layers[0]), type(target.model.norm), 0)
        self.target, self.head, self._experts_apart = target, families.randomise(layer), experts_apart

    def save(self, folder):
        """Returns the model's folder, and the options that load its head."""
        file = families.save(self.target, folder) / "model.safetensors"
        tensors = load_file(file)
        for own_name, tensor in self.head.state_dict().items():
            module, rest = own_name.split(".", 1)
            name = f"mtp.{_MTP_NAMES[module]}.{rest}"
            if not (self._experts_apart and ".experts." in name):
                tensors[name] = tensor
                continue
            experts, fused = name.rsplit(".", 1)
            parts = fused.split("_")[:-1]
            for index, matrix in enumerate(tensor):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    tensors[f"{experts}.{index}.{part}_proj.weight"] = rows.clone()
        save_file(tensors, file)
        return folder, {}

    def drafting(self, text):
        """A function to the head's logits after `length` tokens of `text` and a `path` of guesses."""
        true_states = self.target.model(torch.tensor([text]), use_cache=False).last_hidden_state

        @cache
        def states(length, path):
            """What predicted each token from the second on, and the one to come."""
            before = states(length, path[:-1]) if path else true_states[:, : length - 1]
            after = self.advance(torch.tensor([[*text[1:length], *path]]), _as_cached(before))
            return torch.cat([before, after[:, -1:]], 1)

        return lambda length, path: self.target.lm_head(states(length, path)[0, -1])

    def advance(self, tokens, states):
        model, positions = self.target.model, torch.arange(tokens.shape[1])[None]
        rotations, mask = model.rotary_emb(states, positions), _causal(tokens.shape[1])
        return self.head(model.embed_tokens(tokens), states, rotations, mask, positions, None)

    def unrolled(self, tokens, depth):
        """For training: the model's logits, then those of each draft step, at all positions at once."""
        states = self.target.model(tokens, use_cache=False).last_hidden_state
        yield self.target.lm_head(states)
        for step in range(1, depth + 1):
            states = self.advance(tokens[:, step:], states[:, :-1])
            yield self.target.lm_head(states)


class GemmaPair:
    def __init__(self, target, text=None, **settings):
        """`text` overrides the config of the assistant's layers, and `settings` the one around it."""
        theirs = target.config.to_dict()
        shared = (
            "model_type",
            "vocab_size",
            "num_key_value_heads",
            "head_dim",
            "sliding_window",
            "rms_norm_eps",
        )
        own = {name: theirs[name] for name in (*shared, "attention_k_eq_v")} | {
            "hidden_size": 48,
            "intermediate_size": 80,
            "num_attention_heads": 2,
            "global_head_dim": target.model.layers[-1].self_attn.head_dim,
            "num_global_key_value_heads": 1,
            "num_hidden_layers": 3,
            "layer_types": [SLIDING, SLIDING, FULL],
        }
        if "unified" not in own["model_type"]:
            own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        config = AutoConfig.for_model(
            own["model_type"].replace("_text", "_assistant"),
            text_config=own | (text or {}),
            **{"backbone_hidden_size": theirs["hidden_size"]} | settings,
        )
        self.target = target
        self.head = families.randomise(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
        if config.use_ordered_embeddings:
            self.head.masked_embedding.token_ordering.copy_(torch.randperm(self.head.vocab_size))

    def save(self, folder):
        self.head.save_pretrained(folder / "assistant")
        return families.save(self.target, folder / "model"), {"draft": folder / "assistant"}

    def drafting(self, text):
        """As Qwen's. Logits are minus infinity outside the best clusters, and None if those are in doubt."""
        model, config = self.target.model, self.head.config
        true = model(torch.tensor([text]), use_cache=False, return_shared_kv_states=True)

        @cache
        def step(length, path):
            cached = length - 1
            state = (
                step(length, path[:-1]).last_hidden_state if path else true.last_hidden_state[:, [cached - 1]]
            )
            state = _as_cached(state)
            starts = {FULL: 0, SLIDING: max(0, cached - config.text_config.sliding_window)}
            return self.head(
                inputs_embeds=torch.cat(
                    [model.embed_tokens(torch.tensor([[(text[cached], *path)[-1]]])), state], 2
                ),
                position_ids=torch.tensor([[cached - 1]]),
                shared_kv_states={
                    kind: [part[:, :, start:cached] for part in true.shared_kv_states[kind]]
                    for kind, start in starts.items()
                },
                output_hidden_states=True,
            )

        def logits(length, path):
            output = step(length, path)
            row = output.logits[0, 0]
            if not config.use_ordered_embeddings:
                return row
            scores = self.head.masked_embedding.centroids(output.hidden_states[-1][0, 0])
            last_in, first_out = scores.topk(config.centroid_intermediate_top_k + 1).values[-2:]
            return row.masked_fill(row == row.min(), -torch.inf) if last_in - first_out > _TOO_CLOSE else None

        return logits

    def unrolled(self, tokens, depth):
        model, head = self.target.model, self.head
        true = model(tokens, use_cache=False, return_shared_kv_states=True)
        states, count = true.last_hidden_state, tokens.shape[1]
        yield self.target.lm_head(states)
        for step in range(1, depth + 1):
            inputs = torch.cat([model.embed_tokens(tokens[:, step:]), states[:, :-1]], 2)
            windows = {FULL: count, SLIDING: head.config.text_config.sliding_window}
            normed = head.model(
                inputs_embeds=head.pre_projection(inputs),
                attention_mask={
                    kind: _causal(count, window)[:, :, :-step] for kind, window in windows.items()
                },
                position_ids=torch.arange(count - step)[None],
                shared_kv_states=true.shared_kv_states,
                use_cache=False,
            ).last_hidden_state
            states = head.post_projection(normed)
            yield head.lm_head(normed)


def cache_in_16_bits(monkeypatch):
    """Transformers rounds keys and values as we do, or random layers would magnify that to hide a fault."""
    for family in ("qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_unified"):
        module = import_module(f"transformers.models.{family}.modeling_{family}")

        def attend(layer, query, key, value, *rest, exact=module.eager_attention_forward, **named):
            return exact(layer, query, _as_cached(key), _as_cached(value), *rest, **named)

        monkeypatch.setattr(module, "eager_attention_forward", attend)


def _as_cached(values):
    return values.half().float()


def _causal(count, window=None):
    seen = torch.ones(count, count, dtype=torch.bool).tril().triu(1 - (window or count))
    return torch.zeros(1, 1, count, count).masked_fill(~seen, -torch.inf)
