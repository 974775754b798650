"""Opens the adapters that the options name, and tells whether each was made for a model."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeAlias

from longstride.checkpoints import Checkpoint, GgufCheckpoint, layout
from longstride.checkpoints.adapter import Adapter
from longstride.checkpoints.adapter_config import AdapterConfig
from longstride.checkpoints.opening import hub_id, local_path
from longstride.errors import ModelError
from longstride.graph import Graph
from longstride.graph.adapters import FittedAdapter, fit_adapter
from longstride.loading.options import EngineOptions
from longstride.text import Tokenizer
from longstride.text.files import read_templates

# By the name that a request gives. The one under None is for requests that give none.
Adapters: TypeAlias = Mapping[str | None, Adapter]
OpenWhole: TypeAlias = Callable[[str | os.PathLike[str], str | None], Checkpoint]  # by name and revision

_log = logging.getLogger("longstride")

# The words of a repository's name that say who packed a model and how, and not which model it is.
_PACKING = re.compile(
    r"hf|meta|unsloth|mlx|bnb|gguf|awq|gptq|qat|quantized|unquantized|dynamic|k|m|s|pt"
    r"|(int|fp|bf|nf|q)\d+|\d+(bit|g)|w\da\d+"
)
# A model whose name adds one of these to another's has other weights.
_TUNINGS = frozenset(
    ("base", "instruct", "it", "chat", "thinking", "coder", "math", "distill", "vl", "embedding", "reranker")
)


def open_adapter(source: str | os.PathLike[str], progress: bool, revision: str | None = None) -> Adapter:
    """Opens an adapter's folder, either of its files, or a Hugging Face id, which it may download."""
    name = os.fspath(source)
    path = local_path(name)
    if path.name in (layout.ADAPTER_CONFIG, layout.ADAPTER_WEIGHTS):
        path = path.parent
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises on a long name)
        return Adapter(name, path)
    if not isinstance(source, str) or hub_id(name) != name or name.endswith(".gguf"):
        raise ModelError(
            f"{name} is not an adapter's folder. Give the one that holds PEFT's {layout.ADAPTER_CONFIG}, "
            "or a Hugging Face id."
        )
    from longstride.checkpoints import hub  # slow to import

    def check(folder: Path) -> None:
        AdapterConfig(name, folder / layout.ADAPTER_CONFIG)

    return Adapter(name, hub.fetch_adapter(name, revision, progress=progress, check=check))


def open_adapted(
    model: str | os.PathLike[str], revision: str | None, progress: bool, open_whole: OpenWhole
) -> Checkpoint:
    """Opens a model, which may be an adapter. That gives its base's checkpoint, under the adapter's name."""
    name = os.fspath(model)
    try:
        checkpoint = open_whole(model, revision)
    except ModelError as error:
        if error.code != layout.IS_ADAPTER:
            raise
    else:
        if os.path.isfile(local_path(name) / layout.ADAPTER_CONFIG):  # noqa: PTH113
            _take_adapter_beside(checkpoint, progress)
        return checkpoint
    adapter = open_adapter(model, progress, revision)
    base = base_of(adapter)
    try:
        checkpoint = open_whole(base, adapter.config.base_revision if hub_id(os.fspath(base)) else None)
    except ModelError as error:
        raise ModelError(
            f"{name} is an adapter, and its base cannot be used. {error} {_name_a_base(adapter)}",
            code=error.code,
        ) from error
    checkpoint.name, checkpoint.adapter = name, adapter
    return checkpoint


def _take_adapter_beside(checkpoint: Checkpoint, progress: bool) -> None:
    """Applies an adapter to the weights in its folder, as transformers does. A GGUF file there is merged."""
    name = checkpoint.name
    if isinstance(checkpoint, GgufCheckpoint):
        _log.warning(
            f"Running the GGUF file in {name}, without the adapter beside it. "
            f"To apply that, add --lora {name}"
        )
    else:
        checkpoint.adapter = open_adapter(name, progress)
        _log.warning(
            f"Applying the adapter in {name} to the weights beside it. "
            "If they include it already, move it away."
        )


def open_adapters(options: EngineOptions, progress: bool) -> Adapters:
    return {name: open_adapter(source, progress) for name, source in options.adapter_sources().items()}


def fit_adapters(adapters: Adapters, graph: Graph) -> dict[str | None, FittedAdapter]:
    """Fits each adapter to a model's pass. Those with equal content become one."""
    distinct: dict[str, FittedAdapter] = {}
    for adapter in adapters.values():
        if adapter.digest not in distinct:
            distinct[adapter.digest] = fit_adapter(adapter, graph)
    return {name: distinct[adapter.digest] for name, adapter in adapters.items()}


def base_of(adapter: Adapter) -> str | Path:
    """Returns the model that an adapter names. A relative path may also start from the adapter's folder."""
    if not (base := adapter.config.base):
        raise ModelError(f"The adapter {adapter.name} does not name its base. {_name_a_base(adapter)}")
    for path in (adapter.folder / base, adapter.folder.parent / base):
        if not os.path.exists(base) and os.path.exists(path):  # noqa: PTH110
            return path
    return base


def names_model(adapter: Adapter, model: str | os.PathLike[str]) -> bool | None:
    """Whether an adapter's base is this model, in any format. None if their names cannot tell.

    Shapes do not tell a base model from its tuned versions. Names on the Hub do, and a folder's may not.
    """
    if not adapter.config.base:
        return None
    base, name = os.fspath(base_of(adapter)), os.fspath(model)
    if os.path.realpath(local_path(base)) == os.path.realpath(local_path(name)):
        return True
    theirs, ours = hub_id(base), hub_id(name)
    if not (theirs and ours and "/" in theirs):
        return None
    return _words(theirs) <= _words(ours) and not (_words(ours) - _words(theirs)) & _TUNINGS


def require_own_base(adapter: Adapter, model: str | os.PathLike[str]) -> None:
    if names_model(adapter, model) is False:
        raise ModelError(
            f"The adapter {adapter.name} was made for {adapter.config.base}, not for {os.fspath(model)}. "
            "Use that model. If you do mean this one, change 'base_model_name_or_path' in "
            f"{adapter.config_path}."
        )


def warn_of_own_templates(adapters: Adapters, tokenizer: Tokenizer) -> None:
    """Named adapters share their model's tokenizer, though one may have been trained on other prompts."""
    used = tokenizer.template.source if tokenizer.template else ""
    for name, adapter in adapters.items():
        if name is not None and read_templates(adapter.folder).get("default", "").strip() not in used:
            _log.warning(
                f"The adapter {name} comes with another chat template, but named adapters use their model's. "
                f"To use its own, give {adapter.name} as a model."
            )


def _name_a_base(adapter: Adapter) -> str:
    return f"To choose the base yourself, give it as the model, with --lora {adapter.name}"


def _words(repository: str) -> set[str]:
    words = re.findall(r"(?:[a-z0-9]|(?<=\d)\.(?=\d))+", repository.rpartition("/")[2].lower())
    return {word for word in words if not _PACKING.fullmatch(word)}
