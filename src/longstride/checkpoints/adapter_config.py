"""Reads PEFT's adapter_config.json. A setting that changes the result is honoured, or refused by name."""

import math
import re
from pathlib import Path

from longstride.checkpoints.config import Config
from longstride.errors import ModelError

MERGE_ADVICE = "Merge it into its base with PEFT's merge_and_unload(), and run the merged model."

_HONOURED = (
    "peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights",
    "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
)  # fmt: skip
# These matter only in training, or only beside a setting or a tensor that is refused. PEFT itself drops
# `fan_in_fan_out` for linear layers.
_WITHOUT_EFFECT = (
    "peft_version", "auto_mapping", "inference_mode", "runtime_config", "lora_dropout", "fan_in_fan_out",
    "megatron_core", "qalora_group_size", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie",
    "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config",
)  # fmt: skip
# PiSSA, OLoRA, LoftQ and their kin also rewrite the base's weights, so that the update alone would be wrong.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_OFF: tuple[object, ...] = (False, "none", [], {})


class AdapterConfig:
    """The settings of a LoRA adapter. Modules go by the paths that they had in training."""

    def __init__(self, name: str, path: Path) -> None:
        self._config = config = Config.read(path)
        _require_plain_lora(name, config)
        self.base = config.text("base_model_name_or_path", "")
        self.base_revision = config.text("revision", None)

    def rank(self, module: str) -> int:
        ranks, key = self._pattern("rank_pattern", module)
        return self._config.integer("r", 8) if key is None else ranks.integer(key)

    def scale(self, module: str) -> float:
        alphas, key = self._pattern("alpha_pattern", module)
        alpha = (
            self._config.number("lora_alpha", 8, minimum=0) if key is None else alphas.number(key, minimum=0)
        )
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self._config.flag("use_rslora", False) else rank)

    def targets(self, module: str) -> bool:
        """Whether the settings choose a module. PEFT leaves out the tensors of any other."""
        config, targets = self._config, self._config.get("target_modules")
        if self._names("exclude_modules", module):
            return False
        if targets in (None, "all-linear"):
            return True
        if not self._names("target_modules", module):
            return False
        layers = config.integers("layers_to_transform")
        if not layers or not isinstance(targets, list) or module in targets:
            return True
        given = config.get("layers_pattern")  # the name of the list of layers, or several
        lists = [given] if isinstance(given, str) else config.texts("layers_pattern") or []
        for each in list(filter(None, lists)) or ["[^.]+"]:
            if found := self._regex("layers_pattern", rf"(?:^|\.)(?:{each})\.(?P<layer>\d+)\.").search(
                module
            ):
                return int(found["layer"]) in layers
        return False

    def _names(self, key: str, module: str) -> bool:
        """Whether a regular expression matches the whole path, or a list holds one of its endings."""
        if isinstance(value := self._config.get(key), str):
            return self._regex(key, value).fullmatch(module) is not None
        return any(f".{module}".endswith(f".{ending}") for ending in self._config.texts(key) or ())

    def _pattern(self, key: str, module: str) -> tuple[Config, str | None]:
        """Returns a table of exceptions, and its first key that matches the end of the module's path."""
        table = self._config.section(key)
        found = (each for each in table if self._regex(key, rf"(?:.*\.)?(?:{each})").fullmatch(module))
        return table, next(found, None)

    def _regex(self, key: str, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except re.error as error:
            raise ModelError(
                f"{self._config.source}: '{key}' holds an invalid regular expression ({error.msg})."
            ) from error


def _require_plain_lora(name: str, config: Config) -> None:
    """Refuses every setting that is on and is not known here, since later releases of PEFT add more."""
    if (kind := config.text("peft_type")) != "LORA":
        raise ModelError(f"The adapter {name} is of type {kind}, and only LORA is supported. {MERGE_ADVICE}")
    if (task := config.text("task_type", "CAUSAL_LM")) != "CAUSAL_LM":
        raise ModelError(f"The adapter {name} is for the task {task}, and only CAUSAL_LM is supported.")
    if str(start := config.get("init_lora_weights") or False).lower() not in _PLAIN_STARTS:
        raise ModelError(
            f"The adapter {name} has 'init_lora_weights' {start!r}, which changes the base's weights too "
            f"and is not supported. {MERGE_ADVICE}"
        )
    for key in config:
        if key not in _HONOURED and key not in _WITHOUT_EFFECT and config.get(key) not in _OFF:
            raise ModelError(f"The adapter {name} uses '{key}', which is not supported. {MERGE_ADVICE}")
