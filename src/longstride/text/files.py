"""Reads the tokenizer files of a Hugging Face model folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from longstride.errors import ModelError

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_folder(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[str, str]]:
    """The tokenizer, its named special tokens and its chat templates. Only tokenizer.json must exist."""
    if not (folder / "tokenizer.json").is_file():
        raise ModelError(f"{folder} has no tokenizer.json.")
    with _blaming(folder / "tokenizer.json") as path:
        backend = tokenizers.Tokenizer.from_file(str(path))

    with _blaming(folder / "tokenizer_config.json") as path:
        config = _read_object(path)
        _apply_llama_settings(backend, config)
        _add_listed_tokens(backend, config.get("added_tokens_decoder") or {})
        named, unnamed = _special_tokens(config)

    with _blaming(folder / "special_tokens_map.json") as path:
        mapped, more_unnamed = _special_tokens(_read_object(path))
        # This file is the older form: it gives way to a config that lists its added tokens.
        named = mapped | named if "added_tokens_decoder" in config else named | mapped
    _make_special(backend, [*named.values(), *unnamed, *more_unnamed])

    return backend, named, read_templates(folder)


def read_templates(folder: Path) -> dict[str, str]:
    """Returns a folder's chat templates by name. Files of their own go before the tokenizer's config."""
    with _blaming(folder / "tokenizer_config.json") as path:
        templates = _templates(_read_object(path))
    return _read_template_files(folder) or templates


@contextmanager
def _blaming(path: Path) -> Iterator[Path]:
    try:
        yield path
    except Exception as error:  # tokenizers raises plain Exception, and JSON may have any shape
        raise ModelError(f"Cannot read {path}: {error}") from error


def _read_object(path: Path) -> dict[str, Any]:
    value = json.loads(path.read_bytes()) if path.exists() else {}
    if not isinstance(value, dict):
        raise ValueError("it must hold a JSON object")
    return value


def _apply_llama_settings(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """For this family, transformers takes the dummy space from the config, not from tokenizer.json."""
    is_llama = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if not (is_llama and getattr(backend.model, "byte_fallback", False)):
        return
    scheme = "always" if config.get("legacy") else "first"
    if config.get("add_prefix_space") is False:
        scheme = "never"
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.normalizer = normalizers.Sequence([])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _add_listed_tokens(backend: tokenizers.Tokenizer, listed: dict[str, dict[str, Any]]) -> None:
    # New tokens take the next free id, so the order matters.
    entries = [listed[token] for token in sorted(listed, key=int)]
    backend.add_tokens(
        [
            tokenizers.AddedToken(
                entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
            )
            for entry in entries
        ]
    )


def _special_tokens(config: dict[str, Any]) -> tuple[dict[str, str], list[str]]:
    """Special tokens that have a name, such as `bos_token`, and those that are only listed."""
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    unnamed = []
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = config.get(key) or []
        if isinstance(extra, dict):
            named |= extra
        else:
            unnamed += [_content(token) for token in extra]
    # Switches such as `add_bos_token` share the suffix.
    texts = {name: _content(token) for name, token in named.items() if token and token is not True}
    return texts, unnamed


def _content(token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    if not isinstance(text, str):
        raise ValueError(f"{token!r} is not a token")
    return text


def _make_special(backend: tokenizers.Tokenizer, texts: list[str]) -> None:
    # A token that is already there keeps its own rules for the spaces around it.
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([added.get(text, text) for text in texts])


def _templates(config: dict[str, Any]) -> dict[str, str]:
    match config.get("chat_template"):
        case None | "":
            return {}
        case str(source):
            return {"default": source}
        case list(entries):
            return {entry["name"]: entry["template"] for entry in entries}
        case dict(sources):
            return sources
    raise ValueError("chat_template must be a string or a list of named templates")


def _read_template_files(folder: Path) -> dict[str, str]:
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        paths["default"] = folder / "chat_template.jinja"
    templates = {}
    for name, path in paths.items():
        with _blaming(path):
            templates[name] = path.read_text(encoding="utf-8")
    with _blaming(folder / "chat_template.json") as path:
        return templates or _templates(_read_object(path))
