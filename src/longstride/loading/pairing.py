"""Says which published drafter suits a model. It goes by vocabulary and size, which a fine-tune keeps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

# A draft model must be about a tenth of the model or less, or its passes cost what its guesses save.
_MIN_SIZE_RATIO = 9

TokenId = Callable[[str], int | None]


@dataclass(frozen=True)
class Sibling:
    """A family's smallest model. `landmarks` are tokens whose ids tell its vocabulary from the others."""

    name: str
    parameters: float
    landmarks: Mapping[str, int]


# Fine-tunes rename special tokens, so ordinary ones are the landmarks where they are enough. Qwen3 has
# Qwen2's vocabulary with a few more tokens, and so comes before it.
SIBLINGS = (
    Sibling("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6, {"Ġthe": 260, "Ġand": 284}),
    Sibling("meta-llama/Llama-3.2-1B-Instruct", 1.24e9, {"Ġthe": 279, "overy": 127890}),
    Sibling("Qwen/Qwen3-0.6B", 596e6, {"europ": 143830, "<think>": 151667}),
    Sibling("Qwen/Qwen2.5-0.5B-Instruct", 494e6, {"Ġthe": 279, "europ": 143830}),
    Sibling("Qwen/Qwen3.5-0.8B", 752e6, {"<|vision_start|>": 248053}),
    Sibling("google/gemma-3-270m-it", 268e6, {"<start_of_turn>": 105}),
    # Phi-4 has Granite 4's ordinary tokens, but other markers.
    Sibling("ibm-granite/granite-4.0-350m", 352e6, {"<|start_of_role|>": 100264}),
    Sibling("mistralai/Ministral-3-3B-Instruct-2512", 3.43e9, {"[INST]": 3, "[ARGS]": 32}),
)

GEMMA4_LANDMARKS = {"<|turn>": 105}
# An assistant reads its model's hidden states, so the hidden size picks it.
ASSISTANTS = {
    1536: "google/gemma-4-E2B-it-assistant",
    2560: "google/gemma-4-E4B-it-assistant",
    3840: "google/gemma-4-12B-it-assistant",
    2816: "google/gemma-4-26B-A4B-it-assistant",
    5376: "google/gemma-4-31B-it-assistant",
}


def assistant_for(token_id: TokenId, hidden_size: int) -> str | None:
    return ASSISTANTS.get(hidden_size) if _has(token_id, GEMMA4_LANDMARKS) else None


def sibling_for(token_id: TokenId, parameters: float) -> str | None:
    """Returns the family's draft model, if small enough. `parameters` counts those that one token reads."""
    sibling = next((each for each in SIBLINGS if _has(token_id, each.landmarks)), None)
    return sibling.name if sibling and parameters >= _MIN_SIZE_RATIO * sibling.parameters else None


def _has(token_id: TokenId, landmarks: Mapping[str, int]) -> bool:
    return all(token_id(text) == token for text, token in landmarks.items())
