"""Opens a model from Ollama's store: its GGUF file, and what its Modelfile added."""

import json
from pathlib import Path

from longstride.checkpoints.checkpoint import Presets, Turn
from longstride.checkpoints.config import Config
from longstride.checkpoints.gguf_model.checkpoint import GgufCheckpoint
from longstride.checkpoints.gguf_model.vocabulary import Kind
from longstride.checkpoints.ollama_store import Tag
from longstride.errors import ModelError

_OLLAMA_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
# Our names, and Ollama's. Its other parameters size or place the model, or belong to samplers that we lack.
PARAMETER_NAMES = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "seed")},
    **{name: name for name in ("frequency_penalty", "presence_penalty")},
    "repetition_penalty": "repeat_penalty",
    "max_tokens": "num_predict",
}
# Ollama's templates are in Go's language, but most of its GGUF files also hold the publisher's, in Jinja.
# Those of Gemma 3 do not. That model reads a system prompt as the start of the first turn.
_GEMMA3_TEMPLATE = (
    "{{ bos_token }}"
    "{% set has_system = messages[0].role == 'system' %}"
    "{% for message in messages[has_system | int:] %}"
    "{% if message.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('The user and the assistant must take turns.') }}"
    "{% endif %}"
    "{{ '<start_of_turn>' + ['user', 'model'][loop.index0 % 2] + '\\n' }}"
    "{% if has_system and loop.first %}{{ messages[0].content + '\\n\\n' }}{% endif %}"
    "{{ message.content | trim + '<end_of_turn>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)


def open_stored(name: str, stored: Tag) -> GgufCheckpoint:
    checkpoint = GgufCheckpoint(name, stored.weights())
    checkpoint.projector_path = next(iter(stored.layers("projector")), None)
    vocabulary = checkpoint.vocabulary
    parameters = next(map(Config.read, stored.layers("params")), Config({}, name))
    sampling = {
        ours: parameters.get(theirs) for ours, theirs in PARAMETER_NAMES.items() if theirs in parameters
    }
    if parameters.integer("num_predict", 0, minimum=-2) <= 0:  # no limit
        sampling.pop("max_tokens", None)

    # A special token never shows in an answer's text, so it can stop one only as a token.
    special = {text: n for n, text in enumerate(vocabulary.tokens) if vocabulary.kinds[n] == Kind.CONTROL}
    stops = parameters.texts("stop") or []
    sampling["stop"] = [stop for stop in stops if stop and stop not in special] or None

    go_template = read_layer(stored, "template")
    is_gemma3 = checkpoint.config.get("model_type") == "gemma3_text" and "<start_of_turn>" in go_template
    has_own_format = ".Messages" in go_template or go_template.count("{{") > 1
    checkpoint.presets = Presets(
        system=read_layer(stored, "system"),
        messages=_messages(stored),
        sampling={k: v for k, v in _OLLAMA_DEFAULTS.items() if k not in checkpoint.generation_config}
        | sampling,
        stop_tokens=[special[stop] for stop in stops if stop in special],
        fallback_template=_GEMMA3_TEMPLATE if is_gemma3 else None,
        has_foreign_template=has_own_format or "renderer" in stored.details(),
    )
    return checkpoint


def read_layer(stored: Tag, kind: str) -> str:
    """Returns the text of a layer such as `system`, which is empty if there is none."""
    return next(map(_read, stored.layers(kind)), "")


def _messages(stored: Tag) -> list[Turn]:
    try:
        given = json.loads(read_layer(stored, "messages") or "[]")
        messages = [(message["role"], message["content"]) for message in given]
        if all(role in ("system", "user", "assistant") and isinstance(text, str) for role, text in messages):
            return messages
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise ModelError(f"The messages of {stored.name} are damaged. Pull or create it again with Ollama.")


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
