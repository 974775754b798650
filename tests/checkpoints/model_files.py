"""The files of tiny models, as bytes, for a folder or a mock hub."""

import json

import numpy as np
from safetensors.numpy import save

INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)
NORM = np.array([0.5, -2], np.float16)


def as_json(**values):
    return json.dumps(values).encode()


def single_file():
    return {
        "config.json": as_json(model_type="llama"),
        "generation_config.json": as_json(eos_token_id=2),
        "tokenizer.json": as_json(version="1.0"),
        "tokenizer_config.json": b"{}",
        "chat_template.jinja": b"{{ messages }}",
        "model.safetensors": save({"matrix": MATRIX, "norm": NORM}, metadata={"format": "pt"}),
    }


def sharded():
    return without(single_file(), "model.safetensors") | {
        INDEX: as_json(weight_map={"matrix": FIRST, "norm": SECOND}),
        FIRST: save({"matrix": MATRIX}),
        SECOND: save({"norm": NORM}),
    }


def with_a_second_file():
    """As some quantisers keep an MTP head."""
    return single_file() | {
        INDEX: as_json(weight_map={"matrix": "model.safetensors", "norm": "model_mtp.safetensors"}),
        "model.safetensors": save({"matrix": MATRIX}),
        "model_mtp.safetensors": save({"norm": NORM}),
    }


def as_autogptq_names_it():
    return without(single_file(), "model.safetensors") | {
        "quantize_config.json": as_json(bits=4),
        "gptq_model-4bit-128g.safetensors": single_file()["model.safetensors"],
    }


def layouts():
    stale = [single_file() | {INDEX: index} for index in (sharded()[INDEX], b"{")]
    return [single_file(), sharded(), with_a_second_file(), as_autogptq_names_it(), *stale]


def without(files, *names):
    return {name: content for name, content in files.items() if name not in names}


def raw_safetensors(data, **entries):
    """Entries are (dtype, shape, start, end). The header's odd length leaves the data unaligned."""
    header = as_json(
        **{
            name: {"dtype": dtype, "shape": shape, "data_offsets": offsets}
            for name, (dtype, shape, *offsets) in entries.items()
        }
    )
    header += b" " * (1 - len(header) % 2)
    return len(header).to_bytes(8, "little") + header + data
