"""Writes random checkpoints in the shapes of Qwen3.5-0.8B and Gemma 4 E2B, with their heads, and times them.

python -m benchmarks.real_shapes FOLDER [qwen|gemma]

It needs 7 GB of disk. The shapes are transformers' own for these configs. Gemma's per-layer table is left as
a hole in its file: a step reads one row of it.
"""

import json
import math
import sys
from pathlib import Path

import numpy as np

from longstride.benchmark.passes import measure_speeds
from longstride.loading.load import load_model, make_engine
from longstride.loading.options import EngineOptions
from tests.support.tokens import write_tokenizer

QWEN = {
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
GEMMA = {
    "model_type": "gemma4_text",
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "num_key_value_heads": 1,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
}
ASSISTANT = {
    "model_type": "gemma4_assistant",
    "use_ordered_embeddings": True,
    "text_config": {
        "model_type": "gemma4_text",
        "hidden_size": 256,
        "intermediate_size": 2048,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    },
}


def shapes_of(settings, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**settings)
    config.save_pretrained(folder)
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(config).state_dict()
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items() if name != "lm_head.weight"}
    if settings is QWEN:
        hidden, layer = settings["hidden_size"], "model.layers.3."
        shapes |= {
            "mtp.layers.0." + name.removeprefix(layer): shape
            for name, shape in shapes.items()
            if name.startswith(layer)
        }
        shapes |= {
            f"mtp.{name}.weight": (hidden,)
            for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        }
        shapes["mtp.fc.weight"] = hidden, 2 * hidden
    return shapes


def write(settings, folder):
    if (folder / "tokenizer.json").exists():
        return folder
    rng, header, size = np.random.default_rng(0), {}, 0
    for name, shape in shapes_of(settings, folder).items():
        dtype, width = ("I64", 8) if "token_ordering" in name else ("BF16", 2)
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [size, size := size + width * math.prod(shape)],
        }
    encoded = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        start = file.tell()
        for name, entry in header.items():
            count, columns = math.prod(entry["shape"]), entry["shape"][-1]
            file.seek(start + entry["data_offsets"][0])
            if entry["dtype"] == "I64":
                file.write(rng.permutation(count).tobytes())
            elif "embed_tokens_per_layer" not in name:
                values = rng.standard_normal(min(count, 1_000_003), np.float32) / math.sqrt(columns)
                values += len(entry["shape"]) == 1
                file.write(np.resize((values.view(np.uint32) >> 16).astype(np.uint16), count))
        file.truncate(start + size)
    write_tokenizer(folder)
    return folder


def measure(name, folder, draft=None):
    options = EngineOptions(weights="q8", draft=draft, drafters="mtp", context=2048)
    model = load_model(folder, options, progress=False)
    speeds = measure_speeds(model, make_engine(model, options), rounds=3)
    print(
        f"{name}: {model.program.streamed_bytes / 1e9:.2f} GB a pass, "
        f"read limit {speeds.read_limit_bytes_per_second / 1e9:.1f} GB/s\n"
        f"  plain decode {speeds.decode_tokens_per_second:.1f} tokens/s, "
        f"{speeds.decode_share_of_read_limit:.0%} of the limit; "
        f"prefill {speeds.prefill_tokens_per_second:.0f} tokens/s\n"
        f"  a draft step takes {speeds.head_step_share:.1%} of a plain pass"
    )
    for cost in speeds.passes[:6]:
        print(
            f"  {cost.rows} rows: {cost.ratio:.2f}x, {cost.ms:.1f} ms ({cost.matmul_ms:.1f} matmul, "
            f"{cost.attention_ms:.1f} attention, {cost.other_ms:.1f} other)"
        )


def main(folder, *names):
    folder = Path(folder)
    if "qwen" in names or not names:
        measure("Qwen3.5-0.8B", write(QWEN, folder / "qwen"))
    if "gemma" in names or not names:
        measure("Gemma 4 E2B", write(GEMMA, folder / "gemma"), write(ASSISTANT, folder / "assistant"))


if __name__ == "__main__":
    main(*sys.argv[1:])
