"""Reads the settings that several architectures share."""

from collections.abc import Collection

from longstride.checkpoints import Config
from longstride.errors import ModelError

SLIDING, GLOBAL = "sliding_attention", "full_attention"  # as `layer_types` names them
_MAX_LAYERS = 4096
_MAX_EXPERTS = 65536


def text_config(config: Config) -> Config:
    """Returns the text model's settings, which a multimodal checkpoint nests."""
    return config.section("text_config") or config


def rope_section(config: Config) -> Config:
    """Returns RoPE's settings. transformers 5 moved theta and the scaling into one section."""
    return config.section("rope_scaling") or config.section("rope_parameters")


def layer_count(config: Config, default: int | None = None) -> int:
    layers = _integer(config, "num_hidden_layers", default)
    if layers > _MAX_LAYERS:
        raise ModelError(f"{config.source}: {layers} layers are more than the {_MAX_LAYERS} supported.")
    return layers


def layer_kinds(config: Config, usual: str, full_every: int, default_layers: int | None = None) -> list[str]:
    """Reads each layer's kind from `layer_types`. Without that, all are `usual` but every so many."""
    layers = layer_count(config, default_layers)
    kinds = config.texts("layer_types")
    if kinds is None:
        return [usual if (index + 1) % full_every else GLOBAL for index in range(layers)]
    if len(kinds) != layers or not set(kinds) <= {GLOBAL, usual}:
        raise ModelError(
            f"{config.source}: 'layer_types' must be full_attention or {usual} for each of {layers} layers."
        )
    return kinds


def require_attention(config: Config, kinds: Collection[str]) -> None:
    """Refuses a model whose layers are all recurrent: the prefix cache is a trie of attention's pages."""
    if GLOBAL not in kinds:
        raise ModelError(f"{config.source}: a model with no full_attention layer is not supported.")


def require_shared_heads(config: Config, heads: int, shared: int, kind: str = "attention") -> None:
    if heads % shared:
        raise ModelError(f"{config.source}: {heads} {kind} heads cannot share {shared} key-value heads.")


def require_whole_heads(config: Config, hidden: int, heads: int) -> None:
    if hidden % heads:
        raise ModelError(f"{config.source}: a width of {hidden} cannot be shared among {heads} heads.")


def require_activation(config: Config, key: str, supported: Collection[str]) -> None:
    usual = next(iter(supported))
    if (activation := config.text(key, usual)) not in supported:
        raise ModelError(f"{config.source}: the activation '{activation}' is not supported; only {usual} is.")


def factor(config: Config, key: str) -> float | None:
    """Reads a number that float32 arithmetic can multiply and divide by."""
    value = config.number(key, None)
    if value is not None and not 1e-9 <= value <= 1e9:
        raise ModelError(f"{config.source}: '{key}' must be from 1e-9 to 1e9, not {value}.")
    return value


def expert_count(config: Config, default: int) -> int:
    """Reads the number of experts in a layer, for which transformers has two names."""
    count = config.integer("num_local_experts", config.integer("num_experts", default))
    if count > _MAX_EXPERTS:
        raise ModelError(f"{config.source}: {count} experts are more than the {_MAX_EXPERTS} supported.")
    return count


def chosen_of(config: Config, key: str, count: int, default: int | None = None) -> int:
    """Reads how many of `count` experts or clusters a token takes."""
    chosen = _integer(config, key, default)
    if chosen > count:
        raise ModelError(f"{config.source}: '{key}' is {chosen}, but there are only {count} to choose from.")
    return chosen


def _integer(config: Config, key: str, default: int | None) -> int:
    return config.integer(key) if default is None else config.integer(key, default)
