"""The tokenizer's entries as GGUF stores them, and the tokens that end an answer."""

from enum import IntEnum

from longstride.checkpoints.config import Config
from longstride.errors import ModelError

# The converter keeps just one of a model's stop tokens, so the others are known only by their text.
_STOP_TEXTS = frozenset(
    {
        *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "</s>"),  # Llama and Mistral
        *("<|endoftext|>", "<|im_end|>", "<|end|>"),  # ChatML and Phi
        *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
        *("<｜end▁of▁sentence｜>", "<|EOT|>"),  # DeepSeek
        *("<|return|>", "<|call|>"),  # gpt-oss
    }
)


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    """A tokenizer's entries. `tokens` and `kinds` are indexed by id, without the embedding's padding."""

    def __init__(self, metadata: Config) -> None:
        self.metadata = metadata
        tokens = metadata.texts("tokenizer.ggml.tokens") or []
        self._stored = len(tokens)
        while tokens and tokens[-1] == f"[PAD{len(tokens) - 1}]":
            tokens.pop()
        if not tokens:
            raise ModelError(
                f"{metadata.source} has no tokenizer: 'tokenizer.ggml.tokens' is missing or empty."
            )
        self.tokens = tokens
        self.kinds = self.per_token("token_type", Kind.NORMAL)

    def per_token(self, key: str, default: float) -> list[float]:
        values = self.metadata.get(f"tokenizer.ggml.{key}")
        if values is None:
            return [default] * len(self.tokens)
        # A stored array has one type, so its first value speaks for all.
        if not isinstance(values, list) or len(values) < self._stored or isinstance(values[0], str):
            raise ModelError(
                f"{self.metadata.source}: 'tokenizer.ggml.{key}' must hold a number for each token."
            )
        return values[: len(self.tokens)]

    def token_id(self, role: str) -> int | None:
        """Returns the token in a role such as `bos`. Converters write an id past the end for none."""
        key = f"tokenizer.ggml.{role}_token_id"
        value = self.metadata.get(key)
        if isinstance(value, int) and not 0 <= value < len(self.tokens):
            return None
        is_sentencepiece = self.metadata.get("tokenizer.ggml.model") == "llama"
        if value is None and is_sentencepiece and len(self.tokens) > 2:
            return {"unknown": 0, "bos": 1, "eos": 2}.get(role)
        token = self.metadata.integer(key, None, minimum=0)
        return token if token is not None and token < len(self.tokens) else None

    def templates(self) -> dict[str, str]:
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        return {name: source for name, key in keys.items() if (source := self.metadata.text(key, None))}

    def stop_tokens(self) -> list[int]:
        """Returns the tokens that end an answer, less ordinary look-alikes such as Gemma's `</s>`."""
        template = self.templates().get("default", "")
        # In gpt-oss `<|end|>` closes one message, such as the reasoning, and the answer goes on.
        texts = _STOP_TEXTS - {"<|end|>"} if "<|return|>" in self.tokens else _STOP_TEXTS
        others = [
            token
            for token, text in enumerate(self.tokens)
            if text in texts and (self.kinds[token] == Kind.CONTROL or text in template)
        ]
        declared = (self.token_id(role) for role in ("eos", "eot", "eom"))
        listed = self.metadata.integers("tokenizer.ggml.eos_token_ids", minimum=-1)  # by Ollama's converter
        others += [token for token in listed if 0 <= token < len(self.tokens)]
        return list(dict.fromkeys(token for token in (*declared, *others) if token is not None))
