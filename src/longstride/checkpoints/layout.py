"""Says which files make up a checkpoint. The same rules serve a folder and a repository's listing."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath

from longstride.checkpoints.config import Config
from longstride.checkpoints.gguf_model.naming import is_gguf
from longstride.checkpoints.quantized import QUANTIZER_CONFIGS
from longstride.errors import ModelError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
IS_ADAPTER = "is_adapter"  # the code of the error for an adapter that was opened as a whole model
# sentence-transformers' files. Each stage after the transformer has a folder.
MODULES = "modules.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"
PIPELINE_CONFIG = "config_sentence_transformers.json"
PIPELINE_FILES = (MODULES, TRANSFORMER_CONFIG, PIPELINE_CONFIG)
# With no such files these would still give vectors, but pooled by their mean.
ENCODER_TYPES = ("bert", "roberta", "xlm-roberta", "mpnet", "nomic_bert")
MODULE_FOLDER = re.compile(r"\d+_\w+")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")  # how pictures are resized
# In the order that a model's digest takes them, which batch records store.
SETTINGS_FILES = (
    CONFIG,
    GENERATION_CONFIG,
    "quantize_config.json",
    "quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)

_SMALL_FILE = re.compile(
    r"(generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|chat_template)\.json"
    r"|(chat_template|additional_chat_templates/[\w.-]+)\.jinja"
)
_MODULE_FILE = re.compile(rf"{MODULE_FOLDER.pattern}/(config\.json|model\.safetensors)")
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_UNSHARDED = re.compile(r"(?!.*-of-\d)[^./][^/]*\.safetensors")


def is_gguf_only(files: Collection[str]) -> bool:
    return not has_safetensors(files) and any(map(is_gguf, files))


def has_safetensors(files: Collection[str]) -> bool:
    return WEIGHTS_INDEX in files or single_file(files) is not None


def small_files(files: Collection[str]) -> list[str]:
    """Returns those of `files` that inference reads beside the weights."""
    configs = (CONFIG, *QUANTIZER_CONFIGS, WEIGHTS_INDEX)
    return [file for file in files if file in configs or _SMALL_FILE.fullmatch(file)] + pipeline_files(files)


def pipeline_files(files: Collection[str]) -> list[str]:
    """Returns those of `files` that belong to sentence-transformers' stages."""
    return sorted(file for file in files if file in PIPELINE_FILES or _MODULE_FILE.fullmatch(file))


def weight_files(folder: Path, files: Collection[str]) -> list[str]:
    """Returns the safetensors files of the model that `files` lists. Its index, if any, is in `folder`."""
    single = single_file(files)
    if single is None:
        return sorted(set(read_shard_map(folder).values()))
    # An index beside a single file is stale, unless it names that file: some keep an MTP head in a second.
    with suppress(ModelError):
        if WEIGHTS_INDEX in files and single in (shards := set(read_shard_map(folder).values())):
            return sorted(shards)
    return [single]


def single_file(files: Collection[str]) -> str | None:
    if WEIGHTS in files:
        return WEIGHTS
    if WEIGHTS_INDEX in files or not any(file in files for file in QUANTIZER_CONFIGS):
        return None
    # AutoGPTQ names it after its settings, as in gptq_model-4bit-128g.safetensors.
    candidates = list(filter(_UNSHARDED.fullmatch, files))
    return candidates[0] if len(candidates) == 1 else None


def require_checkpoint_files(model: str, files: Collection[str]) -> None:
    """Raises unless `files` has a config and safetensors weights, saying what it has instead."""
    if has_safetensors(files):
        if CONFIG not in files:
            raise ModelError(f"{model} has no {CONFIG}. Use a complete model in the transformers format.")
        return
    if ADAPTER_CONFIG in files:
        raise only_an_adapter(model)
    suffixes = {PurePosixPath(file).suffix for file in files}
    if ".safetensors" not in suffixes and suffixes.intersection(_PICKLE_SUFFIXES):
        raise ModelError(
            f"{model} has only pickle weights, which are never loaded because they can run code. "
            "Use a safetensors version of the model."
        )
    raise ModelError(
        f"{model} has neither {WEIGHTS} nor {WEIGHTS_INDEX}. Use a complete model in the transformers format."
    )


def only_an_adapter(name: str) -> ModelError:
    return ModelError(f"{name} is an adapter, and a whole model is needed here.", code=IS_ADAPTER)


def require_adapter_files(name: str, files: Collection[str]) -> None:
    if ADAPTER_CONFIG not in files:
        raise ModelError(f"{name} has no {ADAPTER_CONFIG}. Use an adapter as PEFT saves it.")
    if ADAPTER_WEIGHTS not in files and "adapter_model.bin" in files:
        raise ModelError(
            f"{name} has only pickle weights, which are never loaded because they can run code. "
            "Save the adapter again with a current PEFT."
        )
    if ADAPTER_WEIGHTS not in files:
        raise ModelError(f"{name} has no {ADAPTER_WEIGHTS}. Use an adapter as PEFT saves it.")


def read_shard_map(folder: Path) -> dict[str, str]:
    """Reads the index's map from tensor name to shard, each shard a safetensors file inside `folder`."""
    index = Config.read(folder / WEIGHTS_INDEX)
    weight_map = index.section("weight_map")
    shard_map = {name: weight_map.text(name) for name in weight_map}
    if not shard_map:
        raise ModelError(f"{index.source} lists no tensors under 'weight_map'. Download it again.")
    for shard in dict.fromkeys(shard_map.values()):
        # Judged by name alone, since the files of a cached model are links that lead out of its folder.
        path = PurePosixPath(shard)
        if path.is_absolute() or ".." in path.parts:
            raise ModelError(f"{index.source} names {shard!r}, which is outside the model's folder.")
        if path.suffix != ".safetensors" or not shard.isprintable():
            raise ModelError(f"{index.source} names {shard!r}, which is not a safetensors file.")
    return shard_map
