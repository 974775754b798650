"""Random LoRA adapters in PEFT's format, written without it. checks/test_peft.py has the library's own."""

import json
import math
import random
import re
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.models import edit_tensors

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."


def random_adapter(folder, base, *, seed=0, modules=r"model\.(?!embed).*", ranks=None, **config):
    """Writes an adapter for the matrices of the model in `base` that match `modules`, and returns `folder`.

    `ranks` gives a module's rank, where that is not the config's `r`. `config` overrides the settings.
    """
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 6, "lora_alpha": 9, "bias": "none"} | config
    rng, tensors = random.Random(f"adapter {seed}"), {}
    shapes = {name: x.shape for name, x in load_file(base / "model.safetensors").items() if x.ndim == 2}
    shapes.setdefault("lm_head.weight", shapes["model.embed_tokens.weight"])
    for name, (rows, columns) in sorted(shapes.items()):
        if re.fullmatch(modules, module := name.removesuffix(".weight")):
            rank = ranks(module) if ranks else config["r"]
            for part, shape in (("lora_A", (rank, columns)), ("lora_B", (rows, rank))):
                values = np.frombuffer(rng.randbytes(2 * math.prod(shape)), "<i2").reshape(shape) / 2**15
                tensors[f"{PREFIX}{module}.{part}.weight"] = (values / math.sqrt(shape[1])).astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(json.dumps({"base_model_name_or_path": str(base)} | config))
    save_file(tensors, folder / WEIGHTS)
    return folder


def edit_adapter(folder, edit):
    """`edit` takes the tensors by name, and returns those to store in their place."""
    save_file(edit(load_file(folder / WEIGHTS)), folder / WEIGHTS)
    return folder


def updates(adapter):
    """Each module's B times A, unscaled."""
    tensors = load_file(adapter / WEIGHTS)
    return {
        name.removeprefix(PREFIX).removesuffix(".lora_A.weight"): tensors[name.replace("_A.", "_B.")] @ a
        for name, a in tensors.items()
        if ".lora_A." in name
    }


def merged(folder, base, adapter, scale=lambda module: 1.5):
    """Writes a copy of the model in `base` with the adapter added in, and returns `folder`."""
    shutil.copytree(base, folder)
    added = {f"{module}.weight": np.float32(scale(module)) * x for module, x in updates(adapter).items()}
    edit_tensors(folder, lambda own: own | {name: own[name] + x for name, x in added.items()})
    return folder
