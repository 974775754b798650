"""Reads what sentence-transformers stores beside a model: its pooling, later layers, prompts and limit."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from longstride.checkpoints import layout
from longstride.checkpoints.checkpoint import Checkpoint
from longstride.checkpoints.config import Config
from longstride.checkpoints.gguf_model.checkpoint import GgufCheckpoint
from longstride.errors import ModelError

# Each mode of pooling, and its flag in older files. Several are joined in this order.
_POOLING_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_GGUF_POOLING = {1: "mean", 2: "cls", 3: "lasttoken"}
_NO_LIMIT = 1 << 30  # tokenizers that have none write 1e30


@dataclass(frozen=True)
class Dense:
    """A linear layer after the pooling. Its weights are in a folder of its own."""

    path: str
    width: int
    bias: bool
    activation: str  # the name of a class in torch.nn


@dataclass(frozen=True)
class Pipeline:
    """The stages around a transformer. The defaults are what sentence-transformers gives a bare one."""

    pooling: tuple[str, ...] = ()  # none, if the model has no such stage
    pools_prompt: bool = True
    dense: tuple[Dense, ...] = ()
    dimensions: int | None = None  # the leading ones that are kept, if not all
    normalizes: bool = False
    answer_tokens: tuple[int, ...] = ()  # whose logits a decoder's score is made of: for, and against
    max_tokens: int = _NO_LIMIT
    lowercases: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    is_cross_encoder: bool = False
    score_activation: str | None = None


def has_pipeline(checkpoint: Checkpoint) -> bool:
    if isinstance(checkpoint, GgufCheckpoint):
        return bool(checkpoint.config.get("pooling_type"))
    return (checkpoint.folder / layout.MODULES).exists()


def read_pipeline(checkpoint: Checkpoint) -> Pipeline:
    config, folder = checkpoint.config, checkpoint.folder
    if isinstance(checkpoint, GgufCheckpoint):
        # The file keeps only the pooling. Other programs give its vectors a length of 1, and so do we.
        mode = _GGUF_POOLING.get(config.integer("pooling_type", 0, minimum=0))
        return Pipeline(pooling=(mode,) if mode else (), normalizes=True)
    transformer, model, tokenizer = (
        Config.read_optional(folder / name)
        for name in (layout.TRANSFORMER_CONFIG, layout.PIPELINE_CONFIG, "tokenizer_config.json")
    )
    prompts = {name: model.section("prompts").text(name) for name in model.section("prompts")}
    if (default := model.text("default_prompt_name", None)) is not None and default not in prompts:
        raise ModelError(f"{model.source}: the default prompt {default!r:.80} is not among 'prompts'.")
    stated = transformer.integer("max_seq_length", None)
    pipeline = Pipeline(
        max_tokens=stated or int(min(tokenizer.number("model_max_length", _NO_LIMIT, minimum=1), _NO_LIMIT)),
        dimensions=model.integer("truncate_dim", None),
        lowercases=transformer.flag("do_lower_case", False),
        prompts=prompts,
        default_prompt=prompts.get(default or "", ""),
        is_cross_encoder=model.text("model_type", "") == "CrossEncoder",
        score_activation=model.text("activation_fn", None)
        or config.section("sentence_transformers").text("activation_fn", None)
        or config.text("sbert_ce_default_activation_function", None),
    )
    modules = _modules(folder)
    for kind, path in modules:
        pipeline = _with_module(pipeline, folder, kind, path)
    if modules and not (pipeline.pooling or pipeline.is_cross_encoder or pipeline.answer_tokens):
        raise ModelError(f"{folder / layout.MODULES} has no Pooling, so the model gives no single vector.")
    return pipeline


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Lists each stage's class and folder. The classes have moved between packages, so their names decide."""
    if not (path := folder / layout.MODULES).exists():
        return []
    try:
        modules = [(str(m["type"]).rpartition(".")[2], m["path"]) for m in json.loads(path.read_bytes())]
        if all(name == "" or layout.MODULE_FOLDER.fullmatch(name) for _, name in modules):
            return modules
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise ModelError(f"{path} must be a JSON list of modules, each with a type, and a path like 1_Pooling.")


def _with_module(pipeline: Pipeline, folder: Path, kind: str, path: str) -> Pipeline:
    def config() -> Config:
        return Config.read(folder / path / layout.CONFIG)

    match kind:
        case "Transformer" if path == "":
            return pipeline
        case "Pooling" if not pipeline.pooling:
            pooling = config()
            return replace(
                pipeline, pooling=_modes(pooling), pools_prompt=pooling.flag("include_prompt", True)
            )
        case "Dense" if pipeline.pooling and not pipeline.normalizes:
            return replace(pipeline, dense=(*pipeline.dense, _dense(path, config())))
        case "Normalize" if pipeline.pooling:
            return replace(pipeline, normalizes=True)
        case "LogitScore":
            tokens = (config().integer(f"{answer}_token_id", minimum=0) for answer in ("true", "false"))
            return replace(pipeline, answer_tokens=tuple(tokens))
    raise ModelError(
        f"{folder / layout.MODULES} has a module {kind!r:.80} that is not supported there. "
        "Longstride runs Transformer, Pooling, Dense and Normalize, in that order."
    )


def _modes(config: Config) -> tuple[str, ...]:
    if isinstance(config.get("pooling_mode"), str):
        modes = [config.text("pooling_mode")]
    else:
        flagged = [mode for mode, key in _POOLING_FLAGS.items() if config.flag(f"pooling_mode_{key}", False)]
        modes = config.texts("pooling_mode") or flagged or ["mean"]
    for mode in modes:
        if mode not in _POOLING_FLAGS:
            raise ModelError(f"{config.source}: the pooling {mode!r:.80} is not supported.")
    return tuple(modes)


def _dense(path: str, config: Config) -> Dense:
    if config.flag("use_residual", False):
        raise ModelError(f"{config.source}: 'use_residual' is not supported.")
    activation = config.text("activation_function", "Tanh")
    return Dense(path, config.integer("out_features"), config.flag("bias", True), activation)
