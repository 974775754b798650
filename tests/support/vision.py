"""Tiny vision models, made and saved by transformers, and pictures for them. Importing this imports torch."""

import io
import json
import math
import random
from base64 import b64encode
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support import families
from tests.support.models import TINY_SIZES
from tests.support.tokens import FIRST_WORD, write_tokenizer

OPENING, SLOT, CLOSING = range(FIRST_WORD, FIRST_WORD + 3)

_HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_UNEVEN = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.4, 0.3]}
_TOWER = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP = _TOWER | {"image_size": 48, "patch_size": 4, "layer_norm_eps": 0.01}
_GEMMA4_TOWER = _TOWER | {
    "num_key_value_heads": 2,
    "head_dim": 24,
    "patch_size": 4,
    "position_embedding_size": 256,
}
_GEMMA4_IDS = {"boi_token_id": OPENING, "image_token_id": SLOT, "eoi_token_id": CLOSING}
_GEMMA4_MARKERS = ("<|image>", "<|image|>", "<image|>")
_TWO_WAY = {"use_bidirectional_attention": "vision", "sliding_window": 40}
_LLAMA = {
    "model_type": "llama",
    "vocab_size": families.VOCABULARY,
    **TINY_SIZES,
    "max_position_embeddings": 512,
}
_TILE_NAMES = ("<global-img>", *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)))


@dataclass(frozen=True)
class Family:
    model_type: str
    config: dict
    markers: tuple
    processor: object


def _text(variant, **settings):
    model_type, usual = families.VARIANTS[variant]
    return usual | {"model_type": model_type} | settings


FAMILIES = {
    "smolvlm": Family(
        "idefics3",
        {
            "text_config": _LLAMA,
            "vision_config": _SIGLIP,
            "scale_factor": 4,
            "image_token_id": SLOT,
            "pad_token_id": 0,
        },
        ("<fake_token_around_image>", "<image>", *_TILE_NAMES),
        Idefics3ImageProcessorPil(size={"longest_edge": 96}, max_image_size={"longest_edge": 48}, **_UNEVEN),
    ),
    "gemma3": Family(
        "gemma3",
        {
            "text_config": _text("gemma3", sliding_window=24),
            "vision_config": _SIGLIP | {"vision_use_head": False},
            "mm_tokens_per_image": 36,
            **{"boi_token_index": OPENING, "image_token_index": SLOT, "eoi_token_index": CLOSING},
        },
        ("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
        Gemma3ImageProcessorPil(size={"height": 48, "width": 48}, **_HALF),
    ),
    "gemma4, as E2B": Family(
        "gemma4",
        {
            "text_config": _text("gemma4, as E2B"),
            "vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True},
            **_GEMMA4_IDS,
        },
        _GEMMA4_MARKERS,
        Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70),
    ),
    "gemma4, as 31B": Family(
        "gemma4",
        {
            "text_config": _text("gemma4", **_TWO_WAY),
            "vision_config": _GEMMA4_TOWER | {"standardize": True},
            **_GEMMA4_IDS,
        },
        _GEMMA4_MARKERS,
        Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70),
    ),
    # Its own processor needs torchvision. The other's gives the same, when a token is one patch.
    "gemma4, unified": Family(
        "gemma4_unified",
        {
            "text_config": _text("gemma4, unified", **_TWO_WAY),
            "vision_config": {
                "patch_size": 4,
                "mm_embed_dim": 64,
                "output_proj_dims": 64,
                "mm_posemb_size": 80,
            },
            **_GEMMA4_IDS,
        },
        _GEMMA4_MARKERS,
        Gemma4ImageProcessorPil(patch_size=12, pooling_kernel_size=1, max_soft_tokens=70),
    ),
    "qwen3.5": Family(
        "qwen3_5",
        {
            # A low theta and a whole head, so that every axis turns some pairs far enough to show.
            "text_config": _text(
                "qwen3.5",
                rope_parameters={
                    "rope_type": "default",
                    "rope_theta": 20.0,
                    "partial_rotary_factor": 0.5,
                    "mrope_section": [3, 3, 2],
                },
            ),
            "vision_config": {
                "hidden_size": 48,
                "intermediate_size": 72,
                "depth": 2,
                "num_heads": 2,
                "patch_size": 4,
            }
            | {"out_hidden_size": 64, "num_position_embeddings": 36},
            **{"vision_start_token_id": OPENING, "image_token_id": SLOT, "vision_end_token_id": CLOSING},
            "tie_word_embeddings": True,
        },
        ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
        Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 256, "longest_edge": 4096}, **_HALF),
    ),
}


def make(name, **text_settings):
    """The weights are the same on every platform, and exact in bfloat16."""
    family = FAMILIES[name]
    settings = family.config | {"text_config": family.config["text_config"] | text_settings}
    config = AutoConfig.for_model(family.model_type, **json.loads(json.dumps(settings)))
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    for key, tensor in model.eval().requires_grad_(False).state_dict().items():
        noise = (
            np.frombuffer(random.Random(key).randbytes(2 * tensor.numel()), "<i2").reshape(tensor.shape)
            / 2**15
        )
        if key.endswith(("_min", "_max")):
            values = (1.5 + noise / 2) * (1 if key.endswith("_max") else -1)
        elif key.endswith(("A_log", "dt_bias")):
            values = noise - 1
        elif key.endswith("bias") or "pos" in key.replace("post", "").replace("pos_norm", ""):
            values = noise / 2
        elif "q_norm" in key or "k_norm" in key:  # or Gemma 4's unscaled attention would see one key
            values = 0.6 + noise / 4
        elif tensor.ndim == 1:
            values = 1 + noise / 2
        else:
            values = noise * 2 / math.sqrt(tensor[0].numel())
        if tensor.ndim == 5:  # so that the sum of Qwen's two frames is exact too
            values = np.round(values * 256) / 256
        tensor.copy_(torch.tensor(values).bfloat16())
    return model


def save(name, model, folder):
    model.save_pretrained(folder)
    FAMILIES[name].processor.save_pretrained(folder)
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(FAMILIES[name].markers))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def resizing_rows_first():
    """Keeps Pillow to the order of torchvision and of its older releases. The other rounds differently."""
    resize = Image.Image.resize

    def in_order(image, size, *options, **named):
        return resize(resize(image, (size[0], image.height), *options, **named), size, *options, **named)

    return patch.object(Image.Image, "resize", in_order)


def oracle_inputs(name, tokens, pictures):
    """What transformers' model takes for these tokens, with these pictures in their slots."""
    with resizing_rows_first():
        inputs = dict(FAMILIES[name].processor([pictures], return_tensors="pt"))
    inputs = {
        key: value
        for key, value in inputs.items()
        if not key.startswith("num_") and key not in ("rows", "cols")
    }
    ids = inputs["input_ids"] = torch.tensor([tokens])
    if name != "smolvlm":
        inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = (ids == SLOT).long()
    return inputs


def noise(height, width, seed=0):
    """A picture in which every pixel counts, at any size that a model gives it."""
    rng = random.Random(f"{height} {width} {seed}")
    coarse, fine = (
        np.frombuffer(rng.randbytes(3 * rows * columns), np.uint8).reshape(rows, columns, 3)
        for rows, columns in ((height // 7 + 1, width // 7 + 1), (height, width))
    )
    return Image.fromarray(coarse.repeat(7, 0).repeat(7, 1)[:height, :width] // 4 * 3 + fine // 4)


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data, kind="png"):
    return f"data:image/{kind};base64,{b64encode(data).decode()}"


def turn(*parts, role="user"):
    """A message of texts and pictures."""
    blocks = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": role, "content": blocks}
