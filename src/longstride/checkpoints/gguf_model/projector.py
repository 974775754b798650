"""Undoes llama.cpp's conversion of a vision encoder, which it keeps in an `mmproj` file beside the model."""

import math
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from longstride.checkpoints.checkpoint import Checkpoint
from longstride.checkpoints.config import Config
from longstride.checkpoints.gguf_model import naming
from longstride.checkpoints.gguf_model.checkpoint import GgufCheckpoint
from longstride.checkpoints.gguf_model.container import Container
from longstride.checkpoints.tensor import DerivedTensor, Tensor
from longstride.errors import ModelError

_IN_LAYER = re.compile(r"v\.blk\.(\d{1,6})\.(\w+)\.(\w+)", re.ASCII)
_SIGLIP_LAYER = {
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "attn_out": "self_attn.out_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_QWEN_LAYER = {
    "ln1": "norm1",
    "ln2": "norm2",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}
_GEMMA4_LAYER = {
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    "attn_out": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


class _File:
    """An mmproj file, whose tensors get transformers' names and order as they are added."""

    def __init__(self, path: Path) -> None:
        self.stored = Container(path)
        self.settings = self.stored.metadata.under("clip.vision.")
        self.tensors: dict[str, Callable[[], Tensor]] = {}

    def shape(self, name: str, dimensions: int) -> tuple[int, ...]:
        if len(shape := self.stored.shapes.get(name, ())) != dimensions:
            raise ModelError(f"{self.settings.source} has no tensor '{name}' of {dimensions} dimensions.")
        return shape

    def tower(self) -> dict[str, object]:
        return {
            "hidden_size": self.settings.integer("embedding_length"),
            "num_hidden_layers": self.settings.integer("block_count"),
            "num_attention_heads": self.settings.integer("attention.head_count"),
            "intermediate_size": self.settings.integer("feed_forward_length"),
            "patch_size": self.settings.integer("patch_size"),
            "layer_norm_eps": self.settings.number("attention.layer_norm_epsilon", 1e-6),
        }

    def normalization(self) -> dict[str, object]:
        return {key: self.settings.get(key) for key in ("image_mean", "image_std")}

    def add(self, names: dict[str, str]) -> None:
        """Renames tensors. A name stands for itself, or for a weight and its bias."""
        for theirs, ours in names.items():
            for suffix in ("", ".weight", ".bias"):
                if theirs + suffix in self.stored.tensors:
                    self.tensors[ours + suffix] = self.stored.tensors[theirs + suffix]

    def add_layers(self, prefix: str, names: dict[str, str], matrix_suffix: str = "weight") -> None:
        for name, tensor in self.stored.tensors.items():
            if (match := _IN_LAYER.fullmatch(name)) and match[2] in names:
                suffix = matrix_suffix if len(self.stored.shapes[name]) == 2 else match[3]
                self.tensors[f"{prefix}{match[1]}.{names[match[2]]}.{suffix}"] = tensor

    def derive(
        self,
        name: str,
        shape: tuple[int, ...],
        sources: list[str],
        compute: Callable[..., NDArray[np.float32]],
    ) -> None:
        tensors = tuple(self.stored.tensors[source]() for source in sources)
        self.tensors[name] = partial(DerivedTensor, sources[0], shape, tensors, compute)

    def add_siglip(self, prefix: str) -> dict[str, object]:
        config, layer = self.tower(), dict(_SIGLIP_LAYER)
        inner, outer = self.shape("v.blk.0.ffn_up.weight", 2)
        if outer != config["hidden_size"]:  # older files have the two names the other way round
            layer["ffn_up"], layer["ffn_down"], inner = layer["ffn_down"], layer["ffn_up"], outer
        self.add_layers(f"{prefix}encoder.layers.", layer)
        self.add(
            {
                "v.patch_embd": f"{prefix}embeddings.patch_embedding",
                "v.position_embd": f"{prefix}embeddings.position_embedding",
                "v.post_ln": f"{prefix}post_layernorm",
            }
        )
        return config | {"image_size": self.settings.integer("image_size"), "intermediate_size": inner}


def _idefics3(file: _File) -> dict[str, object]:
    file.add({"mm.model.fc": "connector.modality_projection.proj"})
    return {
        "vision_config": file.add_siglip("vision_model."),
        "scale_factor": file.settings.integer("projector.scale_factor", 2),
        "image_processor": file.normalization()
        | {"size": {"longest_edge": file.settings.get("preproc_image_size")}},
    }


def _gemma3(file: _File) -> dict[str, object]:
    file.add({"mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight"})
    norm = "mm.soft_emb_norm.weight"  # it is stored with the 1 added
    file.derive("multi_modal_projector.mm_soft_emb_norm.weight", file.shape(norm, 1), [norm], lambda w: w - 1)
    side = file.settings.integer("image_size") // file.settings.integer("patch_size")
    return {
        "vision_config": file.add_siglip("vision_tower."),
        "mm_tokens_per_image": (side // file.settings.integer("projector.scale_factor", 4)) ** 2,
        "image_processor": file.normalization(),
    }


def _qwen(file: _File) -> dict[str, object]:
    file.add_layers("visual.blocks.", _QWEN_LAYER)
    file.add(
        {
            "v.patch_embd.bias": "visual.patch_embed.proj.bias",
            "v.position_embd": "visual.pos_embed",
            "v.post_ln": "visual.merger.norm",
            "mm.0": "visual.merger.linear_fc1",
            "mm.2": "visual.merger.linear_fc2",
        }
    )
    frames = ["v.patch_embd.weight", "v.patch_embd.weight.1"]
    shapes = [file.shape(name, 4) for name in frames]
    if shapes[0] != shapes[1]:
        raise ModelError(f"{file.settings.source}: the two halves of 'v.patch_embd' differ in shape.")
    shape = (*shapes[0][:2], 2, *shapes[0][2:])
    file.derive("visual.patch_embed.proj.weight", shape, frames, lambda *both: np.stack(both, axis=2))
    config = file.tower() | {
        "layer_norm_eps": None,  # the file has the text model's
        "spatial_merge_size": file.settings.get("spatial_merge_size"),
        "num_position_embeddings": file.shape("v.position_embd.weight", 2)[0],
        "deepstack_visual_indexes": [0]
        * any(name.startswith("v.deepstack.") for name in file.stored.tensors),
    }
    return {"vision_config": config, "image_processor": file.normalization()}


def _gemma4(file: _File) -> dict[str, object]:
    file.add_layers("vision_tower.encoder.layers.", _GEMMA4_LAYER, "linear.weight")
    file.add(
        {
            "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
            "v.std_bias": "vision_tower.std_bias",
            "v.std_scale": "vision_tower.std_scale",
            "mm.input_projection": "embed_vision.embedding_projection",
        }
    )
    hidden, *patch = file.shape("v.patch_embd.weight", 4)
    file.derive(
        "vision_tower.patch_embedder.input_proj.weight",
        (hidden, math.prod(patch)),
        ["v.patch_embd.weight"],
        lambda kernel: kernel.transpose(0, 2, 3, 1),
    )
    (head_size,) = file.shape("v.blk.0.attn_q_norm.weight", 1)
    config = file.tower() | {
        "head_dim": head_size,
        "num_key_value_heads": file.shape("v.blk.0.attn_k.weight", 2)[0] // head_size,
        "rms_norm_eps": file.settings.get("attention.layer_norm_epsilon"),
        "pooling_kernel_size": file.settings.get("projector.scale_factor"),
        "position_embedding_size": file.shape("v.position_embd.weight", 3)[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in file.stored.tensors,
        "standardize": "v.std_bias" in file.stored.tensors,
    }
    return {"vision_config": config}


def _gemma4_unified(file: _File) -> dict[str, object]:
    file.add(
        {
            "v.patch_embd.bias": "vision_embedder.patch_dense.bias",
            "v.patch_norm.2": "vision_embedder.patch_ln2",
            "v.patch_norm.3": "vision_embedder.pos_norm",
            "mm.input_projection": "embed_vision.embedding_projection",
        }
    )
    hidden, inputs = file.shape("v.patch_embd.weight", 2)
    side = math.isqrt(inputs // 3)
    by_channel = {"v.patch_embd.weight": "patch_dense.weight"}
    by_channel |= {f"v.patch_norm.1.{part}": f"patch_ln1.{part}" for part in ("weight", "bias")}
    for theirs, ours in by_channel.items():
        shape = file.shape(theirs, 2 if "dense" in ours else 1)
        file.derive(
            f"vision_embedder.{ours}", shape, [theirs], lambda w: w.reshape(-1, 3, side**2).swapaxes(1, 2)
        )
    axes, positions, width = file.shape("v.position_embd.weight", 3)
    table = ["v.position_embd.weight"]
    file.derive("vision_embedder.pos_embedding", (positions, axes, width), table, lambda w: w.swapaxes(0, 1))
    config = {
        "mm_embed_dim": hidden,
        "mm_posemb_size": positions,
        "patch_size": side,
        "pooling_kernel_size": 1,
    }
    return {"vision_config": config}


# By llama.cpp's projector type: the model's type, that of the language model which it feeds, and its reader.
_TYPES: dict[str, tuple[str, str, Callable[[_File], dict[str, object]]]] = {
    "idefics3": ("idefics3", "llama", _idefics3),
    "gemma3": ("gemma3", "gemma3", _gemma3),
    "gemma4v": ("gemma4", "gemma4", _gemma4),
    "gemma4uv": ("gemma4_unified", "gemma4", _gemma4_unified),
    "qwen3vl_merger": ("qwen3_5", "qwen3_5", _qwen),
}


class Projector(Checkpoint):
    """A GGUF model's vision encoder, with the config and the tensors that transformers would have."""

    def __init__(self, path: Path, model: Checkpoint) -> None:
        opened = time.time_ns()
        if not path.is_file():
            raise ModelError(f"There is no file {path}. Give --mmproj the path of a GGUF file.")
        file = _File(path)
        kind = file.settings.text("projector_type", file.stored.metadata.text("clip.projector_type", ""))
        if kind not in _TYPES:
            found = f"an encoder of type {kind!r:.80}" if kind else "no vision encoder"
            raise ModelError(f"{path} holds {found}. Longstride runs {', '.join(_TYPES)}.")
        model_type, feeds, read = _TYPES[kind]
        width = model.config.integer("hidden_size")
        if (
            not model.config.text("model_type").startswith(feeds)
            or file.settings.integer("projection_dim", width) != width
        ):
            raise ModelError(
                f"{path} is the encoder of another model than {model.name}. Name its own with --mmproj."
            )
        config = Config({"model_type": model_type} | read(file), str(path))
        super().__init__(
            str(path), path.parent, config, Config({}, ""), file.tensors, (), [file.stored.stamps]
        )
        self.opened, self.processor = opened, config.section("image_processor")


def find_projector(model: GgufCheckpoint) -> Projector | None:
    """Opens the mmproj file that came with a model. Raises if it should have one, and none fits."""
    paths = [model.projector_path] if model.projector_path else _beside(model.path)
    faults = []
    for path in paths:
        try:
            return Projector(path, model)
        except ModelError as error:
            faults.append(error)
    if faults:
        raise faults[0]
    if model.config.text("model_type").startswith(("gemma3", "gemma4", "qwen3_5")):
        raise ModelError(
            f"{model.name} has no mmproj file, which holds a GGUF model's vision encoder. Put it in the same "
            "folder, or name it with --mmproj. For a model from the Hub, `longstride pull` fetches it."
        )
    return None


def _beside(model: Path) -> list[Path]:
    # A repository keeps a split model in a folder of its own, and the encoder above that.
    is_split = len(naming.shards(model.name)) > 1
    for folder in (model.parent, model.parent.parent)[: 1 + is_split]:
        with suppress(OSError):
            if names := naming.projectors([path.name for path in folder.iterdir()], model.name):
                return [folder / name for name in names]
    return []
